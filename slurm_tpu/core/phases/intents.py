"""What `destroy` and `adopt` ask of the planner, in place of what Slurm wants."""

from msgspec import structs

from slurm_tpu.core import calls, labels, removal, teardown, tracking
from slurm_tpu.core.cloud import QueueState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.memory import Phase, Record
from slurm_tpu.core.snapshot import Adopt, Snapshot
from slurm_tpu.core.step import Step, after, confirmed, event, wait
from slurm_tpu.core.view import Holding, Inventory, View, view_of_stranger


def destroy(view: View, fleet: Fleet, force: bool) -> Step:
    """Deletes its TPU once no job is on it or can land there."""
    if not teardown.closed(view) or (teardown.busy(view) and not force) or not view.known:
        return Step(view.record)
    if view.holding:
        step = _begin_release(view)
        return step.then(removal.remove(after(view, step), fleet, teardown.REASON))
    if calls.in_doubt(view):
        return confirmed(wait(view, "a TPU that was asked for earlier may yet appear"))
    released = (event(view, Kind.RELEASED),) if view.record.phase is not Phase.ASLEEP else ()
    # Requests made before now count as heard, so a resume that waits its turn creates nothing.
    rested = Step(Record(since=view.now, heard=view.now), events=released)
    return confirmed(tracking.forget_tpu(view).then(rested))


def views_to_adopt(snapshot: Snapshot, inventory: Inventory, intent: Adopt) -> list[View]:
    """One for each that still has its old owner. One that a listing misses is looked for."""
    views = []
    for ref, old in intent.labels.items():
        found = next((h for h in inventory.strangers.get(ref.name, ()) if h.ref == ref), None)
        if found is None and ref.name not in snapshot.cloud.confirmed:
            found = Holding(ref, old, "")
        if found and labels.same_owner(found.labels, old):
            view = view_of_stranger(snapshot, found)
            views.append(structs.replace(view, slice=snapshot.slices.get(ref.name)))
    return views


def adopt(view: View) -> Step:
    """Deletes what can neither be relabelled nor run again, as it would hold quota for good."""
    holding = view.holding
    assert holding
    waiting = holding.queue is not None and holding.queue.state is QueueState.WAITING
    useless = view.known and (holding.dead or (waiting and holding.tpu is None))
    actions = removal.remove_untracked(view, holding) if useless else ()
    return Step(view.record, "it was adopted, and is of no use", actions, confirm=True)


def _begin_release(view: View) -> Step:
    if view.record.phase is Phase.RELEASING and not view.record.job_running:
        return Step(view.record)
    cut_off = (event(view, Kind.JOB_ENDED, teardown.REASON),) if view.record.job_running else ()
    view = view.noting(phase=Phase.RELEASING, since=view.now, job_running=False, requeue=None)
    return Step(view.record, events=(*cut_off, event(view, Kind.RELEASING, teardown.REASON)))
