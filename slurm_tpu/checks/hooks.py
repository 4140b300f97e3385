"""Checks that TPU hosts get the site's prologs, epilogs and other hooks, and what these call."""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from slurm_tpu.checks.finding import Finding, warning_at
from slurm_tpu.core.model.site import Hook
from slurm_tpu.slurm import identity
from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.settings import accumulates
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.slurm.site_conf import Line
from slurm_tpu.worker import protocol

_SUPPLY = "in the image, or on a mount of each nodeset"
_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)


def hook_hazards(target: Target) -> Iterator[Finding]:
    site = target.site
    hooks, _ = identity.read_hooks(identity.named_hooks(_in_force(target)), site.path.parent)
    copied = {hook.path for hook in hooks}
    for hook in hooks:
        line = site.line(hook.key) or site.line("CliFilterParameters")
        if line and hook.path.startswith("/") and hook.path not in protocol.NO_HOOK:
            yield from _not_copied(target, hook, line)
            yield from _files_left_behind(target, hook, line, copied)
            yield from _nhc_without_checks(target, hook, line)


def _in_force(target: Target) -> identity.Values:
    """Returns a function that gives a key's values, without those that a later line replaces."""

    def values(key: str) -> list[str]:
        written = target.site.get_all(key)
        return written if accumulates(key, target.version) else written[-1:]

    return values


def _not_copied(target: Target, hook: Hook, line: Line) -> Iterator[Finding]:
    user = target.site.get("SlurmUser") or "root"
    if "*" in hook.path or _is_mounted(target, hook.path):
        return
    if hook.content is None:
        cause, fix = "this machine has no script there", "put it there, or"
    elif hook.private and install.barrier(Path(hook.path), user, os.R_OK):
        cause, fix = f"the SlurmUser {user} cannot read it", f"let {user} read it, or put it"
    else:
        return
    message = f"{hook.key}={hook.path} is not copied to TPU hosts, as {cause}"
    yield warning_at(line, message, f"{fix} {_SUPPLY}")


def _files_left_behind(
    target: Target, hook: Hook, line: Line, copied: set[str]
) -> Iterator[Finding]:
    """Warns of the files in slurm.conf's folder that a script names, as hosts do not get them."""
    script = _COMMENT.sub("", (hook.content or b"").decode(errors="replace"))
    named = re.findall(rf"{re.escape(str(target.site.path.parent))}/[\w./-]*\w", script)
    if protocol.KIT in script:  # it tells TPU hosts from other nodes
        return
    commands = target.config.slurm.bin_dir
    unsent = (p for p in dict.fromkeys(named) if p not in copied and os.path.dirname(p) != commands)
    lacking = [path for path in unsent if os.path.exists(path) and not _is_mounted(target, path)]
    if lacking:
        message = f"{hook.key}={hook.path} uses {', '.join(lacking)}, which TPU hosts do not get"
        fix = f"put that {_SUPPLY}, or have the script skip it where {protocol.KIT} exists"
        yield warning_at(line, message, fix)


def _nhc_without_checks(target: Target, hook: Hook, line: Line) -> Iterator[Finding]:
    is_nhc = hook.key == protocol.HEALTH_CHECK and Path(hook.path).name == "nhc"
    if is_nhc and not _is_mounted(target, "/etc/nhc"):
        message = (
            "NHC checks nothing on TPU hosts unless they have an /etc/nhc, which is not copied"
        )
        yield warning_at(line, message, f"put NHC and an nhc.conf for TPU hosts {_SUPPLY}")


def _is_mounted(target: Target, path: str) -> bool:
    """Returns whether every nodeset has a mount that holds the path."""
    within = Path(path).is_relative_to
    return all(any(map(within, nodeset.mounted_folders)) for nodeset in target.nodesets)
