#!/bin/sh
# Replaces the prologs and epilogs that slurm.conf names, which are /bin/true or the site's scripts.
# When Slurm calls it, it runs our part and then the site's script. Any other caller skips our part.

kit=@KIT@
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
