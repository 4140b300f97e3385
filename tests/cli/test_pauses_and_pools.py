from tests.cli.test_metrics import value
from tests.support.world import nodeset

POOLED = [{"kind": "on_demand", "pool": "big"}]


def test_pause_closes_one_nodeset_or_all_and_unpause_opens_them(admin, world):
    world.start_job("pod", 1)
    world.advance(5)
    assert admin.json("pause", "pod", "--reason", 'say "why"\n; $HOME')["paused"] == ["pod"]
    job = world.slurm.submit("pod", 5)
    world.start_job("v4")
    world.advance(30)
    assert (admin("reconcile").status, job.state, "$HOME" in job.comment) == (0, "PENDING", True)
    report = admin.json("status", "pod")
    assert ([row["state"] for row in report["slices"]], list(report["paused"])) == (
        ["paused"] * 2,
        ["pod"],
    )
    assert (value(admin, "paused", "pod"), value(admin, "paused", "v4")) == (1, 0)
    assert "unpause" in admin("explain", str(job.id)).out
    assert (
        admin.json("pause")["paused"] == admin.json("unpause")["unpaused"] == ["pod", "v4", "v4big"]
    )
    world.until(lambda: job.state == "COMPLETED", 30)


def test_a_pause_holds_though_slurm_is_down(admin, world):
    admin.slurm_down = True
    paused = admin("pause")
    assert (paused.status, "next reconcile pass" in paused.err) == (1, True)
    admin.slurm_down = False
    world.slurm.submit("pod", 5)
    world.advance(30)
    assert world.calls("CreateNode") == []


def test_bad_words_pause_nothing(admin, world):
    assert admin("pause", "pdo").status == admin("pause", "--reason", "x" * 201).status == 2
    assert world.paused() == {}


def test_status_explain_and_the_metrics_show_who_has_a_pools_chips(new_admin):
    nodesets = nodeset("small", "v6e-8", 3, capacity=POOLED), nodeset(capacity=POOLED)
    admin = new_admin(*nodesets, pools={"big": 20})
    running, waiting = admin.world.start_job("small"), admin.world.slurm.submit("pod", 5)
    admin("reconcile")
    (pool,) = admin.json("status")["pools"]
    assert pool["users"] == [{"user": "ada", "busy": 8, "idle": 0}]
    assert f"8 on lab-small-0 (job {running.id} of ada)" in admin("explain", str(waiting.id)).out
    chips = [value(admin, "pool_chips", "big", use) for use in ("busy", "idle", "free")]
    assert (chips, value(admin, "pool_unused_ratio", "big")) == ([8, 0, 12], 0.6)
