"""The model's own rules. What a backend can see of them is in tests/cloud/test_backend.py."""

import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_tpu.config import accelerators
from slurm_tpu.sandbox.emulator import specs
from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.controls import Controls
from slurm_tpu.sandbox.emulator.resources import Key
from slurm_tpu.sandbox.emulator.status import ApiError, Code
from tests.support.direct_backend import FakeClock

ZONE = "us-east5-b"
DISK = f"projects/p/zones/{ZONE}/disks/d"


def key(name="a"):
    return Key("p", ZONE, name)


def node(type_="v6e-4", **fields):
    return {"acceleratorType": type_, "runtimeVersion": "v2-alpha-tpuv6e", **fields}


def queued(name="a", **fields):
    spec = {"parent": f"projects/p/locations/{ZONE}", "nodeId": name, "node": node()}
    return {"tpu": {"nodeSpec": [spec]}, **fields}


class Recorder:
    def __init__(self):
        self.events = []

    def __getattr__(self, action):
        return lambda host: self.events.append((action, host.id, host.address))


class Cloud:
    def __init__(self, addresses="10.0.0.0/24"):
        self.clock = FakeClock(0.0)
        self.hosts = Recorder()
        self.api = Api(self.clock, addresses, self.hosts)
        self.control = Controls(self.api)

    def wait(self, seconds=60):
        self.clock.advance(seconds)
        self.api.timeline.catch_up()

    def states(self):
        return {tpu["name"]: tpu["state"] for tpu in self.control.tpus()}

    def queue_states(self):
        return {each["name"]: each["state"] for each in self.control.queued()}


@pytest.fixture
def cloud():
    return Cloud()


def code(call, *args):
    try:
        call(*args)
    except ApiError as error:
        return error.code
    return Code.OK


def test_the_model_loads_no_protobuf_or_grpc():
    script = (
        "import sys, slurm_tpu.sandbox.emulator.controls;"
        "print({'grpc', 'google.protobuf'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "set()\n"


def test_the_two_accelerator_tables_agree():
    for name, shape in specs.shapes_by_name().items():
        ours = accelerators.find(name)
        assert (ours.hosts, ours.chips) == (shape.hosts, shape.chips), name
        assert ours.topology in ("", shape.topology), name
    hosts = {
        name: specs.shapes_by_name()[name].hosts for name in ("v6e-1", "v6e-8", "v6e-16", "v4-32")
    }
    assert hosts == {"v6e-1": 1, "v6e-8": 1, "v6e-16": 4, "v4-32": 4}


@pytest.mark.parametrize(
    "body",
    [
        {"acceleratorType": "v6e-4"},
        node("v6e-5"),
        node(runtimeVersion="latest"),
        node(acceleratorConfig={"type": "V6E", "topology": "2x2"}),
        node(labels={"Upper": "x"}),
        node(labels={"a": "x" * 64}),
        node(labels={"a": "x\n"}),
        node(labels={f"k{n}": "" for n in range(65)}),
        node(metadata={"a.b": ""}),
        node(metadata={"a": "é" * (128 * 1024 + 1)}),
        node(metadata=dict.fromkeys("abc", "x" * 200_000)),
        node(tags=["-a"]),
        node(schedulingConfig={"spot": True, "reserved": True}),
        node(networkConfig={"network": "a"}, networkConfigs=[{"network": "b"}]),
        node("v6e-16", dataDisks=[{"sourceDisk": DISK}]),
        node(dataDisks=[{"sourceDisk": DISK.replace(ZONE, "us-east5-a")}]),
        node(misspelt=True),
    ],
)
def test_a_bad_node_is_refused_and_leaves_nothing(cloud, body):
    assert code(cloud.api.create_node, key(), body) is Code.INVALID_ARGUMENT
    assert cloud.states() == {}


@pytest.mark.parametrize("name", ["", "A", "a-", "1a", "a_b", "a" * 64])
def test_a_bad_id_is_refused(cloud, name):
    assert code(cloud.api.create_node, key(name), node()) is Code.INVALID_ARGUMENT


@pytest.mark.parametrize(
    "fields",
    [
        {"provisioningModel": "FLEX_START"},
        {"reservationName": f"projects/p/zones/{ZONE}/reservations/r"},
        {"reservationName": "projects/p/locations/us-east5-a/reservations/r"},
        {"spot": {}, "reservationName": "projects/p/reservations/r"},
        {"queueingPolicy": {"validUntilDuration": "10m"}},
    ],
)
def test_a_bad_v2_queued_resource_is_refused(cloud, fields):
    assert code(cloud.api.create_queued, key(), queued(**fields)) is Code.INVALID_ARGUMENT


def test_each_step_is_logged_at_its_own_time_however_far_the_clock_jumps(cloud):
    cloud.control.set_latency(queue=1, create=10, delete=5)
    flex = queued(provisioningModel="FLEX_START", runDuration={"maxRunDuration": "100s"})
    cloud.api.create_queued(key(), flex, "v2alpha1")
    cloud.wait(10_000)
    log = [(t["at"], t["state"]) for t in cloud.control.transitions() if t["kind"] == "queued"]
    assert log == [
        (0, "CREATING"),
        (1, "WAITING_FOR_RESOURCES"),
        (1, "PROVISIONING"),
        (11, "ACTIVE"),
        (111, "SUSPENDING"),
        (116, "SUSPENDED"),
    ]


def test_freed_chips_go_to_the_oldest_request_even_an_abandoned_one(cloud):
    cloud.control.set_capacity(ZONE, 4)
    cloud.api.create_node(key("holder"), node())
    for name in ("old", "new"):
        cloud.api.create_queued(key(name), queued(name))
    cloud.wait(86_400)
    cloud.api.delete_node(key("holder"))
    cloud.wait()
    assert cloud.queue_states() == {"old": "ACTIVE", "new": "WAITING_FOR_RESOURCES"}


def test_an_active_queued_resource_needs_force_and_outlives_its_node(cloud):
    cloud.api.create_queued(key(), queued())
    cloud.wait()
    refused = cloud.api.delete_queued(key(), force=False)
    cloud.wait()
    assert refused.error.code is Code.FAILED_PRECONDITION
    assert code(cloud.api.stop_node, key()) is Code.INVALID_ARGUMENT
    cloud.api.delete_node(key())
    cloud.wait()
    assert (cloud.states(), cloud.queue_states()) == ({}, {"a": "SUSPENDED"})


def test_a_reservation_may_insist_on_its_name_and_may_keep_a_queue(cloud):
    cloud.control.add_reservation("p", ZONE, "r", 0, specific=True, queues=True)
    unnamed = cloud.api.create_node(key("any"), node(schedulingConfig={"reserved": True}))
    cloud.api.create_queued(key(), queued(reservationName="projects/p/reservations/r"))
    cloud.wait()
    assert unnamed.error.message == "A target reservation must be specified"
    assert cloud.queue_states() == {"a": "WAITING_FOR_RESOURCES"}
    cloud.control.add_reservation("p", ZONE, "r", 4)
    assert cloud.queue_states() == {"a": "PROVISIONING"}


def test_a_stopped_tpu_gives_up_its_chips_and_may_not_get_them_back(cloud):
    cloud.control.set_capacity(ZONE, 4)
    cloud.api.create_node(key(), node())
    cloud.wait()
    cloud.api.stop_node(key())
    cloud.wait()
    cloud.api.create_node(key("b"), node())
    start = cloud.api.start_node(key())
    cloud.wait()
    assert start.error.code is Code.RESOURCE_EXHAUSTED
    assert cloud.states() == {"a": "STOPPED", "b": "READY"}


def test_a_preemptible_lasts_a_day_and_its_remains_hold_quota(cloud):
    cloud.control.set_quota("p", ZONE, 4, spot=True)
    cloud.api.create_node(key(), node(schedulingConfig={"preemptible": True}))
    cloud.wait(86_400)
    assert cloud.states() == {"a": "TERMINATED"}
    spot = node(schedulingConfig={"spot": True})
    assert code(cloud.api.create_node, key("b"), spot) is Code.RESOURCE_EXHAUSTED
    assert code(cloud.api.create_node, key("b"), node()) is Code.OK


def test_a_tpu_preempted_during_its_creation_never_boots(cloud):
    operation = cloud.api.create_node(key(), node())
    cloud.control.preempt("a")
    cloud.wait()
    assert (cloud.states(), cloud.hosts.events) == ({"a": "PREEMPTED"}, [])
    assert operation.error.code is Code.ABORTED


def test_the_create_rate_limit_is_a_sliding_minute(cloud):
    cloud.control.set_create_rate(2)
    codes = []
    for index, pause in enumerate((0, 30, 29, 1, 1)):
        cloud.wait(pause)
        codes.append(code(cloud.api.create_node, key(f"n{index}"), node()) is Code.OK)
    assert codes == [True, True, False, True, False]


def test_a_deletion_between_pages_hides_nothing_else(cloud):
    for name in "abcd":
        cloud.control.plant("p", ZONE, name, "v4-8")
    first = cloud.api.list_nodes("p", ZONE, 2)
    cloud.control.vanish("a")
    second = cloud.api.list_nodes("p", ZONE, 2, first.next_token)
    assert [each.key.name for each in first.items + second.items] == list("abcd")
    assert second.next_token == ""


def test_a_disk_survives_a_stop_but_not_maintenance(cloud):
    api, control = cloud.api, cloud.control
    api.create_node(key(), node())
    for step in (api.stop_node, api.start_node, lambda _: control.repair("a"), api.delete_node):
        cloud.wait()
        step(key())
    cloud.wait()
    actions, disks, addresses = zip(*cloud.hosts.events, strict=True)
    assert " ".join(actions) == "boot halt boot halt discard boot halt discard"
    assert (len(set(disks[:5])), len(set(disks))) == (1, 2)
    assert len(set(addresses)) == 3


def test_addresses_come_round_again_but_never_while_in_use():
    cloud = Cloud("10.0.0.0/30")
    for name in "abc":
        last = cloud.api.create_node(key(name), node())
    cloud.wait()
    assert "limit" in last.error.message
    cloud.control.vanish("b")
    cloud.api.create_node(key("c"), node())
    cloud.wait()
    assert [tpu["addresses"] for tpu in cloud.control.tpus()] == [["10.0.0.1"], ["10.0.0.2"]]


def test_guest_attributes_take_three_a_second_and_ten_a_minute(cloud):
    def write():
        return code(cloud.control.write_guest_attribute, "a", 0, "ns/key", "value") is Code.OK

    cloud.control.plant("p", ZONE, "a", "v4-8")
    accepted = []
    for pause in (1, 1, 1, 1, 1, 60):
        cloud.wait(pause)
        accepted.append(sum(write() for _ in range(5)))
    assert accepted == [3, 3, 3, 1, 0, 3]


STEPS = {
    "create": lambda c, name: c.api.create_node(key(name), node()),
    "queue": lambda c, name: c.api.create_queued(key(name), queued(name)),
    "stop": lambda c, name: c.api.stop_node(key(name)),
    "start": lambda c, name: c.api.start_node(key(name)),
    "update": lambda c, name: c.api.update_node(key(name), {}, ["labels"]),
    "delete": lambda c, name: c.api.delete_node(key(name)),
    "withdraw": lambda c, name: c.api.delete_queued(key(name), force=True),
    "preempt": lambda c, name: c.control.preempt(name, notice=0.3),
    "repair": lambda c, name: c.control.repair(name, 1),
    "break": lambda c, name: c.control.repair(name, 1, heals=False),
    "vanish": lambda c, name: c.control.vanish(name),
    "fail": lambda c, name: c.control.inject("internal", name=name),
}


@settings(max_examples=200)
@given(
    st.lists(
        st.tuples(
            st.sampled_from(list(STEPS)), st.sampled_from("ab"), st.sampled_from([0, 0.15, 2])
        ),
        min_size=15,
    )
)
def test_any_history_ends_its_operations_and_gives_everything_back(history):
    cloud = Cloud()
    cloud.control.set_capacity(ZONE, 4)
    cloud.control.set_quota("p", ZONE, 12)
    for step, name, pause in history:
        code(STEPS[step], cloud, name)
        cloud.wait(pause)
        assert list(cloud.states().values()).count("READY") <= 1
    cloud.control.clear_faults()
    for step in ("withdraw", "delete") * 2:
        for name in "ab":
            cloud.wait()
            code(STEPS[step], cloud, name)
    cloud.wait()
    assert (cloud.states(), cloud.queue_states()) == ({}, {})
    assert all(each.ended_at is not None for each in cloud.api.timeline.operations.values())
    actions = [action for action, *_ in cloud.hosts.events]
    assert actions.count("boot") == actions.count("halt")

    codes = [code(STEPS["queue"], cloud, name) for name in "wxyz"]
    cloud.wait()
    assert codes == [Code.OK] * 3 + [Code.RESOURCE_EXHAUSTED]
    assert cloud.states() == {"w": "READY"}


@pytest.mark.parametrize(("fault", "end"), [("odd_types", {"a": "READY"}), ("late_stockout", {})])
def test_hosts_boot_before_a_create_has_ended_either_way(fault, end):
    cloud = Cloud()
    cloud.control.set_latency(create=10)
    cloud.control.inject(fault, "CreateNode")
    operation = cloud.api.create_node(key(), node())
    cloud.wait(6)
    assert [action for action, *_ in cloud.hosts.events] == ["boot"]
    assert cloud.states() == {"a": "CREATING"}
    cloud.wait(5)
    assert cloud.states() == end
    assert bool(operation.error) == (not end)


def test_a_stuck_delete_ends_only_when_the_faults_are_cleared():
    cloud = Cloud()
    cloud.api.create_node(key(), node())
    cloud.wait()
    cloud.control.inject("stuck", "DeleteNode")
    operation = cloud.api.delete_node(key())
    cloud.wait(100_000)
    assert (cloud.states(), operation.ended_at) == ({"a": "DELETING"}, None)
    cloud.control.clear_faults()
    assert cloud.states() == {}


def test_a_fault_can_be_kept_to_one_zone():
    cloud = Cloud()
    cloud.control.inject("no_reservation", "CreateNode", times=None, zone=ZONE)
    cloud.api.create_node(key(), node())
    cloud.api.create_node(Key("p", "us-east5-a", "b"), node())
    cloud.wait()
    assert cloud.states() == {"b": "READY"}


def test_guest_attributes_can_be_read_through_the_api_ten_times_a_minute():
    cloud = Cloud()
    cloud.api.create_node(key(), node())
    cloud.wait()
    cloud.control.write_guest_attribute("a", 0, "ns/key", "value")
    for _ in range(10):
        cloud.api.guest_attributes(key(), "ns/key", [])
    with pytest.raises(ApiError, match="per minute"):
        cloud.api.guest_attributes(key(), "ns/key", [])
    cloud.wait()
    assert cloud.api.guest_attributes(key(), "ns/key", []) == [{"ns/key": "value"}]
