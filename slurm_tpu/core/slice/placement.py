"""Keeping a job from starting on slices in different zones.

Slurm chooses slices with no regard to zones. So each node carries its TPU's zone, a host's prolog
holds back a job whose nodes differ, and we requeue that job and clear the way for its next try.
A job that cannot be requeued fails.
"""

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.cache_state import Phase, Regrouping, Shortfall
from slurm_tpu.core.model.hosts import RELEASING, Host
from slurm_tpu.core.model.jobs import News, news_for
from slurm_tpu.core.model.step import FellShort, Regrouped, Step, act
from slurm_tpu.core.model.view import Placement, SliceView
from slurm_tpu.core.slice import node_changes, requeues


def publish(view: SliceView, why: str) -> Step:
    """Gives the slice's nodes the zone of its TPU, from the step that asks for that TPU on."""
    ref = view.record.tpu.ref
    if ref is None or view.record.phase not in (Phase.WAKING, Phase.RUNNING):
        return Step(view.record)
    actions = node_changes.set_zone(view.hosts, ref.zone)
    return act(view, why or f"its TPU is in {ref.zone}", actions)


def regroup(view: SliceView, fleet: Fleet) -> Step | None:
    """Takes the slice's job off its nodes, if it cannot start in one zone on those that it has."""
    placement = view.placement
    if placement is None:
        return None
    if placement.no_common_zone or (placement.split and placement.too_large):
        return _send_back(view, placement, placement.why_impossible, delay=None)
    if placement.split and not placement.zones:
        cause = "its slices are in different zones, and no one zone has capacity for them all"
        return _try_again(view, fleet, placement, cause, least_delay=view.timeouts.cooldown)
    if not placement.stranded or placement.awaits_proof:
        return None
    zone, first = placement.zones[0], min(placement.stranded)
    cause = f"a job's slices must share a zone; {zone} was chosen, and {first} is elsewhere"
    step = _try_again(view, fleet, placement, cause, least_delay=0)
    return _clear_the_way(step, view, placement)


def _send_back(view: SliceView, placement: Placement, cause: str, delay: int | None) -> Step:
    """Returns the step that gets the job off its nodes, unless its prologs have refused it.

    Its tasks then fail by themselves. If it were cancelled meanwhile, srun could exit with 0.
    """
    job = placement.job
    if job.requeueable or job.waiting:
        return requeues.send_back(view, job, cause, delay)
    staying = frozenset().union(*placement.slices.values()) - placement.stranded
    drained = [host for host in _hosts_of(staying, view) if host.holds_back(job.group)]
    news = news_for([] if job.finished else [job], News.ENDING, cause)
    actions, events = node_changes.unmark(drained), (requeues.told(view, job, cause),)
    return Step(view.record, cause, actions, events, job_news=news, recheck=True)


def _try_again(
    view: SliceView, fleet: Fleet, placement: Placement, cause: str, least_delay: int
) -> Step:
    job = placement.job
    rounds = fleet.rounds_lost(job) + 1
    delay = max(least_delay, requeues.backoff(view, rounds))
    outlook = f"it will try again in {delay} s" if delay else "it will try again"
    cause = f"{cause}; {outlook if job.requeueable else 'submit it again'}"
    step = _send_back(view, placement, cause, delay)
    effect = FellShort(job.group, Shortfall(rounds, job.started_at))
    return step.plus(effects=(effect,))


def _clear_the_way(step: Step, view: SliceView, placement: Placement) -> Step:
    """Adds to the step the release or the drain of the job's slices in other zones.

    Slurm would otherwise give them to the job again.
    """
    job, zone = placement.job, placement.zones[0]
    moved = placement.stranded - placement.set_aside
    delay = step.record.requeue.delay if step.record.requeue else 0
    regrouping = Regrouping(
        zone=zone,
        started_at=job.started_at,
        until=view.now + delay + view.timeouts.resume_timeout,
        moved=tuple(sorted(moved)),
        set_aside=tuple(sorted(placement.set_aside)),
        set_aside_until=view.now + delay + view.timeouts.cooldown,
    )
    cause = regrouping.cause(job.group)
    actions = (
        *node_changes.retire(_hosts_of(moved, view), f"{RELEASING} {cause}"),
        *node_changes.close(_hosts_of(placement.set_aside, view), cause),
    )
    return step.plus(actions=actions, effects=(Regrouped(job.group, regrouping),))


def _hosts_of(names: frozenset[str], view: SliceView) -> list[Host]:
    known, slices = view.snapshot.slurm.hosts, view.snapshot.slices
    return [known[host] for name in sorted(names) for host in slices[name].hosts if host in known]
