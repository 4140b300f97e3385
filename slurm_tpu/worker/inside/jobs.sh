# shellcheck shell=sh
# Looking up and requeueing one job. slurmctld sends only that job if squeue names exactly one.
# With any other filter, it sends its whole queue and squeue filters that.

# job_fields JOB FIELDS [OPTION...]: prints those fields of the job, or nothing if the options do
# not match it. Fails if Slurm does not answer. An array's own id also brings its other tasks.
# No field may hold a user's text.
job_fields() (
    wanted=$1 fields=$2 && shift 2
    rows=$(squeue --all --noheader --jobs="$wanted" --Format="JobID: ,$fields" "$@") || exit
    printf '%s\n' "$rows" | while read -r id rest; do
        [ "$id" != "$wanted" ] || printf '%s\n' "$rest"
    done
)

# job_text JOB FIELD [ASKED]: sets $text to a field that a user writes, which may hold anything, even
# what looks like another job's row. ASKED is the id to ask for, where that brings JOB with it.
job_text() {
    read -r mark </proc/sys/kernel/random/uuid
    format="JobID:<$mark,$2:>$mark"
    text=$(echo && squeue --all --noheader --jobs="${3:-$1}" --Format="$format") || return
    case $text in *"
$1<$mark"*) ;; *) return 1 ;; esac
    text=${text#*"
$1<$mark"}
    text=${text%%">$mark"*}
}

# is_running JOB [OPTION...]
is_running() (
    wanted=$1 && shift
    [ -n "$(job_fields "$wanted" State: --states=running "$@")" ]
)

# requeue_job JOB [incomplete]: requeues the job if it has its nodes and may be requeued. A job that
# its owner has cancelled is COMPLETING, and is left alone. scontrol would take an array's own id
# for all of its tasks, so it gets squeue's name for the job, less any component's "+OFFSET".
requeue_job() {
    job_fields "$1" 'JobArrayID: ,Requeue:' --states=running,configuring,suspended |
        while read -r name may_requeue; do
            [ "$may_requeue" != 1 ] || scontrol requeue ${2:+"$2"} "${name%+*}"
        done
}
