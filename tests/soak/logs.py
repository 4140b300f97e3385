"""What is kept of a soak: every log, the config, the jobs' files, and one log merged by time."""

import re
import shutil
from datetime import datetime
from operator import itemgetter

from slurm_tpu.sandbox.cluster import USER

MERGED = "merged.log"
_TO_MERGE = ("faults.log", "moves.log", "cloud.log", "slurm/slurmctld.log")
_STAMPED = re.compile(r"\[?([\d-]{10})[T ]([\d:]{8})[.,](\d{3})\]? (.*)")


def keep(cluster, folder):
    """Copy them to `folder`, as the cluster's own folder goes when it ends."""
    shutil.copytree(cluster.log, folder, dirs_exist_ok=True)
    for name, source in {"etc": cluster.etc, "jobs": cluster.home / USER}.items():
        shutil.copytree(source, folder / name, dirs_exist_ok=True)
    for state_file in (cluster.spool / "slurm-tpu").glob("*.json*"):
        shutil.copy(state_file, folder)
    _write(folder / "cloud.log", _cloud_lines(cluster.cloud))
    ours = sorted(folder.glob("slurm-tpu/slurm-tpu.log*"))
    _write(folder / MERGED, _merge([*(folder / name for name in _TO_MERGE), *ours]))


def _cloud_lines(cloud):
    """Each call to the API, and each change of a TPU's state."""
    for entry in sorted(cloud.transitions() + cloud.calls(), key=itemgetter("at")):
        at = datetime.fromtimestamp(entry.pop("at")).isoformat(timespec="milliseconds")
        yield " ".join([at, *entry.values()])


def _merge(paths):
    entries = [
        (match.groups()[:3], path.stem, match[4])
        for path in paths
        for line in path.read_text(errors="replace").splitlines()
        if (match := _STAMPED.match(line))
    ]
    for (_, clock, milliseconds), source, text in sorted(entries, key=itemgetter(0)):
        yield f"{clock}.{milliseconds} {source:9} {text}"


def _write(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines))
