"""An edit of the config destroys nothing that it cannot replace."""

import pytest

from tests.support.world import BROKEN_IMAGE, OTHER_ZONE, ZONE, make_config, nodeset

FLEET = nodeset("one", "v6e-8", 0, node_count_static=10)
NEW_IMAGE = {"docker_image": "registry.example/worker:2"}
EDITS = {
    "image": NEW_IMAGE,
    "label": {"labels": {"team": "vision"}},
    "zone": {"zone": OTHER_ZONE},
    "tier": {"spot": True},
    "project": {"project_id": "other-project"},
}
each_edit = pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)


def serving(world):
    return sum(host.open for host in world.slurm.hosts().values())


def up(new_world, *nodesets):
    world = new_world(*nodesets)
    world.reconciles = True
    world.until(lambda: serving(world) == len(world.slurm.nodes) and world.is_quiet())
    return world


def survivors(world, since):
    nodes = world.cloud.api.nodes.by_key.values()
    return sum(node.created_at < since and node.state != "DELETING" for node in nodes)


@pytest.mark.parametrize("lose_cache", [False, True])
def test_a_mistyped_image_costs_one_tpu_and_the_mended_one_replaces_all(new_world, lose_cache):
    world = up(new_world, FLEET)
    world.edit(make_config(FLEET | {"docker_image": BROKEN_IMAGE}))
    edited_at = world.clock()
    for _ in range(10):
        world.advance(100)
        if lose_cache:
            world.lose_cache()
    assert survivors(world, edited_at) == serving(world) == 9

    world.edit(make_config(FLEET | NEW_IMAGE))
    world.until(lambda: not survivors(world, edited_at) and serving(world) == 10)


@each_edit
def test_one_goes_first_and_then_a_fifth_at_a_time(new_world, edit):
    world = up(new_world, FLEET)
    world.edit(make_config(FLEET | edit))
    edited_at = world.clock()
    while survivors(world, edited_at) or serving(world) < 10:
        world.step()
        proven = any(e.event.value == "ready" and e.time > edited_at for e in world.events())
        assert serving(world) >= (8 if proven else 9)
        assert world.clock() < edited_at + 900


@each_edit
def test_where_no_replacement_can_be_had_only_the_first_goes(new_world, edit):
    world = up(new_world, FLEET)
    world.control.inject("stockout", "CreateNode", times=None)
    world.edit(make_config(FLEET | edit))
    world.advance(600)
    assert serving(world) == 9


@each_edit
def test_nothing_goes_while_nothing_can_be_created(new_world, edit):
    world = up(new_world, FLEET)
    world.edit(make_config(FLEET | edit, tpu=False))
    world.advance(200)
    notes = world.reconcile(uncapped=True).last.plan.notes
    assert (serving(world), world.calls("DeleteNode")) == (10, [])
    assert "tpu: true" in notes["lab-one-9"]


def test_no_cap_lifts_the_share_but_not_the_trial(new_world):
    world = up(new_world, FLEET)
    world.reconciles = False
    world.edit(make_config(FLEET | NEW_IMAGE))
    for _ in range(3):
        world.reconcile(uncapped=True)
        assert serving(world) == 9
        world.advance(4)
    world.until(lambda: world.reconcile(uncapped=True) and serving(world) == 1)


def test_an_idle_slice_goes_before_a_busy_one_and_no_job_is_hurt(new_world):
    world = up(new_world, FLEET | {"node_count_static": 3})
    jobs = [world.start_job("one", 300) for _ in range(2)]
    world.edit(make_config(FLEET | {"node_count_static": 3} | NEW_IMAGE))
    edited_at = world.clock()
    world.until(lambda: world.calls("DeleteNode"))
    assert world.tpus()["lab-one-2"] == "DELETING"
    world.until(lambda: not survivors(world, edited_at))
    assert [(job.state, job.restarts) for job in jobs] == [("COMPLETED", 0)] * 2


def test_dynamic_slices_serve_on_through_a_mistyped_image(new_world):
    world = new_world(nodeset(hosts=20))
    world.reconciles = True
    for _ in range(200):
        world.slurm.submit("pod", 20)
    world.until(lambda: serving(world) == 20 and world.is_quiet())
    world.edit(make_config(nodeset(hosts=20, docker_image=BROKEN_IMAGE)))
    edited_at = world.clock()
    world.advance(400)
    assert survivors(world, edited_at) == 4


def test_stopped_tpus_stay_until_a_new_one_has_come_up(new_world):
    three = nodeset("one", "v6e-8", 3)
    world = new_world(three)
    world.reconciles = True
    for _ in range(3):
        world.slurm.submit("one", 20)
    world.until(lambda: list(world.tpus().values()) == ["STOPPED"] * 3)
    world.edit(make_config(three | NEW_IMAGE))
    edited_at = world.clock()
    world.advance(200)
    assert survivors(world, edited_at) == 3
    world.start_job("one")
    assert world.until(lambda: not survivors(world, edited_at)) < 30


@pytest.mark.parametrize(
    "edited",
    [
        FLEET | {"nodeset_name": "on"},
        FLEET | {"node_count_static": 1},
        FLEET | {"node_type": "v5p-16"},
    ],
    ids=["name", "count", "size"],
)
def test_a_tpu_that_slurm_still_uses_is_kept_until_the_render(new_world, edited):
    world = up(new_world, FLEET)
    world.edit(make_config(edited))
    edited_at = world.clock()
    world.advance(300)
    assert (serving(world), world.calls("DeleteNode")) == (10, [])
    assert any("slurm-tpu install" in error for error in world.reconcile().errors)

    world.render()
    kept = int(edited["node_count_static"] == 1)
    world.until(lambda: survivors(world, edited_at) == kept, limit=2000)
    world.until(lambda: serving(world) == len(world.slurm.nodes))
    assert world.reconcile().errors == ()


def test_a_new_size_that_cannot_be_had_costs_the_tpus_of_one_new_slice(new_world):
    world = up(new_world, FLEET)
    world.control.set_capacity(ZONE, 0)
    world.edit(make_config(FLEET | {"node_type": "v5p-16"}))
    edited_at = world.clock()
    world.render()
    world.advance(600)
    assert survivors(world, edited_at) == 8

    world.edit(make_config(FLEET))
    world.render()
    world.until(lambda: serving(world) == 8)


def test_a_dynamic_tpu_that_has_left_the_config_goes_once_slurm_is_done_with_it(world):
    job = world.start_job(seconds=200)
    world.edit(make_config(nodeset("other")))
    world.reconciles = True
    world.until(lambda: not world.tpus())
    assert (job.state, job.restarts) == ("COMPLETED", 0)


def test_a_static_count_raised_with_no_render_creates_nothing_and_says_so(world):
    world.edit(make_config(nodeset(hosts=4, node_count_static=4)))
    world.reconciles = True
    world.advance(300)
    assert world.calls("CreateNode") == []
    (error,) = world.reconcile().errors
    assert "slurm-tpu install" in error
    world.render()
    world.until(lambda: serving(world) == 4)


def test_a_static_count_lowered_with_no_render_is_noted(new_world):
    world = up(new_world, FLEET)
    world.edit(make_config(FLEET | {"node_count_static": 9, "node_count_dynamic_max": 1}))
    assert list(world.reconcile().last.plan.notes) == ["lab-one-9"]
