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

# command_script SHELL NAME SETUP PROGRAM: prints a script that runs the program. Give bash where
# there is one, as other shells drop exported functions and variables with unusual names.
command_script() {
    case $1 in *bash) echo "#!$1 -p" ;; *) echo "#!$1" ;; esac # -p reads no file of the user's
    [ -z "$3" ] || printf '%s\n' "$3"
    case $2 in srun | sbatch | salloc) echo "_command=$2 && . @KIT@/before_command.sh" ;; esac
    printf 'exec %s "$@"\n' "$4"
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
        command_script "$(command -v bash || echo /bin/sh)" $name '' "'$real'" >"$real.script"
        chmod 755 "$real.script"
        mv -f "$real.script" "$file"
    done
}
