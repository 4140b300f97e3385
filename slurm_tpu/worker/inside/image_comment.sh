#!/bin/sh
# Runs as root. Tells a job about its image, in its AdminComment or its output. It never replaces a
# comment that the site wrote. Given OLD, it replaces only a comment that contains OLD.
#
# usage: image_comment.sh comment|notify JOB TEXT [OLD]
set -eu

read -r PATH <@PATH_FILE@
export PATH

[ "$1" = comment ] || exec scontrol notify "$2" "$3"
current=$(squeue --all --noheader --jobs="$2" --Format=admin_comment:)
case $current in *"${4-}"*) ;; *) exit 0 ;; esac
case $current in
    '@IMAGE_WARNING@'*) ;; # prolog.sh's warning matters more than the pull's progress
    '' | '(null)'* | @PREFIX@*) scontrol update jobid="$2" admincomment="$3" ;;
esac
