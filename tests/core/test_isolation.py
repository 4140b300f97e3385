"""An exception in any stage of a plan costs only what it concerns, and never stops a release."""

import pytest
from msgspec import structs

from slurm_tpu.core.fleet import capacity, fleet, placement, pools, projects, queue, rollouts, warm
from slurm_tpu.core.jobs import comments, decisions, stalls
from slurm_tpu.core.model import labels, view
from slurm_tpu.core.model.actions import CallCloud
from slurm_tpu.core.model.cache_state import Verb
from slurm_tpu.core.model.cloud import CloudSlice, Ref, TpuState
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.core.plan import plan
from slurm_tpu.core.slice import machine
from tests.core.test_plan import GOING, NOW, OFF, RUNNING, WANTED, whole, with_tpu
from tests.support.world import PROJECT, SITE, ZONE, make_config, nodeset

FREE, LIMITED, POOLED = "lab-free-0", "lab-limited-0", "lab-pooled-0"
LEAVING = "lab-limited-1"
WAKING = (FREE, LIMITED, POOLED)  # for jobs 1, 2 and 3


def cluster():
    """Three slices wake for a job each, one is being released, and one has a job pending."""
    limited = [{"kind": "on_demand", "max_slices": 2}]
    config = make_config(
        nodeset("free", "v6e-8", 2, keep_warm={"slices": 1}),
        nodeset("limited", "v6e-8", 2, capacity=limited, preserve_tpu=False),
        nodeset("pooled", "v6e-8", 1, capacity=[{"kind": "on_demand", "pool": "big"}]),
        pools={"big": {"chips": 8}},
    )
    flags = dict.fromkeys(WAKING, WANTED) | {LEAVING: GOING, "lab-free-1": OFF}
    hosts = {name: Host(name, frozenset(text.split()), name) for name, text in flags.items()}
    jobs = tuple(Job(n, "CONFIGURING", "ada", "", (s,), NOW) for n, s in enumerate(WAKING, 1))
    ref, its_nodeset = Ref(PROJECT, ZONE, LEAVING), config.nodesets[1]
    ours = labels.for_tpu(config, its_nodeset, its_nodeset.capacity[0], SITE)
    tpus = {ref: CloudSlice(ref, TpuState.READY, "v6e-8", ours)}
    before = whole(config, hosts, jobs, {LEAVING: with_tpu(RUNNING, ref=ref)}, slices=tpus)
    pending = (PendingJob(4, ("free",), 100, NOW - 60),)
    return structs.replace(before, slurm=structs.replace(before.slurm, pending=pending))


def called(result, verb):
    actions = (action for step in result.steps.values() for action in step.actions)
    return {a.ref.name for a in actions if isinstance(a, CallCloud) and a.verb is verb}


def break_function(mocker, owner, name, when):
    working = getattr(owner, name)

    def broken(*args):
        if when(*args):
            raise RuntimeError("injected")
        return working(*args)

    mocker.patch.object(owner, name, broken)


def always(*_):
    return True


# What raises and when, and the slices that then get no TPU.
FAULTS = {
    "a count": (capacity.Limits, "_count", lambda _, name, __: name == LEAVING, {LIMITED, POOLED}),
    "a capacity list": (fleet, "capacity_list", lambda each: each.name == "free", {FREE}),
    "a view": (view, "_view", lambda _, __, name, *___: name == FREE, {FREE}),
    "all pools": (pools, "hand_out_chips", always, {POOLED}),
    "one job in a pool": (pools, "_serve", always, {POOLED}),
    "all placements": (placement, "place_jobs", always, set(WAKING)),
    "one placement": (placement, "_place", lambda job, _: job.id == 2, {LIMITED}),
    "the licenses": (warm, "spare_chips", always, set()),
    "keep_warm": (warm, "_choose", always, set()),
    "a rollout": (rollouts, "_roll", always, set()),
    "a slice": (machine, "decide", lambda seen, _: seen.name == FREE, {FREE}),
    "taking a step": (fleet.Fleet, "accept", lambda _, seen, __: seen.name == FREE, {FREE}),
    "the queue": (queue.Queue, "_asked_for", always, set()),
    "a stall": (stalls, "review", always, set()),
    "the notices": (comments, "notices", always, set()),
    "tidying the cache": (projects, "emptied", always, set()),
}


def test_without_a_fault_every_job_gets_a_tpu_and_is_told():
    result = plan(cluster())
    assert (called(result, Verb.CREATE), called(result, Verb.DELETE)) == (set(WAKING), {LEAVING})
    assert (result.problems, set(result.jobs)) == ({}, {1, 2, 3})


@pytest.mark.parametrize(("owner", "name", "when", "unserved"), FAULTS.values(), ids=FAULTS)
def test_a_fault_stops_only_the_creates_that_it_guarded(mocker, owner, name, when, unserved):
    break_function(mocker, owner, name, when)
    result = plan(cluster())
    created = called(result, Verb.CREATE)
    assert (created, called(result, Verb.DELETE)) == (set(WAKING) - unserved, {LEAVING})
    assert all(result.cache_state.records[each].tpu.call for each in created)
    assert any("injected" in problem for problem in result.problems.values())


def test_a_tpu_that_cannot_be_read_is_not_taken_for_gone_and_still_counts(mocker):
    break_function(mocker, labels, "is_ours", always)
    result = plan(cluster())
    assert (called(result, Verb.CREATE), list(result.problems)) == ({FREE}, [LEAVING])
    assert LEAVING not in result.steps


def test_a_fault_in_one_jobs_decision_leaves_the_other_jobs_and_its_slice_alone(mocker):
    break_function(mocker, decisions, "_decide", lambda group, *_: group == 2)
    result = plan(cluster())
    assert (called(result, Verb.CREATE), set(result.jobs)) == (set(WAKING), {1, 3})
    assert list(result.problems) == ["job 2"]
