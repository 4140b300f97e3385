#!/bin/sh
# As root, for the agent: tells a job how its image is coming on. The site's own comment stays.
#
# usage: image_comment.sh comment|notify JOB TEXT
set -eu

read -r PATH </run/slurm/path
export PATH

[ "$1" = comment ] || exec scontrol notify "$2" "$3"
case $(squeue --all --noheader --jobs="$2" --Format=admin_comment:) in
    '' | '(null)'* | slurm-tpu:*) scontrol update jobid="$2" admincomment="$3" ;;
esac
