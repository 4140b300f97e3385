#!/bin/sh
# Runs as root, beside slurmd. Ends a step whose launch has left slurmd and slurmstepd waiting for
# each other, which would keep every later job off this host.
#
# slurmd stops sending a step's settings if the image lacks the step's --mpi plugin. It reports that
# with errno, which may be 0, and then waits for an answer. Once slurmstepd is gone, the step fails.
set -u

# shellcheck source=slurm_tpu/worker/inside/steps.sh
. @KIT@/steps.sh

# awaits_slurmd PID: succeeds if the process is root's and is reading its stdin, which is slurmd's
# pipe until the step has started. read() is call 0 on x86 and 63 on Arm.
awaits_slurmd() {
    # shellcheck disable=SC3067 # every sh has -O
    [ -O "/proc/$1" ] && read -r call file _ 2>/dev/null <"/proc/$1/syscall" || return
    case $call:$file in 0:0x0 | 63:0x0) ;; *) return 1 ;; esac
}

waiting=''
while sleep 5; do
    earlier=" $waiting " waiting=''
    for step in $(steps_here); do
        awaits_slurmd "${step%:*}" || continue
        waiting="$waiting $step"
        case $earlier in *" $step "*) ;; *) continue ;; esac
        why="$SLURM_TPU_NODE could not launch a step, as happens if its image lacks the step's --mpi"
        echo "@PREFIX@ in job ${step#*:}, $why"
        scontrol notify "${step#*:}" "@PREFIX@ $why"
        kill -s KILL "${step%:*}"
    done
done
