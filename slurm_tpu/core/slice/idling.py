"""Noticing a dynamic slice that Slurm should have powered down long ago, whatever stops it."""

from collections.abc import Iterable

from slurm_tpu.config.model import Timeouts
from slurm_tpu.core.values.cache_state import Phase, SliceRecord
from slurm_tpu.core.values.slices import Slice
from slurm_tpu.core.values.snapshot import Snapshot
from slurm_tpu.core.values.view import SliceView

_SLACK = 60


def limit(timeouts: Timeouts) -> int:
    """Returns the seconds that a slice may idle. A restart of slurmctld restarts its timers."""
    return 2 * timeouts.suspend_time + _SLACK


def hosts_to_check(snapshot: Snapshot, names: Iterable[str]) -> list[str]:
    """Returns the hosts whose LastBusyTime a second read of these slices must include.

    Slurm forgets a job after MinJobAge, so only that time shows one that ran between two passes.
    """
    records = snapshot.cache_state.records
    slices = (snapshot.slices[name] for name in names if name in snapshot.slices)
    overdue = (
        s for s in slices if s.name in records and _overdue(s, records[s.name], snapshot.now)
    )
    return [host for slice_ in overdue for host in slice_.hosts if host in snapshot.slurm.hosts]


def with_last_busy(view: SliceView) -> SliceView:
    """Returns the view with Slurm's own idle timer in its record, if that has been read."""
    read = view.snapshot.slurm.last_busy
    times = [min(read[name], view.now) for name in view.host_names if name in read]
    return view.with_record(warmed_at=max(view.record.warmed_at, *times)) if times else view


def is_overdue(view: SliceView) -> bool:
    assert view.slice
    in_use = view.wanted or view.warm or view.record.warm or any(h.rebooting for h in view.hosts)
    return not in_use and _overdue(view.slice, view.record, view.now)


def _overdue(slice_: Slice, record: SliceRecord, now: float) -> bool:
    if slice_.static or record.phase is not Phase.RUNNING:
        return False
    # A job's end lies ahead if the clock has been put back since.
    last_job_at = record.jobs_until if record.jobs_until <= now else 0
    idle_since = max(record.since, last_job_at, record.warmed_at)
    return now >= idle_since + limit(slice_.nodeset.timeouts)
