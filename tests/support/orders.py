"""Orders for tests of the cloud side."""

from slurm_tpu.config.model import Accelerator, CapacityEntry, Nodeset, Tier
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import Order, Ref
from slurm_tpu.core.model.slices import all_slices
from tests.support.world import SITE, make_config, nodeset

PROJECT = "my-project"
ZONE = "us-east5-b"
LABELS = {"slurm_tpu_cluster": "lab"}


def ref(name="lab-pod-0", zone=ZONE):
    return Ref(PROJECT, zone, name)


def order(name="lab-pod-0", chips=16, kind=Tier.ON_DEMAND, zone=ZONE, by_topology=False, **entry):
    accelerator = Accelerator(
        name=f"v6e-{chips}",
        generation="v6e",
        topology={4: "2x2", 16: "4x4"}[chips],
        hosts=chips // 4,
        chips_per_host=4,
        cpus=180,
        memory_mb=700_000,
        by_topology=by_topology,
    )
    only = CapacityEntry(kind=kind, zones=(zone,), **entry)
    pod = Nodeset(
        name="pod",
        project_id=PROJECT,
        zone=zone,
        accelerator=accelerator,
        runtime_version="v2-alpha-tpuv6e",
        docker_image="worker:1",
        capacity=(only,),
    )
    return Order(ref(name, zone), pod, only, LABELS, {"startup-script": "true"})


def configured_order(index=0, **keys):
    """The order for a slice of a nodeset, on its first entry, as the engine would make it."""
    config = make_config(nodeset(**keys))
    slice_ = list(all_slices(config).values())[index]
    pod, entry = slice_.nodeset, slice_.nodeset.capacity[0]
    place = Ref(pod.project_id, entry.zones[0], slice_.name, entry.api)
    ours = labels.for_tpu(config, pod, entry, SITE)
    metadata = pod.metadata | {"startup-script": "true", "enable-guest-attributes": "TRUE"}
    return Order(place, pod, entry, ours, metadata, entry.max_wait)
