"""The first stage of a plan: all that is decided for many slices at once."""

from msgspec import Struct, structs

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.fleet.license_lines import LicenseLine, license_lines, precedence
from slurm_tpu.core.fleet.notices import notices
from slurm_tpu.core.fleet.nudges import Nudge
from slurm_tpu.core.fleet.placement import place_jobs
from slurm_tpu.core.fleet.pools import Budget, serve_line
from slurm_tpu.core.fleet.rollouts import take_turns
from slurm_tpu.core.fleet.stalls import QueueReview, review_queue, usable_slices
from slurm_tpu.core.fleet.warm import choose_warm
from slurm_tpu.core.model.view import SliceView


class FleetDecisions(Struct, frozen=True):
    views: list[SliceView]  # each with the decisions that concern it
    queue: QueueReview


def decide_for_fleet(views: list[SliceView], fleet: Fleet) -> FleetDecisions:
    """Hands out the pools' chips and places jobs.

    Where the plan covers every slice, it also judges the queue, warm slices and rollouts.
    """
    snapshot = fleet.snapshot
    budgets = serve_line(views, fleet) if snapshot.config.pools else {}
    views = place_jobs(views, fleet)
    if snapshot.policy.slices is not None or snapshot.policy.intent:
        return FleetDecisions(views, QueueReview(snapshot.cache_state.first_in_line))
    lines = license_lines(snapshot, views)
    fleet.precedence = precedence(lines, _servable(views, fleet), snapshot) if lines else {}
    views = choose_warm(views, fleet, _spare_chips(budgets, lines, views))
    queue = _with_notices(review_queue(snapshot, views), views, fleet)
    return FleetDecisions(take_turns(views, fleet), queue)


def _servable(views: list[SliceView], fleet: Fleet) -> set[str]:
    """The nodesets that a job could start on, had it the licenses."""
    usable, nodesets = usable_slices(views), fleet.snapshot.config.nodesets
    return {
        each.name for each in nodesets if each.name in usable and not fleet.why_not_create(each)
    }


def _spare_chips(
    budgets: dict[str, Budget], lines: list[LicenseLine], views: list[SliceView]
) -> dict[str, int]:
    """The free chips of each pool that no job waits for, nor is being requeued to."""
    requeued = (view.nodeset.pool_order for view in views if view.slice and view.record.requeue)
    awaited = {line.license.pool for line in lines}.union(*requeued)
    return {name: b.free for name, b in budgets.items() if name not in awaited and b.free >= 0}


def _with_notices(queue: QueueReview, views: list[SliceView], fleet: Fleet) -> QueueReview:
    """Has each nodeset's last slice carry its jobs' comments, as it is the least often at work."""
    changes, nudges = notices(fleet), dict(queue.nudges)
    last = {v.nodeset.name: v.name for v in views if v.slice and v.nodeset.name in changes}
    for nodeset, name in last.items():
        nudge = nudges.get(name, Nudge())
        nudges[name] = structs.replace(nudge, jobs=(*nudge.jobs, *changes[nodeset]))
    return structs.replace(queue, nudges=nudges)
