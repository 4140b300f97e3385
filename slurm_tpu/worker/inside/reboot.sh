#!/bin/sh
# Is installed at the path of slurm.conf's RebootProgram. To Slurm the container is the node, so
# this restarts the container: every process in it ends, and the VM and its TPU stay up.
set -eu

: >@PRIVATE@/rebooted
kill -USR1 1
