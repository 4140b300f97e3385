#!/bin/sh
# As root: tells a job how its image is coming on. The site's own comment stays.
#
# usage: image_comment.sh comment|notify JOB TEXT [COMMENT]    the only one that it may replace
set -eu

read -r PATH </run/slurm/path
export PATH

[ "$1" = comment ] || exec scontrol notify "$2" "$3"
current=$(squeue --all --noheader --jobs="$2" --Format=admin_comment:)
case $current in *"${4-}"*) ;; *) exit 0 ;; esac
case $current in
    'slurm-tpu: image warning:'*) ;; # from prolog.sh, and of more use than news of the pull
    '' | '(null)'* | slurm-tpu:*) scontrol update jobid="$2" admincomment="$3" ;;
esac
