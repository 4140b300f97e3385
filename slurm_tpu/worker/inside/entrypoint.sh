#!/bin/sh
# Process 1 of the slurmd container: a configless slurmd and any munged, with no systemd.
set -eu

kit=/opt/slurm-tpu
private=/run/slurm-tpu
cgroups=/sys/fs/cgroup
log=/var/log/slurmd.log
# Root's hooks get this too. The image's folders come last, as a job may be able to write to them.
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin${PATH:+:$PATH}
export PATH
# shellcheck source=slurm_tpu/worker/inside/accounts.sh
. $kit/accounts.sh

require() {
    command -v "$1" >/dev/null && return
    echo "error: the image has no $1: build it with slurm-tpu's etc/Dockerfile" >&2
    exit 1
}

prepare_files() {
    add_account "$SLURM_TPU_USER" "$SLURM_TPU_UID" "$SLURM_TPU_UID" /nonexistent
    chmod go-w /etc/passwd /etc/group # some images let any user add an account
    mkdir -p "$SLURM_TPU_SPOOL" /run/slurm /var/log /tmp/tpu_logs
    rm -f /run/slurm/conf
    chmod 1777 /tmp/tpu_logs # libtpu would make it the first user's alone
    while read -r device; do chmod a+rw "$device"; done <$kit/devices
    printf '%s\n' "$PATH" >/run/slurm/path # Slurm gives its hooks none
    # Not a mount, which would follow a link and cover the whole of busybox.
    ln -sf $kit/hook.sh /bin/true
    [ ! -d /usr/bin ] || ln -sf $kit/hook.sh /usr/bin/true
    # What the image has there may be a program that others need, such as sudo.
    if [ -n "$SLURM_TPU_REBOOT_PROGRAM" ] && [ ! -e "$SLURM_TPU_REBOOT_PROGRAM" ]; then
        mkdir -p "${SLURM_TPU_REBOOT_PROGRAM%/*}/"
        ln -sf $kit/reboot.sh "$SLURM_TPU_REBOOT_PROGRAM"
    fi
}

# A relative path starts where slurmd keeps the files that it is sent. The image's own file wins.
link_includes() {
    while read -r copy path; do
        case $path in /*) ;; *) path=$SLURM_TPU_SPOOL/conf-cache/$path ;; esac
        mkdir -p "${path%/*}/"
        [ -e "$path" ] || ln -sf "$kit/includes/$copy" "$path"
    done <$kit/includes/list
}

# Lays out what systemd would have. slurmd asks systemd for a scope only when it finds none, so
# this works whatever the site's cgroup.conf says. Builds for several slurmd put the node's name
# in the scope's.
prepare_cgroups() {
    [ -w $cgroups/cgroup.procs ] || mount -o remount,bind,rw $cgroups
    slice=$cgroups/system.slice
    mkdir -p $cgroups/init.scope $slice/slurmstepd.scope "$slice/${SLURM_TPU_NODE}_slurmstepd.scope"
    echo 0 >$cgroups/init.scope/cgroup.procs # a cgroup with processes cannot hand controllers down
    read -r controllers <$cgroups/cgroup.controllers
    for controller in $controllers; do
        echo "+$controller" >$cgroups/cgroup.subtree_control
        echo "+$controller" >$slice/cgroup.subtree_control
    done
}

# An older slurmd cannot start a task through our oci.conf, so it refuses jobs that have an image.
prepare_job_images() {
    case $(slurmd -V) in *\ 2[0-3].* | *\ 24.05.*) return 0 ;; esac
    for program in bash env flock mount setpriv squeue srun tr unshare; do require $program; done
    $kit/image_setup.sh
}

start_munged() {
    require munged
    mkdir -p /run/munge /var/run/munge
    rm -f /run/munge/munge.socket.2
    chmod 755 /run/munge
    if [ -n "$SLURM_TPU_MUNGE_SOCKET" ]; then
        # slurmd uses the usual socket until it has the site's configuration.
        mkdir -p "${SLURM_TPU_MUNGE_SOCKET%/*}/"
        [ "${SLURM_TPU_MUNGE_SOCKET#/var}" = /run/munge/munge.socket.2 ] ||
            ln -sf /run/munge/munge.socket.2 "$SLURM_TPU_MUNGE_SOCKET"
    fi
    keep_munged &
    await_munged $!
}

keep_munged() {
    while :; do
        munged --foreground --force --key-file=$private/munge.key --num-threads=4 \
            --pid-file=$private/munged.pid --seed-file=$private/munged.seed || :
        [ -e $private/started ] || exit 1
        sleep 1
    done
}

# Docker caps what slurmd prints, but slurmstepd writes only to the file.
cap_log() {
    while sleep 60; do
        [ "$(wc -c <$log)" -lt 50000000 ] || { cp $log $log.1 && : >$log; } || :
    done
}

# The agent writes to this FIFO, as Docker may not answer on a VM that is shutting down.
await_notice() {
    read -r _ <$private/notice.fifo && $kit/notice.sh
}

await_munged() {
    until [ -S /run/munge/munge.socket.2 ] || [ -S /var/run/munge/munge.socket.2 ]; do
        kill -0 "$1" 2>/dev/null || exit 1
        sleep 0.02
    done
}

# -b makes the controller believe that the node has booted. Under a job, that would requeue it.
run_slurmd() {
    if [ ! -e $private/started ] || [ -e $private/rebooted ]; then set -- -b; fi
    rm -f $private/rebooted
    exec slurmd -D -N "$SLURM_TPU_NODE" --conf-server "$SLURM_TPU_CONTROLLERS" \
        -L $log "$@"
}

# A preempted VM starts to shut down at the notice, and Docker stops us first. Leaving would kill
# the job in the middle of its checkpoint, so it gets what time Docker allows.
leave_after_the_jobs() {
    while grep -qs -e '^slurmstepd: \[[0-9]' -e "$kit/notice.sh" /proc/[0-9]*/cmdline; do
        sleep 0.5
    done
    exit 0
}

trap leave_after_the_jobs TERM INT
trap 'exit 1' USR1 # from reboot.sh; Docker starts the container again
require slurmd
# A site may need no cgroups, or not every controller. slurmd will say what it lacks.
[ ! -e $cgroups/cgroup.controllers ] || prepare_cgroups || :
prepare_files
link_includes
[ ! -e $kit/oci.conf ] || prepare_job_images
case $SLURM_TPU_AUTH in
    munge) start_munged ;;
    slurm) export SLURM_SACK_KEY=$private/slurm.key ;;
esac
cap_log &
await_notice &

# Restarting only slurmd keeps the jobs alive. A first start that fails is the agent's to report.
while :; do
    run_slurmd &
    wait $! || :
    [ -e $private/started ] || exit 1
    sleep 1
done
