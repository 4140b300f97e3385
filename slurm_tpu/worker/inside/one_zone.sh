#!/bin/sh
# As root, from prolog.sh: holds a job back while its TPU nodes are not all in one zone. Fails if
# the job must not start. The controller writes each node's zone into its Extra field.
#
# The drain tells the controller, which requeues the job and clears the way for its next try. A job
# that cannot be requeued has nothing to wait for.
#
# usage: one_zone.sh <NODES    the lines of `scontrol --oneliner show node` for all of the job's
set -u

job=${SLURM_HET_JOB_ID:-$SLURM_JOB_ID}
patience=20 # looks, two seconds apart: time for two of the reconciler's passes

# Prints "NAME ZONE" for each TPU node.
zones() {
    while read -r line; do
        case $line in NodeName=*' Gres=tpu:'* | NodeName=*' Gres='*,tpu:*) ;; *) continue ;; esac
        name=${line#NodeName=} zone=${line##*' Extra={"zone":"'}
        [ "$zone" != "$line" ] || zone=unknown
        printf '%s %s\n' "${name%% *}" "${zone%%\"*}"
    done
}

# compare ZONES: prints "different", "unknown" if some node has no zone yet, or "same".
compare() {
    printf '%s\n' "$1" | {
        count=0 first='' answer=same
        while read -r _ zone; do
            count=$((count + 1))
            [ "$zone" != unknown ] || { answer=unknown && continue; }
            [ "$zone" = "${first:=$zone}" ] || { echo different && return; }
        done
        [ $count -gt 1 ] && echo $answer || echo same
    }
}

# A drain would replace the Reason of a host that is out of service already.
tell_the_controller() {
    state=$(scontrol --oneliner show node "$SLURMD_NODENAME") && state=${state#*" State="}
    case ${state%% *} in '' | *DRAIN* | *DOWN* | *FAIL*) return ;; esac
    scontrol update nodename="$SLURMD_NODENAME" state=drain \
        reason="slurm-tpu: job $job waits for its slices to be in one zone"
}

# Prints "NAME STATE BATCH REQUEUE". An array's own id would stand for all of its tasks.
describe_job() {
    rows=$(squeue --all --noheader --states=all --jobs="$job" \
        --Format='JobID: ,JobArrayID: ,State: ,BatchFlag: ,Requeue:') || return
    printf '%s\n' "$rows" | while read -r id rest; do
        [ "$id" != "$SLURM_JOB_ID" ] || printf '%s\n' "$rest"
    done
}

found=$(zones)
verdict=$(compare "$found")
names=$(printf '%s\n' "$found" | while read -r name _; do printf '%s,' "$name"; done)
name=$SLURM_JOB_ID may_requeue=yes
while [ "$verdict" != same ]; do
    tell_the_controller
    if described=$(describe_job); then
        name=${described%% *}
        case $described in *' RUNNING '* | *' CONFIGURING '* | *' SUSPENDED '*) ;; *) exit 1 ;; esac
        case "$described " in *' 0 '*) may_requeue='' ;; esac
    fi
    [ -n "$may_requeue" ] || [ "$verdict" = unknown ] || exit 1
    if [ $patience -eq 0 ]; then
        # No controller has come. This host's drain keeps the job's next try on other slices.
        /opt/slurm-tpu/image_comment.sh comment "$name" "slurm-tpu: its slices must share a zone"
        [ -z "$may_requeue" ] || scontrol requeue "${SLURM_HET_JOB_ID:-$name}"
        exit 1
    fi
    sleep 2
    patience=$((patience - 1))
    nodes=$(scontrol --oneliner show node "${names%,}") || continue
    verdict=$(compare "$(printf '%s\n' "$nodes" | zones)")
done
