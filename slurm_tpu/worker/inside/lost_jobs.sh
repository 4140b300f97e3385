#!/bin/sh
# Runs as root, as the container starts. Requeues the jobs that died with the last container, as
# they do when the VM restarts. The Prolog keeps a record of each job on the boot disk.
#
# Under ReturnToService=2, Slurm misses a lost script for up to half an hour if the host is back
# within ResumeTimeout. On any other host it only kills the job's step, so that the job fails.
set -u

# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. @KIT@/jobs.sh

# end_run JOB RESTARTS: fails if Slurm does not answer. A job on several slices may have --no-kill,
# which Slurm does not show, so such a job is left to its script unless the script was here.
end_run() {
    row=$(job_fields "$1" 'RestartCnt:|,BatchFlag:|,Requeue:|,BatchHost:|,NodeList:|,JobArrayID:' \
        --states=running,suspended) || return
    IFS='|' read -r restarts is_batch may_requeue batch_host nodes name <<END
$row
END
    [ "$restarts" = "$2" ] && [ "$is_batch" != 0 ] || return 0
    read -r slice <@KIT@/slice
    echo "@PREFIX@ job $1 has lost its processes on $SLURM_TPU_NODE"
    if [ "$may_requeue" = 1 ]; then
        if [ "$batch_host" = "$SLURM_TPU_NODE" ] || [ "$nodes" = "$slice" ]; then requeue_job "$1"; fi
    elif [ "$batch_host" = "$SLURM_TPU_NODE" ]; then
        scontrol update "job=$name" "AdminComment=@PREFIX@ $SLURM_TPU_NODE restarted under this job"
        scancel "${name%+*}"
    fi
}

# The records are taken before slurmd starts, so that none is of a job that starts later.
for record in @JOB_RECORD@*; do
    [ -e "$record" ] || continue
    read -r run <"$record"
    for _ in $(seq 60); do
        sleep 1
        [ -e @SLURM_CONF@ ] && end_run "${record#@JOB_RECORD@}" "$run" && break
    done &
    rm "$record"
done
