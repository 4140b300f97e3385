#!/bin/bash
# A job that records each of its runs: job.sh SECONDS [LAUNCHER...]
# The launcher, such as srun, is tried until it works. So a job fails only if Slurm ends it.
seconds=$1
shift
[[ ${SLURM_PROCID-0} == 0 ]] || exec sleep "$seconds"

record=$HOME/runs/$SLURM_JOB_NAME.${SLURM_ARRAY_TASK_ID-0}.$EPOCHREALTIME
first=${SLURM_JOB_NODELIST_HET_GROUP_0-$SLURM_JOB_NODELIST}
echo "start $EPOCHREALTIME $first ${SLURM_JOB_NODELIST_HET_GROUP_1-}" >"$record"
while sleep 1; do echo "alive $EPOCHREALTIME"; done >>"$record" &

until "$@" sleep "$seconds"; do sleep 5; done
kill $!
echo "end $EPOCHREALTIME" >>"$record"
