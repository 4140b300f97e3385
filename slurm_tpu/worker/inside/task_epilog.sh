#!/bin/sh
# As the user, after each task. Requeues a job whose batch script has ended after a preemption
# notice. Slurm has not yet heard of that end, so it never counts the job as finished.
#
# usage: task_epilog.sh PID    of its slurmstepd, whose title is "slurmstepd: [JOB.STEP]"

notices=/run/slurm-tpu-notices
[ -e $notices/own ] || [ -e $notices/relayed/job ] || exit 0

read -r title <"/proc/$1/cmdline"
case $title in *.batch]*) title=${title#*[} ;; *) exit 0 ;; esac
job=${title%%.*}

# The task's environment is here too, and may hold defaults for Slurm's commands.
slurm() {
    read -r path </run/slurm/path
    PATH=$path env -i PATH="$path" "$@"
}

# A job that its owner has cancelled is COMPLETING by now, and Slurm refuses one with --no-requeue.
# An array's own id would stand for all of its tasks, so the job goes by the name that squeue shows.
slurm squeue --all --noheader --jobs="$job" --states=running --format='%A %i' | while read -r id name; do
    [ "$id" != "$job" ] || slurm scontrol requeue incomplete "${name%+*}"
done
