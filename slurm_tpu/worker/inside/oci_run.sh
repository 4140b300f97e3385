# shellcheck shell=sh disable=SC2154 # oci.conf sets $environment
# Sourced by the shell that Slurm starts in place of a task. The task is on that shell's own line.

read -r PATH </run/slurm/path
export PATH
exec bash /opt/slurm-tpu/run_in_image.sh "$environment" "$(tr -d '\000' </proc/$$/cmdline)"
