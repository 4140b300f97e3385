"""Show each nodeset with every default filled in. Needs neither the cloud nor Slurm.

With --json, each has the outputs of SchedMD's slurm_nodeset_tpu module (nodeset, nodeset_name and
service_account), then its size and its nodes' names.

examples:
  slurm-tpu nodesets
  slurm-tpu nodesets --json | jq -r '.[].nodeset.docker_image'
"""

import argparse
import shutil
import sys
from typing import Any

from msgspec import Struct
from msgspec.structs import asdict

from slurm_tpu.cli import output
from slurm_tpu.config import hours
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.config.model import CapacityEntry, KeepWarm, Nodeset, Tier
from slurm_tpu.core.model.slices import nodeset_slices
from slurm_tpu.slurm.hostlist import fold

_HEADERS = (
    *("NODESET", "TYPE", "ZONES", "CAPACITY", "SLICES", "HOSTS/SLICE", "CPUS", "MEMORY_MB"),
    *("NODES", "SERVICE_ACCOUNT"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(find_config(args.config))
    described = [(nodeset, _outputs(config.cluster_name, nodeset)) for nodeset in config.nodesets]
    if args.json:
        output.print_json([outputs for _, outputs in described])
    elif any(nodeset.keep_warm.slices for nodeset in config.nodesets):
        rows = [
            [*_row(each, outputs), _keep_warm_text(each.keep_warm)] for each, outputs in described
        ]
        _print((*_HEADERS, "KEEP_WARM"), rows)
    else:
        _print(_HEADERS, [_row(nodeset, outputs) for nodeset, outputs in described])
    return 0


def _print(headers: tuple[str, ...], rows: list[list[str]]) -> None:
    """Prints one table, or a block for each nodeset if the terminal is too narrow for it."""
    width = sum(max(map(len, column)) + 3 for column in zip(headers, *rows, strict=True))
    if not sys.stdout.isatty() or width <= shutil.get_terminal_size().columns:
        output.print_table(headers, rows)
        return
    for row in rows:
        title, *facts = zip(headers, row, strict=True)
        output.print_table(title, facts)
        print()


def _outputs(cluster_name: str, nodeset: Nodeset) -> dict[str, Any]:
    accelerator = nodeset.accelerator
    slices = nodeset_slices(cluster_name, nodeset)
    inputs = _inputs(nodeset)
    return {
        "nodeset_name": nodeset.name,
        "nodeset": inputs,
        "service_account": inputs["service_account"],
        "slices": len(slices),
        "hosts_per_slice": accelerator.hosts,
        "chips_per_slice": accelerator.chips,
        "chips_per_host": accelerator.chips_per_host,
        "cpus": int(nodeset.node_conf.get("CPUs", accelerator.cpus)),
        "memory_mb": int(nodeset.node_conf.get("RealMemory", accelerator.memory_mb)),
        "nodes": fold([host for slice_ in slices for host in slice_.hosts]),
    }


def _inputs(nodeset: Nodeset) -> dict[str, Any]:
    """Returns the nodeset's settings under the names of the config and the Terraform module."""
    fields = _in_full(nodeset)
    accelerator = fields.pop("accelerator")
    kinds = {entry.kind for entry in nodeset.capacity}
    version = accelerator["generation"].upper().replace("LITEPOD", "LITE_POD")
    return {
        "nodeset_name": fields.pop("name"),
        "node_type": accelerator["name"],
        "accelerator_config": {"version": version, "topology": accelerator["topology"]},
        "preemptible": kinds == {Tier.PREEMPTIBLE},
        "reserved": kinds == {Tier.RESERVATION},
        "spot": kinds == {Tier.SPOT},
        **fields,
    }


def _in_full(value: Any) -> Any:
    """Returns a config value as dicts and lists, with the defaults that encoding would omit."""
    if isinstance(value, Struct):
        return {name: _in_full(field) for name, field in asdict(value).items()}
    return [_in_full(item) for item in value] if isinstance(value, tuple) else value


def _row(nodeset: Nodeset, outputs: dict[str, Any]) -> list[str]:
    return [
        nodeset.name,
        nodeset.accelerator.name,
        ",".join(nodeset.zones),
        ",".join(_entry_name(entry) for entry in nodeset.active_capacity),
        *(str(outputs[key]) for key in ("slices", "hosts_per_slice", "cpus", "memory_mb", "nodes")),
        nodeset.service_account.email or "default",
    ]


def _entry_name(entry: CapacityEntry) -> str:
    return f"{entry.kind.value}(pool={entry.pool})" if entry.pool else entry.kind.value


def _keep_warm_text(warm: KeepWarm) -> str:
    return f"{warm.slices}, {hours.text(warm.during)}" if warm.slices else ""
