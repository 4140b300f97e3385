"""While Slurm takes every host to be up."""

from slurm_tpu.core.fleet import rollouts
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.slice import idling, node_changes, one_zone, reboots
from slurm_tpu.core.slice.failing import (
    fail,
    fail_if_beyond_repair,
    fail_if_lost,
    fail_on_notice,
    host_trouble,
)
from slurm_tpu.core.slice.phases import releasing, waking
from slurm_tpu.core.values.actions import NodeChange
from slurm_tpu.core.values.cache_state import Phase
from slurm_tpu.core.values.cloud import TpuState
from slurm_tpu.core.values.effects import Booted, RolloutAdvanced
from slurm_tpu.core.values.events import EventKind
from slurm_tpu.core.values.labels import tier_of
from slurm_tpu.core.values.reasons import IMAGE, RENDER_AGAIN, our_reason
from slurm_tpu.core.values.states import Failure, WaitingOn
from slurm_tpu.core.values.step import Step, after, event, inferred
from slurm_tpu.core.values.view import SliceView


def decide(view: SliceView, fleet: Fleet) -> Step:
    if view.record.phase is Phase.RUNNING:
        return _watch(view, fleet)
    if view.record.phase is Phase.WAKING and any(host.failed_to_register for host in view.hosts):
        return waking.decide(view, fleet)
    step = _begin(view)
    return step.then(_watch(after(view, step), fleet))


def _begin(view: SliceView) -> Step:
    """Enters the phase. A create or start stays on record until READY, as it can fail even now."""
    woken, call = view.record.phase is Phase.WAKING, view.record.call
    view = view.with_wait(None).with_record(
        phase=Phase.RUNNING,
        since=view.now,
        failed_by=None,
        failure="",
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
    untold = (job for job in view.active_jobs if not job.comment.startswith(IMAGE))
    actions = node_changes.comment(untold, said)
    return Step(record, "it is up", actions, (event(view, EventKind.REGISTERED),), (Booted(),))


def _watch(view: SliceView, fleet: Fleet) -> Step:
    if lost := fail_if_lost(view, fleet):
        return lost
    if not view.live:
        unseen = "Slurm has its hosts up, but we see no TPU of ours" if view.known else ""
        return Step(view.record, note=unseen)
    if view.state is TpuState.REPAIRING:
        return fail_if_beyond_repair(view, fleet) or _in_repair(view)
    if cause := host_trouble(view):
        cause = f"{cause}; the slice will be replaced"
        return inferred(fail(view, fleet, cause, Failure.HOST, retry=True))
    if view.has_preemption_notice:
        return fail_on_notice(view, fleet)
    if sent_back := one_zone.regroup(view, fleet):
        return sent_back
    if view.state is not TpuState.READY:
        return Step(view.record)
    step = _follow_config(
        view.with_wait(None).with_record(call=None), fleet, new=view.record.call is not None
    )
    if step.record.phase is not Phase.RUNNING:
        return step
    if view.nodeset.name in view.snapshot.policy.paused and _may_sleep(view):
        return step.then(releasing.decide(after(view, step), fleet, "its nodeset is paused"))
    view = idling.with_last_busy(after(view, step))
    if idling.is_overdue(view):
        return step.then(_power_down_idle(view, fleet))
    return step.then(_correct_nodes(view, fleet)).then(reboots.follow(view))


def _follow_config(view: SliceView, fleet: Fleet, new: bool) -> Step:
    if why := rollouts.why_replace(view, fleet):
        return releasing.replace(view, fleet, why)
    assert view.slice
    pinned = not view.slice.static and view.name in (view.snapshot.site.never_suspended or ())
    note = f"it is not static, yet SuspendExcNodes keeps it up for longer; {RENDER_AGAIN}"
    return Step(
        view.with_record(suspect_since=0).record,
        effects=(RolloutAdvanced(proven=True),) if new else (),
        note=note if pinned else "",
    )


def _power_down_idle(view: SliceView, fleet: Fleet) -> Step:
    why = f"it was idle for over {idling.limit(view.timeouts)} s, and Slurm did not power it down"
    step = inferred(releasing.decide(view, fleet, why))
    drains = node_changes.close(view.hosts, f"releasing: {why}")  # power saving may be off
    problem = f"{why}, so it is released; run `slurm-tpu check`"
    return step.then(Step(step.record, actions=drains, problem=problem))


def _may_sleep(view: SliceView) -> bool:
    """Whether it is dynamic and idle, and no admin has closed it to look at it."""
    assert view.slice
    held = any(host.marked_by_admin or host.rebooting for host in view.hosts)
    return not (view.slice.static or view.wanted or held)


def _correct_nodes(view: SliceView, fleet: Fleet) -> Step:
    if cause := fleet.closed_cause(view.nodeset) or fleet.set_aside_cause(view.name):
        actions = (*node_changes.correct_addresses(view), *node_changes.close(view.hosts, cause))
        return Step(view.record, cause if actions else "", actions)
    actions = (*node_changes.correct_addresses(view), *node_changes.unmark(view.hosts))
    return Step(view.record, "its TPU is ready at these addresses" if actions else "", actions)


def _in_repair(view: SliceView) -> Step:
    """Closes the hosts to further jobs. A repair usually ends well, and the job may outlive it."""
    limit = view.timeouts.repair_limit
    why = f"its TPU is in repair; it returns by itself, or is replaced after {limit} s"
    open_hosts = [host for host in view.hosts if host.open]
    actions = node_changes.mark(NodeChange.DRAIN, open_hosts, our_reason(why))
    return Step(
        view.with_wait(WaitingOn.REPAIR, "Google is working on its TPU").record, why, actions
    )
