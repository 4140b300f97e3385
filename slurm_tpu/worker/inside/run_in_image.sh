#!/bin/bash
# Runs as the user, and starts a task in its job's image. Every stage is an exec, so the task itself
# gets Slurm's signals and terminal, and Slurm gets the task's exit code.
#
# usage: run_in_image.sh ENVIRONMENT_FILE SHELL_LINE
#        run_in_image.sh --mount ENVIRONMENT_FILE UID GID COMMAND...
set -eu
LC_ALL=C

tools=/run/slurm/tools
ours=/run/slurm-tpu-worker

fail() {
    echo "@PREFIX@ $1" >&2
    exit 1
}

# Sets $environment and $task_path to the task's, and $job to the job's folder if it has an image.
read_environment() {
    local entries entry path='' image_path=''
    mapfile -d '' entries <"$1"
    environment=() job=''
    for entry in "${entries[@]}"; do
        case $entry in
            SLURM_TPU_IMAGE_JOB=*) job=${entry#*=} ;;
            SLURM_TPU_IMAGE_PATH=*) image_path=${entry#*=} ;;
            PATH=*) path=${entry#*=} ;;
            ?*=*) environment+=("$entry") ;;
        esac
    done
    # The user's own --task-prolog may have added to the two folders that task_prolog.sh left.
    task_path=${path/"/./usr/bin:/./bin"/"$image_path"}
    environment+=("PATH=$task_path")
}

# split_command TEXT QUOTE: sets $command from words in single quotes, where QUOTE stands for one.
split_command() {
    local rest=${1#\'} word='' plain
    command=()
    while [[ $rest == *\'* ]]; do
        plain=${rest%%\'*}
        word+=$plain rest=${rest:${#plain}}
        case $rest in
            "$2"?*) word+=\' rest=${rest:${#2}} ;;
            "' '"*) command+=("$word") word='' rest=${rest:3} ;;
            \') command+=("$word") && return 0 ;;
            *) break ;;
        esac
    done
    return 1
}

# Sets $command, from a line that ends in "#IMAGE #WORDS". @job is whichever image the job has.
read_command() {
    local text=${1#*#} image=''
    [[ -z $job ]] || read -r image <"$job/image"
    case $text in
        "@job #"* | "${image:-@job} #"*) text=${text#*#} ;;
        *) fail "a step cannot change its job's image: give --container when you submit the job" ;;
    esac
    # Slurm writes one quote too many. The second form is the one that it means to write.
    split_command "$text" "'\"'\"''" || split_command "$text" "'\"'\"'" ||
        fail "cannot read the command as this Slurm has quoted it"
    # Slurm has looked for it in the two folders that task_prolog.sh left as the PATH.
    command[0]=${command[0]#/./usr/bin/}
    command[0]=${command[0]#/./bin/}
}

# bind SOURCE TARGET: the agent has made the target, unless it lies on our own /run.
bind() {
    [[ -e $1 ]] || return 0
    if [[ ! -e $2 ]]; then
        mkdir -p "${2%/*}"
        if [[ -d $1 ]]; then mkdir "$2"; else : >"$2"; fi
    fi
    mount --no-mtab --rbind "$1" "$2"
}

mount_all() {
    local source target
    mount --no-mtab -t tmpfs -o mode=755 tmpfs "$1/run"
    while IFS= read -r -d '' source && IFS= read -r -d '' target; do
        bind "$source" "$target"
    done <"$job/mounts"
    while read -r source; do bind "$source" "$1$ours$source"; done <$tools/folders
    bind $tools/bin "$1$ours/commands"
}

# Starts the command in the image. No program of the image runs before the last exec, which has the
# user's ids and no capability.
enter() {
    local uid=$1 gid=$2 root folder=$PWD inside program env sh direct=()
    shift 2
    read -r root <"$job/root"
    mount_all "$root"
    if [[ ! -d $root$folder ]]; then
        echo "@PREFIX@ the image has no $folder: going to /tmp instead" >&2
        folder=/tmp
    fi
    inside=(unshare --map-user="$uid" --map-group="$gid" --root="$root" --wd="$folder")
    read -r -a sh <$tools/sh
    program=$("${inside[@]}" "${sh[@]}" @KIT@/find_command.sh "$task_path" "$1")
    read -r -a env <$tools/env
    [[ $program != *=* ]] || read -r -a direct <$tools/setpriv # env would take it for a variable
    exec "${inside[@]}" "${env[@]}" -i -- "${environment[@]}" "${direct[@]}" "$program" "${@:2}"
}

if [[ $1 == --mount ]]; then
    read_environment "$2"
    enter "${@:3}"
fi
read_environment "$1"
read_command "$2"
# A component of a heterogeneous job may have no image, though the batch script has.
[[ -n $job ]] || exec env -i -- "${environment[@]}" "$(type -P setpriv)" "${command[@]}"
((UID != 0)) || fail "a job's own image never runs as root"
exec unshare --user --map-root-user --mount bash "$0" --mount "$1" "$UID" "$(id -g)" "${command[@]}"
