"""The running controller's identity and hooks, from its live configuration."""

import glob
import os
import re
from pathlib import Path

from msgspec import structs

from slurm_tpu.core.values.site import Access, Controller, Hook, Site
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf.includes import private_access, unsent_includes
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
        named = [(key, path) for key in _HOOK_KEYS for path in settings.get(key.lower(), ())]
        hooks, unread_hooks = _hooks(named, slurm_conf.parent)
        includes = unsent_includes(slurm_conf, cluster_name, version)
        controllers = _controllers(settings)
        unresolved = (each.name for each in controllers if not each.address)
        return Site(
            cluster_name=cluster_name,
            primary=_split(settings["slurmctldhost"][0])[0],
            slurm_user=user,
            slurm_uid=int(uid),
            version=version,
            hooks=tuple(hooks),
            hook_settings=tuple(named),
            spool_dir=settings["slurmdspooldir"][0],
            munge_socket=socket[1] if socket else "",
            reboot_program=settings.get("rebootprogram", [""])[0].partition(" ")[0],
            never_suspended=_never_suspended("".join(settings.get("suspendexcnodes", ()))),
            includes=includes.found,
            controllers=controllers,
            port=int(settings.get("slurmctldport", ["6817"])[0].partition("-")[0]),
            backfill_window=_backfill_window(settings),
            conf_dir=str(slurm_conf.parent),
            auth="slurm" if settings.get("authtype") == ["auth/slurm"] else "munge",
            unread=(*unread_hooks, *includes.unread, *unresolved),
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


def _hooks(named: list[tuple[str, str]], beside: Path) -> tuple[list[Hook], list[str]]:
    """Returns the hooks that these settings name, and the paths of those that could not be read.

    A pattern that matches nothing in a folder that can be listed has been read.
    """
    hooks, unread = [], []
    for key, pattern in named:
        for path in sorted(glob.glob(pattern, root_dir=beside)) or [pattern]:
            try:
                hooks.append(_read_hook(key, path, beside / path))
            except OSError:
                hooks.append(Hook(key, path, None))
                if "*" not in path or not os.access((beside / path).parent, os.R_OK):
                    unread.append(path)
    return hooks, unread


def _read_hook(key: str, path: str, source: Path) -> Hook:
    """Reads a script. A compiled program is left out, as it would not run in another image."""
    with source.open("rb") as file:
        start = file.read(4)
        if start == b"\x7fELF":
            return Hook(key, path, None)
        content = start + file.read()
    hook, access = Hook(key, path, content), private_access(source)
    return structs.replace(hook, private=access and _for_hook(hook, access))


def _for_hook(hook: Hook, access: Access) -> Access:
    """Lets whoever may read a private hook run it, as the controller's copy need not be runnable.

    Where only its folder kept it private, one that root runs is closed to all but its owner.
    """
    mode = access.mode | (access.mode & 0o444) >> 2
    if hook.run_by_root and mode & 0o004:
        mode &= 0o700
    return structs.replace(access, mode=mode)
