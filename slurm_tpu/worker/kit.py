"""The folder that the slurmd container gets: our scripts, their data and the site's files."""

from __future__ import annotations

import base64
import hashlib
import os
import pkgutil
import shutil
import zlib
from pathlib import Path
from typing import Callable, Iterable

from slurm_tpu.worker.containers import KIT, job_defaults, runtime_holds_devices, spool_dir
from slurm_tpu.worker.host import ThisHost
from slurm_tpu.worker.settings import Bind, File, Hook, Settings
from slurm_tpu.worker.storage import is_within
from slurm_tpu.worker.system import BootError, write

SCRIPTS = (
    "entrypoint.sh",
    "hook.sh",
    "accounts.sh",
    "prolog.sh",
    "earlier_output.sh",
    "task_prolog.sh",
    "task_epilog.sh",
    "epilog.sh",
    "notice.sh",
    "one_zone.sh",
    "reboot.sh",
    "task_image.sh",
    "image_setup.sh",
    "image_comment.sh",
    "oci_run.sh",
    "run_in_image.sh",
)
WRAPPED = ("Prolog", "TaskProlog", "TaskEpilog", "Epilog")
NO_HOOK = ("/bin/true", "/usr/bin/true")  # what slurm.conf names where the site has no script
# Slurm pastes the image's name (%b) and the command (%@) into a shell's line, and misquotes them.
# So they stand in a comment, from which run_in_image.sh reads them.
OCI_CONF = (
    "IgnoreFileConfigJson=true",
    "CreateEnvFile=null",
    rf'RunTimeRun="environment=%e; . {KIT}/oci_run.sh \#%b \#%@"',
    *(f'RunTime{action}="true"' for action in ("Query", "Kill", "Delete")),
)


def build(folder: Path, settings: Settings, host: ThisHost, image_env: dict[str, str]) -> None:
    if folder.exists():
        shutil.rmtree(folder)
    for name in SCRIPTS:
        write(folder / name, _script(name), 0o755)
    ours = settings.tpu_service is None and not runtime_holds_devices(settings.tpu)
    write_defaults(folder, settings, host, image_env)
    _write_lines(folder / "spool", [spool_dir(settings, host)])
    _write_lines(folder / "devices", host.devices if ours else ())
    _write_lines(folder / "slice", [host.slice_hostlist])
    _write_lines(folder / "unresolved", (name for name, known in host.peers.items() if not known))
    _write_includes(folder / "includes", settings.includes)
    if settings.job_images:
        _write_lines(folder / "oci.conf", OCI_CONF)


def write_defaults(
    folder: Path, settings: Settings, host: ThisHost, image_env: dict[str, str]
) -> None:
    defaults = job_defaults(settings, host, image_env)
    _write_lines(folder / "defaults", (f"{name}={value}" for name, value in defaults.items()))


def place_hooks(
    folder: Path, hooks: list[Hook], read: Callable[[str], bytes], mounts: list[Bind]
) -> list[Bind]:
    """Mounts that put the site's hooks where slurm.conf names them.

    The first of each WRAPPED kind is covered by hook.sh, which does our part and then runs the
    site's copy. `read` fetches a script that only the image, or one of its mounts, has.
    """
    # Slurm itself ships a hook that has a bare name.
    hooks = [hook for hook in hooks if hook.path.startswith("/")]
    wrapped = {hook.key: hook.path for hook in reversed(hooks) if hook.key in WRAPPED}.values()
    binds = {}
    for hook in hooks:
        if hook.path in NO_HOOK or (hook.file is None and hook.path not in wrapped):
            continue
        if match := _match_for(hook, mounts):
            binds[match] = Bind(str(folder / "hook.sh"), match, read_only=True)
            continue
        source = folder / "site" / hook.path.lstrip("/")
        _write_like(hook.file, source, _content(hook, read))
        if hook.path in wrapped:
            source = folder / "wrappers" / hook.path.lstrip("/")
            _write_like(hook.file, source, _script("hook.sh"))
        binds[hook.path] = Bind(str(source), hook.path, read_only=True)
    return list(binds.values())


def _match_for(hook: Hook, mounts: list[Bind]) -> str:
    """A path for hook.sh that fits a pattern which matched nothing on the controller.

    Never on a mount, where Docker would leave an empty file among the site's own scripts.
    """
    if "*" not in hook.path or any(is_within(hook.path, mount.target) for mount in mounts):
        return ""
    return hook.path.replace("*", "00-slurm-tpu")


def _content(hook: Hook, read: Callable[[str], bytes]) -> bytes:
    if hook.file:
        return _unpack(hook.file)
    try:
        return read(hook.path)
    except BootError as error:
        if hook.key == "TaskEpilog":  # Slurm fails no job for the lack of this one
            return b"#!/bin/sh\n"
        raise BootError(
            f"{hook.key}={hook.path} is neither on the controller nor in the image, or SlurmUser"
            f" may not read it there: {error}"
        ) from error


def _write_includes(folder: Path, includes: dict[str, File | None]) -> None:
    """Write the included files, and a list of where the entrypoint is to link each."""
    files = {path: file for path, file in includes.items() if file}
    names = {path: hashlib.sha256(path.encode()).hexdigest()[:16] for path in files}
    for path, file in files.items():
        _write_like(file, folder / names[path], _unpack(file))
    _write_lines(folder / "list", (f"{name} {path}" for path, name in names.items()))


def _write_like(original: File | None, path: Path, content: bytes) -> None:
    """Writes a file with the owner and mode of the controller's, or else as a public script."""
    write(path, content, 0o600)
    if original:
        os.chown(path, original.uid, original.gid)
    path.chmod(original.mode if original else 0o755)


def _script(name: str) -> bytes:
    return pkgutil.get_data("slurm_tpu.worker", f"inside/{name}") or b""


def _unpack(file: File) -> bytes:
    return zlib.decompress(base64.b64decode(file.packed))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    write(path, "".join(f"{line}\n" for line in lines).encode(), 0o644)
