"""Reading the cloud: listings, a second read by name, addresses, operations and boot reports."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterable, Sequence
from functools import partial
from typing import TypeVar

from msgspec import structs

from slurm_tpu.cloud.backend import Backends, CloudError
from slurm_tpu.config.model import Api
from slurm_tpu.core.model import inventory
from slurm_tpu.core.model.cache_state import Phase, SliceRecord
from slurm_tpu.core.model.cloud import (
    BootReport,
    CloudSlice,
    Fault,
    FaultKind,
    Location,
    Operation,
    Ref,
    TpuState,
)
from slurm_tpu.core.model.snapshot import CloudSnapshot
from slurm_tpu.driver.ports import Runtime, gather

T = TypeVar("T")

_SILENT = Fault(FaultKind.TRANSIENT, "the zone did not answer")


def attempt(call: Callable[[], T]) -> T | Fault:
    try:
        return call()
    except CloudError as error:
        return error.fault


def list_locations(
    cloud: Backends,
    runtime: Runtime,
    locations: Sequence[Location],
    queued: bool = True,
    optional: Collection[Location] = (),
) -> CloudSnapshot:
    """`optional`: those where no TPU is expected. One that we may not read counts as empty."""
    tasks = [
        partial(attempt, partial(cloud[api].list_slices, project, zone, queued))
        for project, zone, api in locations
    ]
    slices, unreadable, listed = {}, {}, set()
    for location, answer in zip(locations, gather(runtime, tasks), strict=True):
        if not isinstance(answer, Fault):
            listed.add(location)
            slices.update({found.ref: found for found in answer.items})
            unreadable.update({location._replace(zone=z): _SILENT for z in answer.unreachable})
        elif answer.kind is FaultKind.PERMISSION and location in optional:
            listed.add(location)
        else:
            unreadable[location] = answer
    return CloudSnapshot(slices, frozenset(listed), unreadable)


def list_everywhere(cloud: Backends, runtime: Runtime, used: set[Location]) -> CloudSnapshot:
    """Every zone of the projects that are in use."""
    wide = inventory.locations_to_list((each.project for each in used), used)
    return list_locations(cloud, runtime, sorted(wide), optional=wide - used)


def get_by_name(
    cloud: Backends,
    runtime: Runtime,
    listed: CloudSnapshot,
    refs: dict[str, list[Ref]],
    may_be_queued: Callable[[Ref], bool] = lambda _: True,
) -> tuple[CloudSnapshot, dict[str, Fault]]:
    """Replaces what the listing said of these slices. Returns, too, those it could not check."""
    # A slice that is there, or was, is not held up by a zone that we already know to be silent.
    asked = [ref for group in refs.values() for ref in group if listed.knows(ref.location)]
    tasks = [
        partial(attempt, partial(cloud[ref.api].get_slice, ref, may_be_queued(ref)))
        for ref in asked
    ]
    slices, faults = dict(listed.slices), {}
    for ref, answer in zip(asked, gather(runtime, tasks), strict=True):
        if isinstance(answer, Fault):
            faults[ref.name] = answer
        elif answer:
            slices[ref] = answer
        else:
            slices.pop(ref, None)
    rechecked = frozenset(refs.keys() - faults.keys())
    return structs.replace(listed, slices=slices, rechecked=rechecked), faults


def with_addresses(
    cloud: Backends,
    runtime: Runtime,
    snapshot: CloudSnapshot,
    wanted: Iterable[CloudSlice],
    records: dict[str, SliceRecord],
) -> CloudSnapshot:
    """Fills in those slices' addresses: from a record while the layout holds, or by a call."""
    known: dict[Ref, tuple[str, ...] | Fault] = {}
    unknown = []
    for found in (each for each in wanted if each.layout and not each.addresses):
        record = records.get(found.ref.name)
        if record and record.tpu.layout == found.layout:
            known[found.ref] = record.tpu.addresses
        else:
            unknown.append(found)
    tasks = [partial(attempt, partial(cloud[each.ref.api].addresses, each)) for each in unknown]
    known |= zip((each.ref for each in unknown), gather(runtime, tasks), strict=True)
    filled = {
        ref: structs.replace(snapshot.slices[ref], addresses=addresses)
        for ref, addresses in known.items()
        if not isinstance(addresses, Fault)
    }
    return structs.replace(snapshot, slices=snapshot.slices | filled) if filled else snapshot


def read_operations(
    cloud: Backends, runtime: Runtime, names: dict[str, Api]
) -> dict[str, Operation]:
    tasks = [partial(attempt, partial(cloud[api].get_operation, n)) for n, api in names.items()]
    operations = {}
    for name, answer in zip(names, gather(runtime, tasks), strict=True):
        if isinstance(answer, Operation):
            operations[name] = answer
        elif answer.kind is FaultKind.NOT_FOUND:
            operations[name] = Operation(True, Fault(FaultKind.TRANSIENT, answer.message))
    return operations


def read_reports(
    cloud: Backends, runtime: Runtime, booting: Sequence[CloudSlice]
) -> dict[str, tuple[BootReport, ...]]:
    """The boot reports by slice. One that cannot be read is as good as none."""
    tasks = [partial(attempt, partial(cloud[each.ref.api].boot_reports, each)) for each in booting]
    pairs = zip(booting, gather(runtime, tasks), strict=True)
    return {each.ref.name: answer for each, answer in pairs if not isinstance(answer, Fault)}


# MERGED: Whose boot reports to read next, within Google's limits.

_EVERY = 6.5  # Google allows a TPU ten reads a minute
# No listing has them, and they share a rate quota with other calls. So many calls, in so long.
_BUDGET, _BUDGET_PERIOD = 20, 10


class ReportSchedule:
    def __init__(self, all_read_at: float) -> None:
        self._read_at: dict[str, float] = defaultdict(lambda: all_read_at)
        self._spent: deque[tuple[float, int]] = deque()

    def due(
        self, records: dict[str, SliceRecord], cloud: CloudSnapshot, now: float
    ) -> list[CloudSlice]:
        """Returns the booting TPUs to read now, which are those that have waited longest."""
        waiting = [
            found
            for name, record in records.items()
            if record.tpu.ref and (found := cloud.slices.get(record.tpu.ref))
            if _hosts_boot(record, found) and abs(now - self._read_at[name]) >= _EVERY
        ]
        while self._spent and abs(now - self._spent[0][0]) >= _BUDGET_PERIOD:
            self._spent.popleft()
        left = _BUDGET - sum(calls for _, calls in self._spent)
        taken: list[CloudSlice] = []
        for found in sorted(waiting, key=lambda each: self._read_at[each.ref.name]):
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
        return record.boot.ready_at > 0
    return tpu.state in (TpuState.CREATING, TpuState.STARTING) and bool(tpu.addresses)
