#!/bin/sh
# Runs as root, from prolog.sh. Holds a job back while its TPU nodes are not all in one zone, and
# fails if the job must not start. The controller writes each node's zone into its Extra field.
#
# This host drains itself to tell the controller, which requeues the job and prepares its next try.
# A job that cannot be requeued fails at once.
#
# usage: one_zone.sh <NODES    the lines of describe_nodes for the job's nodes
set -u

kit=@KIT@
# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. $kit/jobs.sh
# shellcheck source=slurm_tpu/worker/inside/nodes.sh
. $kit/nodes.sh
job=${SLURM_HET_JOB_ID:-$SLURM_JOB_ID}
patience=20 # checks, two seconds apart, which is time for two of the reconciler's passes

# Prints "NAME ZONE" for each TPU node.
zones() {
    while read -r name _ _ zone; do
        [ -z "$zone" ] || printf '%s %s\n' "$name" "$zone"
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

# Drains this host, unless it is out of service already, as a drain would replace its Reason.
tell_the_controller() {
    case $(describe_nodes "$SLURMD_NODENAME") in '' | *DRAIN* | *DOWN* | *FAIL*) return ;; esac
    scontrol update nodename="$SLURMD_NODENAME" state=drain \
        reason="@AWAITING_ZONE($job)@"
}

found=$(zones)
verdict=$(compare "$found")
names=$(printf '%s\n' "$found" | while read -r name _; do printf '%s,' "$name"; done)
name=$SLURM_JOB_ID may_requeue=yes
while [ "$verdict" != same ]; do
    tell_the_controller
    if described=$(job_fields "$SLURM_JOB_ID" 'JobArrayID: ,State: ,BatchFlag: ,Requeue:' \
        --states=all); then
        name=${described%% *}
        case $described in *' RUNNING '* | *' CONFIGURING '* | *' SUSPENDED '*) ;; *) exit 1 ;; esac
        case "$described " in *' 0 '*) may_requeue='' ;; esac
    fi
    [ -n "$may_requeue" ] || [ "$verdict" = unknown ] || exit 1
    if [ $patience -eq 0 ]; then
        # No controller has acted. This host's drain keeps the job's next try on other slices.
        $kit/image_comment.sh comment "$name" "@PREFIX@ its slices must share a zone"
        requeue_job "$SLURM_JOB_ID"
        exit 1
    fi
    sleep 2
    patience=$((patience - 1))
    nodes=$(describe_nodes "${names%,}") || continue
    verdict=$(compare "$(printf '%s\n' "$nodes" | zones)")
done
