"""What `destroy` decides: whose TPUs go, and how their nodes are closed first."""

from collections.abc import Iterable

from msgspec import Struct

from slurm_tpu.core import components, labels, nodes
from slurm_tpu.core.actions import NodeChange
from slurm_tpu.core.hosts import Host
from slurm_tpu.core.memory import Phase
from slurm_tpu.core.snapshot import Snapshot
from slurm_tpu.core.view import Holding, View

# Without our prefix, so the planner takes it for an admin's: the drain stays, on static nodes too.
REASON = "removed by slurm-tpu destroy"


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
    awake = [h for h in view.hosts if not h.off and not (h.down and h.power_down_pending)]
    if not awake:
        return ()
    return (
        *nodes.tell(view.active_jobs, "an admin has destroyed its TPU"),
        *components.take_down(view, awake, REASON),
    )


def at_rest(host: Host) -> bool:
    return host.off and host.drained


def remembered(view: View) -> bool:
    record = view.record
    return bool(record.ref or record.phase is not Phase.ASLEEP or view.request)
