"""While Slurm takes every host to be up."""

from slurm_tpu.core import nodes, removal
from slurm_tpu.core.actions import NodeChange
from slurm_tpu.core.cloud import TpuState
from slurm_tpu.core.events import Kind
from slurm_tpu.core.failing import fail, fail_if_beyond_repair, fail_if_lost, host_trouble
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.hosts import our_reason
from slurm_tpu.core.labels import tier_of
from slurm_tpu.core.memory import Phase
from slurm_tpu.core.phases import releasing, waking
from slurm_tpu.core.step import Booted, Step, after, event, inferred
from slurm_tpu.core.view import View


def decide(view: View, fleet: Fleet) -> Step:
    if view.record.phase is Phase.RUNNING:
        return _keep(view, fleet)
    if view.record.phase is Phase.WAKING and host_trouble(view):
        return waking.decide(view, fleet)
    step = _begin(view)
    return step.then(_keep(after(view, step), fleet))


def _begin(view: View) -> Step:
    woken = view.record.phase is Phase.WAKING
    view = view.noting(
        phase=Phase.RUNNING,
        since=view.now,
        stage="",
        failure="",
        parked=False,
        call=None,
        registered=True,
        suspect_since=0,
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
        return inferred(fail(view, fleet, f"{cause}; the slice will be replaced", "host"))
    if view.state is not TpuState.READY:
        return Step(view.record)
    if not removal.place_of(view, fleet):
        step = releasing.orphan(view, fleet, "its zone or rung has left the config")
    elif removal.outdated(view, fleet):
        step = inferred(releasing.decide(view, fleet, "its image or spec has changed"))
    else:
        step = Step(view.noting(suspect_since=0, stage="").record)
    return _mend(view).then(step) if step.record.phase is Phase.RUNNING else step


def _mend(view: View) -> Step:
    actions = (*nodes.correct_addresses(view), *nodes.unmark(view.hosts))
    return Step(view.record, "its TPU is ready at these addresses" if actions else "", actions)


def _in_repair(view: View) -> Step:
    """Maintenance usually heals by itself, and the job may live through it."""
    since, limit = view.record.suspect_since or view.now, view.timeouts.repair_limit
    why = f"its TPU is in repair; it returns by itself, or is replaced after {limit} s"
    open_hosts = [host for host in view.hosts if host.open]
    actions = nodes.mark(NodeChange.DRAIN, open_hosts, our_reason(why))
    return Step(view.noting(suspect_since=since, stage="in repair").record, why, actions)
