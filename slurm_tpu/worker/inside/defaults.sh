# shellcheck shell=sh
# The record of the variables that we gave to a task. They pass on to its steps and to the jobs that
# it submits, where they would look like the user's own. A value that is unchanged is ours.
#
# Workflow tools unset SLURM_*, and --export=NONE keeps nothing else. So those names are recorded in
# SLURM_TPU_DEFAULTS and all others in _TPU_DEFAULTS, and each record goes where its variables go.
#
# Our own variables start with an underscore, as the task's whole environment is here too.

_slurm_record='' _other_record=''

# record NAME VALUE: adds to $_slurm_record or $_other_record.
record() {
    case $1 in
        SLURM*) _slurm_record="${_slurm_record:-|}$1=$2|" ;;
        *) _other_record="${_other_record:-|}$1=$2|" ;;
    esac
}

# look_up NAME: sets $_value, and fails if the variable is not set.
look_up() {
    eval "_value=\${$1-} && [ \"\${$1+set}\" ]"
}

# Takes the option for the port of a job's own chip out of the value that the user may have set too.
remove_port_option() {
    [ -n "${_TPU_PORT_OPTION-}" ] || return 0
    case ${LIBTPU_INIT_ARGS-} in
        "$_TPU_PORT_OPTION") unset LIBTPU_INIT_ARGS ;;
        *"$_TPU_PORT_OPTION"*)
            _before=${LIBTPU_INIT_ARGS%%"$_TPU_PORT_OPTION"*}
            LIBTPU_INIT_ARGS=${_before% }${LIBTPU_INIT_ARGS#*"$_TPU_PORT_OPTION"}
            ;;
    esac
    unset _TPU_PORT_OPTION
}

# Prints the name of each variable that still has the value that we gave it.
unchanged_defaults() (
    set -f
    IFS='|' _records=${SLURM_TPU_DEFAULTS-}${_TPU_DEFAULTS-}
    for _entry in $_records; do
        _name=${_entry%%=*}
        case $_name in '' | [0-9]* | *[!A-Za-z0-9_]*) continue ;; esac
        look_up "$_name" || continue
        # shellcheck disable=SC2154 # look_up sets it
        case $_records in *"|$_name=$_value|"*) echo "$_name" ;; esac
    done
)
