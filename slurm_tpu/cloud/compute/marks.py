"""Our labels on what takes none: groups, templates and policies carry them in a description."""

import msgspec
from msgspec import Struct

from slurm_tpu.core.values import labels


class Mark(Struct, frozen=True, omit_defaults=True):
    labels: dict[str, str] = msgspec.field(name="slurm-tpu")
    type: str = ""
    queued: bool = False


def write(all_labels: dict[str, str], accelerator_type: str = "", queued: bool = False) -> str:
    mark = Mark(labels.only_ours(all_labels), accelerator_type, queued)
    return msgspec.json.encode(mark, order="sorted").decode()


def read(description: str) -> Mark | None:
    """None for a description that no slurm-tpu wrote."""
    try:
        return msgspec.json.decode(description, type=Mark)
    except msgspec.DecodeError:
        return None
