"""The variables that jobs and services are given."""

from __future__ import annotations

import re

from slurm_tpu.worker.host import ThisHost
from slurm_tpu.worker.settings import Settings, Tpu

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
