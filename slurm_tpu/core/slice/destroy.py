"""What `destroy` decides: whose TPUs go, and how their nodes are closed first."""

from collections.abc import Iterable

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import calls, labels
from slurm_tpu.core.model.actions import NodeChange
from slurm_tpu.core.model.cache_state import Phase, SliceRecord
from slurm_tpu.core.model.cloud import CloudSlice, TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.inventory import Inventory
from slurm_tpu.core.model.snapshot import Adopt, Snapshot
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.core.model.step import Step, after, event, needs_recheck, wait
from slurm_tpu.core.model.view import SliceView, view_of_foreign
from slurm_tpu.core.slice import node_changes, removal, tracking, whole_job

# Without our prefix, so the planner takes it for an admin's: the drain stays, on static nodes too.
REASON = "removed by slurm-tpu destroy"


class DestroyScope(Struct, frozen=True):
    nodeset: str | None = None  # None: the whole cluster

    def cloud_slices(self, view: SliceView) -> list[CloudSlice]:
        """Its TPUs that are in scope. They go by label, so the nodeset may have left the config."""
        found = (view.cloud_slice, *view.duplicates)
        return [h for h in found if h and self.nodeset in (None, h.labels.get(labels.NODESET))]

    def covers(self, view: SliceView) -> bool:
        if view.cloud_slice:
            return bool(self.cloud_slices(view))
        prefix = f"{view.snapshot.config.cluster_name}-{self.nodeset}"
        return self.nodeset is None or view.name.rpartition("-")[0] == prefix

    def node_names(self, snapshot: Snapshot, views: Iterable[SliceView]) -> list[str]:
        """The nodes to drain. An unconfigured TPU hides slices, so the config is asked as well."""
        slices = [s for s in snapshot.slices.values() if self.nodeset in (None, s.nodeset.name)]
        names = [host for slice_ in slices for host in slice_.hosts]
        names += [host for view in views for host in view.host_names]
        return [name for name in dict.fromkeys(names) if name in snapshot.slurm.hosts]


def drain(hosts: Iterable[Host]) -> node_changes.Actions:
    """Drains the hosts, again if a power-down has cleared that. An admin's own Reason stays."""
    due = [host for host in hosts if not (host.drained and host.marked_by_admin)]
    return node_changes.mark(NodeChange.DRAIN, due, REASON)


def closed(view: SliceView) -> bool:
    """Whether no job can land on it."""
    return all(host.drained or host.down or host.powering_down for host in view.hosts)


def power_off(view: SliceView) -> node_changes.Actions:
    """Powers its hosts down, which also tells a wake that is under way to give up."""
    awake = [h for h in view.hosts if not h.off and not (h.down and h.power_down_pending)]
    if not awake:
        return ()
    return (
        *node_changes.tell(view.active_jobs, "an admin has destroyed its TPU"),
        *whole_job.take_down(view, awake, REASON),
    )


def at_rest(host: Host) -> bool:
    return host.off and host.drained


def in_cache(view: SliceView) -> bool:
    record = view.record
    return bool(record.tpu.ref or record.phase is not Phase.ASLEEP or view.request)


# MERGED: What `destroy` and `adopt` ask of the planner, in place of what Slurm wants.


def destroy(view: SliceView, fleet: Fleet, force: bool) -> Step:
    """Deletes its TPU once no job is on it or can land there."""
    if not closed(view) or (view.wanted and not force) or not view.known:
        return Step(view.record)
    if view.cloud_slice:
        step = _begin_release(view)
        return step.then(removal.remove(after(view, step), fleet, REASON))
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


def delete_unadoptable(view: SliceView) -> Step:
    """Deletes what can neither be relabelled nor run again, as it would hold quota for good."""
    cloud_slice = view.cloud_slice
    assert cloud_slice
    useless = view.known and (cloud_slice.dead or cloud_slice.state is TpuState.PENDING)
    actions = removal.remove_untracked(view, cloud_slice) if useless else ()
    return Step(view.record, "it was adopted, and is of no use", actions, recheck=True)


def _begin_release(view: SliceView) -> Step:
    if view.record.phase is Phase.RELEASING and not view.record.last_job.running:
        return Step(view.record)
    cut_off = (event(view, EventKind.JOB_ENDED, REASON),) if view.record.last_job.running else ()
    view = view.entering(Phase.RELEASING).with_last_job(running=False).with_record(requeue=None)
    return Step(view.record, events=(*cut_off, event(view, EventKind.RELEASING, REASON)))
