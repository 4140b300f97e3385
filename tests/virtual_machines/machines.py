"""Boots a QEMU machine behind each of the emulator's VMs. This runs in the emulator.

QEMU only emulates, so no machine needs KVM. Each guest has one network card, on the sandbox's
closed bridge.
"""

import base64
import shutil
import subprocess
from pathlib import Path
from threading import Thread

from slurm_tpu.sandbox import namespace
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.machines import node_name
from slurm_tpu.sandbox.namespace import CommandRunner
from slurm_tpu.sandbox.rehearsal import REST_URL
from tests.virtual_machines import images

MEMORY_MB = 2048
# Guests that take turns on a core spin on their own locks, so the hosts that come in pairs get one.
CPUS, COMPUTE_CPUS = 2, 1
_NETWORK = "[Match]\nName=eth0\n[Network]\nAddress={address}/8\nLinkLocalAddressing=no\n"


def home(folder, node):
    """The folder of a node's host, with its boot `disk` and the socket of QEMU's `monitor`."""
    return folder / "disks" / node


class VirtualMachines:
    def __init__(self, folder):
        self._folder = Path(folder)
        self._running = {}
        for name in ("disks", "log/hosts"):
            (self._folder / name).mkdir(parents=True, exist_ok=True)

    def boot(self, host):
        image, run = images.boot_image(host.has_docker), CommandRunner().run
        if not (disk := self._home(host) / "disk").exists():
            disk.parent.mkdir()
            run("qemu-img", "create", "-fqcow2", "-Fraw", "-b", image / "disk", disk)
            run("ip", "tuntap", "add", host.id, "mode", "tap")
            run("ip", "link", "set", host.id, "master", namespace.BRIDGE, "up")
        with (self._folder / f"log/hosts/{node_name(host)}.log").open("ab") as console:
            streams = {"stdin": subprocess.DEVNULL, "stdout": console, "stderr": console}
            qemu = self._running[host.id] = subprocess.Popen(self._qemu(host, image), **streams)
        Thread(target=self._report_power_off, args=(host, qemu), daemon=True).start()

    def halt(self, host):
        if qemu := self._running.pop(host.id, None):
            qemu.kill()
            qemu.wait()

    def discard(self, host):
        shutil.rmtree(self._home(host), ignore_errors=True)

    def _home(self, host):
        return home(self._folder, node_name(host))

    def _report_power_off(self, host, qemu):
        if qemu.wait() == 0:
            Control(REST_URL).power_off(host.hostname)

    def _qemu(self, host, image):
        cpus = CPUS if host.has_docker else COMPUTE_CPUS
        return [
            *("qemu-system-x86_64", "-nodefaults", "-display", "none", "-serial", "stdio"),
            *("-accel", "tcg,thread=multi", "-smp", f"{cpus}", "-m", f"{MEMORY_MB}"),
            *("-kernel", image / "kernel", "-initrd", image / "initrd"),
            *("-append", _kernel_options(host), "-device", "virtio-rng"),
            *("-monitor", f"unix:{self._home(host)}/monitor,server,nowait"),
            *("-netdev", f"tap,id=net,ifname={host.id},script=no,downscript=no"),
            *("-device", f"virtio-net,netdev=net,romfile=,mac={namespace.mac(host.address)}"),
            *_disk(0, self._home(host) / "disk", "qcow2"),
            *(
                option
                for number, name in enumerate(host.disks, start=1)
                for option in _disk(number, self._data_disk(name), "raw")
            ),
        ]

    def _data_disk(self, name):
        """It is blank at first, and outlasts any VM."""
        path = self._folder / "disks" / name.replace("/", "-")
        with path.open("ab") as disk:
            disk.truncate(256 << 20)
        return path


def _disk(number, path, form):
    return (
        *("-drive", f"id=disk{number},if=none,file={path},format={form},cache=unsafe"),
        *("-device", f"virtio-blk,drive=disk{number},serial=persistent-disk-{number}"),
    )


def _kernel_options(host):
    """They give systemd what Google's DHCP and DNS would: the host's address, and some names."""
    known = {host.hostname: host.address, namespace.REGISTRY_NAME: namespace.CONTROLLER_ADDRESS}
    files = {
        "network.hosts": namespace.resolver_files(known | dict(host.peers))["hosts"],
        "network.network.eth0": _NETWORK.format(address=host.address),
    }
    options = (
        "root=/dev/vda rw console=ttyS0 quiet mitigations=off net.ifnames=0",
        "norandmaps",  # or QEMU translates each program anew at every start
        "nfsv4.directory_delegations=0",  # Ganesha 4 fails the listing that asks for one
        f"systemd.getty_auto=no systemd.hostname={host.hostname}",
        *(
            f"systemd.set_credential_binary={name}:{base64.b64encode(text.encode()).decode()}"
            for name, text in files.items()
        ),
    )
    return " ".join(options)
