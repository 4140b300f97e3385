"""A TPU of ours that the config, or Slurm, has no slice for."""

from slurm_tpu.core import calls, removal, tracking
from slurm_tpu.core.failing import fail
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.memory import Phase, Record
from slurm_tpu.core.phases import releasing
from slurm_tpu.core.step import Step, confirmed, inferred
from slurm_tpu.core.view import View


def decide(view: View, fleet: Fleet, why: str) -> Step:
    holding = view.holding
    if holding is None:
        return _forget(view)
    if _in_the_way(view):
        if not holding.live:
            return removal.remove(view, fleet, why)
        if view.record.phase is Phase.WAKING:
            return Step(view.record)  # it was booting when the config changed
        cause = f"the TPU behind {view.name} no longer fits the config, and is being released"
        return inferred(fail(view, fleet, cause, "config"))
    begun = view.record.phase is Phase.RELEASING
    if begun or holding.dead or any(host.closing for host in view.hosts):
        return releasing.decide(view, fleet, why)
    return releasing.orphan(view, fleet, why)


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
