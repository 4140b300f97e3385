"""Closes shared hosts to new jobs, so that the first job in line gets an empty one.

Slurm gives each chip that falls free to any later job of the host's user. Such a host would never
be empty for a job that needs the whole of it, nor for another user's.
"""

from math import inf

from slurm_tpu.core.fleet.queue import Queue
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.jobs import NO_TIME_LIMIT, PendingJob
from slurm_tpu.core.model.view import SliceView


def closures(queue: Queue) -> dict[str, str]:
    """Returns why each host of a shared nodeset is to take no new job, by slice."""
    closed: dict[str, str] = {}
    for nodeset in (each for each in queue.snapshot.config.nodesets if each.share_hosts):
        up = [view for view in queue.members[nodeset.name] if _is_serving(view)]
        unfit = [view.name for view in up if not labels.can_be_shared(view.tpu.labels)]
        closed |= dict.fromkeys(unfit, "its TPU was made without share_hosts, and will be replaced")
        closed |= _for_first_in_line(queue, nodeset.name, [v for v in up if v.name not in unfit])
    return closed


def _for_first_in_line(queue: Queue, nodeset: str, up: list[SliceView]) -> dict[str, str]:
    """Returns the closures for the first job. A closed host that has gone to sleep stays closed."""
    closed = queue.snapshot.cache_state.closed_slices
    held = (v for v in queue.in_service(nodeset) if v.name in closed and not _is_up(v))
    usable = list({view.name: view for view in (*up, *queue.free(nodeset), *held)}.values())
    for parts in queue.unlike([nodeset]):
        if allowed := queue.slices_for(parts, nodeset, usable):
            needed = sum(job.size for job in parts if queue.asks_for(job, nodeset))
            cause = f"job {parts[0].group} is first in line, and needs an empty host"
            return dict.fromkeys((v.name for v in _to_empty(parts[0], needed, allowed)), cause)
    return {}


def _to_empty(job: PendingJob, needed: int, allowed: list[SliceView]) -> list[SliceView]:
    """Returns the hosts that will be empty soonest.

    The job's owner's hosts stay open if it needs only one chip.
    """
    own = [view for view in allowed if job.one_chip and _is_shared_by(job.user, view)]
    others = [view for view in allowed if not (job.one_chip and _is_shared_by(job.user, view))]
    has_chip = any(len(view.active_jobs) < view.nodeset.accelerator.chips for view in own)
    empty = sum(not view.wanted and view.record.phase is not Phase.RELEASING for view in others)
    if has_chip or not others or empty >= needed:
        return []
    soonest = sorted(others, key=lambda view: (_empty_by(view), len(view.active_jobs)))[:needed]
    return [view for view in soonest if needed > 1 or any(j.one_chip for j in view.active_jobs)]


def _is_up(view: SliceView) -> bool:
    return view.record.phase is Phase.RUNNING


def _is_serving(view: SliceView) -> bool:
    taken_out = view.kept or any(host.marked_by_admin or host.closing for host in view.hosts)
    return _is_up(view) and view.live and not taken_out


def _is_shared_by(user: str, view: SliceView) -> bool:
    return any(job.one_chip and job.user == user for job in view.active_jobs)


def _empty_by(view: SliceView) -> float:
    """Returns when the host should be empty, by its jobs' time limits and their usual length."""
    usual = inf if view.has_long_job else view.record.tpu.usual_run
    ends = (
        min(job.ended_at or inf, job.started_at + usual if job.one_chip else inf)
        for job in view.active_jobs
    )
    return end if (end := max(ends, default=0)) < view.now + NO_TIME_LIMIT else inf
