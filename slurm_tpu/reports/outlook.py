"""What happens next to a slice, if nobody steps in."""

from slurm_tpu.core.view import View
from slurm_tpu.reports.sight import SLURM, Sight
from slurm_tpu.reports.status import Row, State
from slurm_tpu.reports.words import duration

_PLAIN = {
    State.ASLEEP: "the next job that needs it creates a TPU",
    State.STOPPED: "the next job that needs it starts its stopped TPU",
    State.RUNNING: "it stays up until its job ends",
    State.KEPT: "it stays up, and billed, until that time or `slurm-tpu keep --release`",
    State.REPAIRING: "Google is repairing its TPU; it is replaced if that outlasts repair_limit",
    State.LOST: "reconcile takes its nodes down, and a batch job runs again",
    State.LEAKED: "reconcile releases its TPU",
    State.STRAY: "reconcile releases its TPU once no job is on it",
    State.UNKNOWN: "too little is known to tell",
}


def outlook(view: View, row: Row, sight: Sight) -> str:
    if SLURM in sight.missing:
        return "nothing is created or released until Slurm answers"
    if not view.known:
        return "nothing is created or released until the TPU API answers"
    return _planned(view, row, sight) or _expected(view, row, sight)


def _planned(view: View, row: Row, sight: Sight) -> str:
    """The planner's own word, where it has one."""
    forecast = sight.forecast
    assert forecast
    if problem := forecast.problems.get(view.name):
        return f"it needs an admin: {problem}"
    step = forecast.steps.get(view.name)
    if step and step.actions and row.state in (State.LOST, State.LEAKED, State.STRAY):
        return f"reconcile acts in its next pass: {step.why}"
    return forecast.notes.get(view.name, "")


def _expected(view: View, row: Row, sight: Sight) -> str:
    state, timeouts = row.state, view.timeouts
    if state in (State.QUEUED, State.BOOTING):
        left = timeouts.resume_timeout - (view.now - (view.record.asked_at or view.now))
        return f"jobs start once every host has registered; Slurm gives up in {duration(left)}"
    if state is State.IDLE and view.slice and view.slice.static:
        return "it is static, so it stays up"
    if state is State.IDLE:
        return f"Slurm powers it down once it has been idle for {duration(timeouts.suspend_time)}"
    if state is State.DRAINED:
        return "it takes no job until an admin runs `scontrol update state=resume` on its nodes"
    if state is State.RELEASING:
        then = "its TPU is released, and " if view.live else ""
        return f"{then}its nodes are free again within {duration(timeouts.suspend_timeout)}"
    if state in (State.ASLEEP, State.STOPPED, State.BENCHED):
        return _obstacle(view, sight) or _PLAIN.get(state, "reconcile returns it to service")
    return _PLAIN[state]


def _obstacle(view: View, sight: Sight) -> str:
    """Why a sleeping slice would not get a TPU."""
    fleet = sight.fleet
    if cause := fleet.why_not_create(view.nodeset):
        return f"it cannot get a TPU: {cause}"
    if fleet.open_places(view.nodeset, view.name):
        return ""
    cooling = [found for p in fleet.ladder(view.nodeset) if (found := fleet.cooldown(p))]
    if not cooling:
        return "it waits until another slice is released, as every rung is at its max_slices"
    left = min(cooldown.until for cooldown in cooling) - view.now
    return f"capacity is tried again in {duration(left)}, or after `slurm-tpu reset`"
