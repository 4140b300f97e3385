"""The files that `render` writes, and what the programs can learn from them with no config."""

import json
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.errors import UsageError
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf.syntax import read_text

CONF_FILE = "slurm-tpu.conf"
TOPOLOGY_FILE = "slurm-tpu-topology.conf"
TOPOLOGY_YAML_FILE = "slurm-tpu-topology.yaml"
WHOLE_TOPOLOGY_FILE = "topology.yaml"  # ours only where the site has none
GRES_FILE = "slurm-tpu-gres.conf"
GUARD_FILE = "slurm-tpu-submit.lua"
PROLOG_FILE = "slurm-tpu-prolog.sh"

# In the first lines of each. A file without it is the site's, and is never overwritten.
SIGNATURE = "Written by `slurm-tpu render`."

# In a topology.yaml of ours. The site's own may hold SIGNATURE too, copied along with our entries.
WHOLE_TOPOLOGY_MARK = (
    "# Slurm reads this in place of topology.conf: render again after editing that."
)

_NOTE = "#: "
_BLOCKS_NOTE = {"topology": "block"}


@dataclass(frozen=True)
class Rendered:
    nodes: frozenset[str]
    state_dir: str
    log_dir: str
    bin_dir: str
    placeholder_address: str


def notes(values: dict[str, str]) -> list[str]:
    """Comment lines that `read_notes` reads back."""
    return [f"{_NOTE}{key} {json.dumps(value)}" for key, value in values.items()]


def read_notes(text: str) -> dict[str, str]:
    lines = (line.removeprefix(_NOTE) for line in text.split("\n") if line.startswith(_NOTE))
    return {key: str(json.loads(value)) for key, value in (line.split(" ", 1) for line in lines)}


def topology_notes(blocks: bool) -> dict[str, str]:
    return _BLOCKS_NOTE if blocks else {}


def has_blocks(text: str) -> bool:
    """Whether that slurm-tpu.conf was rendered for block topology."""
    return set(notes(_BLOCKS_NOTE)) <= set(text.splitlines())


def read_rendered(slurm_conf: Path) -> Rendered | None:
    """What the slurm-tpu.conf beside `slurm_conf` says; None if it is missing or damaged."""
    try:
        values = read_notes(read_text(slurm_conf.with_name(CONF_FILE)))
        return Rendered(
            nodes=frozenset(hostlist.expand(values["nodes"])),
            state_dir=values["state_dir"],
            log_dir=values["log_dir"],
            bin_dir=values["bin_dir"],
            placeholder_address=values["placeholder_address"],
        )
    except (UsageError, KeyError, ValueError):
        return None
