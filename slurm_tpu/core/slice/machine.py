"""One slice's next step: bring its record up to date, then do what its phase calls for.

The record follows the slice's TPU and its jobs, and each change goes to the event log.
"""

from msgspec import structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.cache_state import Call, Phase, TpuRecord
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.snapshot import Adopt, Destroy
from slurm_tpu.core.model.step import Step, StepBuilder, act, after, event, needs_recheck
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import (
    asleep,
    breakers,
    destroy,
    keep,
    node_changes,
    placement,
    releasing,
    requeues,
    running,
    runs,
    states,
    unconfigured,
    waking,
    warm,
    whole_job,
)


def decide(view: SliceView, fleet: Fleet) -> Step:
    """Returns the slice's next step."""
    found, ref, intent = view.cloud_slice, view.record.tpu.ref, view.snapshot.policy.intent
    if isinstance(intent, Adopt):
        return destroy.delete_unadoptable(view)
    if found and ref and found.ref != ref and calls.may_yet_appear(view):
        return Step(view.record)
    if limited := calls.follow_rate_limit(view):
        return limited
    steps = StepBuilder(view)
    steps.add(_follow_tpu(view))
    steps.add(runs.follow(steps.view))
    if view.request and (view.slice or view.name not in view.snapshot.slices):
        steps.add(Step(steps.view.with_record(last_request_at=view.request.at).record))
    if view.duplicates:
        steps.add(releasing.remove_duplicates(steps.view))
    if isinstance(intent, Destroy):
        return steps.add(destroy.destroy(steps.view, fleet, intent.force))
    steps.add(_unless_kept(steps.view, fleet))
    _add_in_any_phase(steps)
    steps.add(breakers.count_outcome(steps.view, view.record.phase))
    steps.add(placement.publish(steps.view, steps.step.why))
    if view.warm or steps.view.record.warm:
        steps.add(warm.follow(steps.view, fleet, acting=bool(steps.step.actions)))
    return steps.step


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
    match states.phase_of(view):
        case Phase.ASLEEP:
            return asleep.decide(view, fleet)
        case Phase.WAKING:
            return waking.decide(view, fleet)
        case Phase.RUNNING:
            return running.decide(view, fleet)
    step = releasing.decide(view, fleet)
    if step.actions and step.record.phase is Phase.RELEASING:
        return step
    return step.then(asleep.update_drains(after(view, step), fleet))


def _add_in_any_phase(steps: StepBuilder) -> None:
    """Adds what does not depend on the phase. Some of it waits for a step with no other action."""
    # Slurm requeues the job of a booting host that is drained, so none may land just before that.
    changes = (action.change for action in steps.step.actions if isinstance(action, ChangeNodes))
    if NodeChange.DRAIN not in changes:
        steps.add(requeues.let_job_start(steps.view))
    if steps.view.record.phase in (Phase.RELEASING, Phase.ASLEEP):
        steps.add(whole_job.postpone_timeout(steps.view))
    if not steps.step.actions and (stale := node_changes.forget_addresses(steps.view)):
        steps.add(needs_recheck(act(steps.view, "it has no TPU", stale)))


def _follow_tpu(view: SliceView) -> Step:
    """Returns the step that records the TPU's place and state. This also rebuilds a lost cache."""
    found, record = view.cloud_slice, view.record
    if found is None:
        # Another's TPU of this name may be adopted, and so be ours with no create of ours.
        return Step(structs.replace(record, no_other_tpu=False) if view.foreign else record)
    new = found.ref != record.tpu.ref
    seen = found.state if found.has_hosts else None
    repairing = seen is TpuState.REPAIRING
    view = view.with_tpu(
        repairing_since=(record.tpu.repairing_since or view.now) if repairing else 0
    )
    if found.layout and found.addresses:
        view = view.with_tpu(layout=found.layout, addresses=found.addresses)
    if not new and seen in (record.tpu.seen, None):
        return Step(view.record)
    view = view.with_record(no_other_tpu=True).with_tpu(
        ref=found.ref,
        entry=found.entry,
        queued=found.queued,
        seen=seen,
        call=None if new else _call_after_change(record.tpu),
        removing_since=0 if new else record.tpu.removing_since,
    )
    events = (event(view, EventKind(seen.value)),) if seen else ()
    # A lagging listing may show a TPU that is already gone.
    return Step(view.record, events=events, recheck=new)


def _call_after_change(tpu: TpuRecord) -> Call | None:
    """Returns the recorded call as it stands once the TPU has changed state.

    The API refuses to delete a TPU that is coming up, so a delete's tries until then do not count.
    """
    was_coming_up = tpu.seen in (None, TpuState.CREATING, TpuState.STARTING)
    if tpu.call and tpu.call.verb.deletes and was_coming_up:
        return structs.replace(tpu.call, tries=1)
    return tpu.call
