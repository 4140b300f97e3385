"""Adapts a config so that it can run in the sandbox, and reports what had to be left out."""

import copy
import json
import resource
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from slurm_tpu.config.document import ProblemList, parse_document, read_file
from slurm_tpu.config.load import load_config, parse_config
from slurm_tpu.config.model import Config, Nodeset, Reservation, Tier
from slurm_tpu.sandbox import namespace
from slurm_tpu.sandbox.images import REGISTRY, WORKER_IMAGE

Document = dict[str, Any]

GRPC_PORT, REST_PORT = 9000, 9001
REST_URL = f"http://{namespace.CONTROLLER_ADDRESS}:{REST_PORT}"

DEFAULT: Document = {
    "cluster_name": "lab",
    "project_id": "sandbox",
    "tpu": True,
    "network_storage": [
        {"server_ip": "$controller", "remote_mount": "/home", "local_mount": "/home"}
    ],
    "timeouts": {
        "suspend_time": 30,
        "resume_timeout": 300,
        "suspend_timeout": 20,
        "cooldown": 60,
        "orphan_grace": 30,
    },
    "nodesets": [
        {
            "nodeset_name": "pod",
            "zone": "us-east5-b",
            "node_type": "v6e-16",
            "node_count_dynamic_max": 8,
            "docker_image": WORKER_IMAGE,
            "capacity": [
                {"kind": "spot", "zones": ["us-east5-b", "us-east5-a"]},
                {"kind": "on_demand", "max_slices": 1},
            ],
        },
        {
            "nodeset_name": "solo",
            "zone": "us-east5-b",
            "node_type": "v6e-8",
            "node_count_dynamic_max": 2,
            "docker_image": WORKER_IMAGE,
        },
    ],
}

_SANDBOX_SETTINGS: Document = {
    "state_dir": "/var/spool/slurm-tpu",
    "log_dir": "/var/log/slurm-tpu",
    "slurm": {"placeholder_address": namespace.PLACEHOLDER_ADDRESS},
    "endpoints": {
        "tpu_grpc": f"{namespace.CONTROLLER_ADDRESS}:{GRPC_PORT}",
        **dict.fromkeys(("tpu_rest", "compute", "secret_manager"), REST_URL),
        "insecure": True,
    },
}


def read(path: Path) -> Document:
    """Reads an admin's config, and checks it first, so that errors name the admin's own file."""
    load_config(path)
    return dict(parse_document(read_file(path), ProblemList(str(path))).plain())


def relocate(original: Document) -> tuple[Document, list[str]]:
    """Returns the config with the sandbox's controller and cloud, and a note on what that drops."""
    document = copy.deepcopy(original) | _SANDBOX_SETTINGS
    document.pop("metrics_file", None)
    slurm = original["slurm"] if isinstance(original.get("slurm"), dict) else {}
    if "topology" in slurm:
        document["slurm"] = document["slurm"] | {"topology": slurm["topology"]}
    billing = slurm.get("billing")
    return document, ["slurm.billing is left out, as no slurmdbd runs here"] if billing else []


def adapt(original: Document) -> tuple[Document, list[str]]:
    """Returns the config to run on hosts made of namespaces, and a note on what they cannot try."""
    document, notes = relocate(original)
    resolved = parse_config(json.dumps(document), "the sandbox's config").nodesets
    written = document.get("nodesets") or document.get("nodeset_tpu") or []
    for section, nodeset in zip(_items(written), resolved, strict=True):
        _fit_container(section)
        notes += [f"{nodeset.name}: {note}" for note in _leave_out(section, nodeset)]
    return document, notes


def reservations(config: Config) -> Counter[tuple[str, str, str]]:
    """Returns the chips that each reservation's nodesets need, by its owner, zone and name."""
    chips: Counter[tuple[str, str, str]] = Counter()
    for nodeset in config.nodesets:
        needed = nodeset.node_count * nodeset.accelerator.chips_per_host
        for entry in (entry for entry in nodeset.capacity if entry.kind is Tier.RESERVATION):
            named = entry.reservation or Reservation(project=nodeset.project_id, name="any")
            chips.update({(named.project, zone, named.name): needed for zone in entry.zones})
    return chips


def is_calendar(config: Config, owner: str, zone: str, name: str) -> bool:
    """Returns whether any capacity entry uses this reservation in calendar mode."""
    entries = (entry for nodeset in config.nodesets for entry in nodeset.capacity if entry.calendar)
    wanted = Reservation(project=owner, name=name)
    return any(entry.reservation == wanted and zone in entry.zones for entry in entries)


def blocks(config: Config, name: str) -> list[str]:
    """Returns the blocks and sub-blocks that entries ask for in reservations of that name."""
    named = (entry.reservation for nodeset in config.nodesets for entry in nodeset.capacity)
    return [each.block for each in named if each and each.name == name and each.block]


def _fit_container(section: Document) -> None:
    """Makes the container unprivileged, with ulimits that this machine allows.

    A privileged container would have this machine's devices, and limits cannot be raised.
    """
    container = section["container"] = dict(section.get("container") or {})
    ceilings = {"memlock": resource.RLIMIT_MEMLOCK, "nofile": resource.RLIMIT_NOFILE}
    limits = {name: resource.getrlimit(number)[1] for name, number in ceilings.items()}
    limits["nofile"] = min(limits["nofile"], 16384)
    container |= {"privileged": False, "ulimits": (container.get("ulimits") or {}) | limits}


def _leave_out(section: Document, nodeset: Nodeset) -> Iterator[str]:
    """Removes from the section what the sandbox cannot provide, and yields a note on each."""
    if not _is_local(nodeset.docker_image):
        section["docker_image"] = WORKER_IMAGE
        yield f"the sandbox's image stands in for {nodeset.docker_image}"
    if foreign := [each.name for each in nodeset.services if not _is_local(each.image)]:
        del section["services"]
        yield f"no service runs, as the image of {', '.join(foreign)} cannot be pulled"
    if mounted := [disk for disk in nodeset.data_disks if disk.mount]:
        section["data_disks"] = [
            {"name": disk.source, "read_only": disk.read_only, "mount": "none"}
            for disk in nodeset.data_disks
        ]
        section["network_storage"] = _items(section.get("network_storage")) + [
            {
                "server_ip": "$controller",
                "remote_mount": f"/{disk.source}",
                "local_mount": disk.mount,
            }
            for disk in mounted
        ]
        yield "empty shares stand in for the data disks"


def _is_local(image: str) -> bool:
    return image.startswith(f"{REGISTRY}/")


def _items(written: Any) -> list[Document]:
    """Returns the entries of a list, which a config may also write as a map."""
    return list(written.values() if isinstance(written, dict) else written or [])
