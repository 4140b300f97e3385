#!/bin/sh
# Runs as the user, after each task. Requeues a job whose batch script has ended after a preemption
# notice. Slurm has not yet heard of that end, so it never counts the job as finished.
#
# usage: task_epilog.sh PID    of its slurmstepd, whose title is "slurmstepd: [JOB.STEP]"

for relayed in @NOTICES@/@RELAYED_NOTICE@*; do :; done
[ -e @NOTICES@/@OWN_NOTICE@ ] || [ -e "$relayed" ] || exit 0

read -r PATH <@PATH_FILE@
export PATH
# The task's environment is here too, and it may hold defaults for Slurm's commands.
[ "${2-}" = clean ] || exec env -i "$0" "$1" clean
# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. @KIT@/jobs.sh
# shellcheck source=slurm_tpu/worker/inside/sharing.sh
. @KIT@/sharing.sh

read -r title <"/proc/$1/cmdline"
title=${title#*[}
job=${title%%.*}
relayed=$(notice_file "$job")
[ -e @NOTICES@/@OWN_NOTICE@ ] || [ -e "$relayed" ] || exit 0

{ read -r kind && read -r noticed expiry _; } 2>/dev/null <"$relayed"

# Succeeds until the notice expires. A host of an earlier release gives no expiry.
is_current() {
    [ -z "${expiry-}" ] || [ "$(date +%s)" -lt "$expiry" ]
}

# Succeeds if the job has gone on without the slice that had the notice, as with --no-kill.
has_outlived_the_slice() {
    [ -n "${noticed-}" ] && nodes=$(squeue --all --noheader --jobs="$job" --format=%N) || return 1
    nodes=$(scontrol show hostnames "$(printf '%s' "$nodes" | tr '\n' ,)") || return 1
    ! printf '%s\n' "$nodes" | grep -qFx -e "$noticed"
}

case $title in
    *.batch]*)
        [ -e @NOTICES@/@OWN_NOTICE@ ] || { is_current && ! has_outlived_the_slice; } || exit 0
        requeue_job "$job" incomplete
        ;;
    *)
        # If notice.sh is going to requeue the job, this holds the step's end back until then.
        # Otherwise the batch script would see the step end, and might finish first.
        while [ "${kind-}" = requeue ] && is_current && is_running "$job"; do sleep 1; done
        ;;
esac
