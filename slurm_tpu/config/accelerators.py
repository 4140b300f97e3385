"""The TPU types: their hosts, chips, CPUs and memory."""

import math
import re

from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.config.document import Invalid, quoted
from slurm_tpu.config.model import Accelerator, Api


class HostShape(Struct, frozen=True):
    """What a host declares to Slurm. Memory leaves a margin, as Slurm drains a node with less."""

    chips: int
    cpus: int
    memory_mb: int
    machine_type: str = ""  # on Compute Engine
    threads_per_core: int = 2


class Generation(Struct, frozen=True):
    runtime: str  # on the TPU API; empty if that does not serve it
    cores_per_chip: int  # what the number in a type's name counts
    hosts: tuple[HostShape, ...]  # the first builds pods; the others stand alone
    topologies: tuple[str, ...]
    max_chips: int = 0  # of slices built from whole 4x4x4 cubes
    image_family: str = ""  # on Compute Engine; empty if that does not serve it
    disk_type: str = "hyperdisk-balanced"  # of a boot disk on Compute Engine


_UBUNTU = "tpu-ubuntu2204-base"
_V2 = ("2x2", "4x4", "8x8", "8x16", "16x16")
_V3 = ("2x2", "4x4", "4x8", "8x8", "8x16", "16x16", "16x32", "32x32")
_2D = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_3D = (
    *("2x2x1", "2x2x2", "2x2x4", "2x4x4", "4x4x4", "4x4x8", "4x4x12", "4x8x8", "8x8x8"),
    *("8x8x12", "8x8x16", "8x16x16", "16x16x16"),
)
_V5E_HOSTS = (
    HostShape(4, 112, 172_800, "ct5lp-hightpu-4t"),
    HostShape(1, 24, 43_200, "ct5lp-hightpu-1t"),
    HostShape(8, 224, 345_600, "ct5lp-hightpu-8t"),
)
# A v6e-8 has 180 cores, and sources give it 180 or 360 CPUs. Only the lower is safe to declare.
_V6E_HOSTS = (
    HostShape(4, 180, 648_000, "ct6e-standard-4t"),
    HostShape(1, 44, 158_400, "ct6e-standard-1t"),
    HostShape(8, 180, 1_296_000, "ct6e-standard-8t", threads_per_core=1),
)
_V5P_HOSTS = (HostShape(4, 208, 403_200, "ct5p-hightpu-4t"),)
_TPU7X_HOSTS = (HostShape(4, 224, 864_000, "tpu7x-standard-4t"),)
_UBUNTU_2204 = "ubuntu-accel-2204-amd64-tpu-v5e-v5p-v6e"
_UBUNTU_2404 = "ubuntu-accel-2404-amd64-tpu-tpu7x"
_UNKNOWN_HOST = HostShape(4, 24, 43_200)  # no TPU host has fewer CPUs or less memory

GENERATIONS = {
    "v2": Generation(_UBUNTU, 2, (HostShape(4, 96, 307_200),), _V2),
    "v3": Generation(_UBUNTU, 2, (HostShape(4, 96, 307_200),), _V3),
    "v4": Generation(_UBUNTU, 2, (HostShape(4, 240, 400_000),), _3D, 4096),
    "v5litepod": Generation(
        "v2-alpha-tpuv5-lite", 1, _V5E_HOSTS, _2D, 0, _UBUNTU_2204, "pd-balanced"
    ),
    "v5p": Generation(
        "v2-alpha-tpuv5", 2, _V5P_HOSTS, (*_3D, "16x16x24"), 6144, _UBUNTU_2204, "pd-balanced"
    ),
    "v6e": Generation("v2-alpha-tpuv6e", 1, _V6E_HOSTS, _2D, image_family=_UBUNTU_2204),
    "tpu7x": Generation("", 2, _TPU7X_HOSTS, _3D, 9216, _UBUNTU_2404),
}
OTHER_NAMES = {"v5e": "v5litepod", "v7x": "tpu7x"}


def generation_name(text: str) -> str:
    """Returns a generation as the API spells it: V5LITE_POD and v5e become v5litepod."""
    name = text.lower().replace("_", "")
    return OTHER_NAMES.get(name, name)


def type_name(text: str) -> str:
    """Returns a type as the API spells it: V5E-16 becomes v5litepod-16."""
    generation, dash, size = text.strip().partition("-")
    return generation_name(generation) + dash + size.lower()


def find(name: str) -> Accelerator | None:
    """Returns the accelerator of that type's name, or None if the type is not known."""
    match = re.fullmatch(r"(\w+)-([1-9][0-9]{0,5})", type_name(name))
    if not match or match[1] not in GENERATIONS:
        return None
    generation = GENERATIONS[match[1]]
    chips, odd = divmod(int(match[2]), generation.cores_per_chip)
    topology = next((shape for shape in generation.topologies if _chips(shape) == chips), "")
    whole_cubes = chips % 64 == 0 and chips <= generation.max_chips
    return _slice_of(match[1], chips, topology) if not odd and (topology or whole_cubes) else None


def from_topology(version: str, topology: str) -> Accelerator:
    """Returns the accelerator of that generation and topology. Raises Invalid if there is none."""
    generation = GENERATIONS[version]
    sides = _sides(topology)
    whole_cubes = len(sides) == 3 and not any(side % 4 for side in sides)
    fits = whole_cubes and _chips(topology) <= generation.max_chips
    listed = next((shape for shape in generation.topologies if _sides(shape) == sides), None)
    if not listed and not fits:
        shapes = ", ".join(generation.topologies)
        raise Invalid(f"{version} has no topology {topology}", f"choose from {shapes}")
    ordered = listed or "x".join(map(str, sides))
    return replace(_slice_of(version, _chips(topology), ordered), by_topology=True)


def apis_serving(accelerator: Accelerator) -> tuple[Api, ...]:
    """Returns the APIs that serve the type, the default first. An unknown type has the TPU API."""
    generation = GENERATIONS.get(accelerator.generation)
    if generation is None:
        return (Api.TPU,)
    serves = {Api.TPU: generation.runtime, Api.COMPUTE: generation.image_family}
    return tuple(api for api in Api if serves[api])


def host_shape(accelerator: Accelerator) -> HostShape:
    """Returns the shape of its hosts. Its generation must be known."""
    hosts = GENERATIONS[accelerator.generation].hosts
    return next(host for host in hosts if host.chips == accelerator.chips_per_host)


def machine_type(accelerator: Accelerator) -> str:
    """Returns the Compute Engine machine type of its hosts. Compute Engine must serve the type."""
    return host_shape(accelerator).machine_type


def from_machine_type(name: str, topology: str = "") -> Accelerator | None:
    """Returns a slice of such machines, or None if they have no known TPU. Raises Invalid."""
    for prefix, generation in GENERATIONS.items():
        for host in (host for host in generation.hosts if name and host.machine_type == name):
            if not topology:
                return find(f"{prefix}-{host.chips * generation.cores_per_chip}")
            found = from_topology(prefix, topology)
            for layout in (found, on_pod_hosts(found)):
                if layout.chips_per_host == host.chips:
                    return layout
            raise Invalid(f"{name} hosts do not make a {topology} slice")
    return None


def on_pod_hosts(accelerator: Accelerator) -> Accelerator:
    """Returns the same chips on a pod's hosts, as Compute Engine offers a 2x4 on two hosts."""
    host = GENERATIONS[accelerator.generation].hosts[0]
    if accelerator.chips <= host.chips:
        return accelerator
    return _accelerator(
        accelerator.name, accelerator.topology, accelerator.chips // host.chips, host
    )


def unlisted(name: str, hosts: int) -> Accelerator:
    """Returns an accelerator of a type newer than this table, with the admin's host count."""
    prefix = name.partition("-")[0]
    host = GENERATIONS[prefix].hosts[0] if prefix in GENERATIONS else _UNKNOWN_HOST
    return _accelerator(name, "", hosts, host)


def unknown_type(name: str) -> Invalid:
    """Returns the error for a type that is not known, with the types to choose from."""
    prefix = name.partition("-")[0]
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
    return _accelerator(name, topology, chips // host.chips, host)


def _accelerator(name: str, topology: str, hosts: int, host: HostShape) -> Accelerator:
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
    """Returns the topology's dimensions, sorted, as their order does not change the slice."""
    return sorted(int(side) for side in topology.split("x"))
