#!/bin/sh
# As the user, after each task. Requeues a job whose batch script has ended after a preemption
# notice. Slurm has not yet heard of that end, so it never counts the job as finished.
#
# usage: task_epilog.sh PID    of its slurmstepd, whose title is "slurmstepd: [JOB.STEP]"

notices=/run/slurm-tpu-notices
[ -e $notices/own ] || [ -e $notices/relayed/job ] || exit 0

read -r title <"/proc/$1/cmdline"
title=${title#*[}
job=${title%%.*}

# The task's environment is here too, and may hold defaults for Slurm's commands.
slurm() {
    read -r path </run/slurm/path
    PATH=$path env -i PATH="$path" "$@"
}

# "NAME MAY_REQUEUE" if the job is running: one that its owner has cancelled is COMPLETING by now.
# An array's own id would stand for all of its tasks, so the job goes by the name that squeue shows.
running_job() {
    slurm squeue --all --noheader --jobs="$job" --states=running \
        --Format='JobID: ,JobArrayID: ,Requeue:' |
        while read -r id name flag; do [ "$id" != "$job" ] || echo "${name%+*} $flag"; done
}

# Where notice.sh will requeue the job, its script must not learn before then that a step is over.
await_requeue() {
    read -r word 2>/dev/null <$notices/relayed/job && [ "$word" = requeue ] || return 0
    patience=30
    while [ $((patience -= 1)) -gt 0 ] && [ -n "$(running_job)" ]; do slurm sleep 1; done
}

case $title in
    *.batch]*)
        found=$(running_job)
        [ "${found#* }" != 1 ] || slurm scontrol requeue incomplete "${found% *}"
        ;;
    *) await_requeue ;;
esac
