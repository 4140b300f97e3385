#!/bin/sh
# Stands where slurm.conf names its prologs and epilogs: at /bin/true, or over the site's own
# script, which it then runs. Called in any other way, it is just that script, or true.

kit=/opt/slurm-tpu
status=0

if [ -z "${SLURM_TPU_IN_HOOK-}" ]; then
    export SLURM_TPU_IN_HOOK=1 # the site's script may well call /bin/true
    case ${SLURM_SCRIPT_CONTEXT-} in
        prolog_slurmd) $kit/prolog.sh ;;
        prolog_task) $kit/task_prolog.sh $PPID ;;
        epilog_task) $kit/task_epilog.sh $PPID ;;
        epilog_slurmd) $kit/epilog.sh ;;
    esac || status=$?
fi
if [ -f "$kit/site$0" ]; then
    "$kit/site$0" "$@" || status=$?
fi
exit $status
