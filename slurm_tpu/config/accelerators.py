"""The TPU types: their hosts, chips, CPUs and memory."""

import math
import re

from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.config.model import Accelerator
from slurm_tpu.config.problems import Invalid, quoted


class HostShape(Struct, frozen=True):
    """What a host declares. Slurm drains a node that has less, so memory leaves headroom."""

    chips: int
    cpus: int
    memory_mb: int


class Generation(Struct, frozen=True):
    runtime: str
    cores_per_chip: int  # what the number in a type's name counts
    hosts: tuple[HostShape, ...]  # the first builds pods; the others stand alone
    topologies: tuple[str, ...]
    max_chips: int = 0  # of slices built from whole 4x4x4 cubes


_UBUNTU = "tpu-ubuntu2204-base"
_V2 = ("2x2", "4x4", "8x8", "8x16", "16x16")
_V3 = ("2x2", "4x4", "4x8", "8x8", "8x16", "16x16", "16x32", "32x32")
_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_SOLID = (
    *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x4x12", "4x8x8", "8x8x8"),
    *("8x8x12", "8x8x16", "8x16x16", "16x16x16"),
)
_V5E_HOSTS = (HostShape(4, 112, 172_800), HostShape(1, 24, 43_200), HostShape(8, 224, 345_600))
# Sources give a v6e-8 either 180 or 360 CPUs. Only the lower is safe to declare.
_V6E_HOSTS = (HostShape(4, 180, 648_000), HostShape(1, 44, 158_400), HostShape(8, 180, 1_296_000))
_UNKNOWN_HOST = HostShape(4, 24, 43_200)  # no TPU host has fewer CPUs or less memory

GENERATIONS = {
    "v2": Generation(_UBUNTU, 2, (HostShape(4, 96, 307_200),), _V2),
    "v3": Generation(_UBUNTU, 2, (HostShape(4, 96, 307_200),), _V3),
    "v4": Generation(_UBUNTU, 2, (HostShape(4, 240, 400_000),), _SOLID, 4096),
    "v5litepod": Generation("v2-alpha-tpuv5-lite", 1, _V5E_HOSTS, _FLAT),
    "v5p": Generation(
        "v2-alpha-tpuv5", 2, (HostShape(4, 208, 403_200),), (*_SOLID, "16x16x24"), 6144
    ),
    "v6e": Generation("v2-alpha-tpuv6e", 1, _V6E_HOSTS, _FLAT),
}


def generation_name(text: str) -> str:
    """A generation as the API spells it: V5LITE_POD and v5e are v5litepod."""
    name = text.lower().replace("_", "")
    return "v5litepod" if name == "v5e" else name


def type_name(text: str) -> str:
    """A type as the API spells it: V5E-16 is v5litepod-16."""
    generation, dash, size = text.strip().partition("-")
    return generation_name(generation) + dash + size.lower()


def find(name: str) -> Accelerator | None:
    match = re.fullmatch(r"(\w+)-([1-9][0-9]{0,5})", type_name(name))
    if not match or match[1] not in GENERATIONS:
        return None
    generation = GENERATIONS[match[1]]
    chips, odd = divmod(int(match[2]), generation.cores_per_chip)
    topology = next((shape for shape in generation.topologies if _chips(shape) == chips), "")
    whole_cubes = chips % 64 == 0 and chips <= generation.max_chips
    return _slice_of(match[1], chips, topology) if not odd and (topology or whole_cubes) else None


def from_topology(version: str, topology: str) -> Accelerator:
    generation = GENERATIONS[version]
    sides = _sides(topology)
    whole_cubes = len(sides) == 3 and not any(side % 4 for side in sides)
    fits = whole_cubes and _chips(topology) <= generation.max_chips
    listed = next((shape for shape in generation.topologies if _sides(shape) == sides), None)
    if not listed and not fits:
        shapes = ", ".join(generation.topologies)
        raise Invalid(f"{version} has no topology {topology}", f"choose from {shapes}")
    upright = listed or "x".join(map(str, sides))
    return replace(_slice_of(version, _chips(topology), upright), by_topology=True)


def unlisted(name: str, hosts: int) -> Accelerator:
    """An accelerator of a type newer than this table, with the host count that the admin gave."""
    prefix = name.partition("-")[0]
    host = GENERATIONS[prefix].hosts[0] if prefix in GENERATIONS else _UNKNOWN_HOST
    return _built(name, "", hosts, host)


def unknown_type(name: str) -> Invalid:
    prefix = name.partition("-")[0]
    if "7x" in prefix:
        return Invalid(f"the Cloud TPU API does not serve {name}", "use v6e or an earlier type")
    if prefix in GENERATIONS:
        cores = GENERATIONS[prefix].cores_per_chip
        sizes = (f"{prefix}-{_chips(shape) * cores}" for shape in GENERATIONS[prefix].topologies)
        known = f"choose from {', '.join(sizes)}"
    else:
        known = f"write GENERATION-SIZE with one of {', '.join(GENERATIONS)}"
    fix = f"{known}, or set hosts_per_slice if the type is new"
    return Invalid(f"{quoted(name)} is not a known TPU type", fix)


def _slice_of(prefix: str, chips: int, topology: str) -> Accelerator:
    generation = GENERATIONS[prefix]
    host = next((host for host in generation.hosts if host.chips == chips), generation.hosts[0])
    name = f"{prefix}-{chips * generation.cores_per_chip}"
    return _built(name, topology, chips // host.chips, host)


def _built(name: str, topology: str, hosts: int, host: HostShape) -> Accelerator:
    return Accelerator(
        name=name,
        generation=name.partition("-")[0],
        topology=topology,
        hosts=hosts,
        chips_per_host=host.chips,
        cpus=host.cpus,
        memory_mb=host.memory_mb,
    )


def _chips(topology: str) -> int:
    return math.prod(_sides(topology))


def _sides(topology: str) -> list[int]:
    """The topology's dimensions, sorted, as their order does not change the slice."""
    return sorted(int(side) for side in topology.split("x"))
