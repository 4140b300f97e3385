#!/bin/sh
# As the user, before each task. Slurm applies the `export`, `unset` and `print` lines we write.
#
# A batch script hands our values on to its steps, on other hosts, where they would pass for the
# user's. So SLURM_TPU_DEFAULTS records them, and one that is still as recorded counts as unset.
#
# Our own variables start with an underscore, as the task's whole environment is here too.

_given='|' _is_set='' _current=''

# is_users NAME
is_users() {
    eval "_is_set=\${$1+yes} _current=\${$1-}"
    case ${SLURM_TPU_DEFAULTS-} in *"|$1=$_current|"*) return 1 ;; esac
    [ -n "$_is_set" ]
}

# default NAME VALUE
default() {
    is_users "$1" && return
    printf 'export %s=%s\n' "$1" "$2"
    _given="$_given$1=$2|"
}

# The user's PATH was made on another machine, so the image's folders go after it.
extend_path() {
    _path=$PATH _rest=$1:
    while [ -n "$_rest" ]; do
        _folder=${_rest%%:*} _rest=${_rest#*:}
        case :$_path: in *":$_folder:"*) ;; *) _path=$_path:$_folder ;; esac
    done
    printf 'export PATH=%s\n' "$_path"
}

while IFS= read -r _line; do
    case $_line in
        PATH=*) extend_path "${_line#*=}" ;;
        *) default "${_line%%=*}" "${_line#*=}" ;;
    esac
done </opt/slurm-tpu/defaults

_kind=
_job=/run/slurm/job-$SLURM_JOB_ID
[ ! -e "$_job" ] || read -r _kind _slices _this _coordinator <"$_job"
if [ "$_kind" = multislice ]; then
    default MEGASCALE_NUM_SLICES "$_slices"
    default MEGASCALE_SLICE_ID "$_this"
    default MEGASCALE_COORDINATOR_ADDRESS "$_coordinator"
    default MEGASCALE_PORT 8081
else
    for _name in NUM_SLICES SLICE_ID COORDINATOR_ADDRESS PORT; do
        is_users MEGASCALE_$_name || echo "unset MEGASCALE_$_name"
    done
fi
if [ "$_kind" = unknown ] && [ "${SLURM_PROCID-}" = 0 ]; then
    echo "print slurm-tpu: other slices' names will not resolve: scontrol failed or is not in the image"
fi
printf 'export SLURM_TPU_DEFAULTS=%s\n' "$_given"

# The submitting host's slurm.conf is not here.
[ -r "${SLURM_CONF-}" ] || echo "export SLURM_CONF=/run/slurm/conf/slurm.conf"
