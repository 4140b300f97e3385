"""Orders for tests of the cloud side."""

from slurm_tpu.config.model import Accelerator, Nodeset, Rung, Tier
from slurm_tpu.core.values.cloud import Order, Ref

PROJECT = "my-project"
ZONE = "us-east5-b"
LABELS = {"slurm_tpu_cluster": "lab"}


def ref(name="lab-pod-0", zone=ZONE):
    return Ref(PROJECT, zone, name)


def order(name="lab-pod-0", chips=16, kind=Tier.ON_DEMAND, zone=ZONE, by_topology=False, **rung):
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
    only = Rung(kind=kind, zones=(zone,), **rung)
    nodeset = Nodeset(
        name="pod",
        project_id=PROJECT,
        zone=zone,
        accelerator=accelerator,
        runtime_version="v2-alpha-tpuv6e",
        docker_image="worker:1",
        capacity=(only,),
    )
    return Order(ref(name, zone), nodeset, only, LABELS, {"startup-script": "true"})
