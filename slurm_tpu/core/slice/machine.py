"""One slice's next step: bring its record up to date, then do what its phase calls for."""

from msgspec import structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.nudges import Nudge
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.snapshot import Adopt, Destroy
from slurm_tpu.core.model.step import Step, after
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import (
    asleep,
    breakers,
    classify,
    destroy,
    keep,
    node_changes,
    placement,
    releasing,
    removal,
    requeues,
    running,
    tracking,
    unconfigured,
    waking,
    warm,
    whole_job,
)


def decide(view: SliceView, fleet: Fleet, nudge: Nudge | None = None) -> Step:
    """The slice's next step. It carries out a nudge only if it has nothing else to do."""
    step = _own_step(view, fleet)
    if step.actions or nudge is None:
        return step
    actions = (*node_changes.make_available(nudge.hosts), *nudge.jobs)
    return step.then(Step(step.record, "a job is waiting beside it", actions))


def _own_step(view: SliceView, fleet: Fleet) -> Step:
    found, record, intent = view.cloud_slice, view.record, view.snapshot.policy.intent
    if isinstance(intent, Adopt):
        return destroy.delete_unadoptable(view)
    if found and record.tpu.ref and found.ref != record.tpu.ref and calls.in_doubt(view):
        return Step(record)
    if limited := tracking.follow_rate_limit(view):
        return limited
    step = _update_record(view)
    if view.duplicates:
        step = step.then(removal.remove_duplicates(after(view, step)))
    if isinstance(intent, Destroy):
        return step.then(destroy.destroy(after(view, step), fleet, intent.force))
    step = _in_any_phase(view, step.then(_unless_kept(after(view, step), fleet)))
    step = step.then(breakers.judge(after(view, step), record.phase))
    step = step.then(placement.publish(after(view, step), step.why))
    if not view.warm and not step.record.warm:
        return step
    return step.then(warm.follow(after(view, step), fleet, acting=bool(step.actions)))


def _update_record(view: SliceView) -> Step:
    step = tracking.follow_tpu(view)
    step = step.then(tracking.follow_jobs(after(view, step)))
    if view.request and (view.slice or view.name not in view.snapshot.slices):
        return step.then(Step(structs.replace(step.record, last_request_at=view.request.at)))
    return step


def _unless_kept(view: SliceView, fleet: Fleet) -> Step:
    if view.kept:
        return keep.decide(view)
    step = keep.end(view)
    return step if step.actions else step.then(_by_phase(after(view, step), fleet))


def _by_phase(view: SliceView, fleet: Fleet) -> Step:
    if view.slice is None:
        return unconfigured.decide(view, fleet, "its slice has left the config")
    if not view.in_slurm:
        return unconfigured.decide_without_nodes(view, fleet)
    return _DECIDE[classify.phase_of(view)](view, fleet)


def _release(view: SliceView, fleet: Fleet) -> Step:
    step = releasing.decide(view, fleet)
    if step.actions and step.record.phase is Phase.RELEASING:
        return step
    return step.then(asleep.update_drains(after(view, step), fleet))


_DECIDE = {
    Phase.ASLEEP: asleep.decide,
    Phase.WAKING: waking.decide,
    Phase.RUNNING: running.decide,
    Phase.RELEASING: _release,
}


def _in_any_phase(view: SliceView, step: Step) -> Step:
    """Adds what does not depend on the phase. Some of it waits for a step with nothing else."""
    # Slurm requeues the job of a booting host that is drained, so none may land just before that.
    if not any(isinstance(a, ChangeNodes) and a.change is NodeChange.DRAIN for a in step.actions):
        step = step.then(requeues.set_begin_time(after(view, step)))
    if step.record.phase in (Phase.RELEASING, Phase.ASLEEP):
        step = step.then(whole_job.postpone_timeout(after(view, step)))
    if not step.actions:
        step = step.then(whole_job.end_broken_job(after(view, step)))
    if not step.actions and (stale := node_changes.forget_addresses(view)):
        step = step.then(Step(step.record, "it has no TPU", stale, recheck=True))
    return step
