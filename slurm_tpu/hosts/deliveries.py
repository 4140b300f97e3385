"""Decides which hosts to dial with the key, and fails the boot of one that cannot be served."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from heapq import nsmallest

from msgspec import structs

from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Phase, SliceRecord
from slurm_tpu.core.model.cloud import BootReport, CloudSlice, TpuState
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.slice.waking import current_reports
from slurm_tpu.hosts.link import Link
from slurm_tpu.worker.protocol import Stage

_BOOTABLE = (TpuState.CREATING, TpuState.STARTING, TpuState.READY, TpuState.REPAIRING)
# The seconds between two calls to a host that is up: the least, and the most on a large cluster.
_SOONEST, _LATEST = 10, 60
_CALLS_A_SECOND = 15  # to such hosts, each of which costs a TLS handshake
# With more hosts than this to dial in a second, those that have failed for long are dialled less.
_DIALS_A_SECOND = 200
# Seconds after which a host that listens, and still has no key, fails its boot.
_SERVE_WITHIN = 30
_FORGET_AFTER = 600


@dataclass
class _Host:
    """One host in one phase of its slice. The link's thread writes the outcome of each attempt."""

    first_at: float
    dialled_at: float = 0
    dialling: bool = False
    served: bool = False
    failure: str = ""  # of the last attempt
    listening_since: float = 0  # when we first read its report that it waits for the key


class Deliveries:
    """Dials hosts after each observation, and never waits for them, so none delays a round."""

    def __init__(self, link: Link) -> None:
        self._link = link
        self._hosts: dict[tuple[str, float], _Host] = {}  # by address and the phase's start

    def follow(self, snapshot: Snapshot) -> Snapshot:
        """Dials the hosts that are due, and adds a failed boot report for any unreachable one."""
        now = snapshot.now
        self._hosts = {key: host for key, host in self._hosts.items() if not _is_stale(host, now)}
        tpus = list(_linked_tpus(snapshot))
        host_count = sum(len(_addresses(tpu)) for tpu, _ in tpus)
        due: dict[str, _Host] = {}
        reports = dict(snapshot.cloud.reports)
        for tpu, record in tpus:
            hosts = {
                address: self._hosts.setdefault((address, record.since), _Host(now))
                for address in _addresses(tpu)
            }
            if not _is_asked_about_chips(tpu, record):
                due |= {a: h for a, h in hosts.items() if _is_due(h, record, host_count, now)}
            if failed := _unreachable_report(snapshot, tpu, record, hosts):
                reports[tpu.ref.name] = (*reports.get(tpu.ref.name, ()), failed)
        if due:
            self._dial(due, snapshot)
        return structs.replace(snapshot, cloud=structs.replace(snapshot.cloud, reports=reports))

    def _dial(self, due: dict[str, _Host], snapshot: Snapshot) -> None:
        """Dials as many hosts as the link has room for.

        The newest go first, so that hosts which have long been failing do not delay them.
        """
        room = self._link.most_at_once() - sum(host.dialling for host in self._hosts.values())
        chosen = nsmallest(room, due, key=lambda each: (-due[each].first_at, due[each].dialled_at))
        for address in chosen:
            due[address].dialling, due[address].dialled_at = True, snapshot.now
        self._link.dial(chosen, snapshot.site, partial(_note_outcome, due))


def dial_interval(hosts: int) -> float:
    """Returns the seconds between two calls to each of that many hosts that are up."""
    return min(max(_SOONEST, hosts / _CALLS_A_SECOND), _LATEST)


def _linked_tpus(snapshot: Snapshot) -> Iterator[tuple[CloudSlice, SliceRecord]]:
    """Yields our TPUs in scope whose hosts ask for a delivery whenever they boot."""
    scope, records = snapshot.policy.slices, snapshot.cache_state.records
    cluster_name, owner = snapshot.config.cluster_name, snapshot.site.owner
    for ref, tpu in snapshot.cloud.slices.items():
        in_scope = scope is None or ref.name in scope
        dialled = labels.needs_link(tpu.labels) or labels.has_other_key(tpu.labels, snapshot.site)
        linked = in_scope and dialled and tpu.state in _BOOTABLE
        if linked and labels.is_ours(ref.name, tpu.labels, cluster_name, owner):
            yield tpu, records.get(ref.name, SliceRecord())


def _addresses(tpu: CloudSlice) -> tuple[str, ...]:
    """Returns the hosts' addresses. A group of VMs shows them before their order is known."""
    return tpu.addresses or tuple(tpu.vms)


def _is_stale(host: _Host, now: float) -> bool:
    return abs(now - max(host.first_at, host.dialled_at)) > _FORGET_AFTER


def _is_asked_about_chips(tpu: CloudSlice, record: SliceRecord) -> bool:
    """Returns whether its hosts get the questions about a job's chips, which deliver as well."""
    return tpu.live and bool(record.runs) and record.phase is not Phase.WAKING


def _is_due(host: _Host, record: SliceRecord, host_count: int, now: float) -> bool:
    """Returns whether to dial. A host that is up is dialled too, in case it has rebooted."""
    if host.dialling:
        return False
    if host.served or record.phase is not Phase.WAKING:
        pause = dial_interval(host_count)
    else:
        pause = min(host.dialled_at - host.first_at, host_count / _DIALS_A_SECOND)
    return abs(now - host.dialled_at) >= pause


def _note_outcome(hosts: dict[str, _Host], address: str, failure: str) -> None:
    host = hosts[address]
    host.failure, host.served, host.dialling = failure, host.served or not failure, False


def _unreachable_report(
    snapshot: Snapshot, tpu: CloudSlice, record: SliceRecord, hosts: dict[str, _Host]
) -> BootReport | None:
    """Returns a failed report for a booting host that should have been served by now, if any.

    Dialling also fails while a VM is starting, so the host must have reported that it listens. If
    no host reports at all, the limit is half of resume_timeout from when the TPU was ready.
    """
    slice_, now = snapshot.slices.get(tpu.ref.name), snapshot.now
    if record.phase is not Phase.WAKING or slice_ is None or tpu.state is TpuState.REPAIRING:
        return None
    waiting = {
        r.worker
        for r in current_reports(snapshot, slice_.name, record)
        if r.stage == Stage.KEY.value
    }
    silent_limit = max(slice_.nodeset.timeouts.resume_timeout / 2, _SERVE_WITHIN)
    for worker, address in enumerate(tpu.addresses):
        host = hosts[address]
        if host.served:
            continue
        if worker in waiting:
            host.listening_since = host.listening_since or now
            overdue = host.dialled_at > host.listening_since + _SERVE_WITHIN
        else:
            silent = record.boot.ready_at and not record.boot.reporting
            overdue = bool(silent) and now > max(record.boot.ready_at, host.first_at) + silent_limit
        if overdue and host.failure:
            return BootReport(worker, now, Stage.KEY.value, host.failure)
    return None
