#!/bin/sh
# Runs as the user, before each task, and runs the site's TaskProlog. Slurm applies the `export`,
# `unset` and `print` lines of both.
#
# Our own variables start with an underscore, as the task's whole environment is here too.
#
# usage: task_prolog.sh PID SCRIPT    the task, and the site's script, which need not exist

# shellcheck source=slurm_tpu/worker/inside/defaults.sh
. @KIT@/defaults.sh
# shellcheck source=slurm_tpu/worker/inside/sharing.sh
. @KIT@/sharing.sh

_task=$1 _sites_script=$2 _image_path='' _port_option='' _status=0
_decided=' ' # the variables that the login or the site has exported or unset
_users_path=${PATH-}
read -r _our_path <@PATH_FILE@
PATH=$_our_path
_newline='
'

refuse() {
    printf 'print @PREFIX@ %s\n' "$1"
    exit 1
}

# Runs a command without the task's environment, which may hold defaults for Slurm's commands.
clean() {
    env -i PATH="$_our_path" SLURM_CONF="${SLURM_CONF-}" "$@"
}

# apply LINES: passes a TaskProlog's lines on to Slurm, and follows them here as Slurm will.
apply() {
    [ -n "$1" ] || return 0
    printf '%s\n' "$1"
    while IFS= read -r _line; do
        _name=${_line#* }
        _name=${_name%%=*}
        _name=${_name#"${_name%%[! ]*}"}
        _name=${_name%% *}
        case $_line in 'export '*=* | 'unset '*) _decided="$_decided$_name " ;; *) continue ;; esac
        # These are not a shell's variables, or are this shell's own.
        case $_name in
            '' | [0-9_]* | *[!A-Za-z0-9_]* | IFS | OPTIND | PPID | UID | EUID) continue ;;
        esac
        case ${_line%% *}:$_name in
            export:PATH) _users_path=${_line#*=} ;;
            unset:PATH) _users_path='' ;;
            export:*) export "$_name=${_line#*=}" ;;
            unset:*) unset "$_name" ;;
        esac
    done <<END
$1
END
}

# Unsets the values that we gave to the job or the step that has started this one.
unset_inherited() {
    if [ -n "${_TPU_PORT_OPTION-}" ]; then
        remove_port_option
        printf 'unset %s\n' _TPU_PORT_OPTION LIBTPU_INIT_ARGS
        ! look_up LIBTPU_INIT_ARGS || printf 'export LIBTPU_INIT_ARGS=%s\n' "${_value%%"$_newline"*}"
    fi
    for _name in $(unchanged_defaults); do
        echo "unset $_name"
        unset "$_name"
    done
    [ -n "$_job" ] || [ -z "${SLURM_CONTAINER-}" ] || echo 'unset SLURM_CONTAINER'
    [ "$_step" = batch ] || return 0
    unset SLURM_STEP_NODELIST # a script has that of the step which submitted it
    case ${SLURM_MEM_PER_CPU+1}${SLURM_MEM_PER_GPU+1}${SLURM_MEM_PER_NODE+1} in
        11*) apply "$(clean @KIT@/own_memory.sh "$_job_id" $PPID)" ;;
    esac
}

# default NAME VALUE: exports the variable, unless the user or the site has decided on it.
default() {
    look_up "$1" && return
    case $_decided in *" $1 "*) return ;; esac
    give "$1" "$2"
}

# give NAME VALUE: exports the variable, which no later default then replaces.
give() {
    printf 'export %s=%s\n' "$1" "$2"
    record "$1" "$2"
    _decided="$_decided$1 "
    [ "$1" != LIBTPU_INIT_ARGS ] || LIBTPU_INIT_ARGS=$2
}

# Gives a job that shares the host its own chip. These are no defaults, because a value from where
# the job was submitted would take another job's chip.
export_own_chip() {
    while IFS='=' read -r _name _text; do
        give "$_name" "$_text"
        [ "$_name" != TPU_RUNTIME_METRICS_PORTS ] || _port_option=--runtime_metric_service_port=$_text
    done <"@KIT@/chips/$_chip"
    _logs=/tmp/tpu_logs/$_job_id
    [ -d "$_logs" ] || mkdir -p "$_logs"
    default TPU_LOG_DIR "$_logs"
}

export_port_option() {
    _options=$(printf %s "${LIBTPU_INIT_ARGS-}" | tr '\n' ' ')
    printf 'export %s\n' "LIBTPU_INIT_ARGS=${_options:+$_options }$_port_option" \
        "_TPU_PORT_OPTION=$_port_option"
}

# JAX runs the code that it finds in its cache, so the folder must be the user's alone.
jax_cache_default() {
    while IFS=: read -r _name _ _ _ _ _home _ && [ "$_name" != "${SLURM_JOB_USER-}" ]; do
        _home=''
    done </etc/passwd
    while read -r _shared; do
        case $_home/ in "$_shared"/*) ;; *) continue ;; esac
        _cache=$_home/.cache/slurm-tpu/jax
        # shellcheck disable=SC3067 # every sh has -O
        [ -O "$_home" ] && { [ -d "$_cache" ] || (umask 077 && mkdir -p "$_cache" 2>/dev/null); } &&
            [ -O "$_cache" ] && [ -w "$_cache" ] && default JAX_COMPILATION_CACHE_DIR "$_cache"
        return 0
    done <@KIT@/shared_folders
}

# joined PATH PATH: prints the first, and then the folders that only the second has.
joined() {
    _joined=$1 _rest=$2:
    while [ -n "$_rest" ]; do
        _folder=${_rest%%:*} _rest=${_rest#*:}
        [ -n "$_folder" ] || continue
        case :$_joined: in *":$_folder:"*) ;; *) _joined=${_joined:+$_joined:}$_folder ;; esac
    done
    printf '%s' "$_joined"
}

# export_path NAME PATH: also tells run_command.sh how to get the user's own PATH back.
export_path() {
    printf 'export %s=%s\n' "$1" "$2"
    [ "$2" = "$_users_path" ] ||
        printf 'export %s\n' "_TPU_PATH_BEFORE=$_users_path" "_TPU_PATH_AFTER=$2"
}

# Puts the PATH of the job's image before the user's, unless the user's was made in the same image.
# Slurm would look the command up in this container, so run_in_image.sh gets the PATH separately.
export_for_own_image() {
    read -r _image <"$_job/image"
    _path=/run/slurm-tpu-worker/commands:${_image_path:-/usr/local/bin:/usr/bin:/bin}
    case ${SLURM_TPU_IMAGE-}:$_users_path in
        "$_image":*/run/slurm-tpu-worker/commands*) _path=$(joined "$_users_path" "$_path") ;;
        *) _path=$(joined "$_path" "$_users_path") ;;
    esac
    export_path SLURM_TPU_IMAGE_PATH "$_path"
    printf 'export %s\n' "SLURM_TPU_IMAGE=$_image" "SLURM_TPU_IMAGE_JOB=$_job" PATH=/./usr/bin:/./bin
}

export_host_defaults() {
    while IFS= read -r _line; do
        case $_line in
            PATH=*) _image_path=${_line#*=} ;;
            *) default "${_line%%=*}" "${_line#*=}" ;;
        esac
    done <"${_job:-@KIT@}/defaults"
    _users_path=${_users_path%%"$_newline"*} # Slurm would take another line for a command
    if [ -n "$_job" ]; then
        export_for_own_image
    else
        # The user's PATH was made on another machine, so the image's folders go after it.
        export_path PATH "$(joined "$_users_path" "$_image_path")"
    fi
}

step_hosts() {
    [ -z "${SLURM_STEP_NODELIST-}" ] || clean scontrol show hostnames "$SLURM_STEP_NODELIST"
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

export_job_defaults() {
    if [ "$_kind" = heterogeneous ]; then
        multislice_defaults
        jax_coordinator_default
    elif [ "$_kind" = unknown ] && [ "${SLURM_PROCID-}" = 0 ]; then
        echo "print @PREFIX@ other slices cannot be found: Slurm's commands failed or are missing"
    elif [ -s /run/slurm/slices ]; then
        # shellcheck disable=SC2046 # a word for each host. A step waits only for its own slices.
        multislice_defaults $(step_hosts)
    fi
}

# Keeps the container's limit, because the submitting host's is seldom enough for a TPU. A limit
# that the user asked for with --propagate, which Slurm marks with a U, is passed on.
keep_container_limit() {
    case $2 in U*) ;; *) echo "unset SLURM_RLIMIT_$1" ;; esac
}

# The task's title is still "slurmstepd: [JOB.STEP]". Its variables may be another job's.
read -r _title <"/proc/$_task/cmdline"
_title=${_title#*[}
_job_id=${_title%%.*} _step=${_title#*.}
_step=${_step%%[!a-z0-9]*}

@KIT@/earlier_output.sh restore "$_task" "$_job_id"

! read -r _trouble 2>/dev/null </run/slurm/unclean || refuse "$_trouble"
_kind=
read -r _kind _leaders 2>/dev/null </run/slurm/job
[ "$_kind" != refused ] || refuse "not started, as a job's slices must share a zone; submit it again"
! is_shared_host || find_claim "$_job_id" ||
    refuse "not started, as this host could not give the job a chip; submit it again"
@KIT@/site_account.sh await "$_job_id"
_job=$(@KIT@/task_image.sh "$_job_id" "$_step" "$_task") || refuse "$_job"

unset_inherited
keep_container_limit MEMLOCK "${SLURM_RLIMIT_MEMLOCK-}"
keep_container_limit NOFILE "${SLURM_RLIMIT_NOFILE-}"
if [ -n "${SLURM_TPU_LOGIN-}" ]; then
    apply "$(@KIT@/login.sh export $PPID)"
    apply 'unset SLURM_TPU_LOGIN'
fi
if [ -f "$_sites_script" ]; then
    _lines=$(PATH=$_users_path "$_sites_script") || _status=$?
    apply "$_lines"
fi
! has_one_chip "$_job_id" || export_own_chip
export_host_defaults
export_job_defaults
jax_cache_default
[ -z "$_port_option" ] || export_port_option
printf 'export %s\n' "SLURM_TPU_DEFAULTS=$_slurm_record" "_TPU_DEFAULTS=$_other_record"
exit $_status
