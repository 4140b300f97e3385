"""Whose boot reports to read next, within Google's limits."""

from collections import deque
from collections.abc import Iterable

from slurm_tpu.core.values.cache_state import Phase, SliceRecord
from slurm_tpu.core.values.cloud import BootReport, CloudSlice, TpuState
from slurm_tpu.core.values.snapshot import CloudSnapshot

_EVERY = 6.5  # Google allows a TPU ten reads a minute
# No listing has them, and they share a rate quota with other calls. So many calls, in so long.
_BUDGET, _BUDGET_PERIOD = 20, 10


class ReportSchedule:
    def __init__(self) -> None:
        self._read_at: dict[str, float] = {}
        self._spent: deque[tuple[float, int]] = deque()

    def waiting(
        self, records: dict[str, SliceRecord], cloud: CloudSnapshot, now: float
    ) -> list[CloudSlice]:
        """The TPUs whose hosts are booting, and whose reports have not been read lately."""
        return [
            found
            for name, record in records.items()
            if record.ref and (found := cloud.slices.get(record.ref)) and _hosts_boot(record, found)
            if abs(now - self._read_at.get(name, 0)) >= _EVERY
        ]

    def take(self, waiting: Iterable[CloudSlice], now: float) -> list[CloudSlice]:
        """Those to read now, which are the ones that have waited longest."""
        while self._spent and abs(now - self._spent[0][0]) >= _BUDGET_PERIOD:
            self._spent.popleft()
        left = _BUDGET - sum(calls for _, calls in self._spent)
        taken: list[CloudSlice] = []
        for found in sorted(waiting, key=lambda each: self._read_at.get(each.ref.name, 0)):
            if left > 0:
                taken.append(found)
                left -= found.report_calls
                self._read_at[found.ref.name] = now
        if calls := sum(found.report_calls for found in taken):
            self._spent.append((now, calls))
        return taken

    def note(self, reports: dict[str, tuple[BootReport, ...]]) -> None:
        """A failed boot renews the budget, as what failed on one slice has often failed on all."""
        if any(report.error for group in reports.values() for report in group):
            self._spent.clear()


def _hosts_boot(record: SliceRecord, tpu: CloudSlice) -> bool:
    """Whether its hosts boot. Not while Slurm lacks a ready TPU's addresses, which come first."""
    if record.phase is not Phase.WAKING:
        return False
    if tpu.state is TpuState.READY:
        return record.ready_at > 0
    return tpu.state in (TpuState.CREATING, TpuState.STARTING) and bool(tpu.addresses)
