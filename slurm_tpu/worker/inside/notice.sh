#!/bin/sh
# Runs as root on a slice's first host, when Google has given notice of the slice's preemption.
# Drains the slice, and relays the notice to every host of the running job, on its other slices too.
set -u

kit=@KIT@
notices=@NOTICES@
read -r own <$kit/slice
read -r PATH <@PATH_FILE@
export PATH
# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. $kit/jobs.sh

# script_is_elsewhere HET_JOB: succeeds if the job may be requeued, but its batch script runs on one
# of the site's nodes, where there is no task_epilog.sh to requeue it.
script_is_elsewhere() {
    case $1 in [1-9]*) ;; *) return 1 ;; esac
    host=$(squeue --all --noheader --jobs="$1" \
        --Format='HetJobOffset: ,BatchFlag: ,Requeue: ,BatchHost:' |
        while read -r offset is_batch may_requeue host; do
            [ "$offset$is_batch$may_requeue" != 011 ] || echo "$host"
        done)
    [ -n "$host" ] && node=$(scontrol --oneliner show node "$host") || return 1
    features=${node#* AvailableFeatures=}
    case ,${features%% *}, in *,@TPU@,*) return 1 ;; esac
}

# Prints "JOB HET_JOB UID GID START USER ACCOUNT" for each job that is running on this slice.
# Slurm has no query for a node's jobs, so for a busy slice this reads the whole queue.
running_jobs() {
    if nodes=$(scontrol --oneliner show node "$own"); then
        case $nodes in *State=ALLOCATED* | *State=MIXED*) ;; *) return ;; esac
    fi
    SLURM_TIME_FORMAT=%s squeue --all --noheader --nodelist="$own" --states=running \
        --Format='JobID: ,HetJobID: ,UserID: ,GroupID: ,StartTime: ,UserName: ,Account:'
}

# relay FILE JOB HET_JOB UID GID: sends the file to the job's hosts, as the job's owner, whom alone
# Slurm allows to. Each component gets its own sbcast, because one on the site's nodes refuses it.
relay() {
    file=$1 && shift
    case $2 in
        [1-9]*) parts=$(squeue --all --noheader --jobs="$2" --format=%i) ;;
        *) parts=$1 ;;
    esac
    for part in $parts; do
        setpriv --reuid="$3" --regid="$4" --clear-groups \
            sbcast --force --jobid="$part" "$file" $notices/@RELAYED_NOTICE@ &
    done
    wait
    scontrol notify "$1" "@PREFIX@ Google has given notice that it will preempt $own"
}

# describe_run JOBS: prints the end of the Reason. A requeue erases the run from Slurm, and the
# controller may not have seen the run before then.
describe_run() {
    printf '%s\n' "$1" | {
        read -r job _ _ _ start user account
        account=${account#(null)}
        [ -z "$job" ] || printf ' %s' "@RUN_AT_NOTICE($job, $start, $user, $account)@"
    }
}

# drain JOBS: leaves out hosts that are out of service or powering down, to keep their Reason.
drain() {
    hosts=$(scontrol --oneliner show node "$own" | while read -r name rest; do
        state=${rest#*" State="}
        case ${state%% *} in *DRAIN* | *DOWN* | *FAIL*) ;; *) printf '%s,' "${name#*=}" ;; esac
    done)
    [ -z "$hosts" ] || scontrol update nodename="${hosts%,}" state=drain \
        reason="@PREEMPTION_NOTICE@$(describe_run "$1")"
}

jobs=$(running_jobs)
drain "$jobs"
# Another job may have started just before the drain.
{ [ -n "$jobs" ] && is_running "${jobs%% *}" --nodelist="$own"; } || jobs=$(running_jobs)
[ -z "$jobs" ] || printf '%s\n' "$jobs" | while read -r job het_job uid gid _; do
    if script_is_elsewhere "$het_job"; then
        echo requeue >$notices/requeue
        relay $notices/requeue "$job" "$het_job" "$uid" "$gid"
        # The requeue comes as late as is safe, so that the job's tasks can save their work.
        sleep "$SLURM_TPU_TIME_TO_SAVE"
        ! is_running "$job" --nodelist="$own" || scontrol requeue incomplete "$het_job"
    else
        relay $notices/@OWN_NOTICE@ "$job" "$het_job" "$uid" "$gid"
    fi
done
