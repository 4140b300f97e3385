"""A nodeset's NodeName and PartitionName lines, and its line in gres.conf."""

import math

from slurm_tpu.config import accelerators
from slurm_tpu.config.document import Invalid
from slurm_tpu.config.model import Accelerator, Config, Nodeset
from slurm_tpu.config.prices import nodeset_prices
from slurm_tpu.config.slurm_options import time_limit
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.render.target import Target, features, hosts
from slurm_tpu.slurm.site_conf import Line
from slurm_tpu.slurm.version import DETECTS_TPUS
from slurm_tpu.worker import protocol

TOPOLOGY_NAME = "slurm-tpu"  # in topology.yaml

# These undo the values that our lines would inherit from the site's DEFAULT lines, which were
# written for other hardware.
_NODE_RESETS = {
    "Boards": "1",
    "CoresPerSocket": "1",
    "ThreadsPerCore": "1",
    "CoreSpecCount": "0",
    "CpuSpecList": "",
    "MemSpecLimit": "0",
    "RestrictedCoresPerGPU": "0",
    "TmpDisk": "0",
    "Gres": "",
}
_PARTITION_RESETS = {
    "LLN": "NO",
    "MinNodes": "0",
    "MaxNodes": "UNLIMITED",
    "MaxCPUsPerNode": "UNLIMITED",
    "MaxCPUsPerSocket": "UNLIMITED",
    "PowerDownOnIdle": "NO",
}
_SOCKETS = ("Sockets", "SocketsPerBoard")
_LAYOUT = (*_SOCKETS, "Boards", "CoresPerSocket", "ThreadsPerCore")


def node_record(target: Target, nodeset: Nodeset) -> dict[str, str]:
    inherited = target.site.defaults("NodeName")
    record = {
        "NodeName": hostlist.fold(target.names(nodeset, nodeset.node_count)),
        "State": "CLOUD",
        "CPUs": str(_cpus(nodeset)),
        "RealMemory": str(nodeset.accelerator.memory_mb),
        **_resets(_NODE_RESETS, inherited),
        **_resets({"SuspendTime": str(nodeset.timeouts.suspend_time)}, inherited),
        **nodeset.node_conf,
        **_threads(nodeset),
        "Features": ",".join(features(nodeset)),
    }
    if gres := _gres(nodeset):
        record["Gres"] = gres
    if not any(key in record for key in _SOCKETS):
        sockets = str(max(1, int(record["CPUs"]) // _cpus_per_socket(record)))
        record |= _resets(dict.fromkeys(_SOCKETS, sockets), inherited)
    return record


def partition_record(target: Target, nodeset: Nodeset) -> dict[str, str]:
    node = node_record(target, nodeset)
    inherited = target.site.defaults("PartitionName")
    size, timeouts = nodeset.accelerator.hosts, nodeset.timeouts
    record = {
        "PartitionName": nodeset.name,
        "Nodes": node["NodeName"],
        "Default": "NO",
        **_sharing(nodeset, inherited),
        **_resets(_PARTITION_RESETS, inherited),
        **({"MinNodes": str(size)} if size > 1 else {}),
        **({"MaxNodes": str(size)} if size > 1 and not target.blocks else {}),
        **_memory(target, nodeset, node),
        **_max_time(nodeset, inherited.get("maxtime", "INFINITE")),
        "SuspendTime": str(timeouts.suspend_time),
        "ResumeTimeout": str(timeouts.resume_timeout),
        "SuspendTimeout": str(timeouts.suspend_timeout),
    }
    if name := topology_name(target, size):
        record["Topology"] = name
    if target.config.slurm.billing and (weights := billing_weights(target.config, nodeset)):
        record["TRESBillingWeights"] = weights
    return record | nodeset.partition_conf


def billing_weights(config: Config, nodeset: Nodeset) -> str | None:
    """Returns TRESBillingWeights in cents an hour, or None if no price is known.

    A partition has only one weight, so it is the dearest known price. Where the node has no `tpu`
    GRES, or has the admin's own count, the weight is for a whole host.
    """
    known = [price for price in nodeset_prices(config, nodeset).values() if price is not None]
    if not known:
        return None
    cents = max(known) * 100
    own_gres = (item.partition(":")[0] for item in nodeset.node_conf.get("Gres", "").split(","))
    if nodeset.tpu_service or protocol.TPU in own_gres:
        return f"Node={cents * nodeset.accelerator.chips_per_host:.10g}"
    return f"GRES/{protocol.TPU}={cents:.10g}"


def topology_name(target: Target, size: int) -> str | None:
    """Returns the entry of topology.yaml that a partition with such slices must name, if any."""
    if target.blocks:
        return f"{TOPOLOGY_NAME}-{size}" if size > 1 or not target.site_is_flat else None
    return TOPOLOGY_NAME if target.uses_topology_yaml and target.needs_switches else None


def tpu_gres(accelerator: Accelerator) -> str:
    """Returns the GRES for a host's chips. It has a type, and also serves a request with none."""
    return f"{protocol.TPU}:{accelerator.generation}:{accelerator.chips_per_host}"


def share_of_a_chip(node: dict[str, str], chips: int) -> tuple[int, int]:
    """Returns the CPUs and the megabytes that go with one of a node's chips, in whole cores."""
    threads = int(node.get("ThreadsPerCore", 1))
    reserved = len(hostlist.expand(f"cpu[{listed}]")) if (listed := node.get("CpuSpecList")) else 0
    cores = (int(node["CPUs"]) - reserved) // threads - int(node.get("CoreSpecCount", 0))
    megabytes = int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))
    return max(1, cores // chips) * threads, max(1, megabytes // chips)


def default_memory_kind(target: Target) -> str | None:
    """Returns "cpu" or "node" for how the cluster's default memory is counted, if it has one."""
    keys = {"cpu": "DefMemPerCPU", "node": "DefMemPerNode"}
    return next(
        (kind for kind, key in keys.items() if target.site.get(key) not in (None, "0")), None
    )


def has_gres_file(target: Target) -> bool:
    """Returns whether to write our GRES file: it is needed, or gres.conf still includes it."""
    return needs_gres_file(target) or includes_gres_file(target)


def needs_gres_file(target: Target) -> bool:
    """Returns whether our nodes need AutoDetect turned off, and slurmctld can take that line."""
    return detects_on_our_nodes(target) and not cloud_detection(target)


def detects_on_our_nodes(target: Target) -> bool:
    """Returns whether the site's files would have Slurm look for devices on TPU nodes.

    A worker has no GPU library, and the chips found by tpu.yaml would replace our own count.
    """
    by_tpu_yaml = target.files.has_tpu_yaml and target.version >= DETECTS_TPUS
    return bool(target.nodes and (_global_detection(target) or by_tpu_yaml))


def includes_gres_file(target: Target) -> bool:
    return any(line.key == "include" for line in target.files.gres_lines)


def gres_conf(target: Target) -> list[str]:
    off = f"NodeName={hostlist.fold(target.nodes)} AutoDetect=off"
    return [off] if needs_gres_file(target) else []


def cloud_detection(target: Target) -> Line | None:
    """Returns the line that turns AutoDetect on for one of the site's own cloud nodes, if any.

    slurmctld keeps one AutoDetect value for all nodes, and dies if our `off` follows such a line.
    """
    own = {
        name: line
        for line in target.files.gres_lines
        if line.get("AutoDetect")
        for name in hosts(line, line.get("NodeName") or "")
    }
    default = _global_detection(target)
    lines = (own.get(name, default) for name in target.site_cloud_nodes)
    return next((line for line in lines if line and _detects(line)), None)


def _resets(resets: dict[str, str], inherited: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in resets.items() if key.lower() in inherited}


def _sharing(nodeset: Nodeset, inherited: dict[str, str]) -> dict[str, str]:
    """Returns the partition's options that give a host to one job, or else to one user."""
    if not nodeset.share_hosts:
        return {"OverSubscribe": "EXCLUSIVE"}
    reset = _resets({"Exclusive": "USER"}, inherited)
    return {"OverSubscribe": "NO", "ExclusiveUser": "YES", **reset}


def _cpus(nodeset: Nodeset) -> int:
    """Returns a node's CPUs. If node_conf gives the sockets, Slurm refuses any other count."""
    conf = nodeset.node_conf
    if "SocketsPerBoard" in conf:
        return int(conf.get("Boards", 1)) * int(conf["SocketsPerBoard"]) * _cpus_per_socket(conf)
    if "Sockets" in conf:
        return int(conf["Sockets"]) * _cpus_per_socket(conf)
    return nodeset.accelerator.cpus


def _threads(nodeset: Nodeset) -> dict[str, str]:
    """Returns whole cores of two threads, for a bare CPUs that is more than the host's cores.

    From Slurm 23.11, a bare count that is not the host's own binds jobs to one thread of each core.
    """
    conf, accelerator = nodeset.node_conf, nodeset.accelerator
    cpus = int(conf.get("CPUs", accelerator.cpus))
    known = accelerator.generation in accelerators.GENERATIONS
    if cpus == accelerator.cpus or not known or any(key in conf for key in _LAYOUT):
        return {}
    cores = accelerator.cpus // accelerators.host_shape(accelerator).threads_per_core
    return {"CPUs": str(cpus - cpus % 2), "ThreadsPerCore": "2"} if cpus > cores else {}


def _cpus_per_socket(conf: dict[str, str]) -> int:
    return max(1, int(conf.get("CoresPerSocket", 1)) * int(conf.get("ThreadsPerCore", 1)))


def _gres(nodeset: Nodeset) -> str:
    """Returns a node's Gres. node_conf may count the chips, unless a service takes them all."""
    listed = [item for item in nodeset.node_conf.get("Gres", "").split(",") if item]
    chips = [item for item in listed if item.partition(":")[0] == protocol.TPU]
    others = [item for item in listed if item not in chips]
    if nodeset.tpu_service:
        return ",".join(others)
    return ",".join([*(chips or [tpu_gres(nodeset.accelerator)]), *others])


def _memory(target: Target, nodeset: Nodeset, node: dict[str, str]) -> dict[str, str]:
    """Returns the partition's options that give a job the whole host, even if the site has a cap.

    If a DEFAULT line counts memory by CPU, ours must too, or every Slurm command prints an error.
    """
    megabytes = int(node["RealMemory"]) - int(node.get("MemSpecLimit", 0))
    inherited = target.site.defaults("PartitionName")
    chosen = {key[:6] for key in nodeset.partition_conf if key.endswith(("PerCPU", "PerNode"))}
    memory = {}
    if not chosen and "defmempercpu" in inherited:
        memory["DefMemPerCPU"] = megabytes // max(1, int(node["CPUs"]))
    elif not chosen:
        memory["DefMemPerNode"] = megabytes
    capped = target.site.get("MaxMemPerCPU") or target.site.get("MaxMemPerNode")
    if "MaxMem" not in chosen and "maxmempercpu" in inherited:
        memory["MaxMemPerCPU"] = megabytes
    elif "MaxMem" not in chosen and (capped or "maxmempernode" in inherited):
        memory["MaxMemPerNode"] = megabytes
    return {key: str(value) for key, value in memory.items()}


def _max_time(nodeset: Nodeset, inherited: str) -> dict[str, str]:
    """Returns a MaxTime if one is needed so that no job outlasts the shortest max_run_duration."""
    durations = [entry.max_run_duration for entry in nodeset.capacity if entry.max_slices != 0]
    shortest = min(filter(None, durations), default=0)
    try:
        limit = time_limit(inherited)
    except Invalid:
        limit = math.inf
    return {"MaxTime": str(max(1, shortest // 60))} if 0 < shortest < limit else {}


def _detects(line: Line) -> bool:
    return (line.get("AutoDetect") or "off").lower() != "off"


def _global_detection(target: Target) -> Line | None:
    lines = [line for line in target.files.gres_lines if line.key == "autodetect"]
    return lines[-1] if lines and _detects(lines[-1]) else None
