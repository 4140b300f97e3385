"""What Slurm's accounting charges for a nodeset's jobs, in cents an hour."""

import math

from slurm_tpu.config.model import Accelerator, Config, Nodeset
from slurm_tpu.config.prices import nodeset_prices
from slurm_tpu.config.problems import Invalid
from slurm_tpu.config.slurm_options import time_limit
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.render.target import Target, features, hosts
from slurm_tpu.slurm.syntax import Line


def billing_weights(config: Config, nodeset: Nodeset) -> str | None:
    """TRESBillingWeights at the dearest known price, as a partition has only one.

    Where the gres is missing or is the admin's own count, the weight is a whole host's.
    """
    known = [price for price in nodeset_prices(config, nodeset).values() if price is not None]
    if not known:
        return None
    cents = max(known) * 100
    own_gres = (item.partition(":")[0] for item in nodeset.node_conf.get("Gres", "").split(","))
    if nodeset.tpu_service or "tpu" in own_gres:
        return f"Node={cents * nodeset.accelerator.chips_per_host:.10g}"
    return f"GRES/tpu={cents:.10g}"


# MERGED: A nodeset's NodeName and PartitionName lines.

TOPOLOGY_NAME = "slurm-tpu"  # in topology.yaml

# What undoes each value that a site's DEFAULT line would hand down to hardware it never saw.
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
        "OverSubscribe": "EXCLUSIVE",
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


def topology_name(target: Target, size: int) -> str | None:
    """The entry of topology.yaml that a partition with slices of that size has to name, if any."""
    if target.blocks:
        return f"{TOPOLOGY_NAME}-{size}" if size > 1 or not target.site_is_flat else None
    return TOPOLOGY_NAME if target.uses_topology_yaml and target.needs_switches else None


def tpu_gres(accelerator: Accelerator) -> str:
    """A host's chips. With a type they still serve a request that has none."""
    return f"tpu:{accelerator.generation}:{accelerator.chips_per_host}"


def _resets(resets: dict[str, str], inherited: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in resets.items() if key.lower() in inherited}


def _cpus(nodeset: Nodeset) -> int:
    """A node's CPUs. Where node_conf gives the sockets, Slurm refuses a count that disagrees."""
    conf = nodeset.node_conf
    if "SocketsPerBoard" in conf:
        return int(conf.get("Boards", 1)) * int(conf["SocketsPerBoard"]) * _cpus_per_socket(conf)
    if "Sockets" in conf:
        return int(conf["Sockets"]) * _cpus_per_socket(conf)
    return nodeset.accelerator.cpus


def _cpus_per_socket(conf: dict[str, str]) -> int:
    return max(1, int(conf.get("CoresPerSocket", 1)) * int(conf.get("ThreadsPerCore", 1)))


def _gres(nodeset: Nodeset) -> str:
    """A node's Gres. node_conf's own count of chips stands, unless a service takes them all."""
    listed = [item for item in nodeset.node_conf.get("Gres", "").split(",") if item]
    chips = [item for item in listed if item.partition(":")[0] == "tpu"]
    others = [item for item in listed if item not in chips]
    if nodeset.tpu_service:
        return ",".join(others)
    return ",".join([*(chips or [tpu_gres(nodeset.accelerator)]), *others])


def _memory(target: Target, nodeset: Nodeset, node: dict[str, str]) -> dict[str, str]:
    """The partition's memory options: the whole host, even under a cap for the site's nodes.

    Where a DEFAULT line counts by CPU so must we, or every Slurm command prints an error.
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
    """MaxTime, where needed so that no job outlasts the shortest max_run_duration."""
    durations = [entry.max_run_duration for entry in nodeset.capacity if entry.max_slices != 0]
    shortest = min(filter(None, durations), default=0)
    try:
        limit = time_limit(inherited)
    except Invalid:
        limit = math.inf
    return {"MaxTime": str(max(1, shortest // 60))} if 0 < shortest < limit else {}


# MERGED: gres.conf: slurmctld reads it for every cloud node, and each worker is sent it.


def has_our_file(target: Target) -> bool:
    """Whether to write our GRES file: it is needed, or gres.conf still includes it."""
    return needs_our_file(target) or includes_our_file(target)


def needs_our_file(target: Target) -> bool:
    """Whether our nodes need the site's AutoDetect turned off.

    slurmctld cannot detect a cloud node's devices, and a worker has no GPU library.
    """
    return bool(target.nodes and _global_detection(target)) and not cloud_detection(target)


def includes_our_file(target: Target) -> bool:
    return any(line.key == "include" for line in target.files.gres_lines)


def gres_conf(target: Target) -> list[str]:
    off = f"NodeName={hostlist.fold(target.nodes)} AutoDetect=off"
    return [off] if needs_our_file(target) else []


def _detects(line: Line) -> bool:
    return (line.get("AutoDetect") or "off").lower() != "off"


def _global_detection(target: Target) -> Line | None:
    lines = [line for line in target.files.gres_lines if line.key == "autodetect"]
    return lines[-1] if lines and _detects(lines[-1]) else None


def cloud_detection(target: Target) -> Line | None:
    """The line that turns AutoDetect on for one of the site's own cloud nodes.

    slurmctld keeps one AutoDetect value for all nodes, and dies if our `off` follows such a one.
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
