"""Boots real machines behind the emulator's TPUs. This runs in the emulator, inside the sandbox.

Each host has its own namespaces, boot disk and dockerd, and runs the startup script it was given.
"""

import os
import shutil
import stat
from pathlib import Path

from slurm_tpu.sandbox import images, libtpu, namespace
from slurm_tpu.sandbox.cluster import account_files
from slurm_tpu.sandbox.emulator.machines import BootedVm
from slurm_tpu.sandbox.namespace import CommandRunner, Namespace, write_file
from slurm_tpu.sandbox.rehearsal import REST_URL

METADATA_PORT = 9002

_CHARACTER_DEVICES = {"null": (1, 3), "zero": (1, 5), "random": (1, 8), "urandom": (1, 9)}

# Stands in for the mount helpers of NFS and Cloud Storage: a share is a folder under /exports.
_MOUNT_SHARE = """\
#!/bin/sh
share=/exports/${1#*:}
mkdir -p "$share" && exec mount --bind "$share" "$2"
"""

# A host has no systemd. Its power-off must reach the emulator, and never this machine.
_SYSTEMCTL = f"""\
#!/bin/sh
case " $* " in *" poweroff.target "*) ;; *) echo "This host has no systemd." >&2; exit 1 ;; esac
exec /usr/bin/python3 <<END
import json, socket, urllib.request
body = json.dumps({{"vm": socket.gethostname()}}).encode()
urllib.request.urlopen("{REST_URL}/control/power_off", body)
END
"""

# Where the image has no Docker, its client is a dangling link until this stand-in installs it.
_APT_GET = """\
#!/bin/sh
case " $* " in
    *" update "*) ;;
    *" install "*" docker.io "*) touch /var/docker-installed ;;
    *) false ;;
esac || { echo "E: Unable to fetch some archives" >&2; exit 100; }
while [ -e /var/docker-installed ] && ! command -v docker >/dev/null; do sleep 0.05; done
"""

# The agent writes to the kernel's memory settings. The kernel is this machine's, so hide them.
_ENTER_DISK = """
cd "$1"
mount -t overlay -o "lowerdir=$3:/usr" overlay usr
mount -t tmpfs tmpfs usr/local
mount -t tmpfs -o mode=755 tmpfs run
mkdir run/packages
touch run/packages/docker
mount --bind /usr/bin/docker run/packages/docker
mount -t tmpfs tmpfs dev/shm
mount -t devpts -o ptmxmode=666 devpts dev/pts
mount -t proc proc proc
mount -t sysfs sysfs sys
mount -t tmpfs -o mode=755 tmpfs sys/kernel/mm
mkdir sys/kernel/mm/transparent_hugepage
echo madvise >sys/kernel/mm/transparent_hugepage/enabled
mount --rbind /sys/fs/cgroup sys/fs/cgroup
mount --bind "$2/exports" exports
mount --bind /home exports/home
pivot_root . mnt
umount --lazy /mnt
"""

# A dockerd that is told to stop starts again, so stopping it restarts it.
_INIT = """
if [ "$3" = bare ]; then
    { /var/startup-script; echo "the startup script exited $?"; } &
    script=$!
    until [ -e /var/docker-installed ]; do sleep 0.05; done
    ln -s packages /run/installed
fi
while dockerd --log-level=error --bridge=none --iptables=false --ip-masq=false --ip-forward=false \\
    --exec-opt=native.cgroupdriver=cgroupfs --cgroup-parent="$1" --insecure-registry="$2" \\
    >>/var/log/dockerd.log 2>&1; do :; done &
until [ -S /run/docker.sock ]; do
    kill -0 $! 2>/dev/null || exec cat /var/log/dockerd.log
    sleep 0.05
done
if [ "$3" = bare ]; then
    wait $script
else
    /var/startup-script
    echo "the startup script exited $?"
fi
exec docker logs --follow slurmd
"""


class Machines:
    """The emulator's hosts. `skeleton`, in the sandbox's folder, is copied onto each new disk."""

    def __init__(self, folder: str) -> None:
        self._folder = Path(folder)
        self._running: dict[str, Namespace] = {}
        self._pids: dict[str, int] = {}  # by address
        libtpu.answer_jobs(self._pids.get)
        for name in ("skeleton", "exports/home", "log/hosts"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)
        for kind in ("nfs", "nfs4", "gcsfuse"):
            write_file(self._folder / f"firmware/sbin/mount.{kind}", _MOUNT_SHARE, 0o755)
        write_file(self._folder / "firmware/bin/systemctl", _SYSTEMCTL, 0o755)
        write_file(self._folder / "without-docker/bin/apt-get", _APT_GET, 0o755)
        (self._folder / "without-docker/bin/docker").symlink_to("/run/installed/docker")

    def boot(self, host: BootedVm) -> None:
        disk, node = self._disk(host), node_name(host)
        if not disk.exists():
            self._format(disk, host)
        known = {host.hostname: host.address, namespace.REGISTRY_NAME: namespace.CONTROLLER_ADDRESS}
        known |= dict(host.peers)
        for name, content in namespace.resolver_files(known).items():
            write_file(disk / "etc" / name, content)
        write_file(disk / "var/startup-script", host.metadata.get("startup-script", ""), 0o700)
        env = {
            "HOME": "/root",
            "GCE_METADATA_HOST": f"{namespace.CONTROLLER_ADDRESS}:{METADATA_PORT}",
        }
        machine = self._running[host.id] = Namespace(CommandRunner(env=env), host.hostname)
        namespace.plug_in(CommandRunner(), machine, host.address)
        self._pids[host.address] = machine.pid
        machine.bind(disk, disk)
        layers = ["firmware"] if host.has_docker else ["without-docker", "firmware"]
        over_usr = ":".join(str(self._folder / layer) for layer in layers)
        machine.run("sh", "-ec", _ENTER_DISK, "sh", disk, self._folder, over_usr)
        write_file(pid_file(self._folder, node), str(machine.pid))
        log = self._folder / f"log/hosts/{node}.log"
        options = (f"/{self._folder.name}", images.REGISTRY, "" if host.has_docker else "bare")
        machine.spawn("sh", "-c", _INIT, "sh", *options, log=log)

    def halt(self, host: BootedVm) -> None:
        pid_file(self._folder, node_name(host)).unlink(missing_ok=True)
        if machine := self._running.pop(host.id, None):
            self._pids.pop(host.address, None)
            machine.close()

    def discard(self, host: BootedVm) -> None:
        shutil.rmtree(self._disk(host), ignore_errors=True)

    def _disk(self, host: BootedVm) -> Path:
        return self._folder / "disks" / host.id

    def _format(self, disk: Path, host: BootedVm) -> None:
        images.make_root(disk, "dev/pts", "dev/shm", "exports", "home", "mnt", "proc", "sys")
        for name, content in account_files({}).items():
            write_file(disk / "etc" / name, content)
        shutil.copytree(self._folder / "skeleton", disk, dirs_exist_ok=True)
        fake_tpus = dict.fromkeys(_tpu_devices(host), _CHARACTER_DEVICES["null"])
        for name, numbers in (_CHARACTER_DEVICES | fake_tpus).items():
            device = disk / "dev" / name
            device.parent.mkdir(exist_ok=True)
            os.mknod(device, stat.S_IFCHR, os.makedev(*numbers))
            device.chmod(0o600 if name in fake_tpus else 0o666)
        write_file(disk / "dev/kmsg", "")  # this machine's own log is none of a host's business
        (disk / "dev/ptmx").symlink_to("pts/ptmx")
        (disk / "dev/fd").symlink_to("/proc/self/fd")


def pid_file(folder: Path, node: str) -> Path:
    """Returns the file that has the pid of a Slurm node's host's process 1, while it is up."""
    return folder / "running" / node


def node_name(host: BootedVm) -> str:
    prefix, _, first = host.tpu.rpartition("-")
    if not first.isdigit():
        return f"{host.tpu}-w-{host.worker}"
    return f"{prefix}-{int(first) + host.worker}"


def _tpu_devices(host: BootedVm) -> list[str]:
    if host.accelerator_type.startswith(("v2", "v3", "v4")):
        return [f"accel{chip}" for chip in range(host.chips)]
    return ["vfio/vfio", *(f"vfio/{chip}" for chip in range(host.chips))]
