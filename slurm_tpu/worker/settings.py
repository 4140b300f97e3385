"""The settings that the controller gives a host, as JSON in one metadata key."""

from __future__ import annotations

import json
from dataclasses import dataclass
from typing import Any

SETTINGS_KEY = "slurm_tpu_settings"


@dataclass(frozen=True)
class Bind:
    source: str
    target: str
    read_only: bool = False


@dataclass(frozen=True)
class Share:
    source: str  # in the form that `mount` takes
    path: str
    fs_type: str
    options: str


@dataclass(frozen=True)
class Disk:
    number: int  # from 1, in the order attached
    path: str
    fs_type: str
    read_only: bool
    format: bool
    may_be_blank: bool


@dataclass(frozen=True)
class Probe:
    http: str
    tcp: int
    command: list[str]
    timeout: int


@dataclass(frozen=True)
class Service:
    name: str
    image: str
    command: list[str]
    env: dict[str, str]
    binds: list[Bind]
    tpu: bool
    first_only: bool
    probe: Probe | None


@dataclass(frozen=True)
class File:
    packed: str  # zlib, then base64
    mode: int
    uid: int
    gid: int


@dataclass(frozen=True)
class Hook:
    key: str  # as in slurm.conf
    path: str
    file: File | None  # None: it comes over the link, or the controller has no such file


@dataclass(frozen=True)
class Link:
    certificate: str  # the controller's, as PEM
    ticket: str  # proves to the controller that this host belongs to its cluster
    key: bool  # whether the key comes over the link
    files: list[str]  # the hooks and included files that come over the link

    @property
    def is_needed(self) -> bool:
        """Whether the host cannot boot until the controller has dialled it."""
        return self.key or bool(self.files)


@dataclass(frozen=True)
class Tpu:
    name: str  # also worker 0's node name; empty on Compute Engine, where the VM's name gives it
    hosts: int
    chips: int  # of one host; 0 if the type is newer than this release
    zone: str
    tier: str
    accelerator_type: str
    topology: str
    runtime_version: str
    api: str  # tpu or compute
    max_run_duration: int  # seconds, on flex-start; otherwise 0
    ends_at: int  # when its reservation ends, or 0


@dataclass(frozen=True)
class Slurm:
    controllers: list[str]
    user: str
    uid: int
    spool_dir: str
    munge_socket: str
    reboot_program: str
    auth: str  # munge or slurm, as in AuthType
    # The controllers' names in slurm.conf, in order, each with its address on the controller or "".
    names: dict[str, str]
    port: int  # the SlurmctldPort that goes with `names`
    bin_dir: str  # where the site's scripts expect Slurm's commands
    plugin_dirs: list[str]  # PluginDir, if slurm.conf sets it
    scratch_dirs: list[str]  # folders that any job may write to, such as TmpFS, %n and all

    @property
    def endpoints(self) -> list[tuple[str, int]]:
        """The host and port of each of `controllers`."""
        parts = (controller.rpartition(":") for controller in self.controllers)
        return [(host.strip("[]"), int(port)) for host, _, port in parts]


@dataclass(frozen=True)
class Settings:
    tpu: Tpu
    slurm: Slurm
    key_url: str  # if this and key_file are empty, the key comes over the link
    key_file: str
    link: Link | None
    image: str
    privileged: bool
    shm_size: str
    ulimits: dict[str, str]
    env: dict[str, str]
    binds: list[Bind]
    shares: list[Share]
    disks: list[Disk]
    services: list[Service]
    hooks: list[Hook]
    preemption_signal: str
    includes: dict[str, File | None]  # by path; None: it comes over the link
    power_off_after: int  # seconds that a host has to register; 0 means that it never powers off
    job_images: bool  # whether jobs may have their own images
    share_hosts: bool  # whether jobs may have a chip each

    @property
    def tpu_service(self) -> Service | None:
        return next((service for service in self.services if service.tpu), None)


def parse(text: str) -> Settings:
    fields = json.loads(text)
    fields.update(
        tpu=Tpu(**fields["tpu"]),
        slurm=Slurm(**fields["slurm"]),
        binds=[Bind(**bind) for bind in fields["binds"]],
        shares=[Share(**share) for share in fields["shares"]],
        disks=[Disk(**disk) for disk in fields["disks"]],
        services=[_service(service) for service in fields["services"]],
        link=fields["link"] and Link(**fields["link"]),
        hooks=[Hook(hook["key"], hook["path"], _file(hook["file"])) for hook in fields["hooks"]],
        includes={path: _file(file) for path, file in fields["includes"].items()},
    )
    return Settings(**fields)


def _file(fields: dict[str, Any] | None) -> File | None:
    return File(**fields) if fields else None


def _service(fields: dict[str, Any]) -> Service:
    fields.update(
        binds=[Bind(**bind) for bind in fields["binds"]],
        probe=fields["probe"] and Probe(**fields["probe"]),
    )
    return Service(**fields)
