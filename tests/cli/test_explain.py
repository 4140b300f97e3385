import pytest

from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.state.event_log import EventLog
from tests.support.world import BROKEN_IMAGE, OTHER_ZONE, ZONE, nodeset


def steps(admin, *words):
    timeline = admin.json("explain", *words)["story"]["timeline"]
    return [(e["text"], None if e["seconds"] is None else round(e["seconds"])) for e in timeline]


def outlook(admin, subject):
    return [each["next"] for each in admin.json("explain", subject)["story"]["slices"]]


def test_each_attempt_with_its_duration(new_admin):
    admin = new_admin(nodeset(capacity=[{"kind": "spot", "zones": [ZONE, OTHER_ZONE]}]))
    admin.world.control.set_capacity(ZONE, 0)
    admin.world.control.set_latency(power_on=10)
    admin.world.start_job()
    admin.world.advance(30)
    told = steps(admin, "1")
    assert [(text.partition(": ")[0], took) for text, took in told] == [
        ("Slurm asked for the slice, for job 1", 14),
        ("create v6e-16 spot in us-east5-a", 2),
        ("spot in us-east5-a was refused (stockout)", None),
        ("create v6e-16 spot in us-east5-b", 10),
        ("the TPU is ready", None),
        ("running the startup script", 2),
        ("every host has registered", None),
        ("job 1 of ada started", 30),
    ]
    assert steps(admin, "lab-pod-3") == told
    assert admin("explain", "1").out.endswith(
        "30s+  job 1 of ada started\n\n"
        "now:  lab-pod-0 is running\nnext: it stays up while it has a job\n"
    )


def test_a_failed_boot_names_the_stage_and_the_breaker(new_admin):
    admin = new_admin(nodeset(hosts=4, docker_image=BROKEN_IMAGE), limits={"boot_failures": 1})
    admin.world.slurm.submit("pod", 10)
    admin.world.advance(100)
    done = admin("explain", "1")
    assert done.out.startswith("job 1 is PENDING in pod (Resources)\n")
    assert "failed (boot): lab-pod-0 failed at pull: manifest unknown" in done.out
    assert "next: it cannot get a TPU: 1 boots failed in a row" in done.out


def test_a_job_behind_a_bench_learns_how_long_it_lasts(admin, world):
    world.control.set_capacity(ZONE, 0)
    world.slurm.submit("pod", 10)
    world.advance(73)
    waiting = world.slurm.submit("pod", 10)
    assert outlook(admin, str(waiting.id)) == [
        "capacity is tried again in 30s, or after `slurm-tpu reset`"
    ]


def test_a_requeued_job_shows_both_of_its_runs(admin, world):
    world.reconciles = True
    job = world.start_job()
    world.control.terminate("lab-pod-0")
    world.until(lambda: job.restarts and job.state == "RUNNING" and world.is_quiet())
    story = admin.json("explain", "1")["story"]
    shown = ("job_started", "terminated", "failed")
    assert [(e["slice"], e["event"]) for e in story["timeline"] if e["event"] in shown] == [
        ("lab-pod-0", "job_started"),
        ("lab-pod-0", "terminated"),
        ("lab-pod-0", "failed"),
        ("lab-pod-0", "job_started"),
    ]
    assert [each["status"]["slice"] for each in story["slices"]] == ["lab-pod-0"]


def test_a_jobs_cost_is_its_line_of_usage(admin, world):
    world.reconciles = True
    job = world.start_job()
    world.advance(30)
    world.control.terminate("lab-pod-0")
    world.until(lambda: job.restarts and job.state == "RUNNING" and world.is_quiet())
    world.start_job("v4")
    world.advance(30)
    line = next(n for n in admin.json("usage", "--by", "job")["lines"] if n["job"] == job.id)
    cost = admin.json("explain", "1")["story"]["cost"]
    assert cost["lines"] == [line]
    assert cost["total"]["cost"] == line["cost"]
    assert line["known_cost"] > 0.7
    assert f"${line['known_cost']:.2f}" in admin("explain", "1").out


def test_a_cost_with_no_price_is_not_given_as_zero(new_admin):
    admin = new_admin(nodeset(capacity=["spot"]))
    admin.world.start_job()
    admin.world.advance(30)
    assert admin.json("explain", "1")["story"]["cost"]["total"]["cost"]["total"] is None
    assert "$" not in admin("explain", "1").out


def test_warmth_shows_once_with_its_length_and_is_no_part_of_the_last_job(admin, world):
    story = [(0, "warm", 0), (1, "requested", 0), (9, "registered", 0), (20, "warm", 0)]
    story += [(30, "job_started", 7), (40, "job_ended", 7), (41, "warm", 7), (90, "warm_ended", 7)]
    start = world.clock() - 100
    EventLog(world.folder).append(
        [Event(start + at, "lab-pod-0", EventKind(kind), job=job) for at, kind, job in story]
    )
    of_node, of_job = (admin.json("explain", s)["story"]["timeline"] for s in ("lab-pod-0", "7"))
    assert [entry["seconds"] for entry in of_node if entry["event"] == "warm"] == [30, 49]
    assert [entry["event"] for entry in of_job] == ["job_started", "job_ended", "warm"]


def test_a_node_shows_its_last_wake_unless_asked_for_all(admin, world):
    world.start_job(seconds=5)
    world.advance(100)
    world.start_job()
    asked = [
        [t for t, _ in steps(admin, "lab-pod-0", *more) if "asked" in t] for more in ([], ["--all"])
    ]
    assert [len(each) for each in asked] == [1, 2]
    assert asked[0][0].endswith("job 2")


def test_the_event_log_alone_is_enough(admin, world):
    world.start_job("v4")
    told = steps(admin, "1")
    admin.edit(nodeset("pod"))
    admin.slurm_down = True
    world.control.set_outage(True)
    assert steps(admin, "1") == steps(admin, "lab-v4-0") == told
    assert outlook(admin, "1") == [
        "unknown, as Slurm cannot be read; nothing changes while it is down"
    ]


def test_what_comes_next(admin, world):
    assert outlook(admin, "lab-pod-1") == ["the next job that needs it creates a TPU"]
    job = world.slurm.submit("pod", 5)
    world.advance(6)
    assert outlook(admin, "1")[0].endswith("Slurm gives up in 3m15s")
    world.until(lambda: job.state == "COMPLETED")
    assert outlook(admin, "1") == ["Slurm powers it down once it has been idle for 1m00s"]
    world.control.terminate("lab-pod-0")
    assert outlook(admin, "lab-pod-1")[0].startswith(
        "reconcile acts in its next pass: TPU lab-pod-0"
    )


@pytest.mark.parametrize("subject", ["99", "lab-pod-8", "cpu1", "", "lab-pod-" + "9" * 5000])
def test_an_unknown_subject(admin, world, subject):
    world.start_job()
    done = admin("explain", subject)
    assert (done.status, done.out) == (2, "")
    assert "nothing is known of" in done.err


def test_a_pending_job_learns_what_is_ahead_of_it_and_the_usual_wake(admin, world):
    world.control.set_latency(power_on=10)
    running = [world.start_job(), world.start_job()]
    world.start_job("v4")
    first, held, _, own, _ = (
        world.slurm.submit(partition, 10) for partition in ("pod", "pod", "v4big", "pod", "pod")
    )
    held.held = True
    told = admin.json("explain", str(own.id))
    assert [(job["name"], job["state"]) for job in told["ahead"]] == [
        *((str(job.id), "RUNNING") for job in running),
        (str(first.id), "PENDING"),
    ]
    took = [s for name in ("1", "2") for text, s in steps(admin, name) if "Slurm asked" in text]
    assert told["usual_wakes"] == [{"nodeset": "pod", "seconds": sum(took) / 2, "wakes": 2}]
    assert admin.json("explain", "1")["ahead"] == admin.json("explain", "1")["usual_wakes"] == []


@pytest.mark.parametrize(
    ("files", "blamed", "spared"),
    [
        (("/home/ada/out", "/laptop/err"), "/laptop/err", "/home/ada/out"),
        (("/homework/out",), "your /homework", "may write"),
        (("/home/ada/none/out",), "/home/ada/none/out", "TPU hosts have"),
    ],
)
def test_a_failed_launch_names_the_file_for_good(new_admin, files, blamed, spared):
    home = {"server_ip": "10.0.0.9", "remote_mount": "/home", "local_mount": "/home"}
    admin = new_admin(nodeset(network_storage=[home | {"fs_type": "nfs"}]))
    job = admin.world.start_job(seconds=1)
    job.unopened = files
    admin.world.advance(2)
    at_once = admin("explain", "1").out
    admin.world.reconciles = True
    admin.world.advance(400)
    assert admin.world.slurm.jobs() == ()
    for told in (at_once, admin("explain", "1").out):
        assert (blamed in told, spared in told) == (True, False)


def test_a_job_that_no_pass_has_seen_yet_is_not_taken_for_one_that_left_no_trace(admin, world):
    first = world.start_job(seconds=5)
    world.until(lambda: first.state == "COMPLETED")
    world.reconcile()
    second = world.start_job(seconds=2)
    for _ in ("running", "ended"):
        assert admin.json("explain", str(second.id))["story"]["unlogged"] == [str(second.id)]
        world.advance(3)
    world.reconcile()
    story = admin.json("explain", str(second.id))["story"]
    assert (story["unlogged"], len(story["timeline"])) == ([], 2)


def test_a_job_is_explained_without_reading_the_nodes_of_other_nodesets(admin, world, monkeypatch):
    job = world.slurm.submit("pod", 600)
    world.slurm.submit("v4", 600)
    world.step(5)
    read, hosts = set(), world.slurm.hosts

    def noting(names=None):
        read.update(found := hosts(names))
        return found

    monkeypatch.setattr(world.slurm, "hosts", noting)
    (told,) = admin.json("explain", str(job.id))["story"]["slices"]
    assert told["status"]["job"] == job.id
    assert {name.rpartition("-")[0] for name in read} == {"lab-pod"}
