#!/bin/sh
# Gives a job its login environment, as `sbatch --export=NONE` and --get-user-env ask.
#
# slurmd gets that from `su -`, before this host can know the user's home, shell and groups. So this
# script is the provisional account's shell, and shows slurmd only SLURM_TPU_LOGIN, which holds what
# su has set. The TaskProlog then runs the real login.
#
# usage: login.sh -c COMMAND       as the user, from su
#        login.sh export PID       as the user, in a task's hook. PID has the task's environment

newline='
'
tab=$(printf '\t') break=$(printf '\001')

# log_in FILE: appends the environment of a login shell to the file, as `env -0` prints it.
log_in() (
    uid=$(id -u) command="/usr/bin/env -0 >>$1"
    while IFS=: read -r _ _ number _ _ home shell && [ "$number" != "$uid" ]; do :; done </etc/passwd
    cd "$home" || cd /
    set -f
    IFS=$tab
    # shellcheck disable=SC2086 # a word for each variable
    set -- timeout -s KILL 120 env -i $SLURM_TPU_LOGIN "HOME=$home" "SHELL=$shell" "$shell" -l
    case $shell in
        *csh) echo "$command" | "$@" ;; # which takes no other option with -l
        *) "$@" -c "$command" </dev/null ;;
    esac
)

# on_one_line FUNCTION: prints an exported function so that a TaskProlog can export it.
on_one_line() {
    printf "() { eval \$'%s'; }" "$(printf %s "${1#()}" | sed "s/[\\']/\\\\&/g; s/$break/\\\\n/g")"
}

# Prints a line for each of the login's variables that the job was not submitted with. Like slurmd,
# it leaves out three names, and keeps only the first line of a value that is not a function.
export_login() {
    read -r PATH <@PATH_FILE@
    submitted=$newline$(tr '\n\0' ' \n' <"/proc/$1/environ")
    dump=$(mktemp /tmp/login.XXXXXX) || return
    log_in "$dump" >/dev/null 2>&1
    [ -s "$dump" ] || echo "print @PREFIX@ your login shell failed, so its variables are missing"
    tr '\n\0' '\001\n' <"$dump" | while IFS= read -r entry; do
        name=${entry%%=*} value=${entry#*=}
        case $name in DISPLAY | ENVIRONMENT | HOSTNAME) continue ;; esac
        case $submitted in *"$newline$name="*) continue ;; esac
        case $name in BASH_FUNC_*) value=$(on_one_line "$value") ;; esac
        printf 'export %s=%s\n' "$name" "${value%%"$break"*}"
    done
    rm -f "$dump"
}

case $1:${2-} in
    export:*) export_login "$2" ;;
    -c:*SLURMSTARTPARSINGHERE*)
        exec env -i SLURM_TPU_LOGIN="$(env | tr '\n' '\t')" /bin/sh -c "unset PWD; $2"
        ;;
    *) exec /bin/sh -l "$@" ;; # the site's Prolog may run su too
esac
