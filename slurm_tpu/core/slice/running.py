"""The running phase: watching a slice's TPU and hosts while Slurm takes every host to be up.

This includes a `scontrol reboot`, and a slice that Slurm should have powered down long ago.
"""

from collections.abc import Iterable

from slurm_tpu.config.model import Timeouts
from slurm_tpu.core.fleet import rollouts
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.cache_state import Phase, SliceRecord
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.hosts import NO_REASON, RENDER_AGAIN, Host, our_reason
from slurm_tpu.core.model.jobs import News, news_for
from slurm_tpu.core.model.labels import tier_of
from slurm_tpu.core.model.slices import Failure, Slice, WaitingOn
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.step import Booted, RolloutAdvanced, Step, act, after, event, inferred
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import (
    bad_hosts,
    failback,
    node_changes,
    placement,
    releasing,
    replace,
    waking,
)
from slurm_tpu.core.slice.failing import (
    fail,
    fail_if_beyond_repair,
    fail_if_lost,
    fail_on_notice,
    host_trouble,
)
from slurm_tpu.core.slice.health import failed_health_check

# Seconds for Slurm to act once a node's idle timer has run out.
_SLACK = 60


def decide(view: SliceView, fleet: Fleet) -> Step:
    if view.record.phase is Phase.RUNNING:
        return _watch(view, fleet)
    if view.record.phase is Phase.WAKING and any(host.failed_to_register for host in view.hosts):
        return waking.decide(view, fleet)
    step = _begin(view)
    return step.then(_watch(after(view, step), fleet))


def hosts_to_check(snapshot: Snapshot, names: Iterable[str]) -> list[str]:
    """Returns the hosts whose LastBusyTime a second read of these slices must include.

    Slurm forgets a job after MinJobAge, so only that time shows one that ran between two passes.
    """
    records = snapshot.cache_state.records
    slices = (snapshot.slices[name] for name in names if name in snapshot.slices)
    overdue = (
        s
        for s in slices
        if s.name in records and _past_idle_limit(s, records[s.name], snapshot.now)
    )
    return [host for slice_ in overdue for host in slice_.hosts if host in snapshot.slurm.hosts]


def release_if_idle_too_long(view: SliceView, slice_: Slice, fleet: Fleet) -> Step | None:
    """Returns the release of a dynamic slice that Slurm should have powered down long ago."""
    in_use = view.wanted or view.warm or view.record.warm or any(h.rebooting for h in view.hosts)
    if in_use or not _past_idle_limit(slice_, view.record, view.now):
        return None
    limit = _idle_limit(slice_.nodeset.timeouts)
    why = f"it was idle for over {limit} s, and Slurm did not power it down"
    step = inferred(releasing.decide(view, fleet, why))
    drains = node_changes.close(view.hosts, f"releasing: {why}")  # power saving may be off
    problem = f"{why}, so it is released; run `slurm-tpu check`"
    return step.plus(actions=drains, problem=problem)


def _begin(view: SliceView) -> Step:
    """Enters the phase. A create or start stays on record until READY, as it can fail even now."""
    woken, call = view.record.phase is Phase.WAKING, view.record.tpu.call
    view = (
        view.entering(Phase.RUNNING)
        .with_record(failure=None)
        .with_tpu(call=call if call and call.verb.acquires else None, removing_since=0)
        .with_wake(registered=True, refusals=())
        .with_last_job(logged_until=view.record.last_job.logged_until or view.now)
    )
    record = view.record
    if not woken or not record.tpu.ref:
        return Step(record)
    said = f"{view.nodeset.accelerator.name} {tier_of(record.tpu.entry)} in {record.tpu.ref.zone}"
    events = (event(view, EventKind.REGISTERED),)
    news = news_for(view.active_jobs, News.PROGRESS, said)
    return Step(record, "it is up", events=events, effects=(Booted(),), job_news=news)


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
        return inferred(fail(view, cause, Failure.HOST, retry=True))
    if view.has_preemption_notice:
        return fail_on_notice(view, fleet)
    if sent_back := placement.regroup(view, fleet):
        return sent_back
    if view.state is not TpuState.READY:
        return Step(view.record)
    return _watch_ready(view, fleet)


def _watch_ready(view: SliceView, fleet: Fleet) -> Step:
    if replace.is_requested(view):
        return releasing.decide(view, fleet, replace.WHY)
    if bad := bad_hosts.replace_if_bad(view, fleet):
        return bad
    step = _follow_config(
        view.with_wait(None).with_tpu(call=None), fleet, new=view.record.tpu.call is not None
    )
    if step.record.phase is not Phase.RUNNING:
        return step
    if view.paused and _may_sleep(view):
        return step.then(releasing.decide(after(view, step), fleet, "its nodeset is paused"))
    step = step.then(failback.follow_room(after(view, step)))
    view = _with_last_busy(after(view, step))
    if release := failback.release_if_due(view, fleet):
        return step.then(release)
    if view.slice and (release := release_if_idle_too_long(view, view.slice, fleet)):
        return step.then(release)
    step = step.plus(problem=failed_health_check(view)).then(bad_hosts.confirm(view, fleet))
    return step.then(_correct_nodes(view, fleet)).then(_follow_reboots(view))


def _follow_config(view: SliceView, fleet: Fleet, new: bool) -> Step:
    """Replaces an outdated TPU. If it is up to date and `new`, it proves the config instead."""
    if why := rollouts.why_replace(view, fleet):
        return releasing.replace(view, fleet, why)
    pinned = not view.static and view.name in (view.snapshot.site.never_suspended or ())
    note = f"it is not static, yet SuspendExcNodes keeps it up for longer; {RENDER_AGAIN}"
    return Step(
        view.with_record(orphaned_since=0).record,
        effects=(RolloutAdvanced(proven=True),) if new else (),
        note=note if pinned else "",
    )


def _may_sleep(view: SliceView) -> bool:
    """Returns whether the slice is dynamic and idle, and no admin has closed it to look at it."""
    held = any(host.marked_by_admin or host.rebooting for host in view.hosts)
    return not (view.static or view.wanted or held)


def _correct_nodes(view: SliceView, fleet: Fleet) -> Step:
    """Corrects the hosts' addresses, and drains them or lifts our drain as the fleet requires."""
    moved = node_changes.correct_addresses(view)
    if cause := fleet.closed_cause(view) or fleet.set_aside_cause(view.name):
        return act(view, cause, moved + node_changes.close(view.hosts, cause))
    return act(view, "its TPU is ready at these addresses", moved + node_changes.unmark(view.hosts))


def _in_repair(view: SliceView) -> Step:
    """Closes the hosts to further jobs. A repair usually ends well, and the job may outlive it."""
    limit = view.timeouts.repair_limit
    why = f"its TPU is in repair; it returns by itself, or is replaced after {limit} s"
    open_hosts = [host for host in view.hosts if host.open]
    actions = node_changes.mark(NodeChange.DRAIN, open_hosts, our_reason(why))
    return Step(
        view.with_wait(WaitingOn.REPAIR, "Google is working on its TPU").record, why, actions
    )


def _idle_limit(timeouts: Timeouts) -> int:
    """Returns the seconds that a slice may idle. A restart of slurmctld restarts its timers."""
    return 2 * timeouts.suspend_time + _SLACK


def _with_last_busy(view: SliceView) -> SliceView:
    """Returns the view with Slurm's own idle timer in its record, if that has been read."""
    read = view.snapshot.slurm.last_busy
    times = [min(read[name], view.now) for name in view.host_names if name in read]
    return view.with_record(warmed_at=max(view.record.warmed_at, *times)) if times else view


def _past_idle_limit(slice_: Slice, record: SliceRecord, now: float) -> bool:
    if slice_.static or record.phase is not Phase.RUNNING:
        return False
    # A job's end lies ahead if the clock has been put back since.
    last_job_at = record.last_job.logged_until if record.last_job.logged_until <= now else 0
    idle_since = max(record.since, last_job_at, record.warmed_at)
    return now >= idle_since + _idle_limit(slice_.nodeset.timeouts)


def _follow_reboots(view: SliceView) -> Step:
    """Sees a `scontrol reboot` through, so that it costs neither a TPU nor an admin's drain.

    A host that an admin had drained before is drained again. Any other host whose reboot timed out
    is resumed: its slurmd most likely never went away, and if it did, Slurm soon finds it not
    responding.
    """
    drained = [
        host for host in view.hosts if _drained_by_admin(host, view.record.wake.drained_by_admin)
    ]
    step = Step(view.with_wake(drained_by_admin=tuple(host.name for host in drained)).record)
    restored = (ChangeNodes(NodeChange.DRAIN, (h.name,), h.reason) for h in drained if h.rebooted)
    step = step.plus("restoring an admin's drain", tuple(restored))
    # Slurm may have ended the DOWN by itself, on a ping. The drain of `reboot ASAP` then stays.
    closed = (h for h in view.hosts if h.down or (h.drained and not h.marked_by_us))
    failed = [host for host in closed if host.reboot_timed_out and host not in drained]
    if not failed:
        return step
    why = f"the reboot of {failed[0].name} timed out, and may not have happened"
    actions = node_changes.change(NodeChange.RESUME, failed, NO_REASON)
    return step.then(Step(step.record, why, actions, (event(view, EventKind.RETURNED, why),)))


def _drained_by_admin(host: Host, before: tuple[str, ...]) -> bool:
    """Returns whether an admin has drained the host, other than for a reboot.

    During a reboot that drain looks like the one of `reboot ASAP reason=...`, so `before` decides.
    """
    if host.rebooting or host.reboot_timed_out:
        return bool(host.reason) and host.name in before
    if host.rebooted:
        return bool(host.reason) and host.drained and not host.marked_by_us
    return host.marked_by_admin
