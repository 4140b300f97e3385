# shellcheck shell=sh disable=SC2154 # commands.sh writes a script that sets $_command and the rest
# Runs srun, sbatch or salloc, without what belongs to this host or this job in the environment that
# they pass on. That can only be done here, because the site's own nodes run no hook of ours, and
# the submit guard cannot unset a variable.
set +aeux # which bash takes from the user's SHELLOPTS

# shellcheck source=slurm_tpu/worker/inside/defaults.sh
. @KIT@/defaults.sh

starts_a_step() {
    [ "$_command" = srun ] || return
    [ -z "${SLURM_JOB_ID-}" ] || return 0
    for _word; do
        case $_word in --jobid | --jobid=*) return 0 ;; esac
    done
    return 1
}

# Keeps only the options for Slurm's commands that the image or `container.env` gives.
unset_defaults() {
    remove_port_option
    for _name in $(unchanged_defaults); do
        case $_name in
            SLURM_TPU_*) unset "$_name" ;;
            SLURM_* | SBATCH_* | SALLOC_* | SRUN_*) look_up "$_name" && record "$_name" "$_value" ;;
            *) unset "$_name" ;;
        esac
    done
    unset SLURM_TPU_DEFAULTS _TPU_DEFAULTS
    [ -z "$_slurm_record" ] || export SLURM_TPU_DEFAULTS="$_slurm_record"
    [ -z "$_other_record" ] || export _TPU_DEFAULTS="$_other_record"
}

# Takes the image's folders out of the PATH, and keeps those that the job has put around them.
restore_path() {
    case ${_TPU_PATH_AFTER:+:$PATH:} in
        *":${_TPU_PATH_AFTER-}:"*)
            PATH=${PATH%%"$_TPU_PATH_AFTER"*}${_TPU_PATH_BEFORE-}${PATH#*"$_TPU_PATH_AFTER"}
            ;;
    esac
    unset _TPU_PATH_BEFORE _TPU_PATH_AFTER
}

# Prints the endings of each component's variables, in a heterogeneous job.
component_suffixes() {
    _index=0
    while [ $_index -lt "${SLURM_HET_SIZE:-0}" ]; do
        echo _HET_GROUP_$_index _PACK_GROUP_$_index
        _index=$((_index + 1))
    done 2>/dev/null
}

# Slurm adds a job's own kind of memory to the kinds that it inherits, and srun refuses two kinds.
unset_memory() {
    for _suffix in '' $(component_suffixes); do
        unset "SLURM_MEM_PER_CPU$_suffix" "SLURM_MEM_PER_NODE$_suffix"
    done
}

# Succeeds if a job's components count memory in different ways. With no amount, a step has the job's.
components_differ_in_memory() {
    _by_cpu='' _by_node=''
    for _suffix in $(component_suffixes); do
        ! look_up "SLURM_MEM_PER_CPU$_suffix" || _by_cpu=yes
        ! look_up "SLURM_MEM_PER_NODE$_suffix" || _by_node=yes
    done
    [ "$_by_cpu" ] && [ "$_by_node" ]
}

# Prints the variables that a shell drops or changes, such as exported functions. Each is on one
# line, with \001 for its newlines.
lost_variables() {
    LC_ALL=C $_grep -azE '^([^=]*[^A-Za-z0-9_=][^=]*|[0-9][^=]*|(SHELL|BASH)OPTS|PS[1-4]|IFS)=' \
        /proc/$$/environ | $_tr '\n\0' '\001\n'
}

unset_defaults
if starts_a_step "$@"; then
    if [ -n "${SLURM_HET_SIZE-}" ] && components_differ_in_memory; then unset_memory; fi
else
    unset_memory
    [ "$_command" = salloc ] || restore_path # salloc's own command runs here
    unset SLURM_STEPMGR # to which the new job's steps would go
    unset SLURM_HET_SIZE SLURM_PACK_SIZE # with which srun takes any job for a heterogeneous one
    unset SLURM_CONTAINER SRUN_CONTAINER SLURM_TPU_IMAGE # a new job does not inherit the image
fi
# shellcheck disable=SC2086 # it may be several words
set -- $_program "$@"
while IFS= read -r _entry && [ -n "$_entry" ]; do
    _entry=$(printf %s. "$_entry" | $_tr '\001' '\n')
    set -- "${_entry%.}" "$@"
done <<END
$(lost_variables)
END
exec $_env -- "$@"
