"""What the slurmd container and each service get: options, mounts, variables and files.

The kit is the folder with our scripts, their data and the site's hooks, which the slurmd container
mounts.
"""

from __future__ import annotations

import base64
import hashlib
import logging
import os
import re
import shutil
import zlib
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Callable, Iterable, Mapping

from slurm_tpu.worker import protocol, sharing
from slurm_tpu.worker.docker import Container
from slurm_tpu.worker.metadata import ThisHost
from slurm_tpu.worker.settings import Bind, File, Hook, Service, Settings, Slurm, Tpu
from slurm_tpu.worker.storage import on_host
from slurm_tpu.worker.system import LIB_DIR, BootError, is_within, resolve, write

log = logging.getLogger(__name__)

_VARIABLE_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")

_FROM_TPU_ENV = {
    "HOST_BOUNDS": "TPU_HOST_BOUNDS",
    "CHIPS_PER_HOST_BOUNDS": "TPU_CHIPS_PER_HOST_BOUNDS",
    "TOPOLOGY": "TPU_TOPOLOGY",
    "WRAP": "TPU_TOPOLOGY_WRAP",
    "ALT": "TPU_TOPOLOGY_ALT",
    "TPU_RUNTIME_METRICS_PORTS": "TPU_RUNTIME_METRICS_PORTS",
}

SLURMD = "slurmd"
# The host's side of the folders that protocol.py names. The first two are in the private folder.
NOTICES, JOBS = "notices", "jobs"
USERS = LIB_DIR / "users"  # on the boot disk, because some of the users' files are too
IMAGES = LIB_DIR / "images"  # jobs' own images, unpacked; the container has them at the same path
_ULIMITS = {"memlock": "-1", "nofile": "100000", "core": "0"}

_SCRIPTS = Path(__file__).with_name("inside")
# If one file is hooks of several kinds, the last wrapper here covers it.
_WRAPPERS = {
    **dict.fromkeys(("Prolog", "TaskProlog", "TaskEpilog", "Epilog"), "hook.sh"),
    protocol.HEALTH_CHECK: "health_check.sh",
}
_USED_BY_SRUN = ("SrunProlog", "SrunEpilog", protocol.CLI_FILTER)
# Slurm pastes the image's name (%b) and the command (%@) into a shell's line, and misquotes them.
# So they are put in a shell comment, from which run_in_image.sh reads them.
_OCI_CONF = (
    "IgnoreFileConfigJson=true",
    "CreateEnvFile=null",
    rf'RunTimeRun="environment=%e; . {protocol.KIT}/oci_run.sh \#%b \#%@"',
    *(f'RunTime{action}="true"' for action in ("Query", "Kill", "Delete")),
)


def slurmd(
    settings: Settings, host: ThisHost, kit: Path, private: Path, hooks: list[Bind]
) -> Container:
    """Returns the container in which slurmd and the jobs run."""
    owns_tpu = settings.tpu_service is None
    options = [f"--hostname={host.name}", "--user=0:0", "--no-healthcheck"]
    options.append("--security-opt=no-new-privileges")  # setuid programs give a job nothing
    options += ["--stop-signal=TERM", f"--stop-timeout={protocol.NOTICE_SECONDS}"]
    options += _common_options(settings, host, owns_tpu)
    if host.cgroup_v2:
        options.append("--cgroupns=private")
    if not (owns_tpu and settings.privileged):
        # slurmd needs these for its cgroup tree, for job images, and for the namespaces that it
        # makes under `sbatch --export=NONE`. The device filter stays on.
        options += ["--cap-add=SYS_ADMIN", "--security-opt=apparmor=unconfined"]
        # slurmstepd needs these for another user's tasks: to bind them to their CPUs, and to read
        # their memory and disk use. No task gets a capability.
        options += ["--cap-add=SYS_NICE", "--cap-add=SYS_PTRACE"]
    slurm, binds = settings.slurm, visible_binds(settings, settings.binds, private)
    return Container(
        name=SLURMD,
        image=settings.image,
        command=["/bin/sh", f"{protocol.KIT}/entrypoint.sh"],
        env={
            **settings.env,
            "SLURM_TPU_NODE": host.name,
            "SLURM_TPU_CONTROLLERS": ",".join(slurm.controllers),
            "SLURM_TPU_USER": slurm.user,
            "SLURM_TPU_UID": str(slurm.uid),
            "SLURM_TPU_SPOOL": spool_dir(settings, host),
            "SLURM_TPU_AUTH": slurm.auth,
            "SLURM_TPU_MUNGE_SOCKET": slurm.munge_socket,
            "SLURM_TPU_REBOOT_PROGRAM": _unless_mounted(slurm.reboot_program, binds),
            "SLURM_TPU_PREEMPTION_SIGNAL": settings.preemption_signal,
        },
        binds=_last_on_each_target(
            *binds,
            Bind(str(kit), protocol.KIT, read_only=True),
            Bind(str(private), protocol.PRIVATE),
            Bind(str(USERS), protocol.USERS),
            Bind(str(private / NOTICES), protocol.NOTICES),
            Bind(str(private / "hosts"), "/etc/hosts"),
            *(
                [Bind(str(private / sharing.CLAIMS), protocol.CLAIMS)]
                if settings.share_hosts
                else ()
            ),
            *(_for_job_images(private) if settings.job_images else ()),
            *hooks,
        ),
        options=options,
        # The container exits with 0 when Docker stops, so on-failure would not restart it. After
        # a reboot it cannot start until the agent replaces it, as its files in `private` are gone.
        restart="unless-stopped",
    )


def service(settings: Settings, host: ThisHost, spec: Service, private: Path) -> Container:
    """Returns the container for one of the nodeset's services."""
    defaults = _for_tpu_owner(settings.tpu, host) if spec.tpu else {}
    return Container(
        name=service_name(spec),
        image=spec.image,
        command=spec.command,
        env={**_tpu_facts(settings.tpu, host), **defaults, **spec.env},
        binds=[
            *visible_binds(settings, spec.binds, private),
            Bind(str(private / "hosts"), "/etc/hosts", read_only=True),
        ],
        options=_common_options(settings, host, spec.tpu),
    )


def job_defaults(settings: Settings, host: ThisHost, image_env: dict[str, str]) -> dict[str, str]:
    """Returns the variables that a task gets unless it has its own value.

    A task's environment comes from where the job was submitted, so the container's own variables
    would otherwise never reach it.
    """
    frameworks = {} if settings.tpu_service else _for_tpu_owner(settings.tpu, host)
    merged = {**_tpu_facts(settings.tpu, host), **frameworks, **image_env, **settings.env}
    # The TaskProlog prints one variable a line, and looks each name up as a shell variable.
    return {
        name: text
        for name, text in merged.items()
        if _VARIABLE_NAME.fullmatch(name) and "\n" not in text
    }


def write_shared_files(host: ThisHost, private: Path, controllers: Mapping[str, str] = {}) -> None:
    """Writes the files in `private` that the containers mount."""
    # Docker's --add-host would drop the VM's own lines, the metadata server's among them.
    known = {**host.peers, **controllers}
    names = "".join(f"{address} {name}\n" for name, address in known.items() if address)
    write(private / "hosts", names.encode() + Path("/etc/hosts").read_bytes(), 0o644)
    write(private / "cover", b"", 0o400)
    (private / sharing.CLAIMS).mkdir(exist_ok=True)
    (private / sharing.CLAIMS).chmod(0o755)
    relayed = (private / NOTICES / protocol.RELAYED_NOTICE).parent
    relayed.mkdir(parents=True, exist_ok=True)
    relayed.chmod(0o1777)  # sbcast writes the notice as the job's user
    with suppress(FileExistsError):
        os.mkfifo(private / protocol.NOTICE_FIFO, 0o600)


def spool_dir(settings: Settings, host: ThisHost) -> str:
    return _with_node_name(settings.slurm.spool_dir, host)


def paths_for_jobs(settings: Settings, host: ThisHost) -> dict[str, bool]:
    """Returns the paths that slurm.conf names for a job and its srun, and which are folders."""
    hooks = (hook.path for hook in settings.hooks if hook.key in _USED_BY_SRUN)
    return {
        **{path: False for path in hooks if path not in protocol.NO_HOOK},
        **dict.fromkeys([*settings.slurm.plugin_dirs, *_scratch_dirs(settings, host)], True),
    }


def service_name(spec: Service) -> str:
    return f"slurm-tpu-{spec.name}"


def services_here(settings: Settings, host: ThisHost) -> list[Service]:
    return [spec for spec in settings.services if host.worker == 0 or not spec.first_only]


def visible_binds(settings: Settings, own: list[Bind], private: Path) -> list[Bind]:
    """Returns a container's mounts: the storage, its own, and a cover over the key file."""
    binds = [
        *(Bind(share.path, share.path) for share in settings.shares),
        *(Bind(disk.path, disk.path, disk.read_only) for disk in settings.disks),
        *own,
    ]
    binds = [replace(bind, source=on_host(settings, bind.source)) for bind in binds]
    if settings.key_file:
        binds += _key_covers(Path(on_host(settings, settings.key_file)), binds, private / "cover")
    return _last_on_each_target(*binds)


def missing_controllers(slurm: Slurm) -> dict[str, str]:
    """Returns an address for each controller whose name this host cannot resolve.

    A site's own DNS may be the only one that knows the names. `slurm.controller` is preferred,
    because it says how workers reach the controllers. A backup that nobody can resolve gets the
    primary's address, because Slurm stalls on a name that has none.
    """
    missing = [name for name in slurm.names if not resolve(name)]
    if not missing:
        return {}
    addresses = (resolve(host) for host, _ in slurm.endpoints)
    configured = dict(zip(slurm.names, addresses))
    known = {name: configured.get(name) or there for name, there in slurm.names.items()}
    primary = next(filter(None, known.values()), "")
    found = {name: known[name] or primary for name in missing if primary}
    for name, address in found.items():
        log.info("%s does not resolve here, so containers will know it as %s", name, address)
    return found


def build_kit(folder: Path, settings: Settings, host: ThisHost, image_env: dict[str, str]) -> None:
    """Writes our scripts and their data into `folder`, in place of anything that it held."""
    if folder.exists():
        shutil.rmtree(folder)
    for source in _SCRIPTS.glob("*.sh"):
        write(folder / source.name, script(source.name), 0o755)
    jobs_have_devices = settings.tpu_service is None and not _runtime_holds_devices(settings.tpu)
    write_defaults(folder, settings, host, image_env)
    _write_lines(folder / "spool", [spool_dir(settings, host)])
    _write_lines(folder / "devices", host.devices if jobs_have_devices else ())
    _write_lines(folder / "slice", [host.slice_hostlist])
    _write_lines(folder / "unresolved", (name for name, known in host.peers.items() if not known))
    _write_includes(folder / "includes", settings.includes)
    _write_site_folders(folder, settings, host)
    _write_lines(folder / "shared_folders", _shared_folders(settings))
    if settings.job_images:
        _write_lines(folder / "oci.conf", _OCI_CONF)
    if settings.share_hosts:
        _write_chips(folder / "chips", host, settings.tpu.chips)


def write_defaults(
    folder: Path, settings: Settings, host: ThisHost, image_env: dict[str, str]
) -> None:
    """Writes the file from which task_prolog.sh reads the tasks' default variables."""
    defaults = job_defaults(settings, host, image_env)
    _write_lines(folder / "defaults", (f"{name}={value}" for name, value in defaults.items()))


def place_hooks(
    folder: Path, hooks: list[Hook], read: Callable[[str], bytes], mounts: list[Bind]
) -> list[Bind]:
    """Writes the site's hooks, and returns mounts that put them where slurm.conf names them.

    A script of _WRAPPERS covers the first hook of its kind. It does our part and then runs the
    site's script. `read` fetches a script from the image, or from one of its mounts.
    """
    # Slurm itself sends workers a hook that has a bare name.
    hooks = [_unless_on_host(hook, read) for hook in hooks if hook.path.startswith("/")]
    first = {hook.key: hook.path for hook in reversed(hooks)}
    wrappers = {first[key]: wrapper for key, wrapper in _WRAPPERS.items() if key in first}
    for_users = {hook.path for hook in hooks if hook.key not in protocol.RUN_BY_ROOT}
    binds: dict[str, Bind] = {}
    for hook in hooks:
        if hook.path in (*protocol.NO_HOOK, *binds) or (
            hook.file is None and hook.path not in wrappers
        ):
            continue
        if match := _path_matching(hook, mounts):
            binds[match] = Bind(str(folder / "hook.sh"), match, read_only=True)
            continue
        if (content := _hook_content(hook, read)) is None:
            continue
        source = folder / "site" / hook.path.lstrip("/")
        # A file from the image or a mount may have been private there.
        _write_like(hook.file, source, content, 0o755 if hook.path in for_users else 0o700)
        if hook.path in wrappers:
            source = folder / "wrappers" / hook.path.lstrip("/")
            _write_like(hook.file, source, script(wrappers[hook.path]))
        binds[hook.path] = Bind(str(source), hook.path, read_only=True)
    return list(binds.values())


def script(name: str) -> bytes:
    """Returns one of the scripts in inside/, with the protocol's texts filled in."""
    return protocol.fill((_SCRIPTS / name).read_text()).encode()


def _write_chips(folder: Path, host: ThisHost, chips: int) -> None:
    """Writes each chip's variables to a file of its index, and its device files beside that."""
    for chip in range(chips):
        _write_lines(folder / str(chip), map("=".join, sharing.variables(chip).items()))
    for chip, devices in enumerate(sharing.devices_by_chip(host.devices, chips)):
        _write_lines(folder / f"{chip}.devices", devices)


def _shared_folders(settings: Settings) -> list[str]:
    """Returns the folders that outlive the host and can keep a file private, as no bucket can."""
    shares = [share.path for share in settings.shares if "gcsfuse" not in share.fs_type]
    binds = (bind for bind in settings.binds if any(is_within(bind.source, s) for s in shares))
    return [*shares, *(bind.target for bind in binds)]


def _with_node_name(path: str, host: ThisHost) -> str:
    return path.replace("%n", host.name).replace("%h", host.name)


def _scratch_dirs(settings: Settings, host: ThisHost) -> list[str]:
    return [_with_node_name(path, host) for path in settings.slurm.scratch_dirs]


def _write_site_folders(folder: Path, settings: Settings, host: ThisHost) -> None:
    """Lists the folders that the site's own nodes have, and that entrypoint.sh provides."""
    slurm, binds = settings.slurm, visible_binds(settings, settings.binds, folder)
    lists = {
        "bin_dir": [slurm.bin_dir],
        "plugin_dirs": slurm.plugin_dirs,
        "scratch_dirs": _scratch_dirs(settings, host),
    }
    _write_lines(folder / "site_scontrol", [f"{slurm.bin_dir}/scontrol"])
    for name, paths in lists.items():
        _write_lines(folder / name, (path for path in paths if _unless_mounted(path, binds)))


def _tpu_facts(tpu: Tpu, host: ThisHost) -> dict[str, str]:
    return {
        "SLURM_TPU_NAME": tpu.name,
        "SLURM_TPU_ZONE": tpu.zone,
        "SLURM_TPU_TIER": tpu.tier,
        "SLURM_TPU_TYPE": tpu.accelerator_type,
        "SLURM_TPU_TOPOLOGY": tpu.topology,
        "SLURM_TPU_WORKER_ID": str(host.worker),
        "SLURM_TPU_HOSTS": host.slice_hostlist,
    }


def _framework_defaults(tpu: Tpu) -> dict[str, str]:
    """Returns the variables for ML frameworks, which read the slice's shape from metadata."""
    defaults = {"PJRT_DEVICE": "TPU", "TPU_NAME": "local" if tpu.hosts == 1 else tpu.name}
    if _runtime_holds_devices(tpu):
        defaults["TPU_LOAD_LIBRARY"] = "0"
    return defaults


def _slice_shape(tpu: Tpu, host: ThisHost) -> dict[str, str]:
    """Returns the slice's shape in GKE's variables, or nothing on the TPU API.

    PyTorch/XLA needs them, because it cannot read Compute Engine's metadata.
    """
    if tpu.api != "compute":
        return {}
    return {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": host.tpu_env.get("TPU_ACCELERATOR_TYPE", tpu.accelerator_type),
        "TPU_WORKER_ID": str(host.worker),
        "TPU_WORKER_HOSTNAMES": host.endpoints or "localhost",
        **{name: host.tpu_env[key] for key, name in _FROM_TPU_ENV.items() if key in host.tpu_env},
    }


def _runtime_holds_devices(tpu: Tpu) -> bool:
    """Returns whether Google's own server uses the chips, as on a TensorFlow pod."""
    return tpu.hosts > 1 and tpu.runtime_version.startswith("tpu-vm-tf-")


def _for_tpu_owner(tpu: Tpu, host: ThisHost) -> dict[str, str]:
    """Returns the variables for the container that has the TPU's devices."""
    return {**_framework_defaults(tpu), **_slice_shape(tpu, host)}


def _last_on_each_target(*binds: Bind) -> list[Bind]:
    """Returns the mounts that count, as Docker refuses two on one target."""
    return list({bind.target: bind for bind in binds}.values())


def _for_job_images(private: Path) -> list[Bind]:
    return [
        Bind(str(private / JOBS), protocol.JOBS),
        Bind(str(IMAGES), str(IMAGES), read_only=True),
    ]


def _unless_mounted(path: str, binds: list[Bind]) -> str:
    """Returns the path, or "" if it is relative or on a mount, where we leave no file."""
    shared = any(is_within(path, bind.target) for bind in binds)
    return path if path.startswith("/") and not shared else ""


def _key_covers(secret: Path, binds: list[Bind], cover: Path) -> list[Bind]:
    """Returns mounts that put the empty file `cover` wherever `binds` would show the key."""
    secret = secret.resolve()
    sources = ((Path(bind.source).resolve(), bind.target) for bind in binds)
    return [
        Bind(str(cover), str(target / secret.relative_to(source)), read_only=True)
        for source, target in sources
        if source in (secret, *secret.parents)
    ]


def _common_options(settings: Settings, host: ThisHost, owns_tpu: bool) -> list[str]:
    options = [
        f"--shm-size={settings.shm_size}",
        *(f"--ulimit={name}={limit}" for name, limit in {**_ULIMITS, **settings.ulimits}.items()),
    ]
    if not owns_tpu:
        return options
    if settings.privileged:
        return [*options, "--privileged"]
    return [*options, "--cap-add=IPC_LOCK", *(f"--device={device}" for device in host.devices)]


def _path_matching(hook: Hook, mounts: list[Bind]) -> str:
    """Returns a path for hook.sh that matches the hook's pattern, or "" if there is none.

    It is for a pattern that matched nothing on the controller. The path is never on a mount, where
    Docker would leave an empty file among the site's own scripts.
    """
    if "*" not in hook.path or any(is_within(hook.path, mount.target) for mount in mounts):
        return ""
    return hook.path.replace("*", "00-slurm-tpu")


def _unless_on_host(hook: Hook, read: Callable[[str], bytes]) -> Hook:
    """Returns the hook without the controller's file, if the host's own takes precedence."""
    if hook.file and hook.key in protocol.OTHER_HOOKS:
        with suppress(BootError):
            read(hook.path)
            return replace(hook, file=None)
    return hook


def _hook_content(hook: Hook, read: Callable[[str], bytes]) -> bytes | None:
    """Returns the hook's script, or None if there is none and the host can do without it."""
    if hook.file:
        return _unpack(hook.file)
    try:
        return read(hook.path)
    except BootError as error:
        if hook.key in protocol.OTHER_HOOKS:
            log.warning("%s=%s is neither on the controller nor in the image", hook.key, hook.path)
            return None
        if hook.key == "TaskEpilog":  # Slurm fails no job for a missing TaskEpilog
            return b"#!/bin/sh\n"
        raise BootError(
            f"{hook.key}={hook.path} is neither on the controller nor in the image, or SlurmUser"
            f" may not read it there: {error}"
        ) from error


def _write_includes(folder: Path, includes: dict[str, File | None]) -> None:
    """Writes the included files, and a list of the paths at which entrypoint.sh links them."""
    files = {path: file for path, file in includes.items() if file}
    names = {path: hashlib.sha256(path.encode()).hexdigest()[:16] for path in files}
    for path, file in files.items():
        _write_like(file, folder / names[path], _unpack(file))
    _write_lines(folder / "list", (f"{name} {path}" for path, name in names.items()))


def _write_like(original: File | None, path: Path, content: bytes, mode: int = 0o755) -> None:
    """Writes a file with the owner and mode of the controller's, or else as root's with `mode`."""
    write(path, content, 0o600)
    if original:
        os.chown(path, original.uid, original.gid)
    path.chmod(original.mode if original else mode)


def _unpack(file: File) -> bytes:
    return zlib.decompress(base64.b64decode(file.packed))


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    write(path, "".join(f"{line}\n" for line in lines).encode(), 0o644)
