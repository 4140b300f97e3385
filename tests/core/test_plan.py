"""`plan()` by itself, with a case for each arrow of the diagram in docs/architecture.md."""

import pytest
from msgspec import structs

from slurm_tpu.config.model import Tier
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.actions import (
    CallCloud,
    ChangeJob,
    ChangeNodes,
    JobChange,
    NodeChange,
    describe,
)
from slurm_tpu.core.model.cache_state import (
    Boot,
    CacheState,
    Call,
    LastJob,
    Phase,
    SliceRecord,
    TpuRecord,
    Verb,
    Wake,
)
from slurm_tpu.core.model.cloud import (
    BootReport,
    CloudSlice,
    Deletion,
    Fault,
    FaultKind,
    Location,
    Ref,
    TpuState,
)
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.inventory import take_inventory
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.slices import Failure, SliceState, WaitingOn, all_slices
from slurm_tpu.core.model.snapshot import CloudSnapshot, SlurmSnapshot, Snapshot
from slurm_tpu.core.model.step import Step, without_recheck
from slurm_tpu.core.model.view import build_views
from slurm_tpu.core.plan import plan
from slurm_tpu.core.slice import running, states
from tests.support.world import OTHER_ZONE, PROJECT, SITE, ZONE, make_config, nodeset

NOW = 10_000
NAME = "lab-one-0"
REF = Ref(PROJECT, ZONE, NAME)
ONE = nodeset("one", "v6e-8", 1)
STOCKOUT = Fault(FaultKind.STOCKOUT, "no more capacity")
DENIED = Fault(FaultKind.PERMISSION, "no")
UNAVAILABLE = Fault(FaultKind.TRANSIENT, "unavailable")

# What Slurm shows of a host.
OFF, UP = "idle powered_down", "idle"
WANTED, BUSY, GOING = "allocated powering_up", "allocated", "idle powering_down"


def with_tpu(record, **changes):
    return structs.replace(record, tpu=structs.replace(record.tpu, **changes))


def called(record, verb, ago=5, **outcome):
    outcome = outcome or {"operation": "op"}
    return with_tpu(record, call=Call(verb, NOW - ago, answered_at=NOW - ago, **outcome))


ASLEEP = SliceRecord()
WAKING = SliceRecord(
    Phase.WAKING, NOW - 20, wake=Wake(NOW - 20), last_job=LastJob(1), no_other_tpu=True
)
SENT = structs.replace(WAKING, tpu=TpuRecord(REF, "on_demand"), boot=Boot(for_this_wake=True))
RUNNING = structs.replace(
    with_tpu(SENT, seen=TpuState.READY), phase=Phase.RUNNING, wake=Wake(NOW - 20, registered=True)
)
RELEASING = structs.replace(RUNNING, phase=Phase.RELEASING)
PRESERVED = structs.replace(with_tpu(RUNNING, seen=TpuState.STOPPED), phase=Phase.ASLEEP)
CREATING = called(SENT, Verb.CREATE)


def tpu(state, **more):
    return {"state": state, "addresses": ("10.0.0.9",), "can_stop": True, **more}


def snapshot(flags, found, record, spec=ONE, host=(), **cloud):
    config = make_config(spec)
    (its_nodeset,) = config.nodesets
    hosts = {NAME: Host(NAME, frozenset(flags.split()), **{"address": "10.0.0.9", **dict(host)})}
    state = {WANTED: "CONFIGURING", BUSY: "RUNNING"}.get(flags)
    jobs = (Job(1, state, "ada", "", (NAME,), NOW - 20, NOW + 500),) if state else ()
    ours = labels.for_tpu(config, its_nodeset, its_nodeset.capacity[0], SITE)
    slices = {}
    if found:
        fields = {"created_at": NOW - 10, **found}
        slices[REF] = CloudSlice(REF, accelerator_type="v6e-8", labels=ours, **fields)
    return whole(config, hosts, jobs, {NAME: record}, slices=slices, **cloud)


def whole(config, hosts, jobs, records, **cloud):
    slices = all_slices(config)
    cloud = {"listed": frozenset([Location(PROJECT)]), "rechecked": frozenset(slices), **cloud}
    slurm, cached = SlurmSnapshot(hosts, jobs, ()), CacheState(records=records)
    return Snapshot(NOW, 0, config, slices, SITE, slurm, CloudSnapshot(**cloud), cached)


def outcome(before):
    """The phase, what it waits on or failed by, and the actions that change a TPU or a node."""
    result = plan(before)
    record = result.cache_state.records.get(NAME, SliceRecord())
    actions = result.steps[NAME].actions if result.steps else ()
    changes = [describe(a)[0] for a in actions if isinstance(a, CallCloud | ChangeNodes)]
    return record.phase, record.wait.on or record.failed_by, " ".join(changes)


READY, STOPPED = tpu(TpuState.READY), tpu(TpuState.STOPPED)
QUEUED = ONE | {"capacity": [{"kind": "on_demand", "queued": True, "max_wait": 60}]}
PENDING = tpu(TpuState.PENDING, addresses=(), queued=True, can_stop=False)
DELETED = ONE | {"preserve_tpu": False}
FAILED = "down power_down"

TRANSITIONS = {
    "nothing is wanted": (snapshot(OFF, None, ASLEEP), Phase.ASLEEP, None, ""),
    "a job wants it": (snapshot(WANTED, None, ASLEEP), Phase.WAKING, WaitingOn.CREATE, "create"),
    "a job wants its stopped TPU": (
        snapshot(WANTED, STOPPED, PRESERVED),
        *(Phase.WAKING, WaitingOn.START, "start"),
    ),
    "it is static": (
        snapshot(OFF, None, ASLEEP, nodeset("one", "v6e-8", 0, node_count_static=1)),
        *(Phase.ASLEEP, None, "power_up"),
    ),
    "its request queues": (
        snapshot(WANTED, PENDING, with_tpu(CREATING, queued=True), QUEUED),
        *(Phase.WAKING, WaitingOn.CAPACITY, ""),
    ),
    "its request has queued too long": (
        snapshot(WANTED, PENDING | {"created_at": NOW - 91}, CREATING, QUEUED),
        *(Phase.RELEASING, Failure.CAPACITY, FAILED),
    ),
    "it is half made": (
        snapshot(WANTED, PENDING | {"state": TpuState.PARTIAL}, CREATING, QUEUED),
        *(Phase.WAKING, WaitingOn.CREATE, ""),
    ),
    "a call has failed": (
        snapshot(WANTED, None, called(SENT, Verb.CREATE, 0, fault=UNAVAILABLE)),
        *(Phase.WAKING, WaitingOn.RETRY, ""),
    ),
    "the last try had no clear answer": (
        snapshot(WANTED, None, called(SENT, Verb.CREATE, fault=UNAVAILABLE, tries=4)),
        *(Phase.WAKING, WaitingOn.EARLIER_CALL, ""),
    ),
    "the cloud cannot be read": (
        snapshot(WANTED, None, CREATING, unreadable={Location(PROJECT, ZONE): UNAVAILABLE}),
        *(Phase.WAKING, WaitingOn.API, ""),
    ),
    "one zone has no capacity": (
        snapshot(
            *(WANTED, None, called(SENT, Verb.CREATE, fault=STOCKOUT)),
            ONE | {"capacity": [{"kind": "on_demand", "zones": [ZONE, OTHER_ZONE]}]},
        ),
        *(Phase.WAKING, WaitingOn.CREATE, "create"),
    ),
    "no zone has capacity": (
        snapshot(WANTED, None, called(SENT, Verb.CREATE, fault=STOCKOUT)),
        *(Phase.RELEASING, Failure.CAPACITY, FAILED),
    ),
    "Google rejects the request": (
        snapshot(WANTED, None, called(SENT, Verb.CREATE, fault=DENIED)),
        *(Phase.RELEASING, Failure.PERMISSION, FAILED),
    ),
    "its TPU has no addresses yet": (
        snapshot(WANTED, READY | {"addresses": ()}, CREATING),
        *(Phase.WAKING, WaitingOn.ADDRESSES, ""),
    ),
    "its TPU is ready": (snapshot(WANTED, READY, CREATING), Phase.WAKING, WaitingOn.BOOT, ""),
    "its boot fails": (
        snapshot(WANTED, READY, CREATING, reports={NAME: (BootReport(0, NOW, "pull", "no"),)}),
        *(Phase.RELEASING, Failure.BOOT, FAILED),
    ),
    "its hosts register": (snapshot(BUSY, READY, CREATING), Phase.RUNNING, None, ""),
    "it goes into repair": (
        snapshot(BUSY, tpu(TpuState.REPAIRING), RUNNING),
        *(Phase.RUNNING, WaitingOn.REPAIR, "drain"),
    ),
    "its repair takes too long": (
        snapshot(BUSY, tpu(TpuState.REPAIRING), with_tpu(RUNNING, repairing_since=1)),
        *(Phase.RELEASING, Failure.REPAIR, FAILED),
    ),
    "it is preempted": (
        snapshot(BUSY, tpu(TpuState.PREEMPTED), RUNNING),
        *(Phase.RELEASING, Failure.PREEMPTED, FAILED),
    ),
    "its TPU vanishes": (snapshot(BUSY, None, RUNNING), Phase.RELEASING, Failure.LOST, FAILED),
    "Slurm takes a host out": (
        snapshot("down", READY, RUNNING, host={"verdict": "Not responding"}),
        *(Phase.RELEASING, Failure.HOST, FAILED),
    ),
    "an admin keeps it": (
        snapshot(GOING, READY, RUNNING, host={"reason": "slurm-tpu: x", "kept_until": NOW + 9}),
        *(Phase.RELEASING, WaitingOn.KEEP, "drain"),
    ),
    "Slurm powers it down": (
        snapshot(GOING, READY, RUNNING),
        *(Phase.RELEASING, WaitingOn.STOP, "stop"),
    ),
    "Slurm powers down one that cannot be stopped": (
        snapshot(GOING, READY | {"can_stop": False}, RUNNING),
        *(Phase.RELEASING, WaitingOn.DELETE, "delete"),
    ),
    "it cannot be deleted yet": (
        snapshot(GOING, READY | {"deletion": Deletion.NOT_YET}, RUNNING, DELETED),
        *(Phase.RELEASING, WaitingOn.REMOVABLE, ""),
    ),
    "its delete never ends": (
        snapshot(GOING, READY, called(with_tpu(RELEASING, removing_since=1), Verb.DELETE)),
        *(Phase.RELEASING, WaitingOn.ADMIN, "drain"),
    ),
    "its TPU is gone": (snapshot(GOING, None, RELEASING), Phase.ASLEEP, None, "resume"),
    "its TPU is stopped": (snapshot(GOING, STOPPED, RELEASING), Phase.ASLEEP, None, "resume"),
    "an orphan has just been found": (snapshot(OFF, READY, ASLEEP), Phase.ASLEEP, None, ""),
    "an orphan's grace is over": (
        snapshot(OFF, READY, SliceRecord(orphaned_since=1), DELETED),
        *(Phase.RELEASING, WaitingOn.DELETE, "delete"),
    ),
}


@pytest.mark.parametrize("name", TRANSITIONS)
def test_a_transition(name):
    before, *after = TRANSITIONS[name]
    assert outcome(before) == tuple(after)


@pytest.mark.parametrize(
    ("name", "state", "seconds"),
    [
        ("a job wants it", SliceState.BOOTING, 180),
        ("its request queues", SliceState.QUEUED, 80),
        ("a call has failed", SliceState.BOOTING, 1),
        ("the last try had no clear answer", SliceState.BOOTING, 15),
        ("it goes into repair", SliceState.REPAIRING, 100),
        ("an admin keeps it", SliceState.KEPT, 9),
        ("Slurm powers it down", SliceState.RELEASING, 160),
    ],
)
def test_a_wait_has_its_state_and_its_deadline(name, state, seconds):
    before = TRANSITIONS[name][0]
    after = structs.replace(before, cache_state=plan(before).cache_state)
    inventory = take_inventory(after.cloud, after.config, SITE.owner)
    (view,) = build_views(after, inventory)
    deadline = states.deadline(view.record.wait.on, view, Fleet(after, inventory))
    assert (states.state_of(view), deadline - NOW) == (state, seconds)


def test_a_delete_waits_for_a_second_read():
    result = plan(snapshot(GOING, READY, RUNNING, DELETED, rechecked=frozenset()))
    assert (result.steps, result.to_recheck) == ({}, {NAME: [REF]})


def plan_with_new_step(mocker, action, exempt=False):
    """Plans, with no second read, for a running slice whose phase asks for that action."""

    def decide(view, _):
        step = Step(view.record, "it is new", (action,))
        return without_recheck(step, "it cannot wait") if exempt else step

    mocker.patch.object(running, "decide", decide)
    return plan(snapshot(BUSY, READY, RUNNING, rechecked=frozenset()))


@pytest.mark.parametrize(
    "action",
    [
        *(CallCloud(verb, REF) for verb in (Verb.DELETE, Verb.WITHDRAW, Verb.STOP)),
        *(
            ChangeNodes(NodeChange(how), (NAME,))
            for how in ("down", "power_down", "power_down_asap")
        ),
        *(ChangeJob(JobChange(how), 1) for how in ("hold", "requeue", "cancel")),
    ],
    ids=lambda action: describe(action)[0],
)
def test_a_destructive_step_waits_for_a_second_read_without_asking(mocker, action):
    result = plan_with_new_step(mocker, action)
    assert (result.steps, result.to_recheck) == ({}, {NAME: [REF]})


def test_a_harmless_step_needs_no_second_read(mocker):
    drain = ChangeNodes(NodeChange.DRAIN, (NAME,), "slurm-tpu: new")
    assert drain in plan_with_new_step(mocker, drain).steps[NAME].actions


def test_an_exemption_covers_a_change_to_slurm_and_never_a_delete(mocker):
    down = ChangeNodes(NodeChange.DOWN, (NAME,), "slurm-tpu: new")
    assert down in plan_with_new_step(mocker, down, exempt=True).steps[NAME].actions
    assert plan_with_new_step(mocker, CallCloud(Verb.DELETE, REF), exempt=True).steps == {}


@pytest.mark.parametrize(
    "before",
    [
        snapshot(WANTED, None, WAKING, unreadable={Location(PROJECT, ZONE): DENIED}),
        snapshot("down powered_down", READY, CREATING, host={"verdict": "ResumeTimeout reached"}),
    ],
    ids=["the listing is denied", "it has timed out"],
)
def test_a_wake_fails_even_if_the_cloud_cannot_be_read_again(before):
    cloud = structs.replace(before.cloud, rechecked=frozenset())
    phase, _, changes = outcome(structs.replace(before, cloud=cloud))
    assert (phase, changes) == (Phase.RELEASING, FAILED)


def job_of_three_slices(heterogeneous, records=None, node_type="v5p-16"):
    capacity_list = [
        {"kind": "spot", "zones": [ZONE, OTHER_ZONE]},
        {"kind": "on_demand", "zones": [ZONE], "max_slices": 3},
    ]
    config = make_config(nodeset("pod", node_type, 6, capacity=capacity_list))
    slices = list(all_slices(config).values())[:3]
    names = [host for each in slices for host in each.hosts]
    hosts = {name: Host(name, frozenset(WANTED.split()), "10.0.0.9") for name in names}
    job = Job(1, "CONFIGURING", "ada", "", tuple(names), NOW - 20)
    parts = (
        structs.replace(job, id=number, hosts=each.hosts, het_leader=1, het_size=3)
        for number, each in enumerate(slices, start=1)
    )
    return whole(config, hosts, tuple(parts) if heterogeneous else (job,), records or {})


def creates(result):
    actions = (action for step in result.steps.values() for action in step.actions)
    return [(a.ref.zone, a.entry.kind) for a in actions if isinstance(a, CallCloud)]


@pytest.mark.parametrize("heterogeneous", [False, True])
def test_a_job_whose_zone_refuses_moves_whole_and_to_no_dearer_entry(heterogeneous):
    assert creates(plan(job_of_three_slices(heterogeneous))) == [(ZONE, Tier.SPOT)] * 3

    sent = with_tpu(SENT, ref=Ref(PROJECT, ZONE, "lab-pod-0"), entry="spot")
    refused = job_of_three_slices(
        heterogeneous, {"lab-pod-0": called(sent, Verb.CREATE, fault=STOCKOUT)}
    )
    first = plan(refused)
    assert (creates(first), len(first.moving)) == ([], 3)
    second = plan(structs.replace(refused, cache_state=first.cache_state))
    assert creates(second) == [(OTHER_ZONE, Tier.SPOT)] * 3
