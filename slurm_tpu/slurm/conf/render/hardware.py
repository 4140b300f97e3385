"""What the guard needs to tell a request for a TPU, and which hosts can serve it."""

from collections.abc import Collection

from slurm_tpu.config.accelerators import GENERATIONS, OTHER_NAMES
from slurm_tpu.config.model import Nodeset
from slurm_tpu.slurm.conf.render import lua
from slurm_tpu.slurm.conf.render.lua import lua_string
from slurm_tpu.slurm.conf.render.nodes_and_partitions import node_record, tpu_gres
from slurm_tpu.slurm.conf.target import Target

_ALSO_OF_CPUS = {"v2", "v3", "v4"}  # sites mark Xeon generations so


def tables(target: Target, tpu_partitions: Collection[str]) -> list[str]:
    site_features = _of_site_nodes(target, "features") | _of_site_nodes(target, "feature")
    ours = [each.accelerator for each in target.nodesets]
    generations = {*GENERATIONS, *OTHER_NAMES, *(each.generation for each in ours)}
    tpu_features = {"tpu", *(generations - _ALSO_OF_CPUS)}
    site_gres = {item.partition(":")[0] for item in _of_site_nodes(target, "gres")}
    others = {line.value for line in target.site_partitions}.difference(tpu_partitions)
    return [
        "-- One host of each nodeset.",
        *lua.table("HOSTS", {each.name: _host(target, each) for each in target.nodesets}),
        *lua.set_table("WITHOUT_TPUS", others),
        "-- The partitions whose jobs Slurm may pass on to another.",
        *lua.set_table("WITH_ALTERNATE", _with_alternate(target)),
        "-- What asks for a TPU. Whatever the site's own nodes have does not.",
        *lua.set_table("TPU_FEATURES", tpu_features - site_features),
        *lua.set_table("TPU_GENERATIONS", generations),
        *lua.set_table("SITE_FEATURES", site_features),
        f"local SITE_HAS_TPU_GRES = {lua.boolean('tpu' in site_gres)}",
    ]


def _with_alternate(target: Target) -> list[str]:
    sites = target.site.resolved("PartitionName")
    inherited = "alternate" in target.site.defaults("PartitionName")
    return [
        *(line.value for line, values in sites.items() if "alternate" in values),
        *(each.name for each in target.nodesets if inherited or "Alternate" in each.partition_conf),
    ]


def _of_site_nodes(target: Target, key: str) -> set[str]:
    """The items that the site's nodes list under a key."""
    nodes = target.site.resolved("NodeName").values()
    return {item for node in nodes for item in node.get(key, "").split(",") if item}


def _host(target: Target, nodeset: Nodeset) -> str:
    node = node_record(target, nodeset)
    gres = [item for item in node.get("Gres", "").split(",") if item]
    limit = nodeset.partition_conf.get("MaxNodes", "")
    return lua.record(
        type=lua_string(nodeset.accelerator.name),
        features=lua_string(node["Features"]),
        most_for_a_job=min(
            nodeset.node_count, int(limit) if limit.isdecimal() else nodeset.node_count
        ),
        cpus=int(node["CPUs"]),
        memory=int(node["RealMemory"]),
        memory_for_jobs=int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0)),
        gres_names=lua_string(",".join(item.partition(":")[0] for item in gres)),
        **_chips(nodeset, gres),
    )


def _chips(nodeset: Nodeset, gres: list[str]) -> dict[str, int | str]:
    """The fields for our own `tpu` GRES. One from node_conf is left for Slurm to judge."""
    accelerator = nodeset.accelerator
    if (ours := tpu_gres(accelerator)) not in gres:
        return {}
    return {
        "tpu_gres": lua_string(ours),
        "chips": accelerator.chips_per_host,
        "chip_type": lua_string(accelerator.generation),
    }
