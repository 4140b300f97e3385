"""What `destroy` decides: whose TPUs go, and how their nodes are closed first."""

from collections.abc import Iterable

from msgspec import Struct

from slurm_tpu.core.slice import node_changes, whole_job
from slurm_tpu.core.values import labels
from slurm_tpu.core.values.actions import NodeChange
from slurm_tpu.core.values.cache_state import Phase
from slurm_tpu.core.values.cloud import CloudSlice
from slurm_tpu.core.values.hosts import Host
from slurm_tpu.core.values.snapshot import Snapshot
from slurm_tpu.core.values.view import SliceView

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
    return bool(record.ref or record.phase is not Phase.ASLEEP or view.request)
