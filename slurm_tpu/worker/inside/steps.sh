# shellcheck shell=sh
# Finding this host's steps, with no question to Slurm.

# Prints "PID:JOB" for each slurmstepd, whose title is "slurmstepd: [JOB.STEP]".
steps_here() {
    for process in /proc/[0-9]*; do
        title=''
        read -r title 2>/dev/null <"$process/cmdline"
        case $title in 'slurmstepd: ['[0-9]*) title=${title#*[} ;; *) continue ;; esac
        echo "${process#/proc/}:${title%%[!0-9]*}"
    done
}
