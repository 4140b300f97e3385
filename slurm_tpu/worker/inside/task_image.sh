#!/bin/sh
# Runs as the user, before each task. Waits for the job's own image, and prints the job's folder.
# If --container cannot be honoured, it prints why and fails, because Slurm would ignore the option.
#
# usage: task_image.sh JOB STEP PID    of the task

read -r PATH 2>/dev/null <@PATH_FILE@
read -r spool <@KIT@/spool
job=$1 step=$2 task=$3
folder=@JOBS@/$job

refuse() {
    printf '%s\n' "$1"
    exit 1
}

# Slurm makes this folder only for a step that it will start through oci.conf.
goes_through_oci_conf() {
    [ -d "$spool/oci-job$job-$step" ]
}

agent_is_gone() {
    flock --nonblock --shared 9 9<@JOBS@/lock
}

# srun gives the last --container on its line to the earlier components too. SLURM_CONTAINER
# still names the first image, so an image was lost if no component has that one.
srun_lost_an_image() {
    [ -e "$folder/components" ] && [ "${SLURM_CONTAINER:-@job}" != @job ] &&
        ! grep -qxF -e "$SLURM_CONTAINER" "$folder/components"
}

if [ ! -e "$folder/image" ]; then
    if goes_through_oci_conf; then
        [ -d "$folder" ] || refuse "slurmctld did not tell this host the job's image: submit it again"
    elif [ -n "${SLURM_CONTAINER-}" ] && ! { [ -d "$folder" ] && [ "$step" = batch ]; }; then
        refuse "SLURM_CONTAINER names $SLURM_CONTAINER, which needs job_images and Slurm 24.11 here"
    fi
    exit 0
fi
read -r image <"$folder/image"
goes_through_oci_conf ||
    refuse "this job runs in its own image, so give this step --container=$image and no other runtime than oci"
! srun_lost_an_image || refuse "srun cannot give each component its own image: use sbatch for that"
until [ -e "$folder/root" ]; do
    [ ! -e "$folder/error" ] || refuse "image $(cat "$folder/error")"
    [ -d "$folder" ] && [ -d "/proc/$task" ] || exit 1
    ! agent_is_gone || refuse "nothing is left on this host to pull $image; an admin can power it down"
    sleep 0.1
done
echo "$folder"
