"""Each safety rule, and how to remove it. A simulation that passes without one proves nothing."""

from contextlib import ExitStack
from unittest.mock import patch

from msgspec import structs

from slurm_tpu.cloud.tpu.backend import TpuBackend
from slurm_tpu.config.model import CapacityEntry, Tier
from slurm_tpu.core.fleet import failback, pools, precedence, sharing
from slurm_tpu.core.fleet.capacity import Limits, Place
from slurm_tpu.core.jobs import idle, stalls
from slurm_tpu.core.model import calls, hosts, labels, view
from slurm_tpu.core.model.cloud import Fault, Listing
from slurm_tpu.core.model.step import Step
from slurm_tpu.core.slice import capacity, placement, releasing, running, waking, whole_job
from slurm_tpu.driver import cloud_reads, memory, observe, unused
from slurm_tpu.driver.loop import Driver
from slurm_tpu.driver.memory import Memory
from slurm_tpu.driver.rounds import Rounds
from slurm_tpu.hosts import chip_use
from slurm_tpu.state import lease
from tests.simulation import seeded
from tests.support import world, zone_prolog


def _any_name_is_ours():
    return [patch.object(labels, "is_ours", lambda *_: True)]


def _jobs_do_not_matter():
    return [patch.object(view.SliceView, "occupied", False)]


def _hosts_stay_open():
    return [patch.object(releasing, "_close", lambda *_: ())]


def _no_recheck():
    def trust(_, snapshot, refs):
        cloud = structs.replace(snapshot.cloud, rechecked=frozenset(refs))
        return structs.replace(snapshot, cloud=cloud), {}

    return [patch.object(observe.Observer, "recheck", trust)]


def _unreadable_means_absent():
    def or_else(read, nothing):
        def lenient(*args):
            answer = cloud_reads.attempt(lambda: read(*args))
            return nothing if isinstance(answer, Fault) else answer

        return lenient

    return [
        patch.object(TpuBackend, "list_slices", or_else(TpuBackend.list_slices, Listing(()))),
        patch.object(TpuBackend, "get_slice", or_else(TpuBackend.get_slice, None)),
    ]


def _a_replaced_driver_goes_on():
    return [patch.object(Driver, "check_lease", lambda _: None)]


def _intent_stays_in_memory():
    return [patch.object(Memory, "_write", lambda *_: True)]


def _orphans_are_left():
    return [patch.object(releasing, "orphan", lambda seen, *_: Step(seen.record))]


def _removal_is_tried_once():
    may_repeat = calls.may_repeat
    return [
        patch.object(calls, "may_repeat", lambda c, *rest: c.verb.acquires and may_repeat(c, *rest))
    ]


def _every_reason_is_ours():
    return [patch.object(hosts.Host, "marked_by_admin", False)]


def _ignoring_limits(ignored):
    room = Limits.room

    def generous(limits, limit, *rest):
        return 1000 if limit and ignored(limit) else room(limits, limit, *rest)

    return [patch.object(Limits, "room", generous)]


def _no_limits():
    return _ignoring_limits(lambda limit: not limit.pool)


def _on_demand_as_a_last_resort():
    own_places = capacity.own_places

    def generous(seen, shared):
        zone = seen.nodeset.zone
        extra = Place(CapacityEntry(kind=Tier.ON_DEMAND, zones=(zone,)), zone, "on_demand", "extra")
        return own_places(seen, shared) or [extra]

    return [patch.object(capacity, "own_places", generous)]


def _any_zone_will_do():
    return [patch.object(module, "regroup", lambda *_: None) for module in (placement, waking)]


def _no_job_is_held_back():
    return [patch.object(zone_prolog, "lets_start", lambda *_: True)]


def _idle_slices_are_left_to_slurm():
    return [patch.object(running, "release_if_idle_too_long", lambda *_: None)]


def _no_nudges():
    return [patch.object(stalls, "nudge", lambda *_: [])]


def _hosts_are_always_set_down():
    return [patch.object(whole_job, "tied_to_other_job", lambda *_: False)]


def _the_clock_is_trusted():
    return [patch.object(memory, "rewind", lambda state, _: state)]


def _a_stopped_driver_keeps_its_lease():
    return [patch.object(lease, "EXPIRES_AFTER", float("inf"))]


def _reboots_are_left_to_slurm():
    return [patch.object(running, "_follow_reboots", lambda seen: Step(seen.record))]


def _unused_resources_are_left():
    return [patch.object(unused, "remove", lambda *_: unused.Cleanup())]


def _pools_never_fill():
    return _ignoring_limits(lambda limit: limit.pool)


def _every_slice_is_idle():
    return [patch.object(pools, "_use_of", lambda _: pools.Use.IDLE)]


def _idle_slices_stay():
    return [patch.object(pools._Releasable, "take", lambda *_: [])]


def _nothing_is_closed_for_a_pool():
    return [patch.object(precedence, "closures", lambda _: {})]


def _slurm_looks_at_100_jobs():
    return [patch.object(world, "rendered_parameters", lambda *_: {})]


def _pauses_are_not_read():
    return [patch.object(Rounds, "_up_to_date", _without_pauses(Rounds._up_to_date))]


def _without_pauses(up_to_date):
    def unpaused(rounds, snapshot):
        snapshot = up_to_date(rounds, snapshot)
        return structs.replace(snapshot, policy=structs.replace(snapshot.policy, paused={}))

    return unpaused


def _silent_hosts_are_idle():
    def lenient(chips, answers, _, counted=chip_use.counted):
        return counted(chips, answers, bool(answers))

    return [patch.object(chip_use, "counted", lenient)]


def _an_old_reading_will_do():
    return [patch.object(idle, "_is_just_read", lambda _: True)]


def _shared_hosts_stay_open():
    return [patch.object(sharing, "closures", lambda _: {})]


def _work_stays_where_it_is():
    return [patch.object(failback, "choose", lambda views, *_: views)]


MUTATIONS = {
    "touch only what has our owner label": _any_name_is_ours,
    "never release under a job": _jobs_do_not_matter,
    "close the hosts to jobs before a delete": _hosts_stay_open,
    "read again, by name": _no_recheck,
    "a failed read means unknown": _unreadable_means_absent,
    "a replaced driver does nothing more": _a_replaced_driver_goes_on,
    "intent is on disk before a create": _intent_stays_in_memory,
    "release orphans": _orphans_are_left,
    "never give up a delete": _removal_is_tried_once,
    "keep an admin's Reason": _every_reason_is_ours,
    "hold to max_slices": _no_limits,
    "use only listed entries": _on_demand_as_a_last_resort,
    "regroup a job whose slices are in two zones": _any_zone_will_do,
    "hold a job back until its slices share a zone": _no_job_is_held_back,
    "power down a slice that Slurm leaves idle": _idle_slices_are_left_to_slurm,
    "nudge a job that Slurm passes over": _no_nudges,
    "set no host down that another job is tied to": _hosts_are_always_set_down,
    "follow the clock back": _the_clock_is_trusted,
    "replace a stopped driver": _a_stopped_driver_keeps_its_lease,
    "end a reboot that timed out": _reboots_are_left_to_slurm,
    "delete unused templates and policies": _unused_resources_are_left,
    "hold to a pool's chips": _pools_never_fill,
    "only idle slices make way": _every_slice_is_idle,
    "idle slices make way": _idle_slices_stay,
    "create nothing in a pause": _pauses_are_not_read,
    "keep a pool's chips for the first job in line": _nothing_is_closed_for_a_pool,
    "have Slurm look past a long queue for TPUs": _slurm_looks_at_100_jobs,
    "no answer never counts as idle": _silent_hosts_are_idle,
    "ask the hosts again before a cancellation": _an_old_reading_will_do,
    "empty a shared host for the first job in line": _shared_hosts_stay_open,
    "move work back to an earlier entry": _work_stays_where_it_is,
}


def first_failure(name, limit=2000, start=0):
    """The first seed from `start`, and then from 0, that fails without that rule, and on what."""
    with ExitStack() as stack:
        for removal in MUTATIONS[name]():
            stack.enter_context(removal)
        for seed in [*range(start, limit), *range(start)]:
            if found := seeded.failures([seed]):
                return seed, found[seed]
    return None, "nothing"
