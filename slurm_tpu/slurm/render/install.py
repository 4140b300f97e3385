"""The disk side of rendering: reading the site's files, finding the programs, writing ours."""

import os
import pwd
import sys
import sysconfig
import tempfile
from pathlib import Path

from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm import site_conf
from slurm_tpu.slurm.render.settings import site_scripts
from slurm_tpu.slurm.render.target import Programs, SiteFiles
from slurm_tpu.slurm.site_conf import SiteConf, read_site_conf
from slurm_tpu.slurm.syntax import Line, read_lines, read_text

_PROGRAM_NAMES = (
    ("slurm-tpu-resume", "slurm-tpu-suspend", "slurm-tpu-resume-fail"),
    ("resume.py", "suspend.py", "resume_fail.py"),
)


def read_site_files(slurm_conf: Path) -> SiteFiles:
    """Read slurm.conf and the site's files beside it. Any may be missing, slurm.conf too."""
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
        plugstack=text_if_any(slurm_conf.with_name("plugstack.conf")),
        prolog_calls_ours=any(
            site_conf.PROLOG_FILE.encode() in _head(Path(script)) for script in site_scripts(conf)
        ),
        gres_lines=_lines_if_any(slurm_conf.with_name("gres.conf"), skip=site_conf.GRES_FILE),
        cgroup=_lines_if_any(slurm_conf.with_name("cgroup.conf")),
        last_render=text_if_any(slurm_conf.with_name(site_conf.CONF_FILE)),
    )


def our_topology_yaml(folder: Path) -> str | None:
    """The text of topology.yaml, if `render` wrote it."""
    text = text_if_any(folder / site_conf.WHOLE_TOPOLOGY_FILE)
    return text if text and site_conf.WHOLE_TOPOLOGY_MARK in text.splitlines() else None


def _lines_if_any(path: Path, skip: str = "") -> tuple[Line, ...]:
    return tuple(read_lines(path, skip)) if path.exists() else ()


def text_if_any(path: Path) -> str | None:
    return read_text(path) if path.exists() else None


def find_programs(folder: str | None) -> Programs:
    """The paths of our programs: in `folder`, or else wherever this installation put them."""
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


def barrier(path: Path, user: str) -> Path | None:
    """The first step of `path` whose mode keeps `user` out, if that user exists here."""
    try:
        account = pwd.getpwnam(user)
    except KeyError:
        return None
    groups = os.getgrouplist(user, account.pw_gid)
    real = Path(os.path.realpath(path))
    for step in filter(os.path.exists, [*reversed(real.parents), real]):
        status = step.stat()
        shift = 6 if status.st_uid == account.pw_uid else 3 if status.st_gid in groups else 0
        if account.pw_uid != 0 and not status.st_mode >> shift & 1:
            return step
    return None


def write_files(folder: Path, files: dict[str, str]) -> list[str]:
    """Write the files, and name those that changed. None is replaced until all are on disk.

    A topology.yaml of ours goes with the slurm-tpu.conf that needed it, as it hides topology.conf.
    """
    staged: dict[str, str] = {}
    try:
        for name in files:
            _refuse_a_sites_file(folder / name)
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


def _refuse_a_sites_file(path: Path) -> None:
    if os.path.lexists(path) and site_conf.SIGNATURE.encode() not in _head(path, 1024):
        raise UsageError(
            f"{path} was not written by slurm-tpu, so nothing was written; "
            "move it away, or choose another --out"
        )


def _head(path: Path, size: int = 1 << 20) -> bytes:
    """The file's first `size` bytes, or none if it cannot be read."""
    try:
        with path.open("rb") as file:
            return file.read(size)
    except OSError:
        return b""


def _is_current(path: Path, text: str) -> bool:
    mode = _mode(text)
    return path.exists() and path.stat().st_mode & mode == mode and path.read_bytes() == _data(text)


def _fill(descriptor: int, text: str) -> None:
    with open(descriptor, "wb") as file:
        os.fchmod(descriptor, _mode(text))
        file.write(_data(text))
        file.flush()
        os.fsync(descriptor)


def _mode(text: str) -> int:
    """A file's mode, whatever the umask: every user's `srun` reads what slurm.conf includes."""
    return 0o755 if text.startswith("#!") else 0o644


def _data(text: str) -> bytes:
    return text.encode(errors="surrogateescape")
