"""When the reconciler has hosts register, so that Slurm finds a batch job that it never sent."""

import pytest

from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from tests.support.world import World


class Scene:
    """A batch job runs, and the model notes when each host is made to register."""

    def __init__(self, world, monkeypatch):
        self.world, self.asked = world, []
        self.job = world.start_job()
        self.service = world.start_service()
        do = world.slurm.do

        def noting(action):
            if isinstance(action, ChangeNodes) and action.change is NodeChange.UNDRAIN:
                self.asked += [(host, world.clock()) for host in action.hosts]
            return do(action)

        monkeypatch.setattr(world.slurm, "do", noting)

    def pass_for(self, seconds):
        """Returns each host that was asked, with how many seconds in."""
        began, self.asked = self.world.clock(), []
        for _ in range(seconds // 15):
            self.world.advance(15)
            assert self.service.passes[-1].errors == ()
        return [(host, at - began) for host, at in self.asked]


@pytest.fixture
def scene(tmp_path, monkeypatch):
    world = World(tmp_path)
    yield Scene(world, monkeypatch)
    world.close()


@pytest.mark.parametrize("age", [0, 86400], ids=["restart", "takeover"])
def test_the_batch_host_is_asked_once_after_slurms_grace_and_within_a_minute(scene, age):
    assert scene.pass_for(90) == []
    scene.world.slurm.started_at = scene.world.clock() - age
    ((host, after),) = scene.pass_for(300)
    assert host == scene.job.hosts[0]
    assert 21 <= after < 60


def test_a_reconciler_that_starts_after_slurmctld_asks_too(scene):
    scene.world.kill_all()
    scene.world.slurm.started_at = scene.world.clock()
    scene.world.advance(100)
    scene.service = scene.world.start_service()
    assert len(scene.pass_for(15)) == 1


def test_a_drained_host_stays_drained(scene):
    scene.world.scontrol("drain", scene.job.hosts[0], reason="an admin's")
    scene.world.slurm.started_at = scene.world.clock()
    assert scene.pass_for(90) == []
