"""The running controller's identity and hooks, from its live configuration."""

import glob
import re
from pathlib import Path

from slurm_tpu.core.values.site import Controller, Hook, Site
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf.includes import unsent_includes
from slurm_tpu.slurm.controller.answers import SlurmError
from slurm_tpu.worker.names import resolve

_HOOK_KEYS = ("Prolog", "Epilog", "TaskProlog", "TaskEpilog", "SrunProlog", "SrunEpilog")
_NAME_AND_DETAIL = re.compile(r"([^(]+)(?:\((.*)\))?")


def site_from(settings: dict[str, list[str]]) -> Site:
    try:
        user, uid = _split(settings["slurmuser"][0])
        major, minor = settings["slurm_version"][0].split(".")[:2]
        version, cluster_name = (int(major), int(minor)), settings["clustername"][0]
        slurm_conf = Path(settings.get("slurm_conf", ["/etc/slurm/slurm.conf"])[0])
        socket = re.search(r"socket=([^,]+)", "".join(settings.get("authinfo", ())))
        return Site(
            cluster_name=cluster_name,
            primary=_split(settings["slurmctldhost"][0])[0],
            slurm_user=user,
            slurm_uid=int(uid),
            version=version,
            hooks=tuple(_hooks(settings, slurm_conf.parent)),
            spool_dir=settings["slurmdspooldir"][0],
            munge_socket=socket[1] if socket else "",
            reboot_program=settings.get("rebootprogram", [""])[0].partition(" ")[0],
            never_suspended=_never_suspended("".join(settings.get("suspendexcnodes", ()))),
            includes=unsent_includes(slurm_conf, cluster_name, version),
            controllers=_controllers(settings),
            port=int(settings.get("slurmctldport", ["6817"])[0].partition("-")[0]),
            backfill_window=_backfill_window(settings),
        )
    except (KeyError, ValueError) as error:
        raise SlurmError(f"cannot read `scontrol show config`: no usable {error}") from error


def _backfill_window(settings: dict[str, list[str]]) -> int:
    if settings.get("schedulertype") == ["sched/builtin"]:
        return 0
    parameters = "".join(settings.get("schedulerparameters", ())).lower()
    minutes = re.search(r"\bbf_window=([0-9]+)", parameters)
    return 60 * (int(minutes[1]) if minutes else 24 * 60)


def _split(value: str) -> tuple[str, str]:
    """Split a value such as ctl(10.0.0.1) or slurm(64030) into its name and its detail."""
    match = _NAME_AND_DETAIL.fullmatch(value)
    if not match:
        raise ValueError(value)
    return match[1], match[2] or ""


def _controllers(settings: dict[str, list[str]]) -> tuple[Controller, ...]:
    """The controllers and their addresses. Any SlurmctldAddr is first, as slurmd prefers it."""
    hosts = map(_split, settings["slurmctldhost"])
    names = [*settings.get("slurmctldaddr", ()), *(address or name for name, address in hosts)]
    return tuple(Controller(name, resolve(name)) for name in dict.fromkeys(names))


def _never_suspended(value: str) -> frozenset[str] | None:
    """The nodes in SuspendExcNodes, less counts as in n[1-9]:4,m1. None if it cannot be parsed."""
    try:
        return frozenset(hostlist.expand(re.sub(r":[0-9]+", "", value)) if value else ())
    except hostlist.HostlistError:
        return None


def _hooks(settings: dict[str, list[str]], beside: Path) -> list[Hook]:
    return [
        Hook(key, path, _script(beside / path))
        for key in _HOOK_KEYS
        for pattern in settings.get(key.lower(), ())
        for path in sorted(glob.glob(pattern, root_dir=beside)) or [pattern]
    ]


def _script(path: Path) -> bytes | None:
    """A script's content. None if unreadable, or compiled: that would not run in another image."""
    try:
        with path.open("rb") as file:
            start = file.read(4)
            return None if start == b"\x7fELF" else start + file.read()
    except OSError:
        return None
