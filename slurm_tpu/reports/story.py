"""All that `explain` tells of a node or a job: the timeline, the present, and the outlook."""

from collections.abc import Callable, Collection, Iterable

from msgspec import Struct, structs

from slurm_tpu.core.events import Event
from slurm_tpu.core.view import View
from slurm_tpu.reports import history, status, timeline
from slurm_tpu.reports.outlook import outlook
from slurm_tpu.reports.rates import Rates
from slurm_tpu.reports.sight import SLURM, Sight
from slurm_tpu.reports.timeline import Entry


class Present(Struct, frozen=True):
    status: status.Row
    next: str
    alike: int = 0  # further slices that are in the same state, with the same outlook


class Story(Struct, frozen=True):
    timeline: list[Entry]
    earlier: int  # entries left out
    slices: list[Present]


def of_node(node: str, events: Iterable[Event], sight: Sight, whole: bool) -> Story:
    stories = history.by_slice(event for event in events if timeline.has_host(event, node))
    entries = _merged(timeline.entries(each, sight.snapshot.now) for each in stories.values())
    shown = entries if whole else timeline.last_wake(entries)
    views = [view for view in sight.views if node in view.host_names]
    return Story(shown, len(entries) - len(shown), _present(views, sight))


def of_jobs(
    ids: Collection[int],
    awaited: Collection[str],
    read: Callable[[], Iterable[Event]],
    sight: Sight,
) -> Story:
    """`awaited`: the partitions that it is pending in. Two reads keep little in memory."""
    names = {event.slice for event in read() if event.job in ids}
    stories = history.by_slice(event for event in read() if event.slice in names) if names else {}
    now = sight.snapshot.now
    entries = _merged(timeline.of_jobs(timeline.entries(s, now), ids) for s in stories.values())
    own = [view for view in sight.views if _serves(view, ids, sight)]
    if awaited:
        candidates = [view for view in sight.views if view.slice and view.nodeset.name in awaited]
        return Story(entries, 0, _condensed(_present(candidates, sight)))
    return Story(entries, 0, _present(own, sight))


def _serves(view: View, ids: Collection[int], sight: Sight) -> bool:
    """It has the job, or is still up, or being released, for having had it."""
    if SLURM not in sight.missing and view.active_jobs:
        return any(job.id in ids for job in view.active_jobs)
    return view.record.job in ids and view.record.ref is not None


def _merged(timelines: Iterable[list[Entry]]) -> list[Entry]:
    return sorted((entry for each in timelines for entry in each), key=lambda entry: entry.time)


def _present(views: Iterable[View], sight: Sight) -> list[Present]:
    rates = Rates(sight.snapshot.config)
    rows = ((view, status.row(view, sight, rates)) for view in views)
    return [Present(row, outlook(view, row, sight)) for view, row in rows]


def _condensed(slices: Iterable[Present]) -> list[Present]:
    groups: dict[tuple[object, ...], list[Present]] = {}
    for each in slices:
        groups.setdefault((each.status.nodeset, each.status.state, each.next), []).append(each)
    return [structs.replace(first, alike=len(rest)) for first, *rest in groups.values()]
