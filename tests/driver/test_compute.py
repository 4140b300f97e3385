"""Slices on Compute Engine, by themselves and beside the TPU API."""

from contextlib import closing

import pytest
from msgspec import structs

from slurm_tpu.core.slice.destroy import DestroyScope
from slurm_tpu.driver import adoption, unused
from slurm_tpu.driver.destroy import Destroyer
from slurm_tpu.driver.processes import Client
from slurm_tpu.driver.read_only import ReadOnlyObserver
from slurm_tpu.reports import status
from slurm_tpu.reports.status import ssh_command
from slurm_tpu.sandbox.emulator.compute import model, slices, specs
from tests.support.world import (
    BROKEN_IMAGE,
    OTHER_ZONE,
    PROJECT,
    TIMEOUTS,
    ZONE,
    make_config,
    nodeset,
    steps_of,
)

REGION = "us-east5"
ONE_HOST_OR_FOUR = pytest.mark.parametrize("node_type", ["tpu7x-8", "tpu7x-32"])
TWO_ZONES = [{"kind": "spot", "zones": [ZONE, OTHER_ZONE]}]
TPU_API_CALLS = ("Nodes", "Node", "Resources", "Resource")


def iron(node_type="tpu7x-32", **keys):
    return nodeset("pod", node_type, **keys)


def nothing_left(world):
    return not world.tpus() and not world.control.leftovers()


def observe(world):
    return ReadOnlyObserver(world.config, world.site, world.ports()).observe()


def places(world):
    return sorted((tpu["zone"], tpu.get("api", "tpu")) for tpu in world.control.tpus())


@ONE_HOST_OR_FOUR
@pytest.mark.parametrize("spot", [False, True])
def test_jobs_run_one_after_another_and_leave_nothing(new_world, node_type, spot):
    world = new_world(iron(node_type, spot=spot, preserve_tpu=True))
    world.reconciles = True
    for _ in range(2):
        job = world.start_job(seconds=5)
        world.until(lambda: nothing_left(world))
        assert (job.state, job.restarts) == ("COMPLETED", 0)
    assert {"failed", "preempted"}.isdisjoint(event.event.value for event in world.events())


def test_slurm_has_googles_order_past_ten_hosts_and_after_a_repair(new_world):
    world = new_world(iron("tpu7x-128", hosts=16))
    world.mute = {f"lab-pod-{n}" for n in range(16)}  # or each would give Slurm its own address
    world.slurm.submit("pod", 1000)

    def agree():
        known = [world.host(f"lab-pod-{n}").address for n in range(16)]
        return any(tpu["addresses"] == known for tpu in world.control.tpus())

    world.until(agree, limit=20)
    world.until(lambda: world.tpus() == {"lab-pod-0": "READY"})
    world.control.repair("lab-pod-0", 3)
    world.advance(4)
    world.until(agree, limit=20)


def test_the_order_is_read_once_and_a_quiet_pass_reads_no_slice(new_world):
    world = new_world(iron(hosts=40))
    for _ in range(10):
        world.start_job()
    world.reconcile()
    began = len(world.control.calls())
    assert steps_of(world.reconcile()) == []
    assert len(world.control.calls()) - began <= 7
    assert len(world.calls("GetInstance")) == 10


def test_explain_names_the_vm_of_that_very_host(new_world):
    world = new_world(iron())
    world.start_job()
    view = next(view for view in observe(world).views if view.live)
    assert f"ssh {world.serving['lab-pod-2'].hostname} " in ssh_command(view, "lab-pod-2")
    assert [row.api for row in status.rows(observe(world))] == ["compute", None]


@ONE_HOST_OR_FOUR
@pytest.mark.parametrize("trouble", ["stockout", "late_stockout", "no_reservation"])
def test_the_capacity_list_moves_on_and_never_holds_two(new_world, node_type, trouble):
    world = new_world(iron(node_type, capacity=TWO_ZONES))
    world.reconciles = True
    if trouble == "stockout":
        world.control.set_capacity(ZONE, 0)
    else:
        world.control.inject(trouble, times=None, zone=ZONE)
    job = world.slurm.submit("pod", 1000)
    while places(world) != [(OTHER_ZONE, "compute")] or job.state != "RUNNING":
        world.step()
        assert len(places(world)) <= 1
        assert world.clock() < job.eligible_at + 300


def test_a_group_that_gives_no_cause_is_given_up(new_world):
    world = new_world(iron(capacity=TWO_ZONES))
    world.control.inject("stuck", "CreateGroup")
    job = world.slurm.submit("pod", 1000)
    world.until(lambda: world.calls("DeleteGroup"), limit=100)
    world.control.clear_faults()
    world.until(lambda: job.state == "RUNNING")
    assert (places(world), job.restarts) == ([(OTHER_ZONE, "compute")], 0)


@pytest.mark.parametrize("granted", [True, False])
def test_an_entry_that_queues_waits_through_a_stockout_and_no_longer(new_world, granted):
    world = new_world(iron(capacity=[{"kind": "spot", "queued": True, "max_wait": 90}]))
    world.control.set_capacity(ZONE, 0)
    job = world.slurm.submit("pod", 1000, batch=False)
    world.advance(80)
    assert world.tpus() == {"lab-pod-0": "WAITING"}
    world.control.set_capacity(ZONE, None if granted else 0)
    world.advance(70)
    assert (job.state == "RUNNING", bool(world.tpus())) == (granted, granted)


def test_quota_reaches_the_job_with_its_name(new_world):
    world = new_world(iron())
    world.control.set_quota(PROJECT, REGION, 0)
    job = world.slurm.submit("pod", 1000)
    world.until(lambda: job.notices and not world.tpus(), limit=60)
    assert "TPUS_PER_TPU_FAMILY" in job.notices[0]


@pytest.mark.parametrize(("first", "second"), [("tpu", "compute"), ("compute", "tpu")])
def test_one_apis_quota_and_limit_are_not_the_others(new_world, first, second):
    entries = [{"kind": "spot", "api": api, "max_slices": 1} for api in (first, second)]
    world = new_world(nodeset(capacity=entries))
    where = {"tpu": ZONE, "compute": REGION}[first]
    world.control.set_quota(PROJECT, where, 0, spot=True)
    world.start_job()
    assert places(world) == [(ZONE, second)]

    world.control.set_quota(PROJECT, where, None, spot=True)
    world.reconciles = True
    world.start_job()
    assert places(world) == [(ZONE, "compute"), (ZONE, "tpu")]


@pytest.mark.parametrize("blow", ["preempt", "fail_link", "end_run", "vanish", "terminate"])
def test_a_job_runs_again_after(new_world, blow):
    world = new_world(iron(spot=True))
    world.reconciles = True
    job = world.start_job(seconds=100)
    getattr(world.control, blow)("lab-pod-0")
    world.until(lambda: job.state == "COMPLETED" and nothing_left(world))
    assert job.restarts == 1


@ONE_HOST_OR_FOUR
def test_a_job_has_the_whole_of_its_notice(new_world, node_type):
    world = new_world(iron(node_type, spot=True))
    world.reconciles = True
    job = world.start_job()
    world.control.preempt("lab-pod-0", notice=30)
    world.advance(29)
    assert (job.state, job.restarts) == ("RUNNING", 0)
    world.until(lambda: job.restarts, limit=20)
    assert "preempted" in [event.failure for event in world.events()]


def test_a_failed_boot_names_its_host_and_stays_within_the_budget(new_world):
    world = new_world(iron(hosts=400))
    world.mute = {f"lab-pod-{n}" for n in range(400)}
    for _ in range(100):
        world.slurm.submit("pod", 1000)
    world.advance(30)
    began = len(world.calls("GetInstanceAttributes"))
    world.advance(60)
    assert 60 < len(world.calls("GetInstanceAttributes")) - began <= 140

    world = new_world(iron(docker_image=BROKEN_IMAGE))
    job = world.slurm.submit("pod", 1000)
    world.until(lambda: job.notices, limit=30)
    assert "lab-pod-0 failed at pull: manifest unknown" in job.notices[0]


def test_a_rate_limit_fails_no_job_and_slows_no_other_api(new_world):
    world = new_world(iron(hosts=32), nodeset("old", hosts=8))
    world.control.set_compute_rate("writes", 5)
    jobs = [world.slurm.submit("pod", 1000) for _ in range(8)]
    world.advance(5)
    others = [world.slurm.submit("old", 1000) for _ in range(2)]
    world.until(lambda: all(job.state == "RUNNING" for job in others), limit=12)
    world.until(lambda: all(job.state == "RUNNING" for job in jobs), limit=190)
    assert {job.restarts for job in jobs} == {0}


@pytest.mark.parametrize("left", ["template", "waiting group", "empty group", "running group"])
def test_a_pass_removes_what_a_death_left_with_the_cache_lost(new_world, left):
    world = new_world(iron())
    if left == "template":
        world.control.inject("unavailable", "CreateGroup", times=None)
    world.control.set_capacity(ZONE, 0 if left == "waiting group" else None)
    job = world.slurm.submit("pod", 1000)
    world.until(world.control.leftovers)
    world.kill_all()
    world.slurm.on_call = lambda *_: None
    world.slurm.cancel(job.id)
    world.advance(300)
    if left == "empty group":
        world.control.end_run("lab-pod-0")
    world.lose_cache()
    world.reconciles = True
    world.until(lambda: nothing_left(world), limit=300)


def test_a_dry_run_lists_what_is_unused_and_another_owners_is_left_until_adopted(new_world):
    world = new_world(iron())
    world.start_job(seconds=1)
    world.until(lambda: not world.tpus())
    assert len(world.dry_run().unused) == len(world.control.leftovers()) == 2

    world.site = structs.replace(world.site, primary="renamed")
    assert world.reconcile().unused == ()
    unused.delete(
        world.ports(), adoption.unused_candidates(world.config, world.site, world.ports())
    )
    world.until(lambda: nothing_left(world), limit=5)


@ONE_HOST_OR_FOUR
def test_an_adopted_slice_keeps_its_job_and_is_then_released(new_world, node_type):
    world = new_world(iron(node_type))
    job = world.start_job(seconds=100)
    world.site = structs.replace(world.site, primary="renamed")
    found = adoption.candidates(world.config, world.site, world.ports())
    assert (len(found), world.adopt(found)) == (1, {})
    world.reconciles = True
    world.until(lambda: not world.tpus())
    assert (job.state, job.restarts) == ("COMPLETED", 0)


def test_destroy_leaves_nothing_on_either_api(new_world):
    world = new_world(iron(), nodeset("old"))
    for partition in ("pod", "old"):
        world.start_job(partition)
    ports = world.ports()
    ports.runtime.sleep = world.step
    destroyer = Destroyer(ReadOnlyObserver(world.config, world.site, ports), DestroyScope(), True)
    with closing(Client(world.driver())) as client:
        assert destroyer.run(destroyer.plan(), client, 100, lambda _: None).proven
    world.clock.advance(2)
    assert nothing_left(world)


def test_a_cluster_that_does_not_use_compute_never_calls_it(world):
    world.reconciles = True
    world.start_job(seconds=1)
    world.until(lambda: not world.tpus())
    observe(world)
    adoption.unused_candidates(world.config, world.site, world.ports())
    methods = {call["method"] for call in world.control.calls()}
    assert {each for each in methods if not each.endswith(TPU_API_CALLS)} <= {"GetGuestAttributes"}


def test_a_cluster_on_compute_alone_needs_no_right_to_the_tpu_api(new_world):
    world = new_world(iron())
    for method in ("ListNodes", "GetNode", "ListQueuedResources"):
        world.control.inject("denied", method, times=None)
    world.start_job()
    assert (world.reconcile().errors, observe(world).missing) == ((), {})


@pytest.mark.parametrize(
    ("old", "new", "cache_lost"),
    [("tpu", "compute", False), ("tpu", "compute", True), ("compute", "tpu", False)],
)
def test_a_change_of_api_is_a_rollout(new_world, old, new, cache_lost):
    world = new_world(nodeset(hosts=0, node_count_static=8, api=old))
    world.reconciles = True
    world.advance(60)
    world.edit(make_config(nodeset(hosts=0, node_count_static=8, api=new)))
    if cache_lost:
        world.lose_cache()
    for _ in range(500):
        world.step()
        assert "READY" in world.tpus().values()
        assert len(places(world)) <= 2
    assert places(world) == [(ZONE, new)] * 2
    assert bool(world.control.leftovers()) == (new == "compute")


def test_a_boot_disk_replaces_only_the_tpus_that_have_one(new_world):
    entries = [{"kind": "spot", "max_slices": 1}, {"kind": "spot", "api": "compute"}]
    static = nodeset(hosts=0, node_count_static=8, capacity=entries)
    world = new_world(static)
    world.reconciles = True
    world.advance(60)
    world.edit(make_config(static | {"boot_disk_gb": 300}))
    world.advance(300)
    assert (len(world.calls("DeleteGroup")), len(world.calls("DeleteNode"))) == (1, 0)
    assert len(world.control.leftovers()) == 2


def test_a_vm_that_has_a_slices_name_is_never_touched(new_world):
    world = new_world(iron("tpu7x-8", hosts=2))
    world.control.plant_vm(PROJECT, ZONE, "lab-pod-0")
    world.reconciles = True
    job = world.slurm.submit("pod", 5)
    world.until(lambda: job.state == "COMPLETED")
    assert "not this cluster's" in job.notices[0]
    world.until(lambda: world.tpus() == {"lab-pod-0": "READY"})


@pytest.fixture
def group_shows(monkeypatch):
    """Changes a waiting group's `lastProgressCheck` into another form that Google may give it."""
    plain = model.group_json

    def change(form):
        def group(found):
            reply = plain(found)
            bulk = reply["status"]["bulkInstanceOperation"]
            bulk["lastProgressCheck"] = form(bulk.get("lastProgressCheck", {}))
            return reply

        monkeypatch.setattr(model, "group_json", group)

    return change


def test_a_stockout_is_seen_in_the_flat_form_too(new_world, group_shows):
    group_shows(lambda check: check.get("error", {}))
    world = new_world(iron(capacity=TWO_ZONES))
    world.control.set_capacity(ZONE, 0)
    job = world.slurm.submit("pod", 1000)
    world.until(lambda: job.state == "RUNNING", limit=30)


def test_a_mistake_that_only_the_vms_errors_show_leads_to_no_dearer_entry(new_world, group_shows):
    group_shows(lambda _: {})
    world = new_world(iron(capacity=[{"kind": "reservation", "reservation": "typo"}, "on_demand"]))
    job = world.slurm.submit("pod", 1000, batch=False)
    world.until(lambda: job.notices and not world.tpus())
    assert ("typo does not exist" in job.notices[0], len(world.calls("CreateGroup"))) == (True, 1)


def test_one_vm_that_is_being_tried_does_not_hide_a_stockout(new_world, monkeypatch):
    monkeypatch.setattr(
        model, "_vm_status", lambda vm, _: "PENDING" if vm.worker else "PROVISIONING"
    )
    flex = {"kind": "flex_start", "max_run_duration": "1h", "max_wait": 30}
    world = new_world(iron(capacity=[flex]))
    world.control.set_capacity(ZONE, 0)
    job = world.slurm.submit("pod", 1000)
    world.until(lambda: job.notices, limit=70)
    assert "no tpu7x-32" in job.notices[0]


def test_a_release_elsewhere_does_not_keep_a_job_waiting_on_quota(new_world):
    timeouts = TIMEOUTS | {"resume_timeout": 1200}
    world = new_world(iron(capacity=["on_demand", "spot"]), nodeset("old"), timeouts=timeouts)
    world.start_job("old", seconds=1)
    world.control.set_quota(PROJECT, REGION, 0)
    world.control.set_latency(refuse=80)
    job = world.slurm.submit("pod", 1000)
    world.until(lambda: job.state == "RUNNING", limit=130)


def test_a_job_that_queues_is_told_of_the_quota_meanwhile(new_world):
    world = new_world(iron(capacity=[{"kind": "spot", "queued": True}]))
    world.control.set_quota(PROJECT, REGION, 0, spot=True)
    job = world.slurm.submit("pod", 1000)
    world.until(lambda: "PREEMPTIBLE_TPUS" in job.comment, limit=20)


def test_a_lone_request_that_expires_with_any_error_has_had_its_wait(new_world, monkeypatch):
    monkeypatch.setattr(slices, "no_capacity", lambda *_: specs.ProblemError("NEW", "too late"))
    flex = {"kind": "flex_start", "max_run_duration": "1h", "max_wait": 90}
    world = new_world(iron("tpu7x-8", capacity=[flex, "on_demand"]))
    world.control.set_capacity(ZONE, 0, "flex_start")
    job = world.slurm.submit("pod", 1000)
    world.until(lambda: job.state == "RUNNING", limit=125)


@pytest.mark.parametrize("node_type", ["tpu7x-8", "tpu7x-32"])
@pytest.mark.parametrize(
    "name",
    ["instance-20270102-063500", "lab-pod-0-1", "lab-pod-0-copy", "bob-lab-pod-0", "lab-pod-8"],
)
def test_a_copy_of_our_vm_is_reported_and_never_deleted(new_world, node_type, name):
    world = new_world(nodeset(node_type=node_type, hosts=4))
    job = world.start_job(seconds=100)
    world.control.plant_vm(PROJECT, ZONE, name, world.control.tpus()[0]["labels"])
    world.reconciles = True
    world.until(lambda: world.host("lab-pod-0").asleep)
    world.advance(200)
    assert (job.state, list(world.tpus())) == ("COMPLETED", [name])
    assert [error.partition(":")[0] for error in world.reconcile().errors] == [name]
