#!/bin/sh
# Runs as process 1 of the slurmd container. Keeps a configless slurmd and any munged running.
set -eu

kit=@KIT@
private=@PRIVATE@
cgroups=/sys/fs/cgroup
log=/var/log/slurmd.log
# Root's hooks get this PATH too. The image's folders come last, as jobs may be able to write there.
PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin${PATH:+:$PATH}
export PATH
# shellcheck source=slurm_tpu/worker/inside/accounts.sh
. $kit/accounts.sh
# shellcheck source=slurm_tpu/worker/inside/commands.sh
. $kit/commands.sh

require() {
    command -v "$1" >/dev/null && return
    echo "error: the image has no $1: build it from: slurm-tpu print dockerfile" >&2
    exit 1
}

prepare_files() {
    add_account "$SLURM_TPU_USER" "$SLURM_TPU_UID" "$SLURM_TPU_UID" /nonexistent
    chmod go-w /etc/passwd /etc/group # some images let any user add an account
    mkdir -p "$SLURM_TPU_SPOOL" /run/slurm /var/log /tmp/tpu_logs
    rm -f /run/slurm/conf
    chmod 1777 /tmp/tpu_logs # libtpu would make it the first user's alone
    while read -r device; do chmod a+rw "$device"; done <$kit/devices
    printf '%s\n' "$PATH" >@PATH_FILE@ # Slurm gives its hooks no PATH
    # These are links because a mount would follow the image's link, and cover the whole of busybox.
    ln -sf $kit/hook.sh /bin/true
    [ ! -d /usr/bin ] || ln -sf $kit/hook.sh /usr/bin/true
    # A file that the image has at that path stays, as it may be a program such as sudo.
    if [ -n "$SLURM_TPU_REBOOT_PROGRAM" ] && [ ! -e "$SLURM_TPU_REBOOT_PROGRAM" ]; then
        mkdir -p "${SLURM_TPU_REBOOT_PROGRAM%/*}/"
        ln -sf $kit/reboot.sh "$SLURM_TPU_REBOOT_PROGRAM"
    fi
}

# Links each included file at its path, unless the image has a file there. A relative path starts in
# the folder where slurmd keeps the files that it is sent.
link_includes() {
    while read -r copy path; do
        case $path in /*) ;; *) path=$SLURM_TPU_SPOOL/conf-cache/$path ;; esac
        mkdir -p "${path%/*}/"
        [ -e "$path" ] || ln -sf "$kit/includes/$copy" "$path"
    done <$kit/includes/list
}

# Links Slurm's commands into the folder in which the site's scripts call them. Slurm gives a hook
# no PATH, so scripts name that folder, or search the system's own.
link_commands() {
    while read -r folder; do
        mkdir -p "$folder"
        for name in sacct sacctmgr salloc sbatch sbcast scancel scontrol sinfo squeue srun sstat; do
            [ -e "$folder/$name" ] || ! path=$(command -v $name) || ln -sf "$path" "$folder/$name"
        done
    done <$kit/bin_dir
}

# Links each folder of the site's PluginDir that the image lacks to the image's own plugins, which
# lie beside the library that slurmd is linked with.
link_plugins() {
    while read -r folder; do
        [ ! -e "$folder" ] || continue
        own=$(LD_TRACE_LOADED_OBJECTS=1 slurmd | grep -o '/.*/libslurmfull') || return 0
        mkdir -p "${folder%/*}/"
        ln -s "${own%/*}" "$folder"
    done <$kit/plugin_dirs
}

make_scratch_folders() {
    while read -r folder; do
        [ -e "$folder" ] || { mkdir -p "$folder" && chmod 1777 "$folder"; }
    done <$kit/scratch_dirs
}

# Makes the cgroups that systemd would. slurmd asks systemd for a scope only if it finds none, so
# this works whatever the site's cgroup.conf says. A slurmd that was built to run several times on
# one host puts the node's name into the scope's name.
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

# Lets slurmd write to the container's own part of each cgroup v1 tree, which Docker mounts
# read-only unless the container is privileged.
open_v1_cgroups() {
    for tree in "$cgroups"/*/; do
        [ -w "${tree}cgroup.procs" ] || mount -o remount,bind,rw "$tree"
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
        [ -e $private/@STARTED@ ] || exit 1
        sleep 1
    done
}

# Succeeds if the agent has left a rotated key that was not yet the daemon's key file.
# shellcheck disable=SC3013 # dash, bash and busybox all have -ef
link_new_key() {
    new=$private/@NEW_KEY@ used=$private/$SLURM_TPU_AUTH.key
    [ -e $new ] && ! [ $new -ef "$used" ] && ln -f $new "$used"
}

# follow_key DAEMON: ends the daemon that holds the key after a rotation, as it reads the key only
# when it starts. Its loop starts it again, and jobs go on meanwhile.
follow_key() {
    while sleep 2; do
        if [ -e $private/@STARTED@ ] && link_new_key; then kill "$(cat "$private/$1.pid")" || :; fi
    done
}

# Limits the size of the log file. Docker limits only what slurmd prints.
cap_log() {
    while sleep 60; do
        [ "$(wc -c <$log)" -lt 50000000 ] || { cp $log $log.1 && : >$log; } || :
    done
}

# Runs notice.sh when the agent writes to the FIFO. `docker exec` may hang while the VM shuts down.
await_notice() {
    read -r _ <$private/@NOTICE_FIFO@ && $kit/notice.sh
}

await_munged() {
    until [ -S /run/munge/munge.socket.2 ] || [ -S /var/run/munge/munge.socket.2 ]; do
        kill -0 "$1" 2>/dev/null || exit 1
        sleep 0.02
    done
}

# Passes -b, which tells slurmctld that the node has booted, only on a first start or a reboot.
# On any other start it would requeue the running job.
run_slurmd() {
    if [ ! -e $private/@STARTED@ ] || [ -e $private/rebooted ]; then set -- -b; fi
    rm -f $private/rebooted
    # A background command ignores INT and QUIT, and from Slurm 26.05 every task would inherit that.
    # bash can undo it by itself, and dash needs coreutils 8.31.
    trap - INT QUIT
    reset='env --default-signal'
    $reset sh -c : 2>/dev/null || reset=''
    exec $reset slurmd -D -N "$SLURM_TPU_NODE" --conf-server "$SLURM_TPU_CONTROLLERS" \
        -L $log "$@"
}

# A preempted VM starts to shut down at the notice, and Docker stops us first. Exiting would kill
# the job in the middle of its checkpoint, so this waits for the job as long as Docker allows.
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
if [ -e $cgroups/cgroup.controllers ]; then prepare_cgroups; else open_v1_cgroups; fi || :
prepare_files
if [ -d $kit/chips ]; then
    require flock
    rm -f @CLAIMS@/* # no job has outlived the last container
fi
link_includes
wrap_commands
[ ! -e $kit/oci.conf ] || prepare_job_images
link_new_key || :
if [ "$SLURM_TPU_AUTH" = munge ]; then
    start_munged
    follow_key munged &
else
    export SLURM_SACK_KEY=$private/slurm.key
    follow_key slurmd &
fi
link_commands
link_plugins
make_scratch_folders
$kit/lost_jobs.sh
cap_log &
await_notice &
$kit/deadline.sh &
$kit/lost_nodes.sh &
$kit/stuck_steps.sh &

# Restarting only slurmd keeps the jobs alive. If the first start fails, the agent reports it.
while :; do
    run_slurmd &
    echo $! >$private/slurmd.pid
    wait $! || :
    [ -e $private/@STARTED@ ] || exit 1
    sleep 1
done
