"""Releasing an idle slice whose work goes back to an earlier capacity entry."""

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.step import FailedBack, Step, event, inferred
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import releasing


def follow_room(view: SliceView) -> Step:
    """Returns the step that logs when an earlier entry has room for the slice, and when no more."""
    if view.earlier_free in (None, bool(view.record.tpu.earlier_free_since)):
        return Step(view.record)
    view = view.with_tpu(earlier_free_since=view.now if view.earlier_free else 0)
    kind = EventKind.EARLIER_FREE if view.earlier_free else EventKind.EARLIER_FULL
    return Step(view.record, events=(event(view, kind),))


def release_if_due(view: SliceView, fleet: Fleet) -> Step | None:
    if not view.fails_back or view.wanted:
        return None
    return inferred(releasing.decide(view, fleet, view.fails_back)).plus(effects=(FailedBack(),))
