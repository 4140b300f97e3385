"""Telling pending jobs why their nodeset is closed, in their AdminComment."""

import re

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.actions import ChangeJob, JobChange
from slurm_tpu.core.model.jobs import PendingJob
from slurm_tpu.core.model.reasons import CLOSED, our_reason
from slurm_tpu.worker.protocol import PREFIX

# squeue cuts a long list of an array's tasks short, and scontrol takes no %LIMIT.
_NAME = re.compile(r"([^\[]*)|(\d+_\[\d+(?:-\d+)?)(?:%\d+)?\]")


def notices(fleet: Fleet) -> dict[str, list[ChangeJob]]:
    """The comments to set or to take off, by nodeset. The site's own comments stay."""
    nodesets = {nodeset.name: nodeset for nodeset in fleet.snapshot.config.nodesets}
    changes: dict[str, list[ChangeJob]] = {}
    for job in fleet.snapshot.slurm.pending or ():
        names = [name for name in job.partitions if name in nodesets]
        causes = [fleet.closed_cause(nodesets[name]) for name in names]
        closed = len(names) == len(job.partitions) and all(causes)
        if names and (change := _comment(job, causes[0] if closed else "")):
            changes.setdefault(names[0], []).append(change)
    for started in fleet.snapshot.slurm.jobs:
        stale = started.running and started.comment.startswith(CLOSED)
        if stale and (slice_ := fleet.job_slices.with_host(started.hosts[0])):
            erase = ChangeJob(JobChange.COMMENT, started.id, "", started.name)
            changes.setdefault(slice_.nodeset.name, []).append(erase)
    return changes


def _comment(job: PendingJob, cause: str) -> ChangeJob | None:
    text = our_reason(f"{CLOSED.removeprefix(PREFIX).strip()} {cause}") if cause else ""
    # A held job's comment may be all that says how to release it.
    replaceable = PREFIX if cause and job.priority else CLOSED
    ours = job.comment.startswith(replaceable) or not job.comment
    name = _NAME.fullmatch(job.name)
    if job.completing or job.comment == text or not ours or not name:
        return None
    return ChangeJob(JobChange.COMMENT, job.id, text, f"{name[2]}]" if name[2] else job.name)
