import pytest

from tests.support.world import World, make_config


@pytest.fixture
def new_world(tmp_path):
    """`new_world(nodeset(...), ..., **top_level_keys)`."""
    worlds = []

    def make(*nodesets, keeps_reasons=False, **top):
        state_dir = tmp_path / f"state-{len(worlds)}"
        worlds.append(World(state_dir, make_config(*nodesets, **top), keeps_reasons))
        return worlds[-1]

    yield make
    for world in worlds:
        world.close()


@pytest.fixture
def world(new_world):
    """Two slices of four hosts: lab-pod-[0-3] and lab-pod-[4-7]."""
    return new_world()
