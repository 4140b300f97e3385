"""What each container gets, and who owns the TPU."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Mapping

from slurm_tpu.worker.docker import Container
from slurm_tpu.worker.host import ThisHost
from slurm_tpu.worker.settings import Bind, Service, Settings, Tpu
from slurm_tpu.worker.storage import is_within, on_host
from slurm_tpu.worker.system import LIB_DIR, write

# MERGED: The variables that jobs and services are given.

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


_FROM_TPU_ENV = {
    "HOST_BOUNDS": "TPU_HOST_BOUNDS",
    "CHIPS_PER_HOST_BOUNDS": "TPU_CHIPS_PER_HOST_BOUNDS",
    "TOPOLOGY": "TPU_TOPOLOGY",
    "WRAP": "TPU_TOPOLOGY_WRAP",
    "ALT": "TPU_TOPOLOGY_ALT",
    "TPU_RUNTIME_METRICS_PORTS": "TPU_RUNTIME_METRICS_PORTS",
}


def tpu_facts(tpu: Tpu, host: ThisHost) -> dict[str, str]:
    return {
        "SLURM_TPU_NAME": tpu.name,
        "SLURM_TPU_ZONE": tpu.zone,
        "SLURM_TPU_TIER": tpu.tier,
        "SLURM_TPU_TYPE": tpu.accelerator_type,
        "SLURM_TPU_TOPOLOGY": tpu.topology,
        "SLURM_TPU_WORKER_ID": str(host.worker),
        "SLURM_TPU_HOSTS": host.slice_hostlist,
    }


def framework_defaults(tpu: Tpu) -> dict[str, str]:
    """Variables for ML frameworks. JAX and PyTorch/XLA read the slice's shape from metadata."""
    defaults = {"PJRT_DEVICE": "TPU", "TPU_NAME": "local" if tpu.hosts == 1 else tpu.name}
    if runtime_holds_devices(tpu):
        defaults["TPU_LOAD_LIBRARY"] = "0"
    return defaults


def slice_shape(tpu: Tpu, host: ThisHost) -> dict[str, str]:
    """The slice in GKE's variables, as PyTorch/XLA cannot read Compute Engine's metadata."""
    if tpu.api != "compute":
        return {}
    return {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_ACCELERATOR_TYPE": host.tpu_env.get("TPU_ACCELERATOR_TYPE", tpu.accelerator_type),
        "TPU_WORKER_ID": str(host.worker),
        "TPU_WORKER_HOSTNAMES": host.endpoints or "localhost",
        **{name: host.tpu_env[key] for key, name in _FROM_TPU_ENV.items() if key in host.tpu_env},
    }


def runtime_holds_devices(tpu: Tpu) -> bool:
    """Whether Google's own server drives the chips, as on a TensorFlow pod."""
    return tpu.hosts > 1 and tpu.runtime_version.startswith("tpu-vm-tf-")


def for_tpu_owner(tpu: Tpu, host: ThisHost) -> dict[str, str]:
    """What the container that has the devices gets."""
    return {**framework_defaults(tpu), **slice_shape(tpu, host)}


def job_defaults(settings: Settings, host: ThisHost, image_env: dict[str, str]) -> dict[str, str]:
    """What a task gets where it has no value of its own.

    A task's environment comes from where the job was submitted, so the container's own would
    otherwise never reach it.
    """
    frameworks = {} if settings.tpu_service else for_tpu_owner(settings.tpu, host)
    merged = {**tpu_facts(settings.tpu, host), **frameworks, **image_env, **settings.env}
    # TaskProlog prints one a line, and the hook looks each name up as a shell variable.
    return {
        name: text for name, text in merged.items() if NAME.fullmatch(name) and "\n" not in text
    }


SLURMD = "slurmd"
KIT = "/opt/slurm-tpu"  # in the container: our scripts and their data
PRIVATE = "/run/slurm-tpu"  # in the container: root's alone
NOTICES = "/run/slurm-tpu-notices"  # in the container: preemption notices, which any user may see
# In the private folder: this TPU's notice, that of any slice of the running job, and who sends it.
OWN_NOTICE, RELAYED_NOTICE, NOTICE_FIFO = "notices/own", "notices/relayed/job", "notice.fifo"
# A folder for each job that has its own image, and those images, which have one path in and out.
JOBS, JOBS_INSIDE = "jobs", "/run/slurm-tpu-jobs"  # the first is in the private folder
IMAGES = LIB_DIR / "images"
# A file for each uid whose jobs may have left files here. It is on the disk, as some of those are.
USERS, USERS_INSIDE = LIB_DIR / "users", "/run/slurm-tpu-users"
CLEANUP_FIFO = "cleanup.fifo"  # in the private folder: the Prolog's requests to cleanup.py
ULIMITS = {"memlock": "-1", "nofile": "100000", "core": "0"}
PREEMPTION_NOTICE = 30  # seconds
TIME_TO_SAVE = 25  # of those, for a job that has to be requeued before its host is gone


def slurmd(
    settings: Settings, host: ThisHost, kit: Path, private: Path, hooks: list[Bind]
) -> Container:
    owns_tpu = settings.tpu_service is None
    options = [f"--hostname={host.name}", "--user=0:0", "--no-healthcheck"]
    options.append("--security-opt=no-new-privileges")  # setuid programs give a job nothing
    grace = PREEMPTION_NOTICE if settings.preemption_signal else 1
    options += ["--stop-signal=TERM", f"--stop-timeout={grace}"]
    options += _common_options(settings, host, owns_tpu)
    if host.cgroup_v2:
        options.append("--cgroupns=private")
    if not (owns_tpu and settings.privileged):
        # For its own cgroup tree, for job images, and for the namespaces without which slurmd dies
        # of `sbatch --export=NONE`. The device filter stays on.
        options += ["--cap-add=SYS_ADMIN", "--security-opt=apparmor=unconfined"]
    slurm, binds = settings.slurm, visible(settings, settings.binds, private)
    return Container(
        name=SLURMD,
        image=settings.image,
        command=["/bin/sh", f"{KIT}/entrypoint.sh"],
        env={
            **settings.env,
            "SLURM_TPU_NODE": host.name,
            "SLURM_TPU_CONTROLLERS": ",".join(slurm.controllers),
            "SLURM_TPU_USER": slurm.user,
            "SLURM_TPU_UID": str(slurm.uid),
            "SLURM_TPU_SPOOL": spool_dir(settings, host),
            "SLURM_TPU_AUTH": slurm.auth,
            "SLURM_TPU_MUNGE_SOCKET": slurm.munge_socket,
            "SLURM_TPU_REBOOT_PROGRAM": _own_path(slurm.reboot_program, binds),
            "SLURM_TPU_TIME_TO_SAVE": str(TIME_TO_SAVE if settings.preemption_signal else 0),
        },
        binds=[
            *binds,
            Bind(str(kit), KIT, read_only=True),
            Bind(str(private), PRIVATE),
            Bind(str(USERS), USERS_INSIDE),
            Bind(str((private / OWN_NOTICE).parent), NOTICES),
            Bind(str(private / "hosts"), "/etc/hosts"),
            *(_for_job_images(private) if settings.job_images else ()),
            *hooks,
        ],
        options=options,
        # It exits cleanly when Docker stops. After a reboot it cannot start before the agent has
        # replaced it, as the files that it mounts from `private` are gone.
        restart="unless-stopped",
    )


def service(settings: Settings, host: ThisHost, spec: Service, private: Path) -> Container:
    defaults = for_tpu_owner(settings.tpu, host) if spec.tpu else {}
    return Container(
        name=service_name(spec),
        image=spec.image,
        command=spec.command,
        env={**tpu_facts(settings.tpu, host), **defaults, **spec.env},
        binds=[
            *visible(settings, spec.binds, private),
            Bind(str(private / "hosts"), "/etc/hosts", read_only=True),
        ],
        options=_common_options(settings, host, spec.tpu),
    )


def write_shared_files(host: ThisHost, private: Path, controllers: Mapping[str, str] = {}) -> None:
    # Docker's --add-host would drop the VM's own lines, the metadata server's among them.
    known = {**host.peers, **controllers}
    names = "".join(f"{address} {name}\n" for name, address in known.items() if address)
    write(private / "hosts", names.encode() + Path("/etc/hosts").read_bytes(), 0o644)
    write(private / "cover", b"", 0o400)
    (private / RELAYED_NOTICE).parent.mkdir(parents=True, exist_ok=True)
    (private / RELAYED_NOTICE).parent.chmod(0o1777)  # the job's user writes it
    with suppress(FileExistsError):
        os.mkfifo(private / NOTICE_FIFO, 0o600)


def spool_dir(settings: Settings, host: ThisHost) -> str:
    return settings.slurm.spool_dir.replace("%n", host.name).replace("%h", host.name)


def service_name(spec: Service) -> str:
    return f"slurm-tpu-{spec.name}"


def services_here(settings: Settings, host: ThisHost) -> list[Service]:
    return [spec for spec in settings.services if host.worker == 0 or not spec.first_only]


def visible(settings: Settings, own: list[Bind], private: Path) -> list[Bind]:
    """The storage and a container's own mounts, with the key file covered wherever it shows."""
    binds = [
        *(Bind(share.path, share.path) for share in settings.shares),
        *(Bind(disk.path, disk.path, disk.read_only) for disk in settings.disks),
        *own,
    ]
    binds = [replace(bind, source=on_host(settings, bind.source)) for bind in binds]
    if settings.key_file:
        binds += _covers(Path(on_host(settings, settings.key_file)), binds, private / "cover")
    # Docker refuses two mounts on one target, so the last wins.
    return list({bind.target: bind for bind in binds}.values())


def _for_job_images(private: Path) -> list[Bind]:
    return [Bind(str(private / JOBS), JOBS_INSIDE), Bind(str(IMAGES), str(IMAGES), read_only=True)]


def _own_path(path: str, binds: list[Bind]) -> str:
    """The path, or "" if it is relative or on a mount: we leave no file on a share."""
    shared = any(is_within(path, bind.target) for bind in binds)
    return path if path.startswith("/") and not shared else ""


def _covers(secret: Path, binds: list[Bind], cover: Path) -> list[Bind]:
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
        *(f"--ulimit={name}={limit}" for name, limit in {**ULIMITS, **settings.ulimits}.items()),
    ]
    if not owns_tpu:
        return options
    if settings.privileged:
        return [*options, "--privileged"]
    return [*options, "--cap-add=IPC_LOCK", *(f"--device={device}" for device in host.devices)]
