"""What happens next to a slice, if nobody steps in."""

from slurm_tpu.core.values.states import SliceState, WaitingOn
from slurm_tpu.core.values.view import SliceView
from slurm_tpu.reports import pools
from slurm_tpu.reports.partial_snapshot import SLURM, PartialSnapshot
from slurm_tpu.reports.status import StatusRow
from slurm_tpu.reports.words import duration

_PLAIN = {
    SliceState.ASLEEP: "the next job that needs it creates a TPU",
    SliceState.STOPPED: "the next job that needs it starts its stopped TPU",
    SliceState.RUNNING: "it stays up until its job ends",
    SliceState.WARM: "keep_warm holds it awake, until a job takes it or needs its chips",
    SliceState.KEPT: "it stays up, and billed, until that time or `slurm-tpu keep --release`",
    SliceState.REPAIRING: "it returns by itself, or is replaced once repair_limit has passed",
    SliceState.LOST: "reconcile takes its nodes down, and a batch job runs again",
    SliceState.LEAKED: "reconcile releases its TPU",
    SliceState.UNCONFIGURED: "reconcile releases its TPU once no job is on it",
    SliceState.UNKNOWN: "too little is known to tell",
}


def outlook(view: SliceView, row: StatusRow, observed: PartialSnapshot) -> str:
    if SLURM in observed.missing:
        return "nothing is created or released until Slurm answers"
    if not view.known:
        return "nothing is created or released until Google's API answers"
    return _planned(view, row, observed) or _expected(view, row, observed)


def _planned(view: SliceView, row: StatusRow, observed: PartialSnapshot) -> str:
    """What the planner says of the slice: a problem, an action or a note. Empty if nothing."""
    forecast = observed.forecast
    assert forecast
    if problem := forecast.problems.get(view.name):
        return f"it needs an admin: {problem}"
    step = forecast.steps.get(view.name)
    if (
        step
        and step.actions
        and row.state in (SliceState.LOST, SliceState.LEAKED, SliceState.UNCONFIGURED)
    ):
        return f"reconcile acts in its next pass: {step.why}"
    return forecast.notes.get(view.name, "")


def _expected(view: SliceView, row: StatusRow, observed: PartialSnapshot) -> str:
    state, timeouts = row.state, view.timeouts
    if row.waiting_on is WaitingOn.POOL:
        held = map(pools.who_holds, pools.drawn_on([row.nodeset], observed))
        return f"it gets a TPU once the chips are free: {'; '.join(held)}"
    if state is SliceState.PAUSED or row.waiting_on is WaitingOn.PAUSE:
        return f"it takes jobs again after `slurm-tpu unpause {row.nodeset}`"
    if state in (SliceState.QUEUED, SliceState.BOOTING):
        left = timeouts.resume_timeout - (view.now - (view.record.asked_at or view.now))
        return f"jobs start once every host has registered; Slurm gives up in {duration(left)}"
    if state is SliceState.IDLE and view.slice and view.slice.static:
        return "it is static, so it stays up"
    if state is SliceState.IDLE:
        return f"Slurm powers it down once it has been idle for {duration(timeouts.suspend_time)}"
    if state is SliceState.DRAINED:
        return "it takes no job until an admin runs `scontrol update state=resume` on its nodes"
    if state is SliceState.RELEASING:
        then = "its TPU is released, and " if view.live else ""
        return f"{then}its nodes are free again within {duration(timeouts.suspend_timeout)}"
    if state in (SliceState.ASLEEP, SliceState.STOPPED, SliceState.BENCHED):
        return _obstacle(view, observed) or _PLAIN.get(state, "reconcile returns it to service")
    return _PLAIN[state]


def _obstacle(view: SliceView, observed: PartialSnapshot) -> str:
    """Why a sleeping slice would not get a TPU."""
    fleet = observed.fleet
    if cause := fleet.why_not_create(view.nodeset):
        return f"it cannot get a TPU: {cause}"
    if fleet.open_places(view.nodeset, view.name):
        return ""
    cooling = [found for p in fleet.ladders[view.nodeset.name] if (found := fleet.cooldowns.of(p))]
    if not cooling:
        return "it waits until another slice is released, as every max_slices is reached"
    left = min(cooldown.until for cooldown in cooling) - view.now
    return f"capacity is tried again in {duration(left)}, or after `slurm-tpu reset`"
