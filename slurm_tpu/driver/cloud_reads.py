"""Reads the cloud: listings, single TPUs by name, addresses, operations and boot reports."""

from collections import defaultdict, deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from typing import TypeVar

from msgspec import structs

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.config.model import Api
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
from slurm_tpu.core.model.inventory import Inventory, locations_to_list, refs_of
from slurm_tpu.core.model.slices import Failure, Slice
from slurm_tpu.core.model.snapshot import CloudSnapshot
from slurm_tpu.driver.ports import Ports, gather

T = TypeVar("T")

_SILENT = Fault(FaultKind.TRANSIENT, "the zone did not answer")
# Seconds between reads of one TPU's boot reports. Google allows a TPU ten reads a minute.
_REPORTS_EVERY = 6.5
# Boot reports share a rate quota with other calls, so they get this many calls in so many seconds.
_BUDGET, _BUDGET_PERIOD = 20, 10


def attempt(call: Callable[[], T]) -> T | Fault:
    """Returns the result of a call to the cloud, or its fault."""
    try:
        return call()
    except CloudError as error:
        return error.fault


def list_locations(
    ports: Ports,
    locations: Sequence[Location],
    queued: bool = True,
    optional: Collection[Location] = (),
) -> CloudSnapshot:
    """Lists the TPUs in those locations, side by side.

    No TPU is expected in an `optional` location, so one that we may not read counts as empty.
    """
    tasks = [
        partial(attempt, partial(ports.cloud[api].list_slices, project, zone, queued))
        for project, zone, api in locations
    ]
    slices, unreadable, listed = {}, {}, set()
    for location, answer in zip(locations, gather(ports.runtime, tasks), strict=True):
        if not isinstance(answer, Fault):
            listed.add(location)
            slices.update({found.ref: found for found in answer.items})
            unreadable.update({location._replace(zone=z): _SILENT for z in answer.unreachable})
        elif answer.kind is FaultKind.PERMISSION and location in optional:
            listed.add(location)
        else:
            unreadable[location] = answer
    return CloudSnapshot(slices, frozenset(listed), unreadable)


def list_everywhere(ports: Ports, used: set[Location]) -> CloudSnapshot:
    """Lists every zone of the projects that are in use."""
    wide = locations_to_list((each.project for each in used), used)
    return list_locations(ports, sorted(wide), optional=wide - used)


def get_by_name(
    ports: Ports,
    listed: CloudSnapshot,
    refs: dict[str, list[Ref]],
    may_be_queued: Callable[[Ref], bool] = lambda _: True,
) -> tuple[CloudSnapshot, dict[str, Fault]]:
    """Reads those TPUs by name, and puts the answers in place of what the listing said.

    Returns the updated snapshot, and the fault of each slice that could not be read.
    """
    # Zones that failed to be listed are skipped, so that they hold up no slice in another zone.
    asked = [ref for group in refs.values() for ref in group if listed.knows(ref.location)]
    tasks = [
        partial(attempt, partial(ports.cloud[ref.api].get_slice, ref, may_be_queued(ref)))
        for ref in asked
    ]
    slices, faults = dict(listed.slices), {}
    for ref, answer in zip(asked, gather(ports.runtime, tasks), strict=True):
        if isinstance(answer, Fault):
            faults[ref.name] = answer
        elif answer:
            slices[ref] = answer
        else:
            slices.pop(ref, None)
    rechecked = frozenset(refs.keys() - faults.keys())
    return structs.replace(listed, slices=slices, rechecked=rechecked), faults


def with_unlisted_conflicts(
    ports: Ports, cloud: CloudSnapshot, slices: dict[str, Slice], records: dict[str, SliceRecord]
) -> CloudSnapshot:
    """Adds the resources that have taken a slice's name.

    They are read by name, as a listing may leave out what slurm-tpu did not make.
    """
    refs = {
        name: [ref for ref in refs_of(slices[name].nodeset, name) if ref not in cloud.slices]
        for name, record in records.items()
        if record.failed_by is Failure.CONFLICT and name in slices
    }
    if not refs:
        return cloud
    found, _ = get_by_name(ports, cloud, refs)
    return structs.replace(cloud, slices=found.slices)


def with_addresses(
    ports: Ports,
    snapshot: CloudSnapshot,
    inventory: Inventory,
    records: dict[str, SliceRecord],
    scope: frozenset[str] | None = None,
) -> CloudSnapshot:
    """Fills in the addresses of our TPUs in scope.

    They come from the slice's record while the TPU's layout is unchanged, and else from the cloud.
    """
    names = inventory.ours.keys() if scope is None else inventory.ours.keys() & scope
    wanted = (found for name in sorted(names) for found in inventory.ours[name])
    known: dict[Ref, tuple[str, ...] | Fault] = {}
    unknown = []
    for found in (each for each in wanted if each.layout and not each.addresses):
        record = records.get(found.ref.name)
        if record and record.tpu.layout == found.layout:
            known[found.ref] = record.tpu.addresses
        else:
            unknown.append(found)
    tasks = [
        partial(attempt, partial(ports.cloud[each.ref.api].addresses, each)) for each in unknown
    ]
    known |= zip((each.ref for each in unknown), gather(ports.runtime, tasks), strict=True)
    filled = {
        ref: structs.replace(snapshot.slices[ref], addresses=addresses)
        for ref, addresses in known.items()
        if not isinstance(addresses, Fault)
    }
    return structs.replace(snapshot, slices=snapshot.slices | filled) if filled else snapshot


def read_operations(ports: Ports, names: dict[str, Api]) -> dict[str, Operation]:
    """Returns the operations that can be read. One that Google no longer has counts as failed."""
    tasks = [
        partial(attempt, partial(ports.cloud[api].get_operation, n)) for n, api in names.items()
    ]
    operations = {}
    for name, answer in zip(names, gather(ports.runtime, tasks), strict=True):
        if isinstance(answer, Operation):
            operations[name] = answer
        elif answer.kind is FaultKind.NOT_FOUND:
            operations[name] = Operation(True, Fault(FaultKind.TRANSIENT, answer.message))
    return operations


def read_reports(ports: Ports, booting: Sequence[CloudSlice]) -> dict[str, tuple[BootReport, ...]]:
    """Returns the boot reports by slice, leaving out those that cannot be read."""
    tasks = [
        partial(attempt, partial(ports.cloud[each.ref.api].boot_reports, each)) for each in booting
    ]
    pairs = zip(booting, gather(ports.runtime, tasks), strict=True)
    return {each.ref.name: answer for each, answer in pairs if not isinstance(answer, Fault)}


class ReportSchedule:
    """Chooses the TPUs whose boot reports are read next, within Google's rate limits."""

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
            if _is_booting(record, found) and abs(now - self._read_at[name]) >= _REPORTS_EVERY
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
        """Renews the budget after a failed boot, as its cause often fails other slices too."""
        if any(report.error for group in reports.values() for report in group):
            self._spent.clear()


def _is_booting(record: SliceRecord, tpu: CloudSlice) -> bool:
    """Returns whether the TPU's hosts may have boot reports that are worth reading now.

    A ready TPU's reports wait until Slurm has been given its addresses, which is more urgent.
    """
    if record.phase is not Phase.WAKING:
        return False
    if tpu.state is TpuState.READY:
        return record.boot.ready_at > 0
    return tpu.state in (TpuState.CREATING, TpuState.STARTING) and bool(tpu.addresses)
