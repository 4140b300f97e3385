"""What a render changes for the site, and the lines that the site must add to its own files."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from slurm_tpu.slurm import site_conf
from slurm_tpu.slurm.render import nodes, topology
from slurm_tpu.slurm.render.guard import lua_string
from slurm_tpu.slurm.render.settings import Setting, accumulates, cluster_settings
from slurm_tpu.slurm.render.target import Target

_LUA_COMMENT = re.compile(r"--\[(=*)\[.*?\]\1\]|--[^\n]*", re.DOTALL)
_LUA_ENTRY = re.compile(r"function\s+slurm_job_(submit|modify)\b|slurm_job_(submit|modify)\s*=")
_LUA_LAST_RETURN = re.compile(r"^[ \t]*return\b(?:(?!\bend\b).)*\Z", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class ManualStep:
    file: str
    action: str
    line: str
    lack: str  # what is wrong until it is taken


@dataclass(frozen=True)
class Change:
    key: str
    old: str
    new: str
    why: str
    where: str = ""  # the file and line of `old`; empty where that is Slurm's default


def changes(target: Target) -> list[Change]:
    """Each value that is different with our Include than without, Slurm's defaults included."""
    found = (_change(setting, target) for setting in cluster_settings(target))
    return [change for change in found if change.old.lower() != change.new.lower()]


def steps(target: Target) -> list[ManualStep]:
    """The edits that the site has yet to make to its own files."""
    return [*_slurm_conf(target), *topology_steps(target), *_gres(target), *_job_submit(target)]


def _change(setting: Setting, target: Target) -> Change:
    line = target.site.line(setting.key)
    old, new = target.site.get(setting.key) or setting.default or "", setting.value
    if not _replaces(setting, target):
        scripts = list(filter(None, target.site.get_all(setting.key)))
        old, new = ",".join(scripts), ",".join([*scripts, new])
    return Change(setting.key, old, new, setting.why, line.where if line else "")


def _replaces(setting: Setting, target: Target) -> bool:
    return not accumulates(setting.key, target.version)


def _slurm_conf(target: Target) -> Iterator[ManualStep]:
    site, line = target.site, f"Include {site_conf.CONF_FILE}"
    include, later = site.our_include, site.after_our_include
    if include is None:
        yield ManualStep(
            str(site.path), "add as the last line", line, "slurm.conf does not include ours"
        )
        return
    overridden = [
        setting.key
        for setting in cluster_settings(target)
        if later.get(setting.key) not in (None, setting.value) and _replaces(setting, target)
    ]
    if include.value != site_conf.CONF_FILE:
        lack = "workers are not sent a file that is included by its path"
        yield ManualStep(str(include.path), f"replace line {include.number} with", line, lack)
    if overridden:
        lack = f"lines after {include.where} undo our {', '.join(overridden)}"
        yield ManualStep(str(site.path), "move this to the end", line, lack)


def topology_steps(target: Target) -> Iterator[ManualStep]:
    if not target.needs_switches or target.writes_topology_yaml:
        return
    if target.uses_topology_yaml:
        if not all(entry in target.files.topologies for entry in topology.entries(target)):
            path = target.site.path.with_name("topology.yaml")
            action = "drop the entries of the same names, and end the list with the contents of"
            ours = str(target.folder / site_conf.TOPOLOGY_YAML_FILE)
            yield ManualStep(str(path), action, ours, "topology.yaml lacks today's slices")
    elif not any(line.key == "include" for line in target.files.topology or ()):
        action = _adding(target.files.topology is not None)
        path = target.site.path.with_name("topology.conf")
        yield ManualStep(
            str(path), action, f"Include {site_conf.TOPOLOGY_FILE}", "slices have no switches"
        )


def _gres(target: Target) -> Iterator[ManualStep]:
    if nodes.needs_our_file(target) and not nodes.includes_our_file(target):
        path, line = target.site.path.with_name("gres.conf"), f"Include {site_conf.GRES_FILE}"
        lack = "AutoDetect covers the TPU nodes, which stops slurmctld or their slurmd"
        yield ManualStep(str(path), _adding(target.files.gres is not None), line, lack)


def _job_submit(target: Target) -> Iterator[ManualStep]:
    path = str(target.site.path.with_name("job_submit.lua"))
    line = f"dofile({lua_string(str(target.folder / site_conf.GUARD_FILE))})"
    text = target.files.job_submit
    code = _LUA_COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text or "")
    action = _adding(text is not None)
    # Lua allows nothing after a `return`, and Slurm's own example ends with one.
    if last := _LUA_LAST_RETURN.search(code):
        number = code.count("\n", 0, last.start()) + 1
        action = f"add just before the `return` on line {number}"
    lack = "the submit guard is not loaded, so a job could split a slice"
    loaded = code.rfind(site_conf.GUARD_FILE)
    if loaded < 0:
        yield ManualStep(path, action, line, lack)
    elif _LUA_ENTRY.search(code, loaded) or (last and last.start() < code.rfind("\n", 0, loaded)):
        yield ManualStep(path, f"remove the misplaced dofile, and {action}", line, lack)


def _adding(exists: bool) -> str:
    return "add as the last line" if exists else "a new file, write"
