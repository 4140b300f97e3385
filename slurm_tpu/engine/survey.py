"""Reading the cloud: listings, a second look by name, operations and boot reports."""

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from msgspec import structs

from slurm_tpu.cloud.backend import Backend, CloudError
from slurm_tpu.core.cloud import (
    BootReport,
    Fault,
    FaultKind,
    Listing,
    Operation,
    Queued,
    Ref,
    Tpu,
)
from slurm_tpu.core.snapshot import CloudView, Location
from slurm_tpu.engine.ports import Runtime

T = TypeVar("T")


def attempt(call: Callable[[], T]) -> T | Fault:
    try:
        return call()
    except CloudError as error:
        return error.fault


def list_locations(
    cloud: Backend, runtime: Runtime, locations: Sequence[Location], queues: bool = True
) -> CloudView:
    """A location counts as listed only if both its TPUs and its queued resources were."""
    tasks = [partial(attempt, partial(_list, cloud, place, queues)) for place in locations]
    view = CloudView()
    listed = set()
    for location, answer in zip(locations, runtime.gather(tasks), strict=True):
        if isinstance(answer, Fault):
            view.blind[location] = answer
            continue
        tpus, queued = answer
        listed.add(location)
        view.tpus.update({tpu.ref: tpu for tpu in tpus.items})
        view.queues.update({queue.ref: queue for queue in queued.items})
        for zone in (*tpus.unreachable, *queued.unreachable):
            view.blind[location[0], zone] = Fault(FaultKind.TRANSIENT, "the zone did not answer")
    return structs.replace(view, listed=frozenset(listed))


def look_by_name(
    cloud: Backend,
    runtime: Runtime,
    view: CloudView,
    refs: dict[str, list[Ref]],
    may_queue: Callable[[Ref], bool],
) -> tuple[CloudView, dict[str, Fault]]:
    """Replaces what the listing said of these slices. Returns, too, those it could not check."""
    # A slice that is there, or was, is not held up by a zone that we already know to be silent.
    asked = [ref for group in refs.values() for ref in group if view.knows(ref.project, ref.zone)]
    tasks = [partial(attempt, partial(_get, cloud, ref, may_queue(ref))) for ref in asked]
    tpus, queues, faults = dict(view.tpus), dict(view.queues), {}
    for ref, answer in zip(asked, runtime.gather(tasks), strict=True):
        if isinstance(answer, Fault):
            faults[ref.name] = answer
        else:
            _put(tpus, ref, answer[0])
            _put(queues, ref, answer[1])
    confirmed = frozenset(refs.keys() - faults.keys())
    return structs.replace(view, tpus=tpus, queues=queues, confirmed=confirmed), faults


def read_operations(cloud: Backend, runtime: Runtime, names: Sequence[str]) -> dict[str, Operation]:
    answers = runtime.gather([partial(attempt, partial(cloud.get_operation, n)) for n in names])
    operations = {}
    for name, answer in zip(names, answers, strict=True):
        if isinstance(answer, Operation):
            operations[name] = answer
        elif answer.kind is FaultKind.NOT_FOUND:
            operations[name] = Operation(True, Fault(FaultKind.TRANSIENT, answer.message))
    return operations


def read_reports(
    cloud: Backend, runtime: Runtime, refs: Iterable[Ref]
) -> dict[str, tuple[BootReport, ...]]:
    """A report that cannot be read is as good as none."""
    refs = list(refs)
    answers = runtime.gather([partial(attempt, partial(cloud.boot_reports, ref)) for ref in refs])
    pairs = zip(refs, answers, strict=True)
    return {ref.name: answer for ref, answer in pairs if not isinstance(answer, Fault)}


def _list(cloud: Backend, location: Location, queues: bool) -> tuple[Listing[Tpu], Listing[Queued]]:
    return cloud.list_tpus(*location), cloud.list_queued(*location) if queues else Listing(())


def _get(cloud: Backend, ref: Ref, may_queue: bool) -> tuple[Tpu | None, Queued | None]:
    tpu = cloud.get_tpu(ref)
    return tpu, cloud.get_queued(ref) if may_queue or (tpu and tpu.queued) else None


def _put(found: dict[Ref, T], ref: Ref, value: T | None) -> None:
    if value is None:
        found.pop(ref, None)
    else:
        found[ref] = value
