"""The site's topology.conf as an entry of topology.yaml, which makes Slurm ignore that file."""

from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf.syntax import Line
from slurm_tpu.slurm.conf.target import Target, hosts

Entry = dict[str, object]

CATCH_ALL = "slurm-tpu-others"
_NAME = "default"  # what Slurm itself calls the topology of topology.conf
_FLAT = ("none", "default", "flat")
# By plugin, each key of topology.conf with its name in topology.yaml. Slurm never uses LinkSpeed.
_KEYS = {
    "tree": {"switchname": "switch", "switches": "children", "nodes": "nodes", "linkspeed": None},
    "block": {"blockname": "block", "nodes": "nodes", "blocksizes": None},
}


def entry(target: Target) -> Entry:
    """The cluster's default topology, as it is without us."""
    head: Entry = {"topology": _NAME, "cluster_default": True}
    if target.site_topology == "tree" and (switches := _switches(target)):
        return head | {"tree": {"switches": switches}}
    if target.site_topology == "block":
        return head | {"block": {**_block_sizes(target), "blocks": _records(target, "blockname")}}
    return head | {"flat": True}


def untranslatable(target: Target) -> Line | None:
    """The first line of the site's topology that `entry` would lose."""
    if target.site_topology in _FLAT:
        return None
    if target.site_topology not in _KEYS:
        return target.site.line("TopologyPlugin")
    known = {"include", *_KEYS[target.site_topology]}
    lines = target.files.topology or ()
    return next((line for line in lines if not known.issuperset(dict(line.pairs))), None)


def unswitched(target: Target) -> list[str]:
    """The site's nodes that are under none of its own switches."""
    lines = target.files.topology or ()
    placed = {name for line in lines for name in hosts(line, line.get("Nodes") or "")}
    return [name for name in target.site_nodes if name not in placed]


def _switches(target: Target) -> list[dict[str, str]]:
    others = hostlist.fold(unswitched(target))
    catch_all = [{"switch": CATCH_ALL, "nodes": others}] if others else []
    return [*_records(target, "switchname"), *catch_all]


def _records(target: Target, kind: str) -> list[dict[str, str]]:
    names = _KEYS[target.site_topology]
    lines = (line for line in target.files.topology or () if line.key == kind)
    return [{name: value for key, value in line.pairs if (name := names[key])} for line in lines]


def _block_sizes(target: Target) -> Entry:
    written = [text for line in target.files.topology or () if (text := line.get("BlockSizes"))]
    sizes = written[-1].split(",") if written else []
    return {"block_sizes": [int(s) if s.isdecimal() else s for s in sizes]} if sizes else {}
