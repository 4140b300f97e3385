#!/bin/sh
# As root, before a job's first task on this host: the last user's files go, and it gets its
# user's account, its image and its other slices.
set -u

kit=/opt/slurm-tpu
# What task_prolog.sh needs to know of the job's other hosts.
job=/run/slurm/job slices=/run/slurm/slices
read -r PATH </run/slurm/path
export PATH
# shellcheck source=slurm_tpu/worker/inside/accounts.sh
. $kit/accounts.sh

# field KEY LINE: sets $value from a line of `scontrol --oneliner`.
field() {
    value=" $2"
    value=${value#*" $1="}
    value=${value%% *}
}

# HOSTLIST:SEGMENT for each of the job's components, in order. One with no segment has 0.
components() {
    scontrol --oneliner show job "${SLURM_HET_JOB_ID:-$SLURM_JOB_ID}" | while read -r line; do
        field JobId "$line" # an array's own id brings all of its tasks
        [ -n "${SLURM_HET_JOB_ID-}" ] || [ "$value" = "$SLURM_JOB_ID" ] || continue
        field SegmentSize "$line"
        case $value in '' | *[!0-9]*) segment=0 ;; *) segment=$value ;; esac
        field NodeList "$line"
        printf '%s:%s\n' "$value" "$segment"
    done
}

# first_hosts NODES SEGMENT: "NAME ADDRESS" for the first host of each slice in a component, then
# "own" if that slice is ours. A component with no segment is one slice.
first_hosts() {
    printf '%s\n' "$1" | {
        index=0
        while read -r line; do
            field Gres "$line"
            case ,$value in *,tpu:*) ;; *) return ;; esac
            field NodeName "$line"
            name=$value
            field NodeAddr "$line"
            [ $index -gt 0 ] || printf '%s %s' "$name" "$value"
            [ "$name" != "$SLURMD_NODENAME" ] || printf ' own'
            index=$((index + 1))
            [ $index -ne "$2" ] || { index=0 && echo; }
        done
        [ $index -eq 0 ] || echo
    }
}

# With PrologFlags=Alloc this may run while another component is still booting.
booted_nodes() {
    while nodes=$(scontrol --oneliner show node "$1"); do
        case $nodes in
            *POWERING_UP* | *State=ALLOCATED*POWERED_DOWN* | *State=MIXED*POWERED_DOWN*) sleep 2 ;;
            *) printf '%s\n' "$nodes" && break ;;
        esac
    done
}

# Replaces the last job's names. The slice's own are in the file from the start.
publish_names() {
    kept=$(while IFS= read -r line; do
        [ "${line%' # job'}" != "$line" ] || printf '%s\n' "$line"
    done </etc/hosts)
    added=$(printf '%s\n' "$1" | while read -r line; do
        field NodeAddr "$line"
        case $value in '' | *[!0-9.]*) continue ;; esac
        address=$value
        field NodeName "$line"
        printf '%s %s # job\n' "$address" "$value"
    done)
    printf '%s\n%s\n' "$kept" "$added" >/etc/hosts
}

learn_other_slices() {
    all='' leaders=''
    set -f
    for component in $(components); do
        nodes=$(booted_nodes "${component%:*}")
        all="$all$nodes
"
        field NodeName "$nodes"
        leaders="$leaders $value"
        first_hosts "$nodes" "${component##*:}" >>$slices
    done
    [ -n "$all" ] || return 1
    publish_names "$all"
    [ -z "${SLURM_HET_JOB_ID-}" ] || echo "heterogeneous $leaders" >$job
    # Slurm may still start a task of a job that has just been requeued.
    printf '%s' "$all" | $kit/one_zone.sh || echo refused >$job
}

# check_working_folder JOB: Slurm fails a task that has an image but no working folder, before any
# hook of ours runs. This only says so, as the site's own Prolog may yet make the folder.
check_working_folder() {
    wanted=${SLURM_JOB_WORK_DIR:-/}
    [ -d "$wanted" ] || setpriv --reuid="$SLURM_JOB_UID" test -d "$wanted" ||
        $kit/image_comment.sh comment "$1" "slurm-tpu: image warning: $SLURMD_NODENAME has no \
folder $wanted, and a job in its own image needs its working folder; choose another with -D"
}

# The job's record is what the submit guard has allowed. Its environment is the user's to write.
# An empty folder says that the job has no image, and none that Slurm did not answer.
request_image() {
    folder=/run/slurm-tpu-jobs/$SLURM_JOB_ID
    rm -rf "$folder"
    rows=$(squeue --all --noheader --jobs="${SLURM_HET_JOB_ID:-$SLURM_JOB_ID}" \
        --Format='JobID: ,JobArrayID: ,Container:')
    printf '%s\n' "$rows" | while read -r id name image _; do
        [ "$id" = "$SLURM_JOB_ID" ] || continue
        mkdir "$folder"
        case $image in '' | '(null)' | N/A) continue ;; esac
        [ -z "${SLURM_HET_JOB_ID-}" ] || printf '%s\n' "$rows" | tr ' ' '\n' >"$folder/components"
        printf '%s\n' "$image" >"$folder/image"
        check_working_folder "$name"
        printf '%s %s\n' "$name" "$image" >"$folder/unsent"
        mv "$folder/unsent" "$folder/request"
    done
}

# Sets $trouble and fails unless the agent has removed the files of this host's earlier users.
clean_up_after_others() {
    set -- /run/slurm-tpu-users/*
    [ $# -gt 1 ] || return 0
    answer=/run/slurm-tpu/cleanup.$$ patience=1200 # twentieths of a second
    rm -f $answer
    exec 3<>/run/slurm-tpu/cleanup.fifo # this way it waits for no reader, and keeps the request
    echo "$SLURM_JOB_UID $$" >&3
    until [ -s $answer ]; do
        trouble="the agent did not finish in a minute"
        [ $((patience -= 1)) -gt 0 ] || return 1
        sleep 0.05
    done
    exec 3>&- # later commands run as the job's user
    read -r trouble <$answer
    rm -f $answer
    [ "$trouble" = "done" ]
}

# Slurm holds a batch job whose Prolog fails, unless it has been requeued already. An array's own id
# would stand for all of its tasks, so the job goes by the name that squeue shows.
requeue_job() {
    squeue --all --noheader --jobs="$SLURM_JOB_ID" --states=running,configuring \
        --Format='JobID: ,JobArrayID:' |
        while read -r id name; do
            [ "$id" != "$SLURM_JOB_ID" ] || scontrol requeue "${SLURM_HET_JOB_ID:-$name}"
        done
}

umask 022
: >/run/slurm-tpu/started
trouble="the job's user cannot be recorded"
if ! { echo >"/run/slurm-tpu-users/$SLURM_JOB_UID" && clean_up_after_others; }; then
    # Slurm fails only the step that ran the Prolog, so task_prolog.sh refuses the others.
    trouble="$SLURMD_NODENAME cannot remove its last user's files: $trouble"
    printf '%s\n' "$trouble" >/run/slurm/unclean
    printf 'slurm-tpu: before job %s, %s\n' "$SLURM_JOB_ID" "$trouble" >/proc/1/fd/2
    requeue_job
    exit 1
fi
[ ! -e /run/slurm/unclean ] || rm -f /run/slurm/unclean
: >$job
: >$slices
rm -rf /run/slurm-tpu-notices/relayed/job # it was about another slice of the last job
add_account "$SLURM_JOB_USER" "$SLURM_JOB_UID" "${SLURM_JOB_GID:-$SLURM_JOB_UID}" \
    "/home/$SLURM_JOB_USER"

$kit/earlier_output.sh save
[ ! -d /run/slurm/tools ] || request_image

read -r own <$kit/slice
if [ -n "${SLURM_HET_JOB_ID-}" ] || [ "${SLURM_JOB_NODELIST:-${SLURM_NODELIST-}}" != "$own" ] ||
    [ -s $kit/unresolved ]; then
    # Failing would drain a healthy slice, and many jobs never look a name up.
    learn_other_slices || echo unknown >$job
fi
