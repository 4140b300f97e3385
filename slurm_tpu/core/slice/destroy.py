"""What `destroy` and `adopt` decide in place of Slurm: which TPUs go, and how nodes are closed."""

from collections.abc import Iterable

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.jobs import comments
from slurm_tpu.core.model import calls, labels
from slurm_tpu.core.model.actions import NodeChange
from slurm_tpu.core.model.cache_state import Phase, SliceRecord
from slurm_tpu.core.model.cloud import CloudSlice, TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.inventory import Inventory
from slurm_tpu.core.model.jobs import News, news_for
from slurm_tpu.core.model.slices import WaitingOn, nodeset_name
from slurm_tpu.core.model.snapshot import Adopt, Snapshot
from slurm_tpu.core.model.step import Step, StepBuilder, after, event, needs_recheck, wait
from slurm_tpu.core.model.view import SliceView, view_of_foreign
from slurm_tpu.core.slice import node_changes, releasing, runs, whole_job

# This Reason lacks our prefix, so the planner leaves the drain as an admin's, on static nodes too.
REASON = "removed by slurm-tpu destroy"


class DestroyScope(Struct, frozen=True):
    nodeset: str | None = None  # None: the whole cluster

    def cloud_slices(self, view: SliceView) -> list[CloudSlice]:
        """Returns the slice's TPUs in scope, by label, as the nodeset may have left the config."""
        found = (view.cloud_slice, *view.duplicates)
        return [h for h in found if h and self.nodeset in (None, h.labels.get(labels.NODESET))]

    def covers(self, view: SliceView) -> bool:
        if view.cloud_slice:
            return bool(self.cloud_slices(view))
        return self.nodeset in (None, nodeset_name(view.snapshot.config.cluster_name, view.name))

    def node_names(self, snapshot: Snapshot, views: Iterable[SliceView]) -> list[str]:
        """Returns the nodes to drain, with those of slices that an unconfigured TPU hides."""
        slices = [s for s in snapshot.slices.values() if self.nodeset in (None, s.nodeset.name)]
        names = [host for slice_ in slices for host in slice_.hosts]
        names += [host for view in views for host in view.host_names]
        return [name for name in dict.fromkeys(names) if name in snapshot.slurm.hosts]


def drain(hosts: Iterable[Host]) -> node_changes.Actions:
    """Drains the hosts, again if a power-down has cleared the drain. An admin's Reason stays."""
    due = [host for host in hosts if not (host.drained and host.marked_by_admin)]
    return node_changes.mark(NodeChange.DRAIN, due, REASON)


def closed(view: SliceView) -> bool:
    """Returns whether no job can land on the slice."""
    return all(host.drained or host.down or host.powering_down for host in view.hosts)


def power_off(view: SliceView) -> node_changes.Actions:
    """Powers the slice's hosts down, which also ends a wake that is under way."""
    awake = [h for h in view.hosts if not h.off and not (h.down and h.power_down_pending)]
    if not awake:
        return ()
    return (
        *comments.tell(news_for(view.active_jobs, News.FAILED, "an admin has destroyed its TPU")),
        *whole_job.take_down(view, awake, REASON),
    )


def at_rest(host: Host) -> bool:
    return host.off and host.drained


def in_cache(view: SliceView) -> bool:
    record = view.record
    return bool(record.tpu.ref or record.phase is not Phase.ASLEEP or view.request)


def destroy(view: SliceView, fleet: Fleet, force: bool) -> Step:
    """Returns the step that deletes the slice's TPU, once no job is on it or can land there."""
    if not closed(view) or (view.wanted and not force) or not view.known:
        return Step(view.record)
    if view.cloud_slice:
        step = _begin_release(view)
        return step.then(releasing.remove(after(view, step), fleet, REASON))
    if calls.may_yet_appear(view):
        return needs_recheck(
            wait(view, WaitingOn.EARLIER_CALL, "a TPU that was asked for earlier may yet appear")
        )
    released = (event(view, EventKind.RELEASED),) if view.record.phase is not Phase.ASLEEP else ()
    # Requests made before now count as acted on, so an earlier resume creates nothing.
    rested = Step(SliceRecord(since=view.now, last_request_at=view.now), events=released)
    return needs_recheck(releasing.forget_tpu(view).then(rested))


def views_to_adopt(snapshot: Snapshot, inventory: Inventory, intent: Adopt) -> list[SliceView]:
    """Returns a view of each TPU that still has its old owner.

    A TPU that the listing misses gets a view too, so that it is read by name.
    """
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
    """Deletes a TPU that can be neither relabelled nor run again, as it would hold quota."""
    cloud_slice = view.cloud_slice
    assert cloud_slice
    useless = view.known and (cloud_slice.dead or cloud_slice.state is TpuState.PENDING)
    actions = releasing.remove_untracked(view, cloud_slice) if useless else ()
    return Step(view.record, "it was adopted, and is of no use", actions, recheck=True)


def _begin_release(view: SliceView) -> Step:
    if view.record.phase is Phase.RELEASING and not view.record.runs:
        return Step(view.record)
    steps = StepBuilder(view)
    for run in view.record.runs:
        steps.add(runs.ended(steps.view, run, None, REASON))
    view = steps.view.entering(Phase.RELEASING).with_record(requeue=None)
    return steps.add(Step(view.record, events=(event(view, EventKind.RELEASING, REASON),)))
