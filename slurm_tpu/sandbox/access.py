"""Lets the sandbox's users run our Python, even from a folder that is closed to them.

Nothing on the machine is opened. Inside the namespace an empty folder covers the closed one, and
only the wanted folders are put back, at the paths that their scripts know them by.
"""

import stat
import sys
import sysconfig
from collections.abc import Iterable
from pathlib import Path

import slurm_tpu
from slurm_tpu.sandbox.namespace import CommandRunner


def python_folders() -> list[Path]:
    """The interpreter, its libraries and this package."""
    libraries = (path for path in sys.path if path.endswith(("site-packages", "dist-packages")))
    installed = (sys.prefix, sys.base_prefix, sysconfig.get_path("scripts"))
    return [Path(path) for path in (*installed, *libraries, *slurm_tpu.__path__)]


def expose(
    place: CommandRunner, folders: Iterable[Path], covers: dict[Path, Path], scratch: Path
) -> None:
    """Mount `covers` (target to source), and keep `folders` readable by everyone all the same."""
    present = [folder for folder in folders if folder.is_dir()]
    wanted = _outermost((*present, *map(Path.resolve, present)))
    closed = _outermost(
        parent
        for folder in wanted
        for parent in (folder, *folder.parents)
        if not _is_open(parent) and not _is_under(parent, covers)
    )
    hidden = [folder for folder in wanted if _is_under(folder, [*closed, *covers])]
    for index, folder in enumerate(hidden):
        _set_aside(place, folder, scratch / str(index))
    for folder in closed:
        place.run("mount", "-t", "tmpfs", "-o", "mode=755", "tmpfs", folder)
    for target, source in covers.items():
        place.bind(source, target)
    for index, folder in enumerate(hidden):
        place.run("install", "-d", folder)
        place.bind(scratch / str(index), folder)


def _set_aside(place: CommandRunner, folder: Path, spot: Path) -> None:
    spot.mkdir(parents=True)
    if _is_open(folder):
        place.bind(folder, spot)
    else:  # made under a strict umask, so its files are closed too
        place.run("cp", "--archive", "--no-target-directory", folder, spot)
        place.run("chmod", "--recursive", "a+rX", spot)


def _is_open(folder: Path) -> bool:
    return bool(folder.stat().st_mode & stat.S_IXOTH)


def _is_under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _outermost(folders: Iterable[Path]) -> list[Path]:
    unique = set(folders)
    return sorted(folder for folder in unique if unique.isdisjoint(folder.parents))
