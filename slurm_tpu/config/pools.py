"""The pools, and whether the nodesets that draw on them fit."""

from slurm_tpu.config.model import Nodeset, Pool
from slurm_tpu.config.problems import did_you_mean
from slurm_tpu.config.shapes import Section


def resolve_pools(top: Section, nodesets: dict[Section, Nodeset]) -> dict[str, Pool]:
    written = top.section("pools")
    sizes = {name: each.get("chips") for name, each in written.values.items()}
    pools = {name: Pool(chips=chips) for name, chips in sizes.items() if chips}
    for section, nodeset in nodesets.items():
        for rung in (rung for rung in section.get("capacity", ()) if rung.get("pool")):
            _check_rung(rung, nodeset, written, pools)
        _check_one_pool_a_place(section, nodeset)
    for name, pool in pools.items():
        static = sum(each.static_chips for each in nodesets.values() if each.only_pool == name)
        if static > pool.chips:
            cause = f"has {pool.chips} chips, and the static slices in it need {static}"
            written.refuse(name, cause, "raise it, or lower node_count_static")
    return pools


def _check_rung(rung: Section, nodeset: Nodeset, written: Section, pools: dict[str, Pool]) -> None:
    name, accelerator = rung.get("pool"), nodeset.accelerator
    if not written.written(name):
        fix = (
            did_you_mean(name, written.places) or f"add pools: {{{name}: {{chips: N}}}} at the top"
        )
        rung.refuse("pool", f"there is no pool {name}", fix)
    elif name in pools and accelerator.chips > pools[name].chips and rung.get("max_slices") != 0:
        needs = f"a {accelerator.name} needs {accelerator.chips}"
        cause = f"{name} has {pools[name].chips} chips, and {needs}"
        rung.refuse("pool", cause, "raise the pool's chips, or remove this entry")


def _check_one_pool_a_place(section: Section, nodeset: Nodeset) -> None:
    """Refuses entries whose TPUs could not be told apart, if they differ in their pool."""
    seen: dict[tuple[object, ...], str] = {}
    for rung in nodeset.capacity:
        for zone in rung.zones:
            if (
                seen.setdefault((rung.kind, rung.reservation, rung.api, zone), rung.pool)
                != rung.pool
            ):
                cause = f"two {rung.kind.value} entries in {zone} differ in their pool"
                section.refuse("capacity", cause, "give both the same, or remove one")
