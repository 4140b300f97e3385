"""Which API a nodeset or a rung asks, and what each API cannot do."""

from slurm_tpu.config import accelerators, resources
from slurm_tpu.config.model import Accelerator, Api, Nodeset, Rung, Tier
from slurm_tpu.config.problems import quoted
from slurm_tpu.config.shapes import Section

NAMES = {Api.TPU: "the Cloud TPU API", Api.COMPUTE: "Compute Engine"}
# How long Compute Engine lets a flex-start VM that is in no group wait.
LONGEST_LONE_WAIT = 7200

_MAX_GROUP_SIZE = 1000
_MAX_GROUP_NAME = 58  # its VMs' names are five characters longer


def chosen(section: Section, accelerator: Accelerator, inherited: Api | None = None) -> Api:
    """The API that a nodeset or a rung names, or else inherits, or else its type's own."""
    serving = accelerators.apis_serving(accelerator)
    api = Api(section.get("api", inherited or serving[0]))
    if api in serving:
        return api
    if accelerator.name:  # or the type has been refused already
        cause = f"{NAMES[api]} does not serve {accelerator.name}, as far as this release knows"
        section.refuse("api", cause, f"remove it, or write api: {serving[0].value}")
    return serving[0] if accelerator.name else api


def check_rung(section: Section, rung: Rung, hosts: int) -> None:
    """Refuses what the rung's API cannot do. `section` may be a nodeset's, with a rung's flags."""
    if rung.api is Api.COMPUTE:
        _check_tier_on_compute(section, rung)
        if hosts == 1:
            _check_lone_vm(section, rung)
    elif rung.reservation and rung.reservation.block:
        cause = "the Cloud TPU API cannot target a block or sub-block of a reservation"
        fix = f"name the whole reservation, {quoted(rung.reservation.name)}, or set api: compute"
        section.refuse("reservation", cause, fix)


def check_nodeset(section: Section, nodeset: Nodeset) -> None:
    """Refuses each key that would have no effect on the APIs that its ladder asks."""
    if not nodeset.capacity or not nodeset.accelerator.name:
        return
    if Api.COMPUTE in nodeset.apis:
        _check_on_compute(section, nodeset)
        return
    if section.written("api") and not section.get("api"):
        return  # it was refused, and may have meant compute
    for key in filter(section.written, ("boot_image", "boot_disk_gb")):
        section.refuse(key, "applies only on Compute Engine", "remove it, or set api: compute")


def longest_name(nodeset: Nodeset, otherwise: int) -> int:
    """How many characters the name of one of its slices may have."""
    grouped = Api.COMPUTE in nodeset.apis and nodeset.accelerator.hosts > 1
    return _MAX_GROUP_NAME if grouped else otherwise


def _check_tier_on_compute(section: Section, rung: Rung) -> None:
    def key(flag: str) -> str:
        return "kind" if section.written("kind") else flag

    if rung.kind is Tier.PREEMPTIBLE:
        section.refuse(key("preemptible"), "Compute Engine has no preemptible TPUs", "use spot")
    named = rung.reservation and rung.reservation.name != resources.ANY_RESERVATION
    invalid = section.written("reservation") and rung.reservation is None
    if rung.kind is Tier.RESERVATION and not (named or invalid):
        cause = "Compute Engine cannot pick a reservation for you"
        flag = "reservation" if section.written("reservation") else "reserved"
        section.refuse(key(flag), cause, "set reservation: NAME")


def _check_lone_vm(section: Section, rung: Rung) -> None:
    if rung.queued and rung.kind is not Tier.FLEX_START:
        cause = "on Compute Engine, a single host can wait for capacity only as flex_start"
        section.refuse("queued", cause, "remove it")
    elif section.written("max_wait") and rung.max_wait > LONGEST_LONE_WAIT:
        section.refuse("max_wait", "on Compute Engine, a single host can wait 2h", "shorten it")


def _check_on_compute(section: Section, nodeset: Nodeset) -> None:
    accelerator = nodeset.accelerator
    if section.written("tf_version"):
        cause = "Compute Engine has no TensorFlow runtime"
        section.refuse("tf_version", cause, "remove it, and put TensorFlow in docker_image")
    if section.written("runtime_version") and Api.TPU not in nodeset.apis:
        cause = "applies only on the Cloud TPU API"
        section.refuse("runtime_version", cause, "remove it; boot_image takes its place")
    if not accelerator.topology:
        cause = f"Compute Engine needs the topology of a {accelerator.name}"
        section.refuse("node_type", cause, "give it in accelerator_config")
    if accelerator.hosts > _MAX_GROUP_SIZE:
        cause = f"it has {accelerator.hosts} hosts, and an instance group holds {_MAX_GROUP_SIZE}"
        section.refuse("node_type", cause, "use a smaller slice")
    owners = {disk.source.split("/")[1] for disk in nodeset.data_disks}
    if accelerator.hosts > 1 and owners - {nodeset.project_id}:
        cause = "an instance group names its disks without their project"
        section.refuse("data_disks", cause, f"use disks in {nodeset.project_id}")
