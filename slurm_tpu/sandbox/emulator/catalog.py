"""What the API offers. Kept apart from the product's own table, so that each checks the other."""

import math
from functools import cache

from msgspec import Struct


class Shape(Struct, frozen=True):
    name: str  # v6e-16
    family: str  # as AcceleratorConfig.Type spells it: V6E
    topology: str
    chips: int
    hosts: int


FAMILY_NUMBERS = {2: "V2", 4: "V3", 7: "V4", 9: "V5LITE_POD", 10: "V5P", 11: "V6E"}
FLEX_START_FAMILIES = ("V5LITE_POD", "V5P", "V6E")

_TF_VERSIONS = (
    *("2.10.0", "2.10.1", "2.11.0", "2.11.1", "2.12.0", "2.12.1"),
    *("2.13.0", "2.13.1", "2.14.0", "2.14.1", "2.15.0", "2.16.1", "2.17.0", "2.18.0"),
)
RUNTIME_VERSIONS = (
    "tpu-ubuntu2204-base",
    "tpu-vm-base",
    "v2-alpha-tpuv5",
    "v2-alpha-tpuv5-lite",
    "v2-alpha-tpuv6e",
    *(
        f"tpu-vm-tf-{version}{flavour}"
        for version in _TF_VERSIONS
        for flavour in ("", "-pod", "-pjrt", "-pod-pjrt")
    ),
)

_FLAT = ("1x1", "2x2", "2x4", "4x4", "4x8", "8x8", "8x16", "16x16")
_PART_CUBES = ("2x2x1", "2x2x2", "2x2x4", "2x4x4")


def bounds(shape: Shape) -> dict[str, str]:
    """How its chips and hosts are laid out, as `tpu-env` says it."""
    chips = [*map(int, shape.topology.split("x")), 1][:3]
    per_host = chips if shape.hosts == 1 else [2, 2, 1]
    return {
        "CHIPS_PER_HOST_BOUNDS": ",".join(map(str, per_host)),
        "HOST_BOUNDS": ",".join(str(n // each) for n, each in zip(chips, per_host, strict=True)),
    }


def _cubes(most_chips: int) -> list[str]:
    """Every arrangement of whole 4x4x4 cubes, the most compact first."""
    most = most_chips // 64
    sides = [
        (x, y, z)
        for x in range(1, 5)
        for y in range(x, math.isqrt(most // x) + 1)
        for z in range(y, most // (x * y) + 1)
    ]
    return [f"{4 * x}x{4 * y}x{4 * z}" for x, y, z in sorted(sides, key=sum)]


def _shape(prefix: str, family: str, topology: str) -> Shape:
    chips = math.prod(map(int, topology.split("x")))
    if family in ("V5LITE_POD", "V6E"):
        return Shape(f"{prefix}-{chips}", family, topology, chips, 1 if chips <= 8 else chips // 4)
    return Shape(f"{prefix}-{2 * chips}", family, topology, chips, chips // 4)


@cache
def by_topology() -> dict[tuple[str, str], Shape]:
    families = [
        ("v2", "V2", ["2x2", "4x4", "8x8", "8x16", "16x16"]),
        ("v3", "V3", ["2x2", "4x4", "4x8", "8x8", "8x16", "16x16", "16x32", "32x32"]),
        ("v4", "V4", [*_PART_CUBES, *_cubes(4096)]),
        ("v5litepod", "V5LITE_POD", [*_FLAT]),
        ("v5p", "V5P", [*_PART_CUBES, *_cubes(6144)]),
        ("v6e", "V6E", [*_FLAT]),
    ]
    return {
        (family, topology): _shape(prefix, family, topology)
        for prefix, family, topologies in families
        for topology in topologies
    }


@cache
def by_name() -> dict[str, Shape]:
    shapes: dict[str, Shape] = {}
    for shape in by_topology().values():
        shapes.setdefault(shape.name, shape)
    return shapes
