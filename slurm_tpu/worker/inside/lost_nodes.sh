#!/bin/sh
# Runs as root, beside slurmd. Frees this host from a job that has lost another of its slices.
#
# After its tasks have ended, slurmstepd waits a minute for the step's other hosts, or tries again
# and again to reach srun, even if Slurm has set those hosts DOWN. The job stays COMPLETING until
# then, and cannot ask for a new slice. Once slurmstepd is gone, slurmd runs the Epilog as usual.
set -u

# shellcheck source=slurm_tpu/worker/inside/jobs.sh
. @KIT@/jobs.sh
# shellcheck source=slurm_tpu/worker/inside/nodes.sh
. @KIT@/nodes.sh
# shellcheck source=slurm_tpu/worker/inside/steps.sh
. @KIT@/steps.sh

# Succeeds if a node of this host's job is down or off. Slurm no longer lists such a node under a
# job that is COMPLETING, so this takes the names that the Prolog has put into /etc/hosts.
has_lost_a_node() {
    names=$(while read -r _ name mark; do
        [ "$mark" != '# job' ] || printf '%s,' "$name"
    done </etc/hosts)
    [ -n "$names" ] && describe_nodes "${names%,}" | grep -qE ' State=(DOWN|\S*POWER(ING|ED))'
}

# A slurmstepd gets one round in which to write its last output and exit by itself.
steps=''
while sleep 1; do
    [ -s /run/slurm/slices ] || continue # the job has no other slice
    earlier=" $steps " steps=''
    for step in $(steps_here); do
        ! grep -qs "^PPid:.${step%:*}\$" /proc/[0-9]*/status || continue # it still has a task
        steps="$steps $step"
        case $earlier in *" $step "*) ;; *) continue ;; esac
        if [ -n "$(job_fields "${step#*:}" State: --states=completing)" ] && has_lost_a_node; then
            echo "@PREFIX@ job ${step#*:} has lost a node, so its step waits no longer"
            kill -s KILL "${step%:*}"
        fi
    done
done
