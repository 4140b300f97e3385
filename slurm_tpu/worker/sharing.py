"""A host on which each of one user's jobs has a chip: its variables, its devices and its claim.

inside/claim.sh gives out the chips. The variables tell libtpu which to use, and isolate nothing.
"""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from slurm_tpu.worker import libtpu

CLAIMS = "chips"  # the host's side of protocol.CLAIMS, in the private folder
IOMMU_GROUPS = Path("/sys/kernel/iommu_groups")
_PROCESS_PORT = 8476


def metrics_port(chip: int) -> int:
    """Returns a chip's port. None has the default, which a job that drops its own would share."""
    return libtpu.DEFAULT_PORT + 1 + chip


def variables(chip: int) -> dict[str, str]:
    """Returns what makes libtpu use that chip alone. Frameworks read different names."""
    port = _PROCESS_PORT + 1 + chip
    return {
        **dict.fromkeys(("TPU_VISIBLE_CHIPS", "TPU_VISIBLE_DEVICES"), str(chip)),
        **dict.fromkeys(("TPU_CHIPS_PER_PROCESS_BOUNDS", "TPU_PROCESS_BOUNDS"), "1,1,1"),
        **dict.fromkeys(("TPU_CHIPS_PER_HOST_BOUNDS", "TPU_HOST_BOUNDS"), "1,1,1"),
        **dict.fromkeys(("TPU_PROCESS_PORT", "TPU_MESH_CONTROLLER_PORT"), str(port)),
        **dict.fromkeys(
            ("TPU_PROCESS_ADDRESSES", "TPU_MESH_CONTROLLER_ADDRESS"), f"localhost:{port}"
        ),
        "TPU_RUNTIME_METRICS_PORTS": str(metrics_port(chip)),
        "CLOUD_TPU_TASK_ID": "0",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    }


def devices_by_chip(devices: list[str], chips: int) -> list[list[str]]:
    """Returns each chip's device files, in libtpu's order, which is that of their numbers.

    TPU7x has two files a chip, which are two functions at one PCI address.
    """
    numbered = sorted(
        (int(found[0]), path) for path in devices if (found := re.search("[0-9]+$", path))
    )
    by_address: dict[str, list[str]] = {}
    for number, path in numbered:
        functions = (
            sorted(IOMMU_GROUPS.glob(f"{number}/devices/*")) if len(numbered) > chips else ()
        )
        by_address.setdefault(functions[0].stem if functions else path, []).append(path)
    return list(by_address.values())


def claims(private: Path) -> dict[int, int]:
    """Returns the chip of each job that has one, by the job's id."""
    found = {}
    for claim in (private / CLAIMS).glob("[0-9]"):
        with suppress(FileNotFoundError):  # the job has just ended
            found[int(claim.read_text())] = int(claim.name)
    return found
