"""Assembles the sandbox: a site's cluster, slurm-tpu, and an emulated cloud with real hosts."""

import json
import os
import subprocess
import sys
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from slurm_tpu.config.load import load_config
from slurm_tpu.config.model import Config
from slurm_tpu.errors import UsageError
from slurm_tpu.sandbox import machines, namespace, rehearsal, site, storage, suites
from slurm_tpu.sandbox.cluster import UIDS, Cluster, require_programs
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.images import Registry
from slurm_tpu.sandbox.namespace import (
    CommandRunner,
    Namespace,
    SandboxError,
    await_daemon,
    wait_for,
    write_file,
)

# Slurm 22.05 ignores a slurmd that starts within a second of its node's resume.
LATENCY = {"create": 4.0, "start": 4.0, "power_on": 2.0}

_SLURM_AUTH_SINCE = (23, 11)
_HOST_ADDRESSES = "10.128.0.0/16"
_PROGRAMS = {
    "dockerd": "docker.io",
    "docker": "docker.io",
    "docker-registry": "docker-registry",
    "python3": "python3",
}


class Sandbox(Cluster):
    """A running sandbox. `cloud` controls the emulator, and `registry` takes more images."""

    config: Config
    notes: list[str]  # the config's settings that the sandbox cannot try
    hosts = f"{machines.__name__}:Machines"  # what boots the emulator's VMs
    adapt = staticmethod(rehearsal.adapt)

    def __init__(
        self,
        config: rehearsal.Document = rehearsal.DEFAULT,
        suite: str = suites.SYSTEM,
        *,
        slurm_conf: str = "",
        files: Mapping[str, str] = {},
        programs: Path | None = None,
        reconciler: bool = True,
        expose: Iterable[Path] = (),
    ) -> None:
        """Starts the cluster and the emulator, and installs slurm-tpu.

        `slurm_conf` is added to the site's slurm.conf, and `files` go beside it. `programs` is a
        folder with resume.py and its siblings, to use in place of the installed programs.
        """
        require_programs(_PROGRAMS)
        super().__init__(suite, [*expose, *filter(None, [programs])])
        self.cloud = OutsideControl(self.controller)
        try:
            emulator = self._spawn_emulator()
            self._configure(config)
            if not self.config.auth.uses_munge:
                slurm_conf = site.SLURM_AUTH + slurm_conf
            uses_munge = site.SLURM_AUTH not in slurm_conf
            if not uses_munge:
                self._prepare_slurm_auth()
            site_files = site.site_files(self.config.cluster_name, slurm_conf)
            for name, text in {**site_files, **files}.items():
                self.write(name, text, 0o755 if text.startswith("#!") else 0o644)
            self.registry = Registry(self, uses_munge)
            self._render(programs)
            await_daemon(emulator, self._emulator_is_up, self.log / "emulator.log")
            self._prepare_cloud()
            self.prepare_hosts()
            self.start_slurmctld()
            self.start_slurmd(site.CPU_NODE, address=site.CPU_ADDRESS)
            if reconciler:
                self.start_reconciler()
            wait_for(self._cpu_node_is_up, f"{site.CPU_NODE} to register")
        except BaseException:
            self.close()
            raise

    def __enter__(self) -> "Sandbox":
        return self

    def host(self, node: str) -> CommandRunner:
        """Returns a runner for the VM behind a Slurm node, outside its containers."""
        try:
            pid = int(machines.pid_file(self.folder, node).read_text())
        except FileNotFoundError:
            raise SandboxError(f"no host is up behind {node}") from None
        return CommandRunner(self.controller.nsenter).within(pid)

    def start_reconciler(self) -> None:
        log = self.log / "reconciler.log"
        self.controller.spawn("slurm-tpu", "reconcile", "--watch", user="slurm", log=log)
        wait_for((self.spool / "slurm-tpu/heartbeat").exists, "the reconciler's first pass")

    def prepare_hosts(self) -> None:
        """Provides what hosts need to boot: the worker image, and the files on their storage."""
        self.registry.add_image("worker")
        storage.fill(self.folder, self.config, self.munge_key.read_bytes())

    def _spawn_emulator(self) -> subprocess.Popen[bytes]:
        return self.controller.spawn(
            *(sys.executable, "-m", "slurm_tpu.sandbox.emulator"),
            f"--bind={namespace.CONTROLLER_ADDRESS}",
            f"--grpc-port={rehearsal.GRPC_PORT}",
            f"--rest-port={rehearsal.REST_PORT}",
            f"--metadata-port={machines.METADATA_PORT}",
            f"--addresses={_HOST_ADDRESSES}",
            f"--hosts={self.hosts}",
            f"--hosts-arg={self.folder}",
            log=self.log / "emulator.log",
        )

    def _emulator_is_up(self) -> bool:
        return rehearsal.REST_URL in (self.log / "emulator.log").read_text()

    def _cpu_node_is_up(self) -> bool:
        state = self.run("sinfo", "-h", f"--nodes={site.CPU_NODE}", "-p", "cpu", "-o%t").stdout
        return state == "idle\n"

    def _render(self, programs: Path | None) -> None:
        self.render(*([f"--programs={programs}"] if programs else []))

    def _configure(self, config: rehearsal.Document) -> None:
        document, self.notes = self.adapt(config)
        unshared = json.loads(json.dumps(document))  # or the YAML would be full of anchors
        path = self.write("slurm-tpu.yaml", yaml.safe_dump(unshared, sort_keys=False))
        self.config = load_config(path)
        for folder in (self.spool / "slurm-tpu", self.log / "slurm-tpu", self.log / "site"):
            self.make_folder(folder, "slurm")

    def _prepare_slurm_auth(self) -> None:
        if self.version < _SLURM_AUTH_SINCE:
            year, month = self.version
            raise UsageError(
                "slurm_key_secret and slurm_key_file are for AuthType=auth/slurm, which needs Slurm"
                f" 23.11 or later, and this is {year}.{month:02}: pass --slurm trixie"
            )
        key = write_file(self.etc / "slurm.key", self.munge_key.read_bytes(), 0o600)
        os.chown(key, UIDS["slurm"], UIDS["slurm"])
        self.run("install", "-d", "--owner=slurm", "/run/slurmctld")  # as its systemd unit does

    def _prepare_cloud(self) -> None:
        """Makes the secret, reservations and images that the config expects to exist."""
        self.cloud.set_latency(**LATENCY)
        if secret := self.config.auth.key_secret:
            self.cloud.add_secret(secret.partition("/versions/")[0], self.munge_key.read_bytes())
        for (owner, zone, name), chips in rehearsal.reservations(self.config).items():
            calendar = rehearsal.is_calendar(self.config, owner, zone, name)
            consumers, blocks = self.config.projects, rehearsal.blocks(self.config, name)
            self.cloud.add_reservation(
                owner, zone, name, chips, consumers, calendar=calendar, blocks=blocks
            )
        for image in {nodeset.boot_image for nodeset in self.config.nodesets} - {""}:
            self.cloud.add_image(image)


class OutsideControl(Control):
    """The emulator's controls, from outside its network."""

    def __init__(self, controller: Namespace) -> None:
        super().__init__(rehearsal.REST_URL)
        self._controller = controller

    def post(self, name: str, arguments: dict[str, object]) -> Any:
        return namespace.call_inside(self._controller, partial(super().post, name, arguments))
