#!/bin/sh
# As root, on a slice's first host, once Google has given notice of its preemption. Passes that on
# to every host of the running job, on its other slices too, and keeps further jobs away.
set -u

kit=/opt/slurm-tpu
notices=/run/slurm-tpu-notices
read -r own <$kit/slice
read -r PATH </run/slurm/path
export PATH

# script_is_elsewhere HET_JOB: whether the job may be requeued, but has its batch script on a node
# of the site's, where task_epilog.sh cannot do that.
script_is_elsewhere() {
    case $1 in [1-9]*) ;; *) return 1 ;; esac
    host=$(squeue --all --noheader --jobs="$1" \
        --Format='HetJobOffset: ,BatchFlag: ,Requeue: ,BatchHost:' |
        while read -r offset is_batch may_requeue host; do
            [ "$offset$is_batch$may_requeue" != 011 ] || echo "$host"
        done)
    [ -n "$host" ] && node=$(scontrol --oneliner show node "$host") || return 1
    features=${node#* AvailableFeatures=}
    case ,${features%% *}, in *,tpu,*) return 1 ;; esac
}

# running_jobs FIELDS
running_jobs() {
    SLURM_TIME_FORMAT=%s squeue --all --noheader --nodelist="$own" --states=running --Format="$1"
}

# relay FILE JOB HET_JOB UID GID: Slurm lets only a job's owner send it a file. A component on other
# nodes than ours refuses it, so each is sent to by itself.
relay() {
    file=$1 && shift
    case $2 in
        [1-9]*) parts=$(squeue --all --noheader --jobs="$2" --format=%i) ;;
        *) parts=$1 ;;
    esac
    for part in $parts; do
        setpriv --reuid="$3" --regid="$4" --clear-groups \
            sbcast --force --jobid="$part" "$file" $notices/relayed/job &
    done
    wait
    scontrol notify "$1" "slurm-tpu: Google has given notice that it will preempt $own"
}

# Once the job is requeued, Slurm has no trace of this run, which the controller may not have seen.
describe_run() {
    running_jobs 'JobID: ,StartTime: ,UserName: ,Account:' | {
        read -r job start user account || return 0
        printf ' (job=%s start=%s user=%s account=%s)' "$job" "$start" "$user" "${account#(null)}"
    }
}

# A drain would replace the Reason of a host that is out of service already, or powering down.
drain() {
    run=$(describe_run)
    hosts=$(scontrol --oneliner show node "$own" | while read -r name rest; do
        state=${rest#*" State="}
        case ${state%% *} in *DRAIN* | *DOWN* | *FAIL*) ;; *) printf '%s,' "${name#*=}" ;; esac
    done)
    [ -z "$hosts" ] || scontrol update nodename="${hosts%,}" state=drain \
        reason="slurm-tpu: preempting: Google has given notice$run"
}

# requeue_in_time HET_JOB: as late as is safe, so that its tasks can save their work.
requeue_in_time() {
    sleep "$SLURM_TPU_TIME_TO_SAVE"
    running_jobs HetJobID | while read -r het_job; do
        [ "$het_job" != "$1" ] || { scontrol requeue incomplete "$1" && break; }
    done
}

drain
running_jobs JobID,HetJobID,UserID,GroupID | while read -r job het_job uid gid; do
    if script_is_elsewhere "$het_job"; then
        echo requeue >$notices/requeue
        relay $notices/requeue "$job" "$het_job" "$uid" "$gid"
        requeue_in_time "$het_job"
    else
        relay $notices/own "$job" "$het_job" "$uid" "$gid"
    fi
done
