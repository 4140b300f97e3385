"""gres.conf: slurmctld reads it for every cloud node, and each worker is sent it."""

from collections.abc import Iterator

from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf.findings import ConfFinding, error_at, warning_at
from slurm_tpu.slurm.conf.syntax import Line
from slurm_tpu.slurm.conf.target import Target, hosts

_FILE_KEYS = ("File", "Files", "MultipleFiles")


def has_our_file(target: Target) -> bool:
    """Whether to write our GRES file: it is needed, or gres.conf still includes it."""
    return needs_our_file(target) or includes_our_file(target)


def needs_our_file(target: Target) -> bool:
    """Whether our nodes need the site's AutoDetect turned off.

    slurmctld cannot detect a cloud node's devices, and a worker has no GPU library.
    """
    return bool(target.nodes and _global_detection(target)) and not _cloud_detection(target)


def includes_our_file(target: Target) -> bool:
    return any(line.key == "include" for line in target.files.gres_lines)


def gres_conf(target: Target) -> list[str]:
    off = f"NodeName={hostlist.fold(target.nodes)} AutoDetect=off"
    return [off] if needs_our_file(target) else []


def gres_hazards(target: Target) -> Iterator[ConfFinding]:
    for line in target.files.gres_lines:
        device = next(filter(None, map(line.get, _FILE_KEYS)), None)
        if device and line.get("NodeName") is None:
            message = f"gres.conf expects {device} on every node, so slurmd will not start on a TPU"
            yield warning_at(line, message, "start the line with NodeName= and your own nodes")
    if detecting := _cloud_detection(target):
        yield error_at(
            detecting,
            "AutoDetect covers cloud nodes of yours. slurmctld cannot detect their devices, and "
            "then loads the GRES of no later cloud node, TPUs included",
            "give your cloud nodes AutoDetect=off, and lines that list their devices",
        )


def _detects(line: Line) -> bool:
    return (line.get("AutoDetect") or "off").lower() != "off"


def _global_detection(target: Target) -> Line | None:
    lines = [line for line in target.files.gres_lines if line.key == "autodetect"]
    return lines[-1] if lines and _detects(lines[-1]) else None


def _cloud_detection(target: Target) -> Line | None:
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
