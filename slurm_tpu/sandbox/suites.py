"""Provides the Slurm that the sandbox runs: the machine's own, or that of a Debian suite.

A suite's packages are unpacked, never installed, and laid over /usr inside the namespace. So its
Slurm has the usual paths, and the machine's Python still runs beside it.
"""

import os
import re
import shutil
import sysconfig
import zlib
from pathlib import Path

from filelock import FileLock

from slurm_tpu.errors import UsageError
from slurm_tpu.sandbox.namespace import CommandRunner

SYSTEM = "system"
CACHE = Path("/var/cache/slurm-tpu")
LIBRARIES = Path("usr/lib") / str(sysconfig.get_config_var("MULTIARCH"))
PLUGINS = LIBRARIES / "slurm-wlm"
_PACKAGES = ("slurmctld", "slurmd", "slurmdbd", "slurm-client", "munge")
_UNPACK = 'dpkg-deb --fsys-tarfile "$1" | tar --extract --keep-directory-symlink --directory "$2"'


def is_fetched(suite: str) -> bool:
    return suite == SYSTEM or _home(suite).is_dir()


def fetch(suite: str) -> None:
    """Downloads and unpacks a suite's Slurm, unless the cache has it."""
    if is_fetched(suite):
        return
    CACHE.mkdir(parents=True, exist_ok=True)
    with FileLock(CACHE / f"{suite}.lock"):
        if is_fetched(suite):
            return
        partial = CACHE / f"{suite}.partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            _download(suite, partial / "download")
            _unpack(partial / "download/var/cache/apt/archives", partial)
            shutil.rmtree(partial / "download")
            partial.rename(_home(suite))
        finally:
            shutil.rmtree(partial, ignore_errors=True)


def mount(suite: str, runner: CommandRunner) -> None:
    """Makes the suite's Slurm the installed one, as seen from `runner`."""
    if suite == SYSTEM:
        return
    slurm, base = _home(suite) / "slurm", _home(suite) / "base"
    # A library serves programs built for its older releases, so the newer system's go on top.
    newer, older = sorted((base, Path("/")), key=_glibc_version, reverse=True)
    runner.overlay("/" / LIBRARIES, slurm / LIBRARIES, newer / LIBRARIES, older / LIBRARIES)
    runner.bind(slurm / PLUGINS, "/" / PLUGINS)
    for programs in ("usr/bin", "usr/sbin"):
        runner.overlay(f"/{programs}", slurm / programs, Path("/", programs))


def _home(suite: str) -> Path:
    """Returns the suite's folder. Its name hashes the packages, so a stale one is not reused."""
    if not re.fullmatch("[a-z]+", suite):
        raise UsageError(f"{suite!r} is not a Debian suite; try bookworm, trixie or sid")
    return CACHE / f"{suite}-{zlib.crc32(' '.join(_PACKAGES).encode()):08x}"


def _download(suite: str, target: Path) -> None:
    proxies = {name: value for name, value in os.environ.items() if name.endswith("_proxy")}
    CommandRunner(env=proxies).run(
        *("debootstrap", "--download-only", "--variant=minbase", "--force-check-gpg"),
        *(f"--include={','.join(_PACKAGES)}", suite, target),
        timeout=1800,
    )


def _unpack(archives: Path, home: Path) -> None:
    for layer in ("slurm", "base"):
        (home / layer / "usr/lib").mkdir(parents=True)
        (home / layer / "lib").symlink_to("usr/lib")
    for package in archives.glob("*.deb"):
        if package.name.startswith(("slurm", "munge", "libmunge")):
            CommandRunner().run("sh", "-c", _UNPACK, "sh", package, home / "slurm")
        elif "lib" in package.name.partition("_")[0]:
            CommandRunner().run("sh", "-c", _UNPACK, "sh", package, home / "base")
    # Installing would have given these their plain names, through update-alternatives.
    for program in (home / "slurm/usr").glob("*bin/*-wlm"):
        program.with_name(program.name.removesuffix("-wlm")).symlink_to(program.name)


def _glibc_version(root: Path) -> int:
    symbol_versions = re.findall(rb"GLIBC_2\.(\d+)", (root / LIBRARIES / "libc.so.6").read_bytes())
    return max(map(int, symbol_versions))
