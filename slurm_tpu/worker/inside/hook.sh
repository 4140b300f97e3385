#!/bin/sh
# Replaces the prologs and epilogs that slurm.conf names, which are /bin/true or the site's scripts.
# When Slurm calls it, it runs our part and then the site's script. Any other caller skips our part.
#
# Our own variables start with an underscore, as a task's whole environment may be here too.

_kit=@KIT@ _status=0

# Slurm leaves SLURM_SCRIPT_CONTEXT set in a task, whose programs may run /bin/true. Only the
# TaskProlog is a child of the task while that still has slurmstepd's title.
is_task_prolog() {
    [ "${SLURM_SCRIPT_CONTEXT-}" = prolog_task ] && [ "$PPID" = "${SLURM_TASK_PID-}" ] || return
    read -r _title <"/proc/$PPID/cmdline"
    [ "${_title#slurmstepd: }" != "$_title" ]
}

# Gives the site's TaskEpilog the login's variables. Slurm shows it none that a TaskProlog exported.
export_login() {
    while IFS= read -r _line; do
        case ${_line%%=*} in
            'export '*[!A-Za-z0-9_]*) ;;
            'export '[A-Za-z]*) export "${_line#* }" ;;
        esac
    done <<END
$($_kit/login.sh export $$)
END
    unset SLURM_TPU_LOGIN
}

if is_task_prolog; then
    $_kit/task_prolog.sh $PPID "$_kit/site$0" # which needs to know what the site's script prints
    exit
fi
if [ -z "${SLURM_TPU_IN_HOOK-}" ]; then
    export SLURM_TPU_IN_HOOK=1 # the site's script may well call /bin/true
    case ${SLURM_SCRIPT_CONTEXT-} in
        prolog_slurmd) $_kit/prolog.sh ;;
        epilog_task) $_kit/task_epilog.sh $PPID ;;
        epilog_slurmd) $_kit/epilog.sh ;;
    esac || _status=$?
fi
if [ -f "$_kit/site$0" ]; then
    [ "${SLURM_SCRIPT_CONTEXT-}${SLURM_TPU_LOGIN:+:login}" != epilog_task:login ] || export_login
    "$_kit/site$0" "$@" || _status=$?
fi
exit $_status
