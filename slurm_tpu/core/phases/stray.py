"""A TPU of ours that the config, or Slurm, has no slice for."""

from slurm_tpu.core import calls, nodes, removal, rollout, tracking
from slurm_tpu.core.actions import NodeChange
from slurm_tpu.core.failing import fail
from slurm_tpu.core.fleet import RENDER_AGAIN, Fleet
from slurm_tpu.core.hosts import our_reason
from slurm_tpu.core.memory import Phase, Record
from slurm_tpu.core.phases import releasing
from slurm_tpu.core.step import Step, confirmed, inferred
from slurm_tpu.core.view import View


def decide(view: View, fleet: Fleet, why: str) -> Step:
    holding = view.holding
    if holding is None:
        return _forget(view)
    resized = view.slice is None and rollout.resized_nodeset(view, fleet) is not None
    in_use = any(not host.asleep and not host.waking for host in view.hosts)
    if _in_the_way(view) and (resized or not in_use):
        if not holding.live:
            return removal.remove(view, fleet, why)
        if view.record.phase is Phase.WAKING:
            return Step(view.record)  # it was booting when the config changed
        cause = f"the TPU behind {view.name} no longer fits the config, and is being released"
        return inferred(fail(view, fleet, cause, "config"))
    begun = view.record.phase is Phase.RELEASING
    if begun or holding.dead or any(host.closing for host in view.hosts):
        return releasing.decide(view, fleet, why)
    if resized and (in_use or not holding.live):
        return _replace(view, fleet)
    if in_use or (view.hosts and not holding.live and holding.tpu):
        problem = (
            f"{why}, but Slurm still has it, so its TPU is kept; mend the config, or {RENDER_AGAIN}"
        )
        return Step(view.noting(suspect_since=0).record, problem=problem)
    return releasing.orphan(view, fleet, why)


def _replace(view: View, fleet: Fleet) -> Step:
    """It takes no job while it waits for its turn, as that would run on parts of several TPUs."""
    why = "its slices have changed size"
    step = releasing.replace(view, fleet, why)
    if step.record.phase is Phase.RELEASING:
        return step
    open_hosts = [host for host in view.hosts if host.open]
    actions = nodes.mark(NodeChange.DRAIN, open_hosts, our_reason(why))
    return step.then(Step(step.record, why if actions else "", actions))


def _in_the_way(view: View) -> bool:
    """Slurm waits for hosts that this TPU will never bring up, as slices have changed size."""
    known = view.snapshot.slurm.hosts
    awaited = {host for job in view.jobs if job.waiting for host in job.hosts}
    others = () if view.slice else awaited.difference(view.host_names)
    stalled = any(name not in known or known[name].waking for name in others)
    return not view.running_job and (stalled or any(host.waking for host in view.hosts))


def _forget(view: View) -> Step:
    blank = Record(heard=view.record.heard)
    if view.record.ref is None:
        return Step(blank)
    if not view.known or calls.in_doubt(view):
        return Step(view.record)
    return confirmed(tracking.forget_tpu(view).then(Step(blank)))
