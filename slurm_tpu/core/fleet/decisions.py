"""The first stage of a plan: all that is decided for many slices at once."""

from msgspec import Struct

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.placement import place_jobs
from slurm_tpu.core.fleet.rollouts import take_turns
from slurm_tpu.core.fleet.stalls import QueueReview, review_queue
from slurm_tpu.core.values.view import SliceView


class FleetDecisions(Struct, frozen=True):
    views: list[SliceView]  # each with the decisions that concern it
    queue: QueueReview


def decide_for_fleet(views: list[SliceView], fleet: Fleet) -> FleetDecisions:
    """Places jobs. Where the plan covers every slice, it also judges rollouts and the queue."""
    snapshot = fleet.snapshot
    views = place_jobs(views, fleet)
    if snapshot.policy.slices is not None or snapshot.policy.intent:
        return FleetDecisions(views, QueueReview(snapshot.cache_state.waits))
    return FleetDecisions(take_turns(views, fleet), review_queue(snapshot, views))
