#!/bin/sh
# Runs as root, before a job's first task on this host. Has the last user's files removed, adds the
# job's user, claims its chip, requests the job's image, and finds the job's other slices.
set -u

kit=@KIT@
# These files tell task_prolog.sh about the job's other hosts.
job=/run/slurm/job slices=/run/slurm/slices
read -r PATH <@PATH_FILE@
export PATH
# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. $kit/jobs.sh
# shellcheck source=slurm_tpu/worker/inside/nodes.sh
. $kit/nodes.sh
# shellcheck source=slurm_tpu/worker/inside/sharing.sh
. $kit/sharing.sh

# component_fields FIELDS: prints "JOB" and those fields for each of the job's components, in order.
component_fields() {
    [ -n "${SLURM_HET_JOB_ID-}" ] || {
        row=$(job_fields "$SLURM_JOB_ID" "$1") && [ -n "$row" ] && echo "$SLURM_JOB_ID $row"
        return
    }
    squeue --all --noheader --jobs="$SLURM_HET_JOB_ID" --sort=i --Format="JobID: ,$1"
}

# Prints HOSTLIST:SEGMENT for each of the job's components. SEGMENT is 0 if there is none.
components() {
    case $(squeue --version) in
        *\ 2[0-4].*) fields=NodeList: ;; # which has no such field, and none of our blocks
        *) fields='NodeList: ,SegmentSize:' ;;
    esac
    component_fields "$fields" | while read -r _ hostlist segment; do
        case $segment in '' | *[!0-9]*) segment=0 ;; esac
        printf '%s:%s\n' "$hostlist" "$segment"
    done
}

# first_hosts NODES SEGMENT: prints "NAME ADDRESS" for the first host of each slice in a component,
# then "own" if this host is in that slice. A component with no segment is one slice.
first_hosts() {
    printf '%s\n' "$1" | {
        index=0
        while read -r name address _ zone; do
            [ -n "$zone" ] || return
            [ $index -gt 0 ] || printf '%s %s' "$name" "$address"
            [ "$name" != "$SLURMD_NODENAME" ] || printf ' own'
            index=$((index + 1))
            [ $index -ne "$2" ] || { index=0 && echo; }
        done
        [ $index -eq 0 ] || echo
    }
}

# booted_nodes HOSTLIST: waits until the nodes have booted, and then does as describe_nodes.
# Under PrologFlags=Alloc, this Prolog may run while another component is still booting.
booted_nodes() {
    while nodes=$(describe_nodes "$1"); do
        printf '%s\n' "$nodes" | while read -r _ _ state _; do
            case $state in @BOOTING_PATTERN@) exit 1 ;; esac
        done && printf '%s\n' "$nodes" && return
        sleep 2
    done
    return 1
}

# publish_names NODES: puts the job's nodes into /etc/hosts, in place of the last job's.
publish_names() {
    kept=$(while IFS= read -r line; do
        [ "${line%' # job'}" != "$line" ] || printf '%s\n' "$line"
    done </etc/hosts)
    added=$(printf '%s\n' "$1" | while read -r name address _; do
        case $address in '' | *[!0-9.]*) continue ;; esac
        printf '%s %s # job\n' "$address" "$name"
    done)
    # A job that shares the host may be reading the file.
    [ "$kept
$added" = "$(cat /etc/hosts)" ] || printf '%s\n%s\n' "$kept" "$added" >/etc/hosts
}

learn_other_slices() {
    all='' leaders=''
    set -f
    for component in $(components); do
        nodes=$(booted_nodes "${component%:*}") || { : >$slices && return 1; }
        all="$all$nodes
"
        leaders="$leaders ${nodes%% *}"
        first_hosts "$nodes" "${component##*:}" >>$slices
    done
    [ -n "$all" ] || return 1
    publish_names "$all"
    [ -z "${SLURM_HET_JOB_ID-}" ] || echo "heterogeneous $leaders" >$job
    # Slurm may still start a task of a job that has just been requeued.
    printf '%s' "$all" | $kit/one_zone.sh || echo refused >$job
}

# check_working_folder JOB: Slurm fails a task that has an image but no working folder, before any
# hook of ours runs. This only warns the job, because the site's Prolog may still make the folder.
check_working_folder() {
    wanted=${SLURM_JOB_WORK_DIR:-/}
    [ -d "$wanted" ] || setpriv --reuid="$SLURM_JOB_UID" test -d "$wanted" ||
        $kit/image_comment.sh comment "$1" "@IMAGE_WARNING@ $SLURMD_NODENAME has no \
folder $wanted, and a job in its own image needs its working folder; choose another with -D"
}

# Asks the agent for the job's image. The name comes from the job's record, which the submit guard
# has checked, and never from the job's environment, which the user controls. The job's folder is
# empty if the job has no image, and missing if Slurm did not answer.
request_image() {
    folder=@JOBS@/$SLURM_JOB_ID
    rm -rf "$folder"
    job_text "$SLURM_JOB_ID" Container "${SLURM_HET_JOB_ID-}" || return
    case $text in '' | '(null)' | N/A) mkdir "$folder" && return ;; esac
    image=$text
    rows=$(component_fields JobArrayID:) || return
    mkdir "$folder"
    printf '%s\n' "$rows" | while read -r id name; do
        if [ -n "${SLURM_HET_JOB_ID-}" ] && job_text "$id" Container "$SLURM_HET_JOB_ID"; then
            printf '%s\n' "$text" >>"$folder/components"
        fi
        [ "$id" = "$SLURM_JOB_ID" ] || continue
        printf '%s\n' "$image" >"$folder/image"
        check_working_folder "$name"
        printf '%s %s\n' "$name" "$image" >"$folder/unsent"
        mv "$folder/unsent" "$folder/request"
    done
}

# Asks the agent to remove the files of this host's earlier users. On failure, sets $trouble.
clean_up_after_others() {
    set -- @USERS@/*
    [ $# -gt 1 ] || return 0
    answer="@PRIVATE@/@CLEANUP_ANSWER($$)@" patience=1200 # twentieths of a second
    rm -f "$answer"
    exec 3<>@PRIVATE@/@CLEANUP_FIFO@ # read-write, so that it needs no reader and keeps the request
    echo "$SLURM_JOB_UID $$" >&3
    until [ -s "$answer" ]; do
        trouble="the agent did not finish in a minute"
        [ $((patience -= 1)) -gt 0 ] || return 1
        sleep 0.05
    done
    exec 3>&- # later commands run as the job's user
    read -r trouble <"$answer"
    rm -f "$answer"
    [ "$trouble" = "@CLEANED@" ]
}

umask 022
lock_shared_host
: >@PRIVATE@/@STARTED@
trouble="the job's user cannot be recorded"
if ! { echo >"@USERS@/$SLURM_JOB_UID" && clean_up_after_others; }; then
    # Slurm fails only the step that ran the Prolog, so task_prolog.sh refuses the others.
    trouble="$SLURMD_NODENAME cannot remove its last user's files: $trouble"
    printf '%s\n' "$trouble" >/run/slurm/unclean
    printf '@PREFIX@ before job %s, %s\n' "$SLURM_JOB_ID" "$trouble" >/proc/1/fd/2
    # Slurm holds a batch job whose Prolog fails, unless the job has been requeued already.
    requeue_job "$SLURM_JOB_ID"
    exit 1
fi
[ ! -e /run/slurm/unclean ] || rm -f /run/slurm/unclean
echo "${SLURM_JOB_RESTART_COUNT:-0}" >"@JOB_RECORD@$SLURM_JOB_ID"
: >$job
: >$slices
rm -rf @NOTICES@/@RELAYED_NOTICE@ # it was for the last job
! is_shared_host || $kit/claim.sh || requeue_job "$SLURM_JOB_ID"
$kit/site_account.sh expect 9>&-

[ ! -d /run/slurm/tools ] || request_image

read -r own <$kit/slice
if [ -n "${SLURM_HET_JOB_ID-}" ] || [ "${SLURM_JOB_NODELIST:-${SLURM_NODELIST-}}" != "$own" ] ||
    [ -s $kit/unresolved ]; then
    # A failure is only recorded: it would drain a healthy slice, and many jobs need no names.
    learn_other_slices || echo unknown >$job
fi
exec 9>&-
$kit/earlier_output.sh save || :
