import pytest

from slurm_tpu.core import labels
from tests.support.world import OTHER_ZONE, SITE, make_config, nodeset


def spec(**changes):
    config = make_config(nodeset() | changes)
    return labels.spec_hash(config, config.nodesets[0])


def test_labels_stay_as_released():
    """If one changed, an upgrade would disown or replace every running TPU."""
    rung = {"kind": "reservation", "reservation": "projects/owner-project/reservations/big"}
    config = make_config(nodeset(capacity=[rung]))
    (pod,) = config.nodesets
    assert labels.for_tpu(config, pod, pod.capacity[0], SITE) == {
        "slurm_tpu_cluster": "lab",
        "slurm_tpu_nodeset": "pod",
        "slurm_tpu_owner": "28a8294df5e8762e",
        "slurm_tpu_hosts": "4",
        "slurm_tpu_rung": "reservation-3d75cc58",
        "slurm_tpu_spec": "d5a2e65b0e19cf05",
        "slurm_tpu_site": "9896e8abd02a8738",
    }


@pytest.mark.parametrize(
    "change",
    [
        {"node_count_dynamic_max": 40},
        {"capacity": [{"kind": "spot", "zones": [OTHER_ZONE]}]},
        {"timeouts": {"suspend_time": 5}},
        {"partition_conf": {"MaxTime": "10"}},
        {"node_type": None, "accelerator_config": {"version": "V6E", "topology": "4x4"}},
    ],
)
def test_what_leaves_the_tpu_as_it_is_leaves_its_spec(change):
    assert spec(**change) == spec()


@pytest.mark.parametrize(
    "change",
    [
        {"docker_image": "registry.example/worker:2"},
        {"runtime_version": "tpu-ubuntu2204-base"},
        {"node_type": "v6e-32"},
        {"tags": ["slurm"]},
        {"metadata": {"a": "b"}},
        {"container": {"env": {"A": "b"}}},
        {"enable_public_ip": True},
    ],
)
def test_what_makes_another_tpu_changes_its_spec(change):
    assert spec(**change) != spec()
