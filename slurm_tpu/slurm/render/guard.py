"""The submit guard: the Lua in templates/, with the tables that describe this site to it."""

from collections.abc import Collection, Iterable, Mapping
from importlib import resources
from pathlib import PurePosixPath

from slurm_tpu.config.accelerators import GENERATIONS, OTHER_NAMES
from slurm_tpu.config.model import PAUSE_PREFIX, POOL_CHIPS_FILE, Mount, Nodeset, Tier
from slurm_tpu.core.model.pools import licenses
from slurm_tpu.slurm import hostlist, version
from slurm_tpu.slurm.render import stepmgr
from slurm_tpu.slurm.render.nodes import default_memory_kind, node_record, share_of_a_chip, tpu_gres
from slurm_tpu.slurm.render.target import Target, offer_features
from slurm_tpu.slurm.site_conf import Line
from slurm_tpu.worker import protocol

_ALSO_OF_CPUS = {"v2", "v3", "v4"}  # sites also use these features for Xeon generations

_Mounts = dict[PurePosixPath, bool]

# The Lua files in templates/. Each uses the functions of those before it.
_TEMPLATES = (
    *("request", "hardware", "sharing", "memory", "images", "output"),
    *("licenses", "pauses", "stepmgr", "submit"),
)


def guard_script(target: Target) -> str:
    """Returns the text of the guard's Lua file."""
    sizes, optional = slice_sizes(target), target.topology_is_optional and not target.blocks
    lines = [
        "-- Hosts in a slice, by partition.",
        *_lua_table("SLICE", sizes),
        "-- The site's partitions that take in TPU nodes among others, as Nodes=ALL does.",
        *_lua_set("MIXED", (line.value for line in mixed_partitions(target))),
        f"local TPU_NODES = {lua_string(hostlist.fold(target.nodes))}",
        "-- Under TopologyParam=TopoOptional, Slurm heeds switches only for a job with --switches.",
        f"local TOPOLOGY_IS_OPTIONAL = {_lua_boolean(optional)}",
        "-- Whether slices are blocks, so that one job can have several.",
        f"local BLOCKS = {_lua_boolean(target.blocks)}",
        "-- Whether we choose which jobs get a step manager, and the site's own all get one.",
        f"local CHOOSES_STEPMGR = {_lua_boolean(stepmgr.is_up_to_guard(target))}",
        f"local STEPMGR_FOR_SITE = {_lua_boolean(stepmgr.is_set_by_guard(target))}",
        "-- The hosts on which salloc may run within a job that has one. # stands for a number.",
        *_lua_set("NESTING_HOSTS", stepmgr.nesting_hosts(target)),
        *_hardware_tables(target, sizes),
        *_image_tables(target),
        *_mount_tables(target),
        *_pool_tables(target),
        *_pause_tables(target),
    ]
    folder = resources.files(__package__).joinpath("templates")
    templates = (folder.joinpath(f"{name}.lua").read_text("utf-8") for name in _TEMPLATES)
    return "\n".join([*lines, "", *map(protocol.fill, templates)])


def lua_string(text: str) -> str:
    """Returns a string literal that Lua 5.1 to 5.4 read back byte for byte."""
    data = text.encode(errors="surrogateescape")
    plain = (chr(b) if 32 <= b < 127 and b not in b'"\\' else f"\\{b:03}" for b in data)
    return f'"{"".join(plain)}"'


def container_mounts(nodeset: Nodeset) -> dict[str, bool]:
    """Returns each mount point that a job sees, and whether it is writable and outlives the TPU.

    A mount that keeps nothing is listed too, because it may cover a part of one that does.
    """
    on_host = _host_mounts(nodeset)
    mounts = dict(on_host)
    for mount in nodeset.container.mounts:
        mounts |= _bound(mount, on_host)
    return {str(folder): kept for folder, kept in sorted(mounts.items())}


def slice_sizes(target: Target) -> dict[str, int]:
    """Returns the hosts in a slice, for each partition that has only slices of one size."""
    sizes = {nodeset.name: nodeset.accelerator.hosts for nodeset in target.nodesets}
    for line, members in target.site_partitions.items():
        found = {target.nodes[n].accelerator.hosts if n in target.nodes else 0 for n in members}
        if len(found) == 1 and 0 not in found:
            sizes[line.value] = found.pop()
    return sizes


def mixed_partitions(target: Target) -> list[Line]:
    """Returns the site's partitions that have TPU nodes, but not just slices of one size."""
    sizes = slice_sizes(target)
    return [
        line
        for line, members in target.site_partitions.items()
        if line.value not in sizes and not members.isdisjoint(target.nodes)
    ]


def partition_nodesets(target: Target) -> dict[str, list[Nodeset]]:
    """Returns the nodesets of each partition in `slice_sizes`."""
    found = {nodeset.name: [nodeset] for nodeset in target.nodesets}
    sizes = slice_sizes(target)
    for line, members in target.site_partitions.items():
        if line.value in sizes:
            names = {target.nodes[node].name for node in members}
            found[line.value] = [each for each in target.nodesets if each.name in names]
    return found


def partition_licenses(target: Target) -> dict[str, tuple[str, ...]]:
    """Returns the licenses that jobs take, for each partition whose nodesets agree on them."""
    ours, found = licenses(target.config), {}
    for partition, nodesets in partition_nodesets(target).items():
        taken = {tuple(each.name for each in ours if one in each.nodesets) for one in nodesets}
        if len(taken) == 1 and () not in taken:
            found[partition] = taken.pop()
    return found


def gaining_job_images(target: Target, installed: str) -> list[str]:
    """Returns the nodesets with job_images in the config, but not in the `installed` guard."""
    allowed = installed.partition("local JOB_IMAGES = {")[2].partition("}")[0]
    names = (nodeset.name for nodeset in target.nodesets if nodeset.job_images)
    return [name for name in names if f"[{lua_string(name)}]" not in allowed]


def _lua_boolean(value: bool) -> str:
    return "true" if value else "false"


def _lua_record(**fields: int | str) -> str:
    return f"{{ {', '.join(f'{key} = {value}' for key, value in fields.items())} }}"


def _lua_flags(values: Mapping[str, bool]) -> str:
    fields = (f"[{lua_string(key)}] = {_lua_boolean(value)}" for key, value in values.items())
    return f"{{ {', '.join(fields)} }}"


def _lua_table(name: str, entries: Mapping[str, int | str]) -> list[str]:
    rows = [f"  [{lua_string(key)}] = {value}," for key, value in entries.items()]
    return [f"local {name} = {{", *rows, "}"] if rows else [f"local {name} = {{}}"]


def _lua_set(name: str, members: Iterable[str]) -> list[str]:
    return _lua_table(name, dict.fromkeys(sorted(members), "true"))


def _hardware_tables(target: Target, tpu_partitions: Collection[str]) -> list[str]:
    site_features = _of_site_nodes(target, "features") | _of_site_nodes(target, "feature")
    ours = [each.accelerator for each in target.nodesets]
    generations = {*GENERATIONS, *OTHER_NAMES, *(each.generation for each in ours)}
    offered = (feature for each in target.nodesets for feature in offer_features(each))
    tpu_features = {protocol.TPU, *(generations - _ALSO_OF_CPUS), *offered}
    site_gres = {item.partition(":")[0] for item in _of_site_nodes(target, "gres")}
    others = {line.value for line in target.site_partitions}.difference(tpu_partitions)
    kind = default_memory_kind(target)
    return [
        "-- One host of each nodeset.",
        *_lua_table("HOSTS", {each.name: _host(target, each) for each in target.nodesets}),
        *_lua_set("WITHOUT_TPUS", others),
        "-- The partitions in which a job can have a single chip.",
        *_lua_set("ONE_CHIP", _giving_one_chip(target)),
        "-- The partitions whose jobs Slurm may pass on to another.",
        *_lua_set("WITH_ALTERNATE", _with_alternate(target)),
        "-- The features that ask for a TPU. One that the site's own nodes have does not.",
        *_lua_set("TPU_FEATURES", tpu_features - site_features),
        *_lua_set("TPU_GENERATIONS", generations),
        *_lua_set("TIERS", (tier.value for tier in Tier)),
        *_lua_set("SITE_FEATURES", site_features),
        f"local SITE_HAS_TPU_GRES = {_lua_boolean(protocol.TPU in site_gres)}",
        f"local HAS_GPUS = {_lua_boolean(_has_gpus(target, site_gres))}",
        f"local SITE_COUNTS_MEMORY_BY = {lua_string(kind) if kind else 'nil'}",
    ]


def _giving_one_chip(target: Target) -> list[str]:
    """Returns the partitions whose hosts have one chip, or are shared as the site allows."""
    exclusive = {
        line.value
        for line, values in target.site.resolved("PartitionName").items()
        if "EXCLUSIVE" in (values.get(key, "").upper() for key in ("oversubscribe", "shared"))
        or values.get("exclusive", "").upper() in ("NODE", "TOPO")
    }
    return [
        name
        for name, nodesets in partition_nodesets(target).items()
        if all(
            each.accelerator.chips == 1 or (each.share_hosts and name not in exclusive)
            for each in nodesets
        )
    ]


def _has_gpus(target: Target, site_gres: Collection[str]) -> bool:
    """Returns whether any node has GPUs, or one that slurm.conf does not name could have."""
    declared = any("gpu" in each.node_conf.get("Gres", "") for each in target.nodesets)
    dynamic = target.has_dynamic_nodes and target.site.has("GresTypes", "gpu")
    return "gpu" in site_gres or declared or dynamic


def _with_alternate(target: Target) -> list[str]:
    sites = target.site.resolved("PartitionName")
    inherited = "alternate" in target.site.defaults("PartitionName")
    return [
        *(line.value for line, values in sites.items() if "alternate" in values),
        *(each.name for each in target.nodesets if inherited or "Alternate" in each.partition_conf),
    ]


def _of_site_nodes(target: Target, key: str) -> set[str]:
    """Returns the items that the site's nodes list under a key."""
    nodes = target.site.resolved("NodeName").values()
    return {item for node in nodes for item in node.get(key, "").split(",") if item}


def _host(target: Target, nodeset: Nodeset) -> str:
    node = node_record(target, nodeset)
    gres = [item for item in node.get("Gres", "").split(",") if item]
    limit = nodeset.partition_conf.get("MaxNodes", "")
    return _lua_record(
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
        **(_share(nodeset, node) if nodeset.share_hosts else {}),
    )


def _chips(nodeset: Nodeset, gres: list[str]) -> dict[str, int | str]:
    """Returns the fields for our `tpu` GRES, or none if node_conf sets it, as Slurm judges that."""
    accelerator = nodeset.accelerator
    if (ours := tpu_gres(accelerator)) not in gres:
        return {}
    return {
        "tpu_gres": lua_string(ours),
        "chips": accelerator.chips_per_host,
        "chip_type": lua_string(accelerator.generation),
    }


def _share(nodeset: Nodeset, node: dict[str, str]) -> dict[str, int | str]:
    cpus, megabytes = share_of_a_chip(node, nodeset.accelerator.chips)
    return {"cpus_a_chip": cpus, "memory_a_chip": megabytes}


def _host_mounts(nodeset: Nodeset) -> _Mounts:
    disks = {PurePosixPath(d.mount): not d.read_only for d in nodeset.data_disks if d.mount}
    return disks | {
        PurePosixPath(share.local_mount): is_writable(share.mount_options)
        for share in nodeset.network_storage
    }


def is_writable(mount_options: str) -> bool:
    modes = [option for option in mount_options.split(",") if option in ("ro", "rw")]
    return modes[-1:] != ["ro"]


def _bound(mount: Mount, on_host: _Mounts) -> _Mounts:
    """Returns what one of `container.mounts` shows: its source, and the host's mounts below it."""
    source, target = PurePosixPath(mount.source), PurePosixPath(mount.target)
    holder = next((folder for folder in (source, *source.parents) if folder in on_host), None)
    shown = {target: holder is not None and on_host[holder]}
    for folder, kept in on_host.items():
        if folder.is_relative_to(source):
            shown[target / folder.relative_to(source)] = kept
    return {folder: kept and not mount.read_only for folder, kept in shown.items()}


def _image_tables(target: Target) -> list[str]:
    nodesets = (nodeset for nodeset in target.nodesets if nodeset.job_images)
    allowed = {each.name: lua_string(",".join(each.job_images)) for each in nodesets}
    return [
        "-- What --container may name, by nodeset.",
        *_lua_table("JOB_IMAGES", allowed),
        f"local SLURM_RUNS_IMAGES = {_lua_boolean(target.version >= version.JOB_IMAGES)}",
    ]


def _mount_tables(target: Target) -> list[str]:
    points = {each.name: _lua_flags(container_mounts(each)) for each in target.nodesets}
    return [
        "-- Each nodeset's mount points, and whether a file that a job writes there is kept.",
        *_lua_table("MOUNTS", points),
    ]


def _pool_tables(target: Target) -> list[str]:
    counts = {
        each.name: _lua_record(
            count=each.count,
            pool=lua_string(each.pool),
            pool_chips=target.config.pools[each.pool].chips,
        )
        for each in licenses(target.config)
    }
    nodesets = partition_nodesets(target)
    pooled = {
        partition: _lua_record(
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
        *_lua_table("LICENSES", counts),
        "-- The partitions whose jobs take them, with the chips and CPUs of one host.",
        *_lua_table("POOLED", pooled),
        f"local POOL_CHIPS_FILE = {lua_string(f'{target.config.state_dir}/{POOL_CHIPS_FILE}')}",
        f"local HET_LEADER_HOLDS_LICENSES = {_lua_boolean(leader_only)}",
    ]


def _pause_tables(target: Target) -> list[str]:
    names = {
        partition: lua_string(",".join(each.name for each in nodesets))
        for partition, nodesets in partition_nodesets(target).items()
    }
    return [
        "-- The nodesets of each partition. A paused one has a file: PAUSE_PREFIX and its name.",
        *_lua_table("NODESETS", names),
        f"local PAUSE_PREFIX = {lua_string(f'{target.config.state_dir}/{PAUSE_PREFIX}')}",
    ]
