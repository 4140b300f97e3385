"""A TPU of ours that the config, or Slurm, has no slice for."""

from slurm_tpu.core import calls, removal, tracking
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.memory import Phase, Record
from slurm_tpu.core.phases import releasing
from slurm_tpu.core.step import Step, confirmed
from slurm_tpu.core.view import View


def decide(view: View, fleet: Fleet, why: str) -> Step:
    holding = view.holding
    if holding is None:
        return _forget(view)
    if any(host.waking for host in view.hosts) and not view.occupied:
        # It is in the way of a slice of another size, or was booting when the config changed.
        return Step(view.record) if holding.live else removal.remove(view, fleet, why)
    begun = view.record.phase is Phase.RELEASING
    if begun or holding.dead or any(host.closing for host in view.hosts):
        return releasing.decide(view, fleet, why)
    return releasing.orphan(view, fleet, why)


def _forget(view: View) -> Step:
    blank = Record(heard=view.record.heard)
    if view.record.ref is None:
        return Step(blank)
    if not view.known or calls.in_doubt(view):
        return Step(view.record)
    return confirmed(tracking.forget_tpu(view).then(Step(blank)))
