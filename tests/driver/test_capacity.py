import pytest

from slurm_tpu.core.model.cache_state import Program
from tests.support.world import OTHER_ZONE, PROJECT, ZONE, make_config, nodeset

SPOT = {"kind": "spot", "zones": [ZONE, OTHER_ZONE]}
SHARED = {"kind": "reservation", "reservation": "projects/owner-project/reservations/big"}
ON_DEMAND = {"kind": "on_demand"}
QUEUED = {"kind": "spot", "queued": True, "max_wait": 100}


def with_capacity(*entries, slices=2):
    return nodeset(hosts=4 * slices, capacity=list(entries))


def placed(world):
    return [(tpu["tier"], tpu["zone"]) for tpu in world.control.tpus()]


def run_out_of_spot(world, *zones):
    for zone in zones or (ZONE, OTHER_ZONE):
        world.control.set_capacity(zone, 0, "spot")


def test_one_srun_lives_through_a_full_reservation_and_a_spot_stockout(new_world):
    world = new_world(with_capacity(SHARED, SPOT, ON_DEMAND))
    world.control.add_reservation("owner-project", ZONE, "big", 0, [PROJECT])
    run_out_of_spot(world)
    world.start_job(batch=False)
    assert placed(world) == [("on_demand", ZONE)]
    assert not world.control.queued()
    refusals = [(e.tier, e.zone, e.failure) for e in world.events() if e.event.value == "refused"]
    assert refusals == [
        ("reservation", ZONE, "reservation"),
        ("spot", ZONE, "stockout"),
        ("spot", OTHER_ZONE, "stockout"),
    ]


def test_the_next_zone_is_asked_as_soon_as_the_first_is_known_to_have_left_nothing(new_world):
    world = new_world(with_capacity(SPOT))
    run_out_of_spot(world, ZONE)
    world.start_job()
    gone = next(each["at"] for each in world.control.transitions() if each["state"] == "GONE")
    assert 0 <= world.calls("CreateNode")[1]["at"] - gone <= 1.1


def test_later_resumes_skip_a_place_until_its_cool_down_ends(new_world):
    world = new_world(with_capacity(SPOT, slices=3))
    run_out_of_spot(world, ZONE)
    world.start_job()
    world.control.set_capacity(ZONE, None, "spot")
    world.start_job()
    world.advance(100)
    world.start_job()
    assert [zone for _, zone in placed(world)] == [OTHER_ZONE, OTHER_ZONE, ZONE]
    assert len(world.calls("CreateNode")) == 4


@pytest.mark.parametrize("lose_cache", [False, True])
def test_max_slices_holds_across_processes_and_a_lost_cache(new_world, lose_cache):
    world = new_world(with_capacity({"kind": "spot", "max_slices": 2}, ON_DEMAND, slices=5))
    for index in range(5):
        process = world.call(Program.RESUME, [f"lab-pod-{4 * index}"])
        world.run(process)
        if lose_cache:
            world.lose_cache()
    world.until(lambda: len(world.tpus()) == 5)
    assert sorted(tier for tier, _ in placed(world)) == ["on_demand"] * 3 + ["spot"] * 2
    assert len(world.calls("CreateNode")) == 5


def test_max_slices_holds_when_the_cache_is_lost_and_the_listing_lags(new_world):
    world = new_world(with_capacity({"kind": "spot", "max_slices": 1}, ON_DEMAND))
    world.control.inject("stale", "ListNodes", times=None)
    world.run(world.call(Program.RESUME, ["lab-pod-0"]))
    world.advance(6)
    world.kill_all()
    world.lose_cache()
    world.call(Program.RESUME, ["lab-pod-4"])
    world.advance(3)
    world.control.clear_faults()
    world.until(lambda: len(world.tpus()) == 2)
    assert [tier for tier, _ in placed(world)] == ["spot", "on_demand"]


def test_an_entry_with_max_slices_0_is_never_asked(new_world):
    world = new_world(with_capacity(SPOT | {"max_slices": 0}, ON_DEMAND))
    world.start_job()
    assert placed(world) == [("on_demand", ZONE)]
    assert len(world.calls("CreateNode")) == 1


def test_a_permission_error_does_not_move_on_to_a_dearer_entry(new_world):
    world = new_world(with_capacity(SPOT, ON_DEMAND))
    world.control.inject("denied", "CreateNode", times=2)
    job = world.slurm.submit("pod", 10, batch=False)
    world.advance(30)
    assert "Permission" in job.notices[0]
    assert (len(world.calls("CreateNode")), world.tpus()) == (2, {})


@pytest.mark.parametrize("fault", ["no_reservation", "type_denied"])
@pytest.mark.parametrize("entry", [SPOT, SPOT | {"queued": True}], ids=["direct", "queued"])
def test_a_zone_that_rejects_a_create_gives_way_to_the_entries_next(new_world, fault, entry):
    world = new_world(with_capacity(entry, ON_DEMAND))
    world.control.inject(fault, zone=ZONE, times=None)
    assert world.start_job(batch=False).restarts == 0
    assert placed(world) == [("spot", OTHER_ZONE)]


def test_a_rejection_bars_the_dearer_entry_though_the_other_zone_is_only_sold_out(new_world):
    world = new_world(with_capacity(SPOT, ON_DEMAND))
    world.control.inject("no_reservation", zone=ZONE, times=None)
    world.control.set_capacity(OTHER_ZONE, 0, "spot")
    job = world.slurm.submit("pod", 10)
    world.advance(400)
    assert "Reservation not found" in job.notices[-1]
    assert (job.state, world.tpus()) == ("PENDING", {})


def test_a_missing_reservation_does_not_move_on_either(new_world):
    world = new_world(with_capacity(SHARED, ON_DEMAND))
    job = world.slurm.submit("pod", 10, batch=False)
    world.advance(30)
    assert "eservation" in job.notices[0]
    assert not world.calls("CreateNode")
    assert not world.control.queued()


def test_an_exhausted_capacity_list_tells_the_job_and_benches_the_nodeset_for_the_cool_down(
    new_world,
):
    world = new_world(with_capacity(SPOT, slices=3))
    run_out_of_spot(world)
    job = world.slurm.submit("pod", 10)
    assert world.until(lambda: job.notices) <= 6
    assert job.notices == ["slurm-tpu: no v6e-16 spot in us-east5-a or -b; next try 08:01"]
    world.advance(2)
    assert all(h.drained and h.reason == job.notices[0] for h in world.slurm.hosts().values())

    world.control.set_capacity(ZONE, None, "spot")
    world.reconciles = True
    assert 90 <= world.until(lambda: job.state == "CONFIGURING") <= 120
    assert job.restarts == 1
    assert not any(host.drained for host in world.slurm.hosts().values())


def test_with_no_reconciler_a_program_stays_to_end_the_bench(new_world):
    world = new_world(with_capacity(SPOT))
    run_out_of_spot(world)
    world.slurm.submit("pod", 10, batch=False)
    world.advance(10)
    assert world.host("lab-pod-4").drained
    world.until(lambda: not world.processes)
    assert not world.host("lab-pod-4").drained


def test_a_quota_error_keeps_the_quotas_name_and_limit(world):
    world.control.set_quota(PROJECT, ZONE, 8)
    job = world.slurm.submit("pod", 10)
    world.until(lambda: job.notices)
    assert "TPUV6EPerProjectPerZoneForTPUAPI" in job.notices[0]
    assert "Limit: 8" in job.notices[0]


def test_a_bench_for_a_limit_ends_when_a_slice_is_released(new_world):
    world = new_world(with_capacity(ON_DEMAND | {"max_slices": 1}, slices=3))
    world.start_job(seconds=100)
    second = world.slurm.submit("pod", 10, batch=False)
    world.advance(3)
    assert "max_slices 1 in use" in second.notices[0]
    assert world.host("lab-pod-8").drained
    assert len(world.calls("CreateNode")) == 1
    world.until(lambda: not world.tpus() and world.is_quiet())
    assert not world.host("lab-pod-8").drained


def test_a_queued_request_is_granted_when_capacity_comes(new_world):
    world = new_world(with_capacity(QUEUED))
    run_out_of_spot(world)
    job = world.slurm.submit("pod", 10)
    world.advance(50)
    assert job.comment == f"slurm-tpu: queued at Google for v6e-16 spot in {ZONE}"
    world.control.set_capacity(ZONE, None, "spot")
    world.until(lambda: job.state == "COMPLETED")
    assert job.restarts == 0
    world.until(lambda: not world.control.queued())


def test_a_request_expires_on_the_server_before_slurm_gives_up(new_world):
    world = new_world(with_capacity(QUEUED | {"max_wait": 100, "zones": [ZONE, OTHER_ZONE]}))
    run_out_of_spot(world)
    world.slurm.submit("pod", 10, batch=False)
    start = world.clock()
    world.until(lambda: len(world.calls("CreateQueuedResource")) == 2)
    world.kill_all()
    world.slurm.on_call = lambda *_: None
    world.until(lambda: world.control.queued()[0]["state"] == "FAILED")
    assert world.clock() - start <= 152  # a quarter of the 200 s is kept for the boot
    world.reconciles = True
    world.until(lambda: not world.control.queued())


def test_a_queued_request_is_withdrawn_when_its_job_is_cancelled(new_world):
    world = new_world(with_capacity(QUEUED))
    run_out_of_spot(world)
    job = world.slurm.submit("pod", 10)
    world.advance(10)
    world.slurm.cancel(job.id)
    assert world.until(lambda: not world.control.queued()) < 15
    world.until(lambda: world.host("lab-pod-0").asleep, limit=5)


def test_a_request_that_is_provisioning_is_deleted_later(new_world):
    world = new_world(with_capacity(QUEUED))
    world.control.set_latency(create=500)
    world.slurm.submit("pod", 10, batch=False)
    world.advance(400)
    assert [each["state"] for each in world.control.queued()] == ["PROVISIONING"]
    assert not world.processes
    world.reconciles = True
    assert world.until(lambda: not world.control.queued() and not world.tpus()) < 180


def test_a_preempted_queued_tpu_requeues_its_job_and_leaves_nothing(new_world):
    world = new_world(with_capacity(QUEUED))
    job = world.start_job()
    world.control.preempt("lab-pod-0")
    world.reconcile()
    assert "taken back by Google" in job.notices[0]
    world.until(lambda: job.state == "RUNNING")
    world.until(lambda: [each["state"] for each in world.control.queued()] == ["ACTIVE"])


@pytest.mark.parametrize("two", ["components", "slices"])
@pytest.mark.parametrize(("power_on", "restarts"), [(10, 0), (5, 1)], ids=["late", "early"])
def test_slices_created_for_one_job_land_in_one_zone(new_world, power_on, restarts, two):
    """A TPU whose hosts have registered can be moved only by requeueing the job."""
    world = new_world(with_capacity(SPOT))
    world.control.set_latency(power_on=power_on)
    world.control.set_capacity(ZONE, 16, "spot")
    job = world.start_job(**{two: 2})
    assert job.restarts == restarts
    assert placed(world) == [("spot", OTHER_ZONE)] * 2


@pytest.mark.parametrize("two", ["components", "slices"])
@pytest.mark.parametrize(("node_type", "hosts", "chips"), [("v6e-8", 1, 8), ("v6e-16", 4, 16)])
@pytest.mark.parametrize(
    ("refuse", "power_on"),
    [(2, 20), (21, 20), (31, 30), (40, 30)],
    ids=["is created", "boots", "is ready", "is up"],
)
def test_a_job_moves_whole_if_one_slice_is_refused_while_the_other(
    new_world, refuse, power_on, node_type, hosts, chips, two
):
    """The next zone is so quick that a slice there would be up before the one that has to move."""
    world = new_world(nodeset(node_type=node_type, hosts=2 * hosts, capacity=[SPOT]))
    world.control.set_latency(create=30, power_on=power_on, refuse=refuse)
    world.control.set_capacity(ZONE, chips, "spot")
    job = world.slurm.submit("pod", 10_000, **{two: 2})
    world.until(lambda: len(world.tpus()) == 2)
    world.control.set_latency(create=2, power_on=0)

    world.until(lambda: job.state == "RUNNING", limit=60)

    assert placed(world) == [("spot", OTHER_ZONE)] * 2
    assert len(world.calls("CreateNode")) == 4


@pytest.mark.parametrize("two", ["components", "slices"])
def test_a_job_is_not_sent_to_a_zone_where_max_slices_has_room_for_part_of_it(new_world, two):
    world = new_world(with_capacity(SPOT | {"max_slices": 1}, ON_DEMAND | {"zones": [OTHER_ZONE]}))
    world.control.set_latency(power_on=2)
    assert world.start_job(**{two: 2}).restarts == 0
    assert placed(world) == [("spot", OTHER_ZONE), ("on_demand", OTHER_ZONE)]
    assert len(world.calls("CreateNode")) == 2


def in_two_zones(first, second, **keys):
    other = {"kind": "spot", "zones": [OTHER_ZONE], "max_slices": second}
    return with_capacity(ON_DEMAND | {"max_slices": first}, other, **keys)


@pytest.mark.parametrize("two", ["components", "slices"])
def test_a_job_that_fits_max_slices_only_across_zones_is_held_and_lets_others_run(new_world, two):
    world = new_world(in_two_zones(1, 1))
    job = world.slurm.submit("pod", 10, **{two: 2})
    world.advance(300)
    assert (job.held, job.restarts) == (True, 1)
    assert "max_slices" in job.comment
    assert not world.calls("CreateNode")
    assert world.start_job().restarts == 0


def test_a_job_is_not_held_if_a_zone_will_have_room_for_it_once_another_has_ended(new_world):
    world = new_world(in_two_zones(2, 1, slices=3))
    world.start_job(seconds=100)
    job = world.slurm.submit("pod", 10, slices=2)
    world.until(lambda: job.restarts)
    world.until(lambda: job.state == "COMPLETED", limit=1000)


@pytest.mark.parametrize(("batch", "state"), [(True, "PENDING"), (False, "CANCELLED")])
def test_losing_one_slice_ends_the_whole_job_and_leaks_no_other(new_world, batch, state):
    world = new_world(with_capacity(SPOT))
    world.start_job(components=2, batch=batch)
    world.control.preempt("lab-pod-4")
    world.reconcile()
    assert [job.state for job in world.slurm.all_jobs.values()] == [state] * 2
    world.slurm.cancel(1)
    assert world.until(lambda: not world.tpus()) < world.config.timeouts.suspend_time + 15


@pytest.mark.parametrize("other", ["COMPLETING", "RUNNING"])
def test_a_multislice_job_that_is_done_with_a_slice_is_not_requeued_for_it(new_world, other):
    world = new_world(with_capacity(SPOT))
    first = world.start_job(components=2)
    world.slurm.all_jobs[2].seconds = 0
    world.step()
    first.state = other
    world.control.preempt("lab-pod-4")
    world.reconcile()
    assert (first.state, first.restarts) == (other, 0)


def test_a_job_that_can_never_fit_the_limits_is_held_before_anything_is_paid_for(new_world):
    world = new_world(with_capacity(SPOT | {"max_slices": 1}))
    job = world.slurm.submit("pod", 10, components=2)
    world.reconciles = True
    world.advance(300)
    assert "needs 2 more slices, and max_slices leaves room for 1" in job.notices[0]
    assert (job.state, job.restarts) == ("PENDING", 1)
    assert not world.calls("CreateNode")


def test_a_job_waits_for_a_slice_that_is_being_deleted_to_free_its_entry(new_world):
    world = new_world(with_capacity(ON_DEMAND | {"max_slices": 1}))
    world.start_job(seconds=1)
    world.until(lambda: world.tpus() == {"lab-pod-0": "DELETING"})
    assert world.start_job(batch=False).hosts[0] == "lab-pod-4"


def test_a_preserved_tpu_on_a_dearer_entry_gives_way_when_a_cheaper_one_opens(new_world):
    world = new_world(nodeset("one", "v6e-8", 1, capacity=[SPOT, ON_DEMAND]))
    run_out_of_spot(world)
    world.start_job("one", 1)
    world.advance(150)
    assert world.tpus() == {"lab-one-0": "STOPPED"}
    world.control.set_capacity(ZONE, None, "spot")
    world.start_job("one")
    assert placed(world) == [("spot", ZONE)]


def test_a_waiting_resume_obeys_a_config_that_is_edited_meanwhile(new_world):
    world = new_world(with_capacity(QUEUED, ON_DEMAND))
    run_out_of_spot(world)
    job = world.slurm.submit("pod", 10, batch=False)
    world.advance(10)
    world.edit(make_config(with_capacity(QUEUED)))
    world.until(lambda: job.state == "NODE_FAIL")
    assert not world.calls("CreateNode")


def test_a_grant_that_leaves_no_time_to_boot_does_not_count_against_the_image(new_world):
    world = new_world(with_capacity(QUEUED), limits={"boot_failures": 1})
    world.control.set_latency(create=197)
    world.mute.add("lab-pod-0")
    job = world.slurm.submit("pod", 10, batch=False)
    world.until(lambda: job.state == "NODE_FAIL" and world.is_quiet())
    assert not world.host("lab-pod-4").drained


def test_a_silent_zone_does_not_stop_a_slice_that_has_nothing_there(new_world):
    world = new_world(with_capacity(SPOT, slices=1))
    world.start_job(seconds=1)
    world.until(lambda: world.host("lab-pod-0").asleep)
    world.control.set_unreachable([ZONE])
    assert world.start_job().restarts == 0
    assert placed(world) == [("spot", OTHER_ZONE)]


def test_a_multislice_job_is_requeued_whole_when_slurm_downs_a_slice_that_was_warm(new_world):
    world = new_world(with_capacity(SPOT))
    world.start_job(components=2, seconds=1)
    world.advance(2)
    job = world.start_job(components=2)
    world.reconcile()
    world.slurm.set_down("lab-pod-5", "Not responding")
    world.reconcile()
    assert (job.state, job.restarts) == ("PENDING", 1)


def test_when_both_slices_of_a_job_are_lost_each_keeps_its_own_reason(new_world):
    world = new_world(with_capacity(SPOT))
    world.start_job(components=2)
    for name in world.tpus():
        world.control.preempt(name)
    world.reconcile()
    assert all("was preempted" in host.reason for host in world.slurm.hosts().values())
