#!/bin/sh
# Runs as the user, in a batch script's TaskProlog. A job that another has submitted may have that
# job's kind of memory beside its own, and srun refuses two kinds. This prints a line to unset each
# that is not the job's own.
#
# usage: own_memory.sh JOB PID    PID has the task's environment

read -r PATH <@PATH_FILE@
export PATH
# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. @KIT@/jobs.sh

kinds=$(tr '\n\0' ' \n' <"/proc/$2/environ" | grep -aE '^SLURM_MEM_PER_(CPU|GPU|NODE)=')
# squeue gives the amount but not its kind. Of two equal amounts, Slurm has added the later.
amount=$(job_fields "$1" MinMemory: --noconvert)
own=$(printf '%s\n' "$kinds" | grep -a "${amount:+=${amount%M}\$}" | tail -n 1)
printf '%s\n' "$kinds" | while IFS= read -r kind; do
    [ "$kind" = "$own" ] || echo "unset ${kind%%=*}"
done
