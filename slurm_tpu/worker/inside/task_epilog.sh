#!/bin/sh
# Runs as the user, after each task. Requeues a job whose batch script has ended after a preemption
# notice. Slurm has not yet heard of that end, so it never counts the job as finished.
#
# usage: task_epilog.sh PID    of its slurmstepd, whose title is "slurmstepd: [JOB.STEP]"

relayed=@NOTICES@/@RELAYED_NOTICE@
[ -e @NOTICES@/@OWN_NOTICE@ ] || [ -e $relayed ] || exit 0

read -r PATH <@PATH_FILE@
export PATH
# The task's environment is here too, and it may hold defaults for Slurm's commands.
[ "${2-}" = clean ] || exec env -i "$0" "$1" clean
# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. @KIT@/jobs.sh

read -r title <"/proc/$1/cmdline"
title=${title#*[}
job=${title%%.*}

# If notice.sh is going to requeue the job, holds the step's end back until then. Otherwise the
# batch script would see the step end, and might finish first.
await_requeue() {
    read -r word 2>/dev/null <$relayed && [ "$word" = requeue ] || return 0
    patience=30 # seconds
    while [ $((patience -= 1)) -gt 0 ] && is_running "$job"; do sleep 1; done
}

case $title in
    *.batch]*) requeue_job "$job" incomplete ;;
    *) await_requeue ;;
esac
