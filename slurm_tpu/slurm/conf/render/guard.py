"""The submit guard: templates/submit.lua, with the partitions that it watches."""

from importlib import resources

from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf.syntax import Line
from slurm_tpu.slurm.conf.target import Target


def guard_script(target: Target) -> str:
    sizes = slice_sizes(target)
    lines = [
        "-- Hosts in a slice, by partition.",
        *_table("SLICE", sizes),
        "-- The site's partitions that take in TPU nodes among others, as Nodes=ALL does.",
        *_table("MIXED", {line.value: 1 for line in mixed_partitions(target)}),
        f"local TPU_NODES = {lua_string(hostlist.fold(target.nodes))}",
        "-- Under TopologyParam=TopoOptional, Slurm heeds switches only for a job with --switches.",
        f"local TOPOLOGY_IS_OPTIONAL = {'true' if target.topology_is_optional else 'false'}",
    ]
    template = resources.files(__package__).joinpath("templates/submit.lua").read_text("utf-8")
    return "\n".join([*lines, "", template])


def slice_sizes(target: Target) -> dict[str, int]:
    """Our partitions, and those of the site's that hold nothing but slices of one size."""
    sizes = {nodeset.name: nodeset.accelerator.hosts for nodeset in target.nodesets}
    for line, members in target.site_partitions.items():
        found = {target.nodes[n].accelerator.hosts if n in target.nodes else 0 for n in members}
        if len(found) == 1 and 0 not in found:
            sizes[line.value] = found.pop()
    return sizes


def mixed_partitions(target: Target) -> list[Line]:
    sizes = slice_sizes(target)
    return [
        line
        for line, members in target.site_partitions.items()
        if line.value not in sizes and not members.isdisjoint(target.nodes)
    ]


def _table(name: str, entries: dict[str, int]) -> list[str]:
    rows = [f"  [{lua_string(key)}] = {value}," for key, value in entries.items()]
    return [f"local {name} = {{", *rows, "}"] if rows else [f"local {name} = {{}}"]


def lua_string(text: str) -> str:
    """A literal that Lua 5.1 to 5.4 read back byte for byte."""
    data = text.encode(errors="surrogateescape")
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03}" for b in data)
    return f'"{"".join(plain)}"'
