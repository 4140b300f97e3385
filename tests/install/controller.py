"""A sandbox on which slurm-tpu has yet to be installed, and whose slurmctld is a service."""

import shutil
from pathlib import Path

from slurm_tpu.sandbox.sandbox import Sandbox
from tests.support import scenes
from tests.support.real_slurm import ShowsLogs

SLURMCTLD_UNIT = "[Service]\nUser=slurm\nExecStart=/usr/sbin/slurmctld -D\n"


def add_systemd(machine):
    """Gives a machine of the sandbox a stand-in for systemctl, and a unit for its slurmctld."""
    script = Path(__file__).with_name("systemctl.py").read_text()
    prepare = """
        for folder in /run/systemd /etc/systemd/system; do
            mkdir -p $folder
            mount -t tmpfs -o mode=755 tmpfs $folder
        done
        mkdir /run/systemd/system
        { echo '#!/usr/bin/python3 -IS'; cat; } >/run/systemd/systemctl
        chmod 755 /run/systemd/systemctl
        mount --bind /run/systemd/systemctl /usr/bin/systemctl
        printf %s "$1" >/etc/systemd/system/slurmctld.service
        systemctl daemon-reload
        systemctl enable slurmctld.service
    """
    machine.run("sh", "-ec", prepare, "sh", SLURMCTLD_UNIT, stdin=script)


class Uninstalled(ShowsLogs, Sandbox):
    _starts_seen = 0

    def __init__(self, config, suite, **options):
        super().__init__(config, suite, reconciler=False, **options)

    def _render(self, programs):
        shutil.rmtree(self.spool / "slurm-tpu")
        shutil.rmtree(self.log / "slurm-tpu")
        add_systemd(self)

    def start_slurmctld(self):
        self.run("systemctl", "restart", "slurmctld.service")
        scenes.until(self.answers, "slurmctld to answer")

    def stop_slurmctld(self):
        self.run("systemctl", "stop", "slurmctld.service")

    def answers(self):
        return " is UP" in self.run("scontrol", "ping", check=False).stdout

    def slurm_tpu(self, *words):
        return self.run("slurm-tpu", *words, check=False, timeout=300)

    def starts(self):
        """Returns the services that have been started since the last call."""
        names = self.run("cat", "/run/systemd/starts").stdout.split()
        new, self._starts_seen = names[self._starts_seen :], len(names)
        return [name.removesuffix(".service") for name in new]

    def site_files(self):
        """Returns all that is beside slurm.conf, with each file's mode and owner."""
        found = {path: path.lstat() for path in self.etc.rglob("*") if not path.is_dir()}
        return {
            str(path.relative_to(self.etc)): (path.read_bytes(), status.st_mode, status.st_uid)
            for path, status in found.items()
        }
