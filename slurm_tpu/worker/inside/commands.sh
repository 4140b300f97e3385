# shellcheck shell=sh
# Putting a script in front of Slurm's commands that pass an environment on.

# real_program FILE: prints where the program is kept if our script has replaced it. The folder is
# beside its own, so that a program which finds its libraries by a relative path still does.
real_program() {
    printf '%s\n' "$(readlink -f "${1%/*}").slurm-tpu/${1##*/}"
}

# original NAME: prints the path of the image's own program for that command.
original() {
    file=$(readlink -f "$(command -v "$1")") real=$(real_program "$file")
    if [ -e "$real" ]; then printf '%s\n' "$real"; else printf '%s\n' "$file"; fi
}

# command_script NAME WORDS [LINE...]: prints a script that runs those lines and then the command.
# `WORDS NAME` prints the words that start a program where the script will be.
command_script() {
    command=$1 words=$2 && shift 2
    printf '%s\n' '#!/bin/sh' "$@"
    case $command in
        srun | sbatch | salloc)
            for tool in env grep tr; do printf "_%s='%s'\n" $tool "$($words $tool)"; done
            printf '%s\n' "_command=$command _program='$($words "$command")'" '. @KIT@/run_command.sh'
            ;;
        *) printf 'exec %s "$@"\n' "$($words "$command")" ;;
    esac
}

# Prints the path of a tool, or of the program that our script is about to replace.
program_here() {
    case $1 in env | grep | tr) command -v "$1" ;; *) real_program "$(command -v "$1")" ;; esac
}

# Replaces the image's commands where they are, since a login shell or a job may set any PATH. A
# command on a mount is the site's own file, and is left alone.
wrap_commands() {
    for name in srun sbatch salloc; do
        file=$(command -v $name) || continue
        program=$(readlink -f "$file") real=$(real_program "$file")
        [ "$(original $name)" = "$program" ] || continue # the container has started before
        [ "$(stat -c %m "${file%/*}/")" = / ] || continue
        mkdir -p "${real%/*}"
        if [ -L "$file" ]; then ln -sf "$program" "$real"; else cp -p "$file" "$real"; fi
        command_script $name program_here >"$real.script"
        chmod 755 "$real.script"
        mv -f "$real.script" "$file"
    done
}
