# shellcheck shell=sh
# Runs as the user, in a job's image. Prints the program that Slurm would start for a command there,
# or fails as Slurm would, with the number of the error.
#
# usage: sh find_command.sh PATH COMMAND

set -f
IFS=:
file=$2
case $2 in
    /*) ;;
    *)
        for folder in $1 .; do
            file=$folder/$2
            [ -z "$folder" ] || [ ! -e "$file" ] || [ -d "$file" ] || break
        done
        ;;
esac
if [ ! -e "$file" ]; then
    printf '@PREFIX@ %s: No such file or directory in the image\n' "$2" >&2
    exit 2
elif [ -d "$file" ] || [ ! -x "$file" ]; then
    printf '@PREFIX@ %s: Permission denied\n' "$file" >&2
    exit 13
fi
printf %s "$file"
