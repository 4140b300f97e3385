"""Resolves a nodeset's capacity list, and refuses what the API of each entry cannot do."""

from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.config import accelerators, resources
from slurm_tpu.config.document import quoted
from slurm_tpu.config.model import Accelerator, Api, CapacityEntry, Nodeset, Reservation, Tier
from slurm_tpu.config.shapes import Section, duration_text

NAMES = {Api.TPU: "the Cloud TPU API", Api.COMPUTE: "Compute Engine"}
# The seconds for which Compute Engine lets a flex-start VM wait, if it is in no instance group.
LONGEST_LONE_WAIT = 7200
_MAX_GROUP_SIZE = 1000
# The longest default wait for a named reservation, which is reached through the queue. Google has
# granted such a request after more than 10 minutes, but a full one must not hold a job for hours.
_RESERVATION_WAIT = 900
_KIND_OF_FLAG = {"spot": Tier.SPOT, "preemptible": Tier.PREEMPTIBLE, "reserved": Tier.RESERVATION}
_ONLY_FOR = {
    "reservation": Tier.RESERVATION,
    "calendar": Tier.RESERVATION,
    "ends_at": Tier.RESERVATION,
    "max_run_duration": Tier.FLEX_START,
}


class Context(Struct, frozen=True):
    """The nodeset's other settings that its capacity list depends on."""

    project: str
    zone: str  # empty if it was invalid
    has_disks: bool
    has_subnetwork: bool
    resume_timeout: int
    accelerator: Accelerator
    api: Api

    @property
    def zones(self) -> tuple[str, ...]:
        return (self.zone,) if self.zone else ()


def capacity_list(nodeset: Section, context: Context) -> tuple[CapacityEntry, ...]:
    """Returns the nodeset's entries, or the one entry that flags such as `spot` stand for."""
    entries = _written_entries(nodeset, context)
    wait = _reservation_wait(entries, context.resume_timeout)
    return tuple(
        replace(entry, max_wait=wait) if _lacks_wait(entry) else entry for entry in entries
    )


def chosen_api(section: Section, accelerator: Accelerator, inherited: Api | None = None) -> Api:
    """Returns the API that the section names, or else the inherited one, or else the type's."""
    serving = accelerators.apis_serving(accelerator)
    api: Api = section.get("api", inherited or serving[0])
    if api in serving or not accelerator.name:  # a type with no name has been refused already
        return api
    cause = f"{NAMES[api]} does not serve {accelerator.name}, as far as this release knows"
    section.refuse("api", cause, f"remove it, or write api: {serving[0].value}")
    return serving[0]


def check_nodeset(section: Section, nodeset: Nodeset) -> None:
    """Refuses each key that would have no effect on the APIs that the capacity list uses."""
    if not nodeset.capacity or not nodeset.accelerator.name:
        return
    if Api.COMPUTE in nodeset.apis:
        _check_on_compute(section, nodeset)
        return
    if section.written("api") and not section.get("api"):
        return  # it was refused, and may have meant compute
    for key in filter(section.written, ("boot_image", "boot_disk_gb")):
        section.refuse(key, "applies only on Compute Engine", "remove it, or set api: compute")


def _check_entry(section: Section, entry: CapacityEntry, accelerator: Accelerator) -> None:
    """Refuses what the entry's API cannot do. For a flag's entry, `section` is the nodeset's."""
    if not accelerator.name:
        return  # the type was refused, so its API and hosts are unknown
    if entry.api is Api.COMPUTE:
        _check_tier_on_compute(section, entry)
        if accelerator.hosts == 1:
            _check_single_vm(section, entry)
    elif entry.reservation and entry.reservation.block:
        cause = "the Cloud TPU API cannot target a block or sub-block of a reservation"
        fix = f"name the whole reservation, {quoted(entry.reservation.name)}, or set api: compute"
        section.refuse("reservation", cause, fix)


def _check_tier_on_compute(section: Section, entry: CapacityEntry) -> None:
    def key(flag: str) -> str:
        return "kind" if section.written("kind") else flag

    if entry.kind is Tier.PREEMPTIBLE:
        section.refuse(key("preemptible"), "Compute Engine has no preemptible TPUs", "use spot")
    named = entry.reservation and entry.reservation.name != resources.ANY_RESERVATION
    invalid = section.written("reservation") and entry.reservation is None
    if entry.kind is Tier.RESERVATION and not (named or invalid):
        cause = "Compute Engine cannot pick a reservation for you"
        flag = "reservation" if section.written("reservation") else "reserved"
        section.refuse(key(flag), cause, "set reservation: NAME")


def _check_single_vm(section: Section, entry: CapacityEntry) -> None:
    if entry.queued and entry.kind is not Tier.FLEX_START:
        cause = "on Compute Engine, a single host can wait for capacity only as flex_start"
        section.refuse("queued", cause, "remove it")
    elif section.written("max_wait") and entry.max_wait > LONGEST_LONE_WAIT:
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


def _lacks_wait(entry: CapacityEntry) -> bool:
    return entry.queued and not entry.max_wait


def _reservation_wait(entries: tuple[CapacityEntry, ...], resume_timeout: int) -> int:
    """Returns the wait in each zone for a named reservation with no `queued` or `max_wait`.

    All such waits together get half of resume_timeout, so that later entries have time. They get
    less, down to a tenth, if the other entries' waits would then reach into the last quarter of
    resume_timeout, which is kept for booting.
    """
    active = [entry for entry in entries if entry.max_slices != 0]
    spare = resume_timeout * 3 // 4 - sum(entry.max_wait * len(entry.zones) for entry in active)
    total = min(resume_timeout // 2, max(resume_timeout // 10, spare))
    requests = sum(len(entry.zones) for entry in active if _lacks_wait(entry))
    return min(_RESERVATION_WAIT, max(1, total // max(1, requests)))


def _written_entries(nodeset: Section, context: Context) -> tuple[CapacityEntry, ...]:
    flags = [flag for flag in (*_KIND_OF_FLAG, "reservation") if nodeset.get(flag)]
    if nodeset.written("capacity"):
        for flag in flags:
            nodeset.refuse(flag, "cannot stand beside a capacity list", "make it an entry there")
        entries: tuple[Section, ...] = nodeset.get("capacity", ())
        return tuple(_entry(entry, context) for entry in entries if entry.get("kind"))
    kinds = [_KIND_OF_FLAG.get(flag, Tier.RESERVATION) for flag in flags] or [Tier.ON_DEMAND]
    if len(set(kinds)) > 1:
        fix = "keep one, or list them in order under capacity"
        nodeset.refuse(flags[-1], f"{' and '.join(flags)} cannot be set together", fix)
    if nodeset.get("reservation") and nodeset.get("reserved") is False:
        nodeset.refuse("reserved", "is false, but a reservation is named", "remove one")
    reservation = nodeset.resolve(
        "reservation", resources.reservation, context.project, context.zones
    )
    queued = reservation is not None and context.api is Api.TPU
    entry = CapacityEntry(
        kind=kinds[0], zones=context.zones, reservation=reservation, queued=queued, api=context.api
    )
    _check_entry(nodeset, entry, context.accelerator)
    return (entry,)


def _entry(section: Section, context: Context) -> CapacityEntry:
    kind: Tier = section.get("kind")
    for key, owner in _ONLY_FOR.items():
        if section.written(key) and kind is not owner:
            section.refuse(key, f"applies only to kind {owner.value}", "remove it or change kind")
    if kind is Tier.FLEX_START and not section.written("max_run_duration"):
        section.refuse("max_run_duration", "is required for flex_start", "set it, to 7d at most")
    zones = _zones(section, context)
    reservation = section.resolve("reservation", resources.reservation, context.project, zones)
    if (
        kind is Tier.RESERVATION
        and section.get("calendar")
        and _names_no_reservation(section, reservation)
    ):
        section.refuse("calendar", "needs the reservation's name", "set reservation: NAME")
    api = chosen_api(section, context.accelerator, context.api)
    max_wait = _max_wait(section, kind, api, context)
    entry = section.build(
        CapacityEntry,
        zones=zones,
        reservation=reservation,
        queued=max_wait > 0 or (reservation is not None and api is Api.TPU),
        max_wait=max_wait,
        api=api,
    )
    _check_entry(section, entry, context.accelerator)
    return entry


def _names_no_reservation(section: Section, reservation: Reservation | None) -> bool:
    """Returns whether the entry names no particular reservation. An invalid name counts as one."""
    if reservation is None:
        return not section.written("reservation")
    return reservation.name == resources.ANY_RESERVATION


def _zones(section: Section, context: Context) -> tuple[str, ...]:
    zones: tuple[str, ...] = tuple(dict.fromkeys(section.get("zones") or context.zones))
    region = resources.region_of(context.zone)
    for zone in zones if context.zone else ():
        if context.has_disks and zone != context.zone:
            cause = f"{zone} cannot attach data_disks that are in {context.zone}"
            section.refuse("zones", cause, "remove the zone, or use network_storage")
        elif context.has_subnetwork and resources.region_of(zone) != region:
            cause = f"{zone} is outside {region}, the region of the subnetwork"
            section.refuse("zones", cause, "remove the zone, or give it a nodeset of its own")
    return zones


def _max_wait(section: Section, kind: Tier, api: Api, context: Context) -> int:
    """Returns the seconds in the queue. 0 means no queue, or that `_reservation_wait` applies."""
    queued = section.get("queued")
    must_queue = kind is Tier.FLEX_START or (section.written("reservation") and api is Api.TPU)
    if queued and kind is Tier.PREEMPTIBLE:
        section.refuse("queued", "the API cannot queue for preemptible TPUs", "use kind: spot")
    if queued is False and must_queue:
        cause = "the API serves flex_start and named reservations only through its queue"
        section.refuse("queued", cause, "remove it")
    if not (queued or must_queue):
        if section.written("max_wait"):
            section.refuse("max_wait", "has no effect unless the entry queues", "add queued: true")
        return 0
    default = max(1, context.resume_timeout // 2) if queued or kind is Tier.FLEX_START else 0
    if api is Api.COMPUTE and context.accelerator.hosts == 1:
        default = min(default, LONGEST_LONE_WAIT)
    max_wait: int = section.get("max_wait", default)
    if section.written("max_wait") and max_wait >= context.resume_timeout:
        cause = (
            f"{duration_text(max_wait)} leaves no time to boot within the resume_timeout of "
            f"{duration_text(context.resume_timeout)}"
        )
        section.refuse("max_wait", cause, "shorten it, or raise timeouts.resume_timeout")
    return max_wait
