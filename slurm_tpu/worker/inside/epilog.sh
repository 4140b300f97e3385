#!/bin/sh
# Runs as root, after a job. Kills what the job left running, and waits until the chips are free.
# If it fails, Slurm drains the node and the controller replaces the slice.
set -u

patience=20 # half seconds
read -r PATH <@PATH_FILE@
export PATH
# shellcheck source=slurm_tpu/worker/inside/steps.sh
. @KIT@/steps.sh
# shellcheck source=slurm_tpu/worker/inside/sharing.sh
. @KIT@/sharing.sh

# Succeeds if another job has a step here, as it can where an admin lets jobs share a host.
another_job_is_running() {
    for step in $(steps_here); do
        [ "${step#*:}" != "$SLURM_JOB_ID" ] && is_live "/proc/${step%:*}" 0 && return 0
    done
    return 1
}

# is_live /proc/PID UID: succeeds if that user owns the process and it is not a zombie.
is_live() {
    while read -r key value _; do
        case $key$value in
            State:Z) return 1 ;;
            "Uid:$2") return 0 ;;
            Uid:*) return 1 ;;
        esac
    done 2>/dev/null <"$1/status"
    return 1
}

# Succeeds if the job started the process. The daemons are root's too, so the processes of root's
# job are recognised by a variable that task_prolog.sh sets.
belongs_to_job() {
    is_live "$1" "$SLURM_JOB_UID" || return 1
    [ "$SLURM_JOB_UID" != 0 ] || grep -qs SLURM_TPU_DEFAULTS= "$1/environ"
}

# Succeeds if the process is that of a job which has one chip, or holds that chip and is no job's.
# The same user's other jobs go on.
belongs_to_chip() {
    is_live "$1" "$SLURM_JOB_UID" || return 1
    owner=$(grep -saz '^SLURM_JOB_ID=' "$1/environ" | tr -d '\0')
    [ -z "$owner" ] || { [ "$owner" = "SLURM_JOB_ID=$SLURM_JOB_ID" ]; return; }
    ! is_in_a_step "$1" && holds_any "$1" "$devices"
}

is_in_a_step() {
    parent=${1#/proc/}
    while parent=$(grep -s ^PPid: "/proc/$parent/status" | tr -dc 0-9) && [ "${parent:-0}" -gt 1 ]; do
        grep -qsa '^slurmstepd: ' "/proc/$parent/cmdline" && return 0
    done
    return 1
}

# holds_any /proc/PID FILE: succeeds if the process has any of the listed devices open.
holds_any() {
    while read -r device; do
        for file in "$1"/fd/*; do
            # shellcheck disable=SC3013 # every sh has -ef, and POSIX since 2024
            [ ! "$file" -ef "$device" ] || return 0
        done
    done <"$2"
    return 1
}

# kill_leftovers TEST: kills the processes that pass the test, and fails if there were any.
kill_leftovers() {
    found=0
    for process in /proc/[0-9]*; do
        "$1" "$process" || continue
        kill -s KILL "${process#/proc/}" 2>/dev/null
        found=1 trouble="process ${process#/proc/} of the job will not die"
    done
    return $found
}

devices_are_free() {
    while read -r device; do
        trouble="$device is still busy"
        for file in /proc/[0-9]*/fd/*; do
            # shellcheck disable=SC3013 # every sh has -ef, and POSIX since 2024
            [ ! "$file" -ef "$device" ] || return 1
        done
        # A VFIO group opens only once, which also shows a holder outside this container.
        case $device in /dev/vfio/[0-9]*) (: <"$device") 2>/dev/null || return 1 ;; esac
    done <"$devices"
}

# await COMMAND...: repeats the command until it succeeds, or else fails the Epilog.
await() {
    until "$@"; do
        patience=$((patience - 1))
        if [ $patience -eq 0 ]; then
            echo "@PREFIX@ after job $SLURM_JOB_ID, $trouble" >/proc/1/fd/2
            exit 1
        fi
        sleep 0.5
    done
}

host_is_clean() {
    kill_leftovers belongs_to_job && devices_are_free
}

# sbcast can leave a file on a host where no task, and so no Prolog, has run.
echo >"@USERS@/$SLURM_JOB_UID" || exit 1
rm -rf "@JOBS@/$SLURM_JOB_ID" "@JOB_RECORD@$SLURM_JOB_ID"
@KIT@/site_account.sh release
@KIT@/earlier_output.sh forget
if has_one_chip "$SLURM_JOB_ID"; then
    devices=@KIT@/chips/$_chip.devices
    await kill_leftovers belongs_to_chip
    rm -rf "$(notice_file "$SLURM_JOB_ID")"
fi
lock_shared_host
! find_claim "$SLURM_JOB_ID" || rm -f "@CLAIMS@/$_chip"
{ others_have_chips "$SLURM_JOB_ID" || another_job_is_running; } && exit 0
devices=@KIT@/devices
await host_is_clean
rm -rf /tmp/libtpu_lockfile /dev/shm/* || :
