#!/bin/bash
# Runs as root when the container starts, if jobs may have their own images. Such an image has no
# Slurm and may have another libc, so it gets scripts that run our Slurm commands with our loader.
set -eu

kit=@KIT@
tools=/run/slurm/tools
ours=/run/slurm-tpu-worker # where a job's image has the folders in $tools/folders
libraries='' loader=''
# shellcheck source=slurm_tpu/worker/inside/commands.sh
. $kit/commands.sh

# expose FILE: sets $exposed to its path in a job's image.
expose() {
    exposed=$(readlink -f "$1")
    echo "${exposed%/*}" >>$tools/folders
    exposed=$ours$exposed
}

find_libraries() {
    local name arrow path folder
    while read -r name arrow path _; do
        if [[ $arrow == '=>' ]]; then
            folder=$(readlink -f "${path%/*}")
            echo "$folder" >>$tools/folders
            [[ :$libraries: == *":$ours$folder:"* ]] || libraries+=${libraries:+:}$ours$folder
            [[ $name != libslurm* ]] || echo "${path%/*}" >@PRIVATE@/@PLUGINS@
        elif [[ $name == /* ]]; then
            expose "$name"
            loader=$exposed
        fi
    done < <(LD_TRACE_LOADED_OBJECTS=1 "$(original srun)")
}

# command_line PROGRAM: prints the words that run it in a job's image.
command_line() {
    expose "$(original "$1")"
    echo "$loader --inhibit-cache --library-path $libraries $exposed"
}

# Writes a script for each Slurm command. A step inherits the job's image.
write_commands() {
    local name lines
    for name in srun sbatch salloc sattach sbcast scancel scontrol sinfo squeue sacct sstat; do
        type -P $name >/dev/null || continue
        # shellcheck disable=SC2016 # for that script to expand
        lines=('[ -r "${SLURM_CONF-}" ] || export SLURM_CONF=@SLURM_CONF@')
        [[ $name != srun ]] || lines+=('export SRUN_CONTAINER=@job')
        command_script $name command_line "${lines[@]}" >$tools/bin/$name
        chmod 755 $tools/bin/$name
    done
}

# Links oci.conf again whenever slurmd removes it, as slurmd does at each reconfigure. A mount
# there would kill slurmd if the site had its own oci.conf.
keep_oci_conf() {
    local link=$SLURM_TPU_SPOOL/conf-cache/oci.conf
    exec <> <(:)
    while :; do
        [[ $link -ef $kit/oci.conf ]] || ln -sf $kit/oci.conf "$link" || :
        read -r -t 0.02 || :
    done
}

rm -rf $tools
mkdir -p $tools/bin "$SLURM_TPU_SPOOL/conf-cache"
find_libraries
write_commands
for name in env setpriv sh; do command_line $name >$tools/$name; done
sort -u -o $tools/folders $tools/folders
keep_oci_conf &
