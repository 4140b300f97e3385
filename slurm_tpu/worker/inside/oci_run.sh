# shellcheck shell=sh disable=SC2154 # oci.conf sets $environment
# Is sourced by the shell that Slurm starts in place of a task. The task's command is on that
# shell's command line.

read -r PATH <@PATH_FILE@
export PATH
exec bash @KIT@/run_in_image.sh "$environment" "$(tr -d '\000' </proc/$$/cmdline)"
