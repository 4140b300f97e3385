"""What `destroy` decides: whose TPUs go, when it is safe, and what each needs next."""

from collections.abc import Iterable, Sequence

from msgspec import Struct, structs

from slurm_tpu.core import calls, labels, nodes, tracking
from slurm_tpu.core.actions import NodeChange
from slurm_tpu.core.cloud import Fault, QueueState, TpuState
from slurm_tpu.core.events import Event, Kind
from slurm_tpu.core.hosts import Host
from slurm_tpu.core.memory import Call, Memory, Phase, Record, Verb
from slurm_tpu.core.snapshot import Snapshot
from slurm_tpu.core.step import after, event
from slurm_tpu.core.view import Holding, View

# Without our prefix, so the planner takes it for an admin's: the drain stays, on static nodes too.
REASON = "removed by slurm-tpu destroy"

_QUEUE_IN_MOTION = (QueueState.PROVISIONING, QueueState.SUSPENDING, QueueState.DELETING)


class Scope(Struct, frozen=True):
    nodeset: str | None = None  # None: the whole cluster

    def holdings(self, view: View) -> list[Holding]:
        """By exact label, so the config need not have the nodeset any more."""
        found = (view.holding, *view.duplicates)
        return [h for h in found if h and self.nodeset in (None, h.labels.get(labels.NODESET))]

    def covers(self, view: View) -> bool:
        if view.holding:
            return bool(self.holdings(view))
        prefix = f"{view.snapshot.config.cluster_name}-{self.nodeset}"
        return self.nodeset is None or view.name.rpartition("-")[0] == prefix

    def node_names(self, snapshot: Snapshot, views: Iterable[View]) -> list[str]:
        """A stray hides the slices whose hosts it has, so the config is asked as well."""
        slices = [s for s in snapshot.slices.values() if self.nodeset in (None, s.nodeset.name)]
        names = [host for slice_ in slices for host in slice_.hosts]
        names += [host for view in views for host in view.host_names]
        return [name for name in dict.fromkeys(names) if name in snapshot.slurm.hosts]


class Move(Struct, frozen=True):
    """For one TPU or queued resource."""

    stage: str
    send: Verb | None = None
    fault: Fault | None = None  # why the last call had no effect

    @property
    def hopeless(self) -> bool:
        return self.fault is not None and self.fault.kind in calls.PERMANENT


def busy(view: View) -> bool:
    """A job that waits for the slice to boot counts."""
    return bool(view.active_jobs) or any(host.allocated for host in view.hosts)


def drain(hosts: Iterable[Host]) -> nodes.Actions:
    """Needed again after a power-down, which clears the drain. An admin's own Reason stays."""
    due = [host for host in hosts if not (host.drained and host.marked_by_admin)]
    return nodes.mark(NodeChange.DRAIN, due, REASON)


def closed(view: View) -> bool:
    """No job can land on it."""
    return all(host.drained or host.down or host.powering_down for host in view.hosts)


def power_off(view: View) -> nodes.Actions:
    """This also tells a resume in flight to give up."""
    awake = [h for h in view.hosts if not _off(h) and not (h.down and h.power_down_pending)]
    if not awake:
        return ()
    placeholder = view.snapshot.config.slurm.placeholder_address
    return (
        *nodes.tell(view.active_jobs, "an admin has destroyed its TPU"),
        *nodes.take_down(awake, REASON, placeholder),
    )


def at_rest(host: Host) -> bool:
    return _off(host) and host.drained


def next_move(holding: Holding, last: Call | None, snapshot: Snapshot) -> Move:
    verb = Verb.WITHDRAW if holding.queue else Verb.DELETE
    if holding.queue and holding.queue.state in _QUEUE_IN_MOTION:
        return Move(f"its queued resource is {holding.queue.state.value}")
    if holding.state in (TpuState.DELETING, TpuState.STOPPING):
        return Move(f"it is {holding.state.value}")
    waiting = f"waiting for the {verb.value}"
    if last is None or last.verb is not verb:
        return Move(waiting, verb)
    fault = calls.setback(last, snapshot.cloud, snapshot.now)
    if fault is None:
        return Move(waiting)
    again = fault.kind not in calls.PERMANENT and calls.may_repeat(last, fault, snapshot.now)
    return Move(f"cannot {verb.value} it: {fault.message}", verb if again else None, fault)


def farewell(view: View, holding: Holding, verb: Verb) -> list[Event]:
    """What the ledger is told as the first call goes out. The last event is the call's own."""
    step = tracking.follow_tpu(view)
    step = step.then(tracking.follow_jobs(after(view, step)))
    view = structs.replace(after(view, step), holding=holding)
    view = view.noting(ref=holding.ref, rung=holding.rung)
    cut_off = [event(view, Kind.JOB_ENDED, REASON)] if view.record.job_running else []
    return [
        *step.events,
        *cut_off,
        event(view, Kind.RELEASING, REASON),
        event(view, Kind(verb.value)),
    ]


def closing_events(view: View) -> list[Event]:
    """For a slice that is known to have no TPU."""
    released = [event(view, Kind.RELEASED)] if view.record.phase is not Phase.ASLEEP else []
    return [*tracking.forget_tpu(view).events, *released]


def remembered(view: View) -> bool:
    record = view.record
    return bool(record.ref or record.phase is not Phase.ASLEEP or view.request)


def forget(memory: Memory, views: Sequence[View], now: float) -> Memory:
    """Requests made before now count as heard, so a resume that waits its turn creates nothing."""
    names = {view.name for view in views}
    records = {name: record for name, record in memory.records.items() if name not in names}
    records |= {view.name: Record(since=now, heard=now) for view in views if view.slice}
    requests = {name: request for name, request in memory.requests.items() if name not in names}
    return structs.replace(memory, records=records, requests=requests)


def _off(host: Host) -> bool:
    return host.powering_down or host.asleep
