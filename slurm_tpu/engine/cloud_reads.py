"""Reading the cloud: listings, a second read by name, operations and boot reports."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from msgspec import structs

from slurm_tpu.cloud.backend import CloudError, SliceBackend
from slurm_tpu.core.values.cloud import BootReport, Fault, FaultKind, Operation, Ref
from slurm_tpu.core.values.snapshot import CloudSnapshot, Location
from slurm_tpu.engine.ports import Runtime

T = TypeVar("T")

_SILENT = Fault(FaultKind.TRANSIENT, "the zone did not answer")


def attempt(call: Callable[[], T]) -> T | Fault:
    try:
        return call()
    except CloudError as error:
        return error.fault


def list_locations(
    cloud: SliceBackend, runtime: Runtime, locations: Sequence[Location], queued: bool = True
) -> CloudSnapshot:
    tasks = [partial(attempt, partial(cloud.list_slices, *each, queued)) for each in locations]
    slices, unreadable, listed = {}, {}, set()
    for location, answer in zip(locations, runtime.gather(tasks), strict=True):
        if isinstance(answer, Fault):
            unreadable[location] = answer
            continue
        listed.add(location)
        slices.update({found.ref: found for found in answer.items})
        unreadable.update({(location[0], zone): _SILENT for zone in answer.unreachable})
    return CloudSnapshot(slices, frozenset(listed), unreadable)


def get_by_name(
    cloud: SliceBackend,
    runtime: Runtime,
    listed: CloudSnapshot,
    refs: dict[str, list[Ref]],
    may_be_queued: Callable[[Ref], bool] = lambda _: True,
) -> tuple[CloudSnapshot, dict[str, Fault]]:
    """Replaces what the listing said of these slices. Returns, too, those it could not check."""
    # A slice that is there, or was, is not held up by a zone that we already know to be silent.
    asked = [ref for group in refs.values() for ref in group if listed.knows(ref.project, ref.zone)]
    tasks = [partial(attempt, partial(cloud.get_slice, ref, may_be_queued(ref))) for ref in asked]
    slices, faults = dict(listed.slices), {}
    for ref, answer in zip(asked, runtime.gather(tasks), strict=True):
        if isinstance(answer, Fault):
            faults[ref.name] = answer
        elif answer:
            slices[ref] = answer
        else:
            slices.pop(ref, None)
    rechecked = frozenset(refs.keys() - faults.keys())
    return structs.replace(listed, slices=slices, rechecked=rechecked), faults


def read_operations(
    cloud: SliceBackend, runtime: Runtime, names: Sequence[str]
) -> dict[str, Operation]:
    answers = runtime.gather([partial(attempt, partial(cloud.get_operation, n)) for n in names])
    operations = {}
    for name, answer in zip(names, answers, strict=True):
        if isinstance(answer, Operation):
            operations[name] = answer
        elif answer.kind is FaultKind.NOT_FOUND:
            operations[name] = Operation(True, Fault(FaultKind.TRANSIENT, answer.message))
    return operations


def read_reports(
    cloud: SliceBackend, runtime: Runtime, refs: Iterable[Ref]
) -> dict[str, tuple[BootReport, ...]]:
    """The boot reports by slice. One that cannot be read is as good as none."""
    refs = list(refs)
    answers = runtime.gather([partial(attempt, partial(cloud.boot_reports, ref)) for ref in refs])
    pairs = zip(refs, answers, strict=True)
    return {ref.name: answer for ref, answer in pairs if not isinstance(answer, Fault)}
