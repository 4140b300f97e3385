#!/bin/sh
# Runs as the user, before each task. Slurm applies the `export`, `unset` and `print` lines.
#
# A batch script passes our values on to its steps on other hosts, where they would look like the
# user's own. So SLURM_TPU_DEFAULTS records them, and a value that is unchanged counts as unset.
#
# Our own variables start with an underscore, as the task's whole environment is here too.
#
# usage: task_prolog.sh PID    of the task

_given='|' _is_set='' _current='' _image_path=''

# set_by_user NAME: succeeds if the user has set the variable.
set_by_user() {
    eval "_is_set=\${$1+yes} _current=\${$1-}"
    case ${SLURM_TPU_DEFAULTS-} in *"|$1=$_current|"*) return 1 ;; esac
    [ -n "$_is_set" ]
}

# default NAME VALUE: exports the variable, unless the user has set it.
default() {
    set_by_user "$1" && return
    printf 'export %s=%s\n' "$1" "$2"
    _given="$_given$1=$2|"
}

# joined PATH PATH: prints the first, and then the folders that only the second has.
joined() {
    _joined=$1 _rest=$2:
    while [ -n "$_rest" ]; do
        _folder=${_rest%%:*} _rest=${_rest#*:}
        case :$_joined: in *":$_folder:"*) ;; *) _joined=${_joined:+$_joined:}$_folder ;; esac
    done
    printf '%s' "$_joined"
}

# Puts the PATH of the job's image before the user's, unless the user's was made in the same image.
# Slurm would look the command up in this container, so run_in_image.sh gets the PATH separately.
export_for_own_image() {
    read -r _image <"$_job/image"
    _path=$(joined "/run/slurm-tpu-worker/commands:${_image_path:-/usr/local/bin:/usr/bin:/bin}" "$PATH")
    case ${SLURM_TPU_IMAGE-}:$PATH in
        "$_image":*/run/slurm-tpu-worker/commands*) _path=$(joined "$PATH" "$_path") ;;
    esac
    printf 'export %s\n' "SLURM_TPU_IMAGE=$_image" "SLURM_TPU_IMAGE_JOB=$_job" \
        "SLURM_TPU_IMAGE_PATH=$_path" PATH=/./usr/bin:/./bin
}

step_hosts() {
    read -r _path <@PATH_FILE@
    PATH=$_path scontrol show hostnames "$SLURM_STEP_NODELIST"
}

# multislice_defaults [HOST...]: exports MEGASCALE_* for the job's slices, or only for the slices
# whose first host is listed.
multislice_defaults() {
    _slices=0 _this='' _coordinator=''
    while read -r _first _address _own; do
        case " ${*:-$_first} " in *" $_first "*) ;; *) continue ;; esac
        [ -z "$_own" ] || _this=$_slices
        _coordinator=${_coordinator:-$_address} _slices=$((_slices + 1))
    done </run/slurm/slices
    [ $_slices -gt 1 ] && [ -n "$_this" ] || return 0
    default MEGASCALE_NUM_SLICES "$_slices"
    default MEGASCALE_SLICE_ID "$_this"
    default MEGASCALE_COORDINATOR_ADDRESS "$_coordinator"
    default MEGASCALE_PORT 8081
}

# Exports the address of rank 0, which is in the step's first component. JAX would use the first
# name in the step's node list.
jax_coordinator_default() {
    _nodes=$(step_hosts)
    _port=${JAX_COORDINATOR_PORT:-$((61440 + SLURM_JOB_ID % 4096))}
    for _leader in $_leaders; do
        for _node in $_nodes; do
            [ "$_node" = "$_leader" ] && default JAX_COORDINATOR_ADDRESS "$_node:$_port" && return
        done
    done
}

# Keeps the container's limit, because the submitting host's is seldom enough for a TPU. A limit
# that the user asked for with --propagate, which Slurm marks with a U, is passed on.
keep_container_limit() {
    case $2 in U*) ;; *) echo "unset SLURM_RLIMIT_$1" ;; esac
}

# Slurm leaves SLURM_SCRIPT_CONTEXT set, so a task that runs /bin/true comes here too.
_step=${SLURM_JOB_ID-}.${SLURM_STEP_ID-}
[ "${SLURM_TPU_STEP-}" != "$_step" ] || exit 0
echo "export SLURM_TPU_STEP=$_step"

@KIT@/earlier_output.sh restore "$1"

if read -r _trouble 2>/dev/null </run/slurm/unclean; then
    printf 'print @PREFIX@ %s\n' "$_trouble"
    exit 1
fi
if ! _job=$(@KIT@/task_image.sh "$1"); then
    printf 'print @PREFIX@ %s\n' "$_job"
    exit 1
fi

# Where a job was submitted, slurm.conf may be somewhere else.
[ -r "${SLURM_CONF-}" ] || export SLURM_CONF=@SLURM_CONF@
printf 'export SLURM_CONF=%s\n' "$SLURM_CONF"

for _name in MEGASCALE_NUM_SLICES MEGASCALE_SLICE_ID MEGASCALE_COORDINATOR_ADDRESS MEGASCALE_PORT \
    JAX_COORDINATOR_ADDRESS; do
    set_by_user $_name || [ -z "$_is_set" ] || echo "unset $_name"
done
while IFS= read -r _line; do
    case $_line in
        PATH=*) _image_path=${_line#*=} ;;
        *) default "${_line%%=*}" "${_line#*=}" ;;
    esac
done <"${_job:-@KIT@}/defaults"
if [ -n "$_job" ]; then
    export_for_own_image
else
    [ -z "${SLURM_CONTAINER-}" ] || echo 'unset SLURM_CONTAINER' # inherited from another job
    # The user's PATH was made on another machine, so the image's folders go after it.
    printf 'export PATH=%s\n' "$(joined "$PATH" "${_image_path:-$PATH}")"
fi

_kind=
read -r _kind _leaders 2>/dev/null </run/slurm/job
if [ "$_kind" = refused ]; then
    echo "print @PREFIX@ not started, as a job's slices must share a zone; submit it again"
    exit 1
elif [ "$_kind" = heterogeneous ]; then
    multislice_defaults
    [ -z "${SLURM_STEP_NODELIST-}" ] || jax_coordinator_default
elif [ "$_kind" = unknown ] && [ "${SLURM_PROCID-}" = 0 ]; then
    echo "print @PREFIX@ other slices cannot be found: scontrol failed or is not in the image"
elif [ -s /run/slurm/slices ]; then
    # shellcheck disable=SC2046 # a word for each host. A step waits only for its own slices.
    multislice_defaults $([ -z "${SLURM_STEP_NODELIST-}" ] || step_hosts)
fi
printf 'export SLURM_TPU_DEFAULTS=%s\n' "$_given"

keep_container_limit MEMLOCK "${SLURM_RLIMIT_MEMLOCK-}"
keep_container_limit NOFILE "${SLURM_RLIMIT_NOFILE-}"
