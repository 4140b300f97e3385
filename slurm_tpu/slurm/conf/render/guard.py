"""The submit guard: the Lua in templates/, with the partitions that it watches."""

from importlib import resources

from slurm_tpu.config.model import PAUSE_PREFIX, Nodeset
from slurm_tpu.core.values.licenses import licenses
from slurm_tpu.slurm import hostlist, version
from slurm_tpu.slurm.conf.render import hardware, lua, mounts
from slurm_tpu.slurm.conf.render.lua import lua_string
from slurm_tpu.slurm.conf.render.nodes_and_partitions import node_record
from slurm_tpu.slurm.conf.syntax import Line
from slurm_tpu.slurm.conf.target import Target

# Each uses those before it.
_TEMPLATES = ("request", "hardware", "images", "output", "licenses", "pauses", "submit")


def guard_script(target: Target) -> str:
    sizes, optional = slice_sizes(target), target.topology_is_optional and not target.blocks
    lines = [
        "-- Hosts in a slice, by partition.",
        *lua.table("SLICE", sizes),
        "-- The site's partitions that take in TPU nodes among others, as Nodes=ALL does.",
        *lua.set_table("MIXED", (line.value for line in mixed_partitions(target))),
        f"local TPU_NODES = {lua_string(hostlist.fold(target.nodes))}",
        "-- Under TopologyParam=TopoOptional, Slurm heeds switches only for a job with --switches.",
        f"local TOPOLOGY_IS_OPTIONAL = {lua.boolean(optional)}",
        "-- Whether slices are blocks, so that one job can have several.",
        f"local BLOCKS = {lua.boolean(target.blocks)}",
        *hardware.tables(target, sizes),
        *_image_tables(target),
        *_mount_tables(target),
        *_pool_tables(target),
        *_pause_tables(target),
    ]
    folder = resources.files(__package__).joinpath("templates")
    templates = (folder.joinpath(f"{name}.lua").read_text("utf-8") for name in _TEMPLATES)
    return "\n".join([*lines, "", *templates])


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


def partition_nodesets(target: Target) -> dict[str, list[Nodeset]]:
    """The nodesets of each partition in `slice_sizes`."""
    found = {nodeset.name: [nodeset] for nodeset in target.nodesets}
    sizes = slice_sizes(target)
    for line, members in target.site_partitions.items():
        if line.value in sizes:
            names = {target.nodes[node].name for node in members}
            found[line.value] = [each for each in target.nodesets if each.name in names]
    return found


def partition_licenses(target: Target) -> dict[str, tuple[str, ...]]:
    """The licenses that each partition's jobs take, where all its nodesets take the same."""
    ours, found = licenses(target.config), {}
    for partition, nodesets in partition_nodesets(target).items():
        taken = {tuple(each.name for each in ours if one in each.nodesets) for one in nodesets}
        if len(taken) == 1 and () not in taken:
            found[partition] = taken.pop()
    return found


def gaining_job_images(target: Target, installed: str) -> list[str]:
    """Returns the nodesets that have job_images, and that the `installed` guard allows none."""
    allowed = installed.partition("local JOB_IMAGES = {")[2].partition("}")[0]
    names = (nodeset.name for nodeset in target.nodesets if nodeset.job_images)
    return [name for name in names if f"[{lua_string(name)}]" not in allowed]


def _image_tables(target: Target) -> list[str]:
    nodesets = (nodeset for nodeset in target.nodesets if nodeset.job_images)
    allowed = {each.name: lua_string(",".join(each.job_images)) for each in nodesets}
    return [
        "-- What --container may name, by nodeset.",
        *lua.table("JOB_IMAGES", allowed),
        f"local SLURM_RUNS_IMAGES = {lua.boolean(target.version >= version.JOB_IMAGES)}",
    ]


def _mount_tables(target: Target) -> list[str]:
    points = {each.name: lua.flags(mounts.container_mounts(each)) for each in target.nodesets}
    return [
        "-- Each nodeset's mount points, and whether a file that a job writes there is kept.",
        *lua.table("MOUNTS", points),
    ]


def _pool_tables(target: Target) -> list[str]:
    counts = {
        each.name: lua.record(
            count=each.count,
            pool=lua_string(each.pool),
            pool_chips=target.config.pools[each.pool].chips,
        )
        for each in licenses(target.config)
    }
    nodesets = partition_nodesets(target)
    pooled = {
        partition: lua.record(
            licenses=lua_string(",".join(names)),
            hosts=sum(each.node_count for each in nodesets[partition]),
            chips=max(each.accelerator.chips_per_host for each in nodesets[partition]),
            cpus=min(int(node_record(target, each)["CPUs"]) for each in nodesets[partition]),
        )
        for partition, names in partition_licenses(target).items()
    }
    leader_only = target.version >= version.HET_LEADER_HOLDS_LICENSES
    return [
        "-- The licenses that stand for the chips of a pool.",
        *lua.table("LICENSES", counts),
        "-- The partitions whose jobs take them, with the chips and CPUs of one host.",
        *lua.table("POOLED", pooled),
        f"local HET_LEADER_HOLDS_LICENSES = {lua.boolean(leader_only)}",
    ]


def _pause_tables(target: Target) -> list[str]:
    names = {
        partition: lua_string(",".join(each.name for each in nodesets))
        for partition, nodesets in partition_nodesets(target).items()
    }
    return [
        "-- The nodesets of each partition. A paused one has a file: PAUSE_PREFIX and its name.",
        *lua.table("NODESETS", names),
        f"local PAUSE_PREFIX = {lua_string(f'{target.config.state_dir}/{PAUSE_PREFIX}')}",
    ]
