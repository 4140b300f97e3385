#!/bin/sh
# Stands where slurm.conf names its RebootProgram. To Slurm the container is the node, so that is
# what restarts: every process in it ends, and the VM and its TPU stay.
set -eu

: >/run/slurm-tpu/rebooted
kill -USR1 1
