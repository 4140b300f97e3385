# shellcheck shell=sh
# Adding an account for a user whom the image does not know, or knows by another uid.

# put_first FILE NAME ENTRY: replaces NAME's line with ENTRY, first so that look-ups by id find it.
put_first() {
    IFS= read -r line <"$1" && [ "$line" = "$3" ] && return # a job may be reading the file
    others=
    while IFS= read -r line || [ -n "$line" ]; do
        case $line in
            "$2":*) ;;
            *) others="$others$line
" ;;
        esac
    done <"$1"
    printf '%s\n%s' "$3" "$others" >"$1"
}

# has_number FILE NAME NUMBER: succeeds if that name has that id. An empty NAME matches any.
has_number() {
    while IFS=: read -r name _ number _; do
        [ "${2:-$name}" = "$name" ] && [ "$number" = "$3" ] && return 0
    done <"$1"
    return 1
}

# add_account NAME UID GID HOME. The password is *, because with x, su needs a line in /etc/shadow.
# Slurm runs su for `sbatch --export=NONE`.
add_account() {
    for file in /etc/passwd /etc/group; do [ -e $file ] || : >$file; done
    has_number /etc/passwd "$1" "$2" || put_first /etc/passwd "$1" "$1:*:$2:$3::$4:/bin/sh"
    has_number /etc/group "" "$3" || put_first /etc/group "$1" "$1:x:$3:"
}
