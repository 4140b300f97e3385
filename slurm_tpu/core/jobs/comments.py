"""Tells jobs what is happening to them, in their AdminComment and on a waiting srun's terminal."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.queue import Queue
from slurm_tpu.core.model.actions import ChangeJob, JobChange
from slurm_tpu.core.model.hosts import CLOSED, our_reason
from slurm_tpu.core.model.jobs import Job, JobNews, News, PendingJob
from slurm_tpu.worker.protocol import IMAGE, PREFIX

# squeue cuts a long list of an array's tasks short, and scontrol takes no %LIMIT.
_NAME = re.compile(r"([^\[]*)|(\d+_\[\d+(?:-\d+)?)(?:%\d+)?\]")
_SENT_TO_SRUN = (News.FAILED, News.SENT_BACK)


def may_replace(job: Job | PendingJob, text: str, important: bool = False) -> bool:
    """Returns whether `text` may be written over the job's AdminComment. "" erases it.

    The site's own comments always stay, and we erase only the notice of a closed nodeset. Two of
    our comments give way only to an `important` one: a held job's, which may be all that says how
    to release the job, and a host's about the image that a started job is waiting for.
    """
    current = job.comment
    if current == text:
        return False
    if not current or current.startswith(CLOSED):
        return True
    if not text or not current.startswith(PREFIX):
        return False
    if isinstance(job, PendingJob):
        return important or job.priority > 0
    return important or job.waiting or not current.startswith(IMAGE)


def tell(news: Sequence[JobNews]) -> list[ChangeJob]:
    """Returns the changes that pass the news on.

    A waiting srun prints each failure at once. A job has only one comment, so that is the most
    important news, and among equals the last.
    """
    heard = (n for n in news if n.kind in _SENT_TO_SRUN and n.job.state != "COMPLETING")
    changes = [ChangeJob(JobChange.NOTIFY, each.job.id, our_reason(each.text)) for each in heard]
    for each in {n.job.id: n for n in sorted(news, key=lambda n: n.kind)}.values():
        text = our_reason(each.text)
        if may_replace(each.job, text, important=each.kind is not News.PROGRESS):
            changes.append(ChangeJob(JobChange.COMMENT, each.job.id, text, each.job.name))
    return changes


def erase_notices(jobs: Iterable[Job]) -> list[ChangeJob]:
    """Returns the changes that take the notice of a closed nodeset off jobs that have started."""
    stale = (job for job in jobs if job.running and may_replace(job, ""))
    return [ChangeJob(JobChange.COMMENT, job.id, "", job.name) for job in stale]


def notices(queue: Queue, fleet: Fleet) -> dict[str, tuple[ChangeJob, ...]]:
    """Returns the comments that tell pending jobs why their nodesets are closed, by text.

    Those under "" take the notice off again.
    """
    texts = {
        nodeset.name: our_reason(f"{CLOSED.removeprefix(PREFIX).strip()} {cause}")
        for nodeset in fleet.snapshot.config.nodesets
        if (cause := _closed_cause(nodeset, queue))
    }
    changes = defaultdict(list)
    for job in queue.pending if texts else (j for j in queue.pending if j.comment):
        with fleet.guard(f"job {job.id}"):
            if change := _notice(job, texts, queue):
                changes[change.text].append(change)
    return {text: tuple(found) for text, found in changes.items()}


def _closed_cause(nodeset: Nodeset, queue: Queue) -> str:
    """Returns why no slice of the nodeset takes a new job, if none does."""
    fleet = queue.fleet
    closure = fleet.closed_for_pool.get(nodeset.name) if nodeset.only_pool else None
    if cause := fleet.why_out_of_service(nodeset) or (closure.cause if closure else ""):
        return cause
    causes = (fleet.closed_slices.get(view.name, "") for view in queue.members[nodeset.name])
    return min(causes, default="")


def _notice(job: PendingJob, texts: dict[str, str], queue: Queue) -> ChangeJob | None:
    if job.completing or not (nodesets := queue.nodesets_of(job)):
        return None
    closed = all(map(texts.__contains__, nodesets)) and not queue.may_run_elsewhere(job)
    text = texts[nodesets[0]] if closed else ""
    if not may_replace(job, text) or not (name := _NAME.fullmatch(job.name)):
        return None
    return ChangeJob(JobChange.COMMENT, job.id, text, f"{name[2]}]" if name[2] else job.name)
