"""Installing our files beside the site's slurm.conf: their text, and the site's own steps.

The site's files are only read. What they must include is returned as manual steps, which either the
admin or `install` takes.
"""

import os
import pwd
import re
import sys
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.config import load
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm import hostlist, site_conf, version
from slurm_tpu.slurm.render import guard, nodes, settings, topology
from slurm_tpu.slurm.render.guard import lua_string
from slurm_tpu.slurm.render.settings import Setting, accumulates, cluster_settings, site_scripts
from slurm_tpu.slurm.render.target import Programs, SiteFiles, Target
from slurm_tpu.slurm.site_conf import (
    Line,
    SiteConf,
    format_line,
    read_lines,
    read_site_conf,
    read_text,
)

_NOTICE = f"{site_conf.SIGNATURE} Do not edit: change the config and render again."

_PROGRAM_NAMES = (
    ("slurm-tpu-resume", "slurm-tpu-suspend", "slurm-tpu-resume-fail"),
    ("resume.py", "suspend.py", "resume_fail.py"),
)

_LUA_COMMENT = re.compile(r"--\[(=*)\[.*?\]\1\]|--[^\n]*", re.DOTALL)
_LUA_ENTRY = re.compile(r"function\s+slurm_job_(submit|modify)\b|slurm_job_(submit|modify)\s*=")
_LUA_LAST_RETURN = re.compile(r"^[ \t]*return\b(?:(?!\bend\b).)*\Z", re.DOTALL | re.MULTILINE)


@dataclass(frozen=True)
class ManualStep:
    """Describes an edit that the admin must make to one of the site's files."""

    file: str
    action: str
    line: str
    lack: str  # what is wrong until the admin takes this step


@dataclass(frozen=True)
class Change:
    """Describes a setting that has another value with our Include than without."""

    key: str
    old: str
    new: str
    why: str
    where: str = ""  # the file and line of `old`; empty where that is Slurm's default


def render(target: Target) -> dict[str, str]:
    """Returns the text of each file by name. slurm-tpu.conf is last, as it refers to the others."""
    files = {
        site_conf.GUARD_FILE: f"-- {_NOTICE}\n\n{guard.guard_script(target)}",
        site_conf.PROLOG_FILE: f"#!/bin/bash\n# {_NOTICE}\n\n{settings.prolog_script(target)}",
        site_conf.TOPOLOGY_FILE: _with_notice(topology.topology_conf(target)),
    }
    if nodes.has_gres_file(target):
        files[site_conf.GRES_FILE] = _with_notice(nodes.gres_conf(target))
    if target.writes_topology_yaml:
        files[site_conf.WHOLE_TOPOLOGY_FILE] = _with_notice(topology.whole_topology_yaml(target))
    elif target.uses_topology_yaml and target.needs_switches:
        files[site_conf.TOPOLOGY_YAML_FILE] = _with_notice(topology.topology_yaml(target))
    return files | {site_conf.CONF_FILE: _with_notice(_slurm_conf(target))}


def read_site_files(slurm_conf: Path) -> SiteFiles:
    """Reads slurm.conf and the site's files beside it. Any may be missing, slurm.conf too."""
    conf = read_site_conf(slurm_conf) if slurm_conf.exists() else SiteConf(slurm_conf)
    topology = slurm_conf.with_name("topology.conf")
    yaml_path = slurm_conf.with_name(site_conf.WHOLE_TOPOLOGY_FILE)
    return SiteFiles(
        conf=conf,
        topology=tuple(read_lines(topology, site_conf.TOPOLOGY_FILE))
        if topology.exists()
        else None,
        topology_yaml=None if our_topology_yaml(slurm_conf.parent) else text_if_any(yaml_path),
        job_submit=text_if_any(slurm_conf.with_name("job_submit.lua")),
        gres=text_if_any(slurm_conf.with_name("gres.conf")),
        prolog_calls_ours=any(
            site_conf.PROLOG_FILE.encode() in _head(Path(script)) for script in site_scripts(conf)
        ),
        gres_lines=_lines_if_any(slurm_conf.with_name("gres.conf"), skip=site_conf.GRES_FILE),
        cgroup=_lines_if_any(slurm_conf.with_name("cgroup.conf")),
        has_tpu_yaml=slurm_conf.with_name("tpu.yaml").exists(),
        last_render=text_if_any(slurm_conf.with_name(site_conf.CONF_FILE)),
        retries_lookups=any(Path("/usr/lib").glob("*/slurm-wlm")),
    )


def our_topology_yaml(folder: Path) -> str | None:
    """Returns the text of topology.yaml if `render` wrote it, and otherwise None."""
    text = text_if_any(folder / site_conf.WHOLE_TOPOLOGY_FILE)
    return text if text and site_conf.WHOLE_TOPOLOGY_MARK in text.splitlines() else None


def text_if_any(path: Path) -> str | None:
    return read_text(path) if path.exists() else None


def find_programs(folder: str | None) -> Programs:
    """Returns the paths of our programs in `folder`, or else where they were installed."""
    installed = [
        sysconfig.get_path("scripts"),
        os.path.dirname(os.path.realpath(sys.argv[0])),
        *os.get_exec_path(),
    ]
    for candidate in [folder] if folder else installed:
        for names in _PROGRAM_NAMES if folder else _PROGRAM_NAMES[:1]:
            paths = [os.path.abspath(os.path.join(candidate, name)) for name in names]
            if all(os.path.isfile(path) and os.access(path, os.X_OK) for path in paths):
                return Programs(*paths)
    choices = " or ".join(", ".join(names) for names in _PROGRAM_NAMES)
    raise UsageError(
        f"{folder or installed[0]} lacks the executable programs ({choices}); "
        "name their folder with --programs"
    )


def is_found_by_programs(config_path: Path, slurm_conf: Path) -> bool:
    """Returns whether that is the config which our programs find when slurmctld runs them."""
    beside = slurm_conf.with_name(load.FILE_NAME)
    found = beside if beside.exists() else load.DEFAULT_PATH
    return os.path.realpath(found) == os.path.realpath(config_path)


def barrier(path: Path, user: str, access: int = os.X_OK) -> Path | None:
    """Returns the first part of `path` whose mode denies `user` that access, if the user exists."""
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        return None
    groups = os.getgrouplist(user, account.pw_gid)
    real = Path(os.path.realpath(path))
    for step in filter(os.path.exists, [*reversed(real.parents), real]):
        status = step.stat()
        shift = 6 if status.st_uid == account.pw_uid else 3 if status.st_gid in groups else 0
        needed = access if step == real else os.X_OK
        if account.pw_uid != 0 and not status.st_mode >> shift & needed:
            return step
    return None


def write_files(folder: Path, files: dict[str, str]) -> list[str]:
    """Writes the files, and returns the names of those that changed.

    No file is replaced until all are on disk. A topology.yaml of ours that is no longer needed is
    removed, because it makes Slurm ignore topology.conf.
    """
    staged: dict[str, str] = {}
    try:
        for name in files:
            refuse_a_sites_file(folder / name)
        folder.mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            if not _is_current(folder / name, text):
                descriptor, staged[name] = tempfile.mkstemp(prefix=f".{name}.", dir=folder)
                _fill(descriptor, text)
        for name, temporary in staged.items():
            os.replace(temporary, folder / name)
        unneeded = site_conf.CONF_FILE in files and site_conf.WHOLE_TOPOLOGY_FILE not in files
        if unneeded and our_topology_yaml(folder):
            (folder / site_conf.WHOLE_TOPOLOGY_FILE).unlink()
    except OSError as error:
        raise Error(f"cannot write to {folder}: {error.strerror}") from None
    finally:
        for temporary in staged.values():
            Path(temporary).unlink(missing_ok=True)
    return list(staged)


def setting_changes(target: Target) -> list[Change]:
    """Returns each setting whose value our Include changes, Slurm's defaults included."""
    found = (_change(setting, target) for setting in cluster_settings(target))
    return [change for change in found if change.old.lower() != change.new.lower()]


def manual_steps(target: Target) -> list[ManualStep]:
    """Returns the edits that the site has yet to make to its own files."""
    return [
        *_slurm_conf_steps(target),
        *topology_steps(target),
        *_gres_steps(target),
        *_job_submit_steps(target),
    ]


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
        action = _how_to_add(target.files.topology is not None)
        path = target.site.path.with_name("topology.conf")
        yield ManualStep(
            str(path), action, f"Include {site_conf.TOPOLOGY_FILE}", "slices have no switches"
        )


def lua_code(text: str) -> str:
    """Returns a Lua script without its comments, and with every line in its place."""
    return _LUA_COMMENT.sub(lambda comment: "\n" * comment[0].count("\n"), text)


def last_return_line(script: str) -> int | None:
    """Returns the number of the line with the `return` that ends a Lua script, if one does.

    Lua allows nothing after it, and Slurm's own example ends with one.
    """
    code = lua_code(script)
    last = _LUA_LAST_RETURN.search(code)
    return code.count("\n", 0, last.start()) + 1 if last else None


def _with_notice(lines: list[str]) -> str:
    return "\n".join([f"# {_NOTICE}", "", *lines, ""])


def _slurm_conf(target: Target) -> list[str]:
    config = target.config
    lines = ["# slurm-tpu reads these lines back, even when its config is broken."]
    lines += site_conf.notes(
        {
            "nodes": hostlist.fold(target.nodes),
            "state_dir": config.state_dir,
            "log_dir": config.log_dir,
            "bin_dir": config.slurm.bin_dir,
            "placeholder_address": config.slurm.placeholder_address,
            "report_port": str(config.report_port),
            "slurm_version": version.spell(target.version),
            "folder": str(target.folder),
            **site_conf.topology_notes(target.blocks),
        }
    )
    why = ""
    for setting in cluster_settings(target):
        if setting.why != why:
            why = setting.why
            lines += ["", f"# {why}"]
        lines.append(format_line({setting.key: setting.value}))
    for nodeset in target.nodesets:
        accelerator = nodeset.accelerator
        lines += [
            "",
            f"# {nodeset.node_count // accelerator.hosts} x {accelerator.name}",
            format_line(nodes.node_record(target, nodeset)),
            format_line(nodes.partition_record(target, nodeset)),
        ]
    return lines


def _lines_if_any(path: Path, skip: str = "") -> tuple[Line, ...]:
    return tuple(read_lines(path, skip)) if path.exists() else ()


def refuse_a_sites_file(path: Path) -> None:
    if os.path.lexists(path) and site_conf.SIGNATURE.encode() not in _head(path, 1024):
        raise UsageError(
            f"{path} was not written by slurm-tpu, so nothing was written; move it away"
        )


def _head(path: Path, size: int = 1 << 20) -> bytes:
    """Returns the file's first `size` bytes, or no bytes if it cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""


def _is_current(path: Path, text: str) -> bool:
    mode = mode_of(text)
    return path.exists() and path.stat().st_mode & mode == mode and path.read_bytes() == _data(text)


def _fill(descriptor: int, text: str) -> None:
    with open(descriptor, "wb") as file:
        os.fchmod(descriptor, mode_of(text))
        file.write(_data(text))
        file.flush()
        os.fsync(descriptor)


def mode_of(text: str) -> int:
    """Returns a file's mode, whatever the umask: every user's `srun` reads the included files."""
    return 0o755 if text.startswith("#!") else 0o644


def _data(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _change(setting: Setting, target: Target) -> Change:
    line = target.site.line(setting.key)
    old, new = target.site.get(setting.key) or setting.default or "", setting.value
    if not _replaces(setting, target):
        scripts = list(filter(None, target.site.get_all(setting.key)))
        old, new = ",".join(scripts), ",".join([*scripts, new])
    return Change(setting.key, old, new, setting.why, line.where if line else "")


def _replaces(setting: Setting, target: Target) -> bool:
    return not accumulates(setting.key, target.version)


def _slurm_conf_steps(target: Target) -> Iterator[ManualStep]:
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


def _gres_steps(target: Target) -> Iterator[ManualStep]:
    if nodes.needs_gres_file(target) and not nodes.includes_gres_file(target):
        path, line = target.site.path.with_name("gres.conf"), f"Include {site_conf.GRES_FILE}"
        lack = "AutoDetect covers the TPU nodes, which stops slurmctld or their slurmd"
        yield ManualStep(str(path), _how_to_add(target.files.gres is not None), line, lack)


def _job_submit_steps(target: Target) -> Iterator[ManualStep]:
    path = str(target.site.path.with_name("job_submit.lua"))
    line = f"dofile({lua_string(str(target.folder / site_conf.GUARD_FILE))})"
    text = target.files.job_submit
    code = lua_code(text or "")
    action = _how_to_add(text is not None)
    if last := last_return_line(code):
        action = f"add just before the `return` on line {last}"
    lack = "the submit guard is not loaded, so a job could split a slice"
    loaded = code.rfind(site_conf.GUARD_FILE)
    if loaded < 0:
        yield ManualStep(path, action, line, lack)
    elif _LUA_ENTRY.search(code, loaded) or (last and last <= code.count("\n", 0, loaded)):
        yield ManualStep(path, f"remove the misplaced dofile, and {action}", line, lack)


def _how_to_add(exists: bool) -> str:
    return "add as the last line" if exists else "a new file, write"
