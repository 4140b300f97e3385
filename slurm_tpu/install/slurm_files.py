"""Works out the edits of Slurm's files that install slurm-tpu, and those that remove it.

Each list is in an order in which no file ever names one that is missing.
"""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path

from slurm_tpu.errors import UsageError
from slurm_tpu.install import edits, site_lines
from slurm_tpu.install.edits import Edit
from slurm_tpu.slurm import site_conf
from slurm_tpu.slurm.render import install, topology
from slurm_tpu.slurm.render.target import SiteFiles, Target
from slurm_tpu.slurm.site_conf import Line

# Our files that are made for programs to read, so that a diff of them would only hide the others.
UNSHOWN = (
    *(site_conf.GUARD_FILE, site_conf.PROLOG_FILE),
    *(site_conf.TOPOLOGY_FILE, site_conf.TOPOLOGY_YAML_FILE),
)
_OURS = (*UNSHOWN, site_conf.GRES_FILE, site_conf.CONF_FILE)
_JOB_SUBMIT = "job_submit.lua"


class _Drafts:
    """The new text of each file that has been changed, by its real path."""

    def __init__(self) -> None:
        self._texts: dict[Path, str | None] = {}

    def add(self, path: Path, change: Callable[[str | None], str]) -> None:
        self._texts[edits.resolve(path)] = change(self._text(path))

    def remove(self, path: Path, change: Callable[[str], str | None], top: Path) -> None:
        """Takes lines out. An emptied file stays if a link or an Include would miss it."""
        if (text := self._text(path)) is not None:
            rest, may_go = change(text), path == top and not path.is_symlink()
            self._texts[edits.resolve(path)] = "" if rest is None and not may_go else rest

    def edits(self) -> list[Edit]:
        return [edit for path, text in self._texts.items() for edit in edits.to_text(path, text)]

    def _text(self, path: Path) -> str | None:
        real = edits.resolve(path)
        return self._texts[real] if real in self._texts else edits.text_of(real)


def to_install(target: Target, rendered: dict[str, str]) -> list[Edit]:
    """Returns the edits that write our files, and then take each of `render`'s manual steps."""
    folder, found = target.folder, []
    for name, text in rendered.items():
        install.refuse_a_sites_file(folder / name)
        found += edits.to_text(folder / name, text, install.mode_of(text))
    found += _with_our_lines(target)
    if site_conf.WHOLE_TOPOLOGY_FILE not in rendered:
        found += _without_our_topology_yaml(folder)
    return found


def to_remove_lines(files: SiteFiles) -> list[Edit]:
    """Returns the edits after which a restarted slurmctld knows nothing of slurm-tpu."""
    drafts, folder = _Drafts(), files.conf.path.parent
    for top, name, lines in _includes(files):
        _remove_includes(drafts, top, name, lines)
    drafts.remove(folder / _JOB_SUBMIT, site_lines.without_dofile, top=folder / _JOB_SUBMIT)
    if any(site_lines.OUR_TOPOLOGY.fullmatch(str(e.get("topology"))) for e in files.topologies):
        _change_topologies(drafts, folder, [])
    return [*drafts.edits(), *_without_our_topology_yaml(folder)]


def to_remove_files(folder: Path) -> list[Edit]:
    """Returns the edits that delete our files, which a running slurmctld must no longer use."""
    ours = (name for name in _OURS if site_conf.SIGNATURE in (edits.text_of(folder / name) or ""))
    return [edit for name in ours for edit in edits.to_text(folder / name, None)]


def read_at_start(files: SiteFiles) -> set[Path]:
    """Returns the files, the site's and ours, whose edits need a restart of slurmctld."""
    lines = (*files.conf.lines, *(files.topology or ()), *files.gres_lines)
    names = (site_conf.CONF_FILE, site_conf.TOPOLOGY_FILE, site_conf.GRES_FILE)
    beside = (*names, site_conf.WHOLE_TOPOLOGY_FILE, site_conf.GUARD_FILE, _JOB_SUBMIT)
    return {line.path for line in lines} | set(map(files.conf.path.with_name, beside))


def _with_our_lines(target: Target) -> list[Edit]:
    """Returns the edits of the site's files. A line of ours in the wrong place is moved."""
    drafts, folder = _Drafts(), target.folder
    due = {Path(step.file).name: step for step in install.manual_steps(target)}
    if site_conf.WHOLE_TOPOLOGY_FILE in due:
        _change_topologies(drafts, folder, topology.topology_yaml(target))
    if step := due.get(_JOB_SUBMIT):
        drafts.remove(folder / _JOB_SUBMIT, site_lines.without_dofile, top=folder / _JOB_SUBMIT)
        drafts.add(folder / _JOB_SUBMIT, partial(site_lines.with_dofile, line=step.line))
    wanted = {step.line for step in due.values()}
    for top, name, lines in reversed(_includes(target.files)):
        if f"Include {name}" in wanted:
            _remove_includes(drafts, top, name, lines)
            drafts.add(top, partial(site_lines.with_include, name=name))
    return drafts.edits()


def _includes(files: SiteFiles) -> list[tuple[Path, str, Iterable[Line]]]:
    """Returns each site file that may include one of ours, with the name of ours and its lines."""
    slurm_conf = files.conf.path
    return [
        (slurm_conf, site_conf.CONF_FILE, files.conf.lines),
        (slurm_conf.with_name("topology.conf"), site_conf.TOPOLOGY_FILE, files.topology or ()),
        (slurm_conf.with_name("gres.conf"), site_conf.GRES_FILE, files.gres_lines),
    ]


def _remove_includes(drafts: _Drafts, top: Path, name: str, lines: Iterable[Line]) -> None:
    for line in lines:
        if line.key == "include":  # the reader has followed all the others
            drafts.remove(line.path, partial(site_lines.without_include, name=name), top)


def _change_topologies(drafts: _Drafts, folder: Path, entries: list[str]) -> None:
    """Replaces our entries in the site's own topology.yaml."""
    path = folder / site_conf.WHOLE_TOPOLOGY_FILE
    try:
        drafts.remove(path, site_lines.without_topologies, top=path)
        if entries:
            drafts.add(path, lambda text: site_lines.with_topologies(text or "", entries))
    except ValueError as error:
        raise UsageError(f"cannot edit {path}, as {error}; rewrite it in that form") from None


def _without_our_topology_yaml(folder: Path) -> Iterator[Edit]:
    if install.our_topology_yaml(folder):
        yield from edits.to_text(folder / site_conf.WHOLE_TOPOLOGY_FILE, None)
