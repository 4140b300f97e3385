"""Waking a slice for keep_warm, and keeping Slurm from powering it down."""

from slurm_tpu.core.fleet import warm
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.actions import NodeChange
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.step import Step, after, event
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes


def follow(view: SliceView, fleet: Fleet, acting: bool) -> Step:
    """Returns the step that wakes the slice for keep_warm, holds it awake, or lets it go.

    `acting` says that the slice's step has other actions, so its nodes are left alone this time.
    """
    record = view.record
    if view.warm and record.phase is Phase.ASLEEP and all(host.asleep for host in view.hosts):
        return Step(record) if acting else _wake(view)
    chosen = record.warm if view.warm is None else view.warm
    held = chosen and warm.can_be_held(view) and warm.slices_wanted(view.nodeset, fleet) > 0
    step = _mark(view, held)
    return step.then(_restart_timer(after(view, step))) if held and not acting else step


def _wake(view: SliceView) -> Step:
    actions = node_changes.change(NodeChange.POWER_UP, view.hosts)
    return _mark(view, True).plus("keep_warm wants it awake", actions)


def _mark(view: SliceView, held: bool) -> Step:
    if held == view.record.warm:
        return Step(view.record)
    kind = EventKind.WARM if held else EventKind.WARM_ENDED
    return Step(view.with_record(warm=held).record, events=(event(view, kind),))


def _restart_timer(view: SliceView) -> Step:
    """Restarts Slurm's idle timer for the slice, when that is due.

    `state=idle` would also lift a drain, so it is sent only straight after a second read.
    """
    due = view.now >= view.record.warm_due(view.timeouts.suspend_time)
    if not due or view.record.phase is not Phase.RUNNING or not all(h.open for h in view.hosts):
        return Step(view.record)
    actions = node_changes.change(NodeChange.IDLE, view.hosts)
    record = view.with_record(warmed_at=view.now).record
    return Step(record, "keep_warm holds it awake", actions, recheck=True, routine=True)
