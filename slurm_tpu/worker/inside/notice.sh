#!/bin/sh
# As root, on a slice's first host, once Google has given notice of its preemption. Passes that on
# to every host of the running job, on its other slices too, and keeps further jobs away.
set -u

kit=/opt/slurm-tpu
notices=/run/slurm-tpu-notices
read -r own <$kit/slice
read -r PATH </run/slurm/path
export PATH

# relay JOB HET_JOB UID GID: Slurm lets only a job's owner send it a file. A component on other
# nodes than ours refuses it, so each is sent to by itself.
relay() {
    case $2 in
        [1-9]*) parts=$(squeue --all --noheader --jobs="$2" --format=%i) ;;
        *) parts=$1 ;;
    esac
    for part in $parts; do
        setpriv --reuid="$3" --regid="$4" --clear-groups \
            sbcast --force --jobid="$part" $notices/own $notices/relayed/job &
    done
    wait
    scontrol notify "$1" "slurm-tpu: Google has given notice that it will preempt $own"
}

# A drain would replace the Reason of a host that is out of service already, or powering down.
drain() {
    hosts=$(scontrol --oneliner show node "$own" | while read -r name rest; do
        state=${rest#*" State="}
        case ${state%% *} in *DRAIN* | *DOWN* | *FAIL*) ;; *) printf '%s,' "${name#*=}" ;; esac
    done)
    [ -z "$hosts" ] || scontrol update nodename="${hosts%,}" state=drain \
        reason="slurm-tpu: preempting: Google has given notice"
}

drain
squeue --all --noheader --nodelist="$own" --states=running --Format=JobID,HetJobID,UserID,GroupID |
    while read -r job het_job uid gid; do relay "$job" "$het_job" "$uid" "$gid"; done
