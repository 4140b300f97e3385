"""What becomes of a job's -N, which the toolkit's submit script multiplies by a slice's hosts."""

from slurm_tpu.config import accelerators, keys
from slurm_tpu.config.importers.cluster import Settings
from slurm_tpu.config.problems import Invalid

_CHANGE = "the toolkit counts -N in slices, and slurm-tpu in hosts"


def node_count_notes(name: str, nodeset: Settings) -> list[str]:
    """Notes on how a job's -N changes. Empty for a single-host nodeset, where it does not."""
    hosts = _hosts(nodeset)
    if hosts is None:
        return [f"{name}: {_CHANGE}; slurm-tpu nodesets gives the hosts of one slice"]
    if hosts == 1:
        return []
    return [
        f"{name}: {_CHANGE}. For one slice use -N{hosts} in place of -N1, or no -N. "
        f"A job that says -N{hosts} today gets one slice, no longer {hosts}. "
        f"For several, give each its own component: srun -p {name} COMMAND : -p {name} COMMAND"
    ]


def _hosts(nodeset: Settings) -> int | None:
    """The hosts in one slice. None if the type is missing or wrong, which the loader reports."""
    if found := accelerators.find(str(nodeset.get("node_type", ""))):
        return found.hosts
    shape = nodeset.get("accelerator_config")
    if not isinstance(shape, dict):
        return None
    try:
        version = keys.GENERATION.parse(str(shape.get("version")))
        topology = keys.TOPOLOGY.parse(str(shape.get("topology")))
        return accelerators.from_topology(version, topology).hosts
    except Invalid:
        return None
