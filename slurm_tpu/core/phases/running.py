"""While Slurm takes every host to be up."""

from slurm_tpu.core import nodes, reboots, rollout
from slurm_tpu.core.actions import NodeChange
from slurm_tpu.core.cloud import TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.failing import fail, fail_if_beyond_repair, fail_if_lost, host_trouble
from slurm_tpu.core.fleet import RENDER_AGAIN, Fleet
from slurm_tpu.core.hosts import our_reason
from slurm_tpu.core.labels import tier_of
from slurm_tpu.core.memory import Phase
from slurm_tpu.core.phases import releasing, waking
from slurm_tpu.core.step import Booted, RolloutAdvanced, Step, after, event, inferred
from slurm_tpu.core.view import View

# A restart of slurmctld starts its idle timers afresh, so twice suspend_time is no fault.
_IDLE_SLACK = 60


def decide(view: View, fleet: Fleet) -> Step:
    if view.record.phase is Phase.RUNNING:
        return _keep(view, fleet)
    if view.record.phase is Phase.WAKING:
        if host_trouble(view):
            return waking.decide(view, fleet)
        if view.live and (misplaced := waking.fail_if_misplaced(view, fleet)):
            return misplaced
    step = _begin(view)
    return step.then(_keep(after(view, step), fleet))


def _begin(view: View) -> Step:
    """The create or start stays on record until the TPU is ready, as it can fail even now."""
    woken, call = view.record.phase is Phase.WAKING, view.record.call
    view = view.noting(
        phase=Phase.RUNNING,
        since=view.now,
        stage="",
        failure="",
        parked=False,
        retry=False,
        call=call if call and call.verb.acquires else None,
        registered=True,
        suspect_since=0,
        removing_since=0,
        refusals=(),
        jobs_until=view.record.jobs_until or view.now,
    )
    record = view.record
    if not woken or not record.ref:
        return Step(record)
    said = f"{view.nodeset.accelerator.name} {tier_of(record.rung)} in {record.ref.zone}"
    actions = nodes.comment(view.active_jobs, said)
    return Step(record, "it is up", actions, (event(view, Kind.REGISTERED),), (Booted(),))


def _keep(view: View, fleet: Fleet) -> Step:
    if lost := fail_if_lost(view, fleet):
        return lost
    if not view.live:
        unseen = "Slurm has its hosts up, but we see no TPU of ours" if view.known else ""
        return Step(view.record, note=unseen)
    if view.state is TpuState.REPAIRING:
        return fail_if_beyond_repair(view, fleet) or _in_repair(view)
    if cause := host_trouble(view):
        cause = f"{cause}; the slice will be replaced"
        return inferred(fail(view, fleet, cause, "host", retry=True))
    if view.state is not TpuState.READY:
        return Step(view.record)
    step = _follow_config(view.noting(call=None, stage=""), fleet, new=view.record.call is not None)
    if step.record.phase is not Phase.RUNNING:
        return step
    return step.then(_mend(after(view, step))).then(reboots.follow(after(view, step)))


def _follow_config(view: View, fleet: Fleet, new: bool) -> Step:
    if why := rollout.why_replace(view, fleet):
        return releasing.replace(view, fleet, why)
    assert view.slice
    pinned = not view.slice.static and view.name in (view.snapshot.site.never_suspended or ())
    note = f"it is not static, yet SuspendExcNodes keeps it up and billed; {RENDER_AGAIN}"
    return Step(
        view.noting(suspect_since=0).record,
        lessons=(RolloutAdvanced(proven=True),) if new else (),
        note=note if pinned else "",
        problem=_why_still_up(view),
    )


def _why_still_up(view: View) -> str:
    """Words on a dynamic slice that Slurm should have powered down long ago, whatever stops it."""
    assert view.slice
    record, limit = view.record, 2 * view.timeouts.suspend_time + _IDLE_SLACK
    busy = view.slice.static or view.active_jobs or any(host.allocated for host in view.hosts)
    if busy or view.now < max(record.since, record.jobs_until) + limit:
        return ""
    return (
        f"it has been idle and billed for over {limit} s, and Slurm has not powered it down; run"
        " `slurm-tpu check`, and `scontrol update state=power_down_asap` on its nodes"
    )


def _mend(view: View) -> Step:
    actions = (*nodes.correct_addresses(view), *nodes.unmark(view.hosts))
    return Step(view.record, "its TPU is ready at these addresses" if actions else "", actions)


def _in_repair(view: View) -> Step:
    """Maintenance usually heals by itself, and the job may live through it."""
    limit = view.timeouts.repair_limit
    why = f"its TPU is in repair; it returns by itself, or is replaced after {limit} s"
    open_hosts = [host for host in view.hosts if host.open]
    actions = nodes.mark(NodeChange.DRAIN, open_hosts, our_reason(why))
    return Step(view.noting(stage="in repair").record, why, actions)
