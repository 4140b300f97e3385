"""What `destroy` and `adopt` ask of the planner, in place of what Slurm wants."""

from msgspec import structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.slice import removal, teardown, tracking
from slurm_tpu.core.values import calls, labels
from slurm_tpu.core.values.cache_state import Phase, SliceRecord
from slurm_tpu.core.values.cloud import CloudSlice, TpuState
from slurm_tpu.core.values.events import EventKind
from slurm_tpu.core.values.inventory import Inventory
from slurm_tpu.core.values.snapshot import Adopt, Snapshot
from slurm_tpu.core.values.states import WaitingOn
from slurm_tpu.core.values.step import Step, after, event, needs_recheck, wait
from slurm_tpu.core.values.view import SliceView, view_of_foreign


def destroy(view: SliceView, fleet: Fleet, force: bool) -> Step:
    """Deletes its TPU once no job is on it or can land there."""
    if not teardown.closed(view) or (view.wanted and not force) or not view.known:
        return Step(view.record)
    if view.cloud_slice:
        step = _begin_release(view)
        return step.then(removal.remove(after(view, step), fleet, teardown.REASON))
    if calls.in_doubt(view):
        return needs_recheck(
            wait(view, WaitingOn.EARLIER_CALL, "a TPU that was asked for earlier may yet appear")
        )
    released = (event(view, EventKind.RELEASED),) if view.record.phase is not Phase.ASLEEP else ()
    # Requests made before now count as acted on, so a resume that waits its turn creates nothing.
    rested = Step(SliceRecord(since=view.now, last_request_at=view.now), events=released)
    return needs_recheck(tracking.forget_tpu(view).then(rested))


def views_to_adopt(snapshot: Snapshot, inventory: Inventory, intent: Adopt) -> list[SliceView]:
    """A view of each TPU that still has its old owner. One that a listing misses is rechecked."""
    views = []
    for ref, old in intent.labels.items():
        found = next((h for h in inventory.foreign.get(ref.name, ()) if h.ref == ref), None)
        if found is None and ref.name not in snapshot.cloud.rechecked:
            found = CloudSlice(ref, TpuState.PARTIAL, "", old)
        if found and labels.same_owner(found.labels, old):
            view = view_of_foreign(snapshot, found)
            views.append(structs.replace(view, slice=snapshot.slices.get(ref.name)))
    return views


def adopt(view: SliceView) -> Step:
    """Deletes what can neither be relabelled nor run again, as it would hold quota for good."""
    cloud_slice = view.cloud_slice
    assert cloud_slice
    useless = view.known and (cloud_slice.dead or cloud_slice.state is TpuState.PENDING)
    actions = removal.remove_untracked(view, cloud_slice) if useless else ()
    return Step(view.record, "it was adopted, and is of no use", actions, recheck=True)


def _begin_release(view: SliceView) -> Step:
    if view.record.phase is Phase.RELEASING and not view.record.job_running:
        return Step(view.record)
    cut_off = (
        (event(view, EventKind.JOB_ENDED, teardown.REASON),) if view.record.job_running else ()
    )
    view = view.with_record(phase=Phase.RELEASING, since=view.now, job_running=False, requeue=None)
    return Step(view.record, events=(*cut_off, event(view, EventKind.RELEASING, teardown.REASON)))
