"""A nodeset's capacity ladder, from its rungs or from the flags that stand for one."""

from msgspec import Struct
from msgspec.structs import replace

from slurm_tpu.config import accelerators, apis, resources
from slurm_tpu.config.model import Accelerator, Api, Reservation, Rung, Tier
from slurm_tpu.config.scalars import duration_text
from slurm_tpu.config.shapes import Section

# The longest default wait for a named reservation, which is reached through the queue. Google has
# granted such a request after more than 10 minutes, but a full one must not hold a job for hours.
RESERVATION_WAIT = 900

_FLAGS = {"spot": Tier.SPOT, "preemptible": Tier.PREEMPTIBLE, "reserved": Tier.RESERVATION}
_ONLY_FOR = {
    "reservation": Tier.RESERVATION,
    "calendar": Tier.RESERVATION,
    "max_run_duration": Tier.FLEX_START,
}


class Home(Struct, frozen=True):
    """The nodeset's other settings that its ladder depends on."""

    project: str
    zone: str  # empty if it was invalid
    has_disks: bool
    has_subnetwork: bool
    resume_timeout: int
    accelerator: Accelerator = accelerators.unlisted("", hosts=1)
    api: Api = Api.TPU

    @property
    def zones(self) -> tuple[str, ...]:
        return (self.zone,) if self.zone else ()


def ladder(nodeset: Section, home: Home) -> tuple[Rung, ...]:
    rungs = _written_rungs(nodeset, home)
    wait = _reservation_wait(rungs, home.resume_timeout)
    return tuple(replace(rung, max_wait=wait) if _lacks_wait(rung) else rung for rung in rungs)


def _lacks_wait(rung: Rung) -> bool:
    return rung.queued and not rung.max_wait


def _reservation_wait(rungs: tuple[Rung, ...], resume_timeout: int) -> int:
    """The wait in each zone for a named reservation that sets neither `queued` nor `max_wait`.

    Together they get half of resume_timeout, so that later rungs have time. They get less, down to
    a tenth, where the ladder's other queues would run into the last quarter, which is for booting.
    """
    active = [rung for rung in rungs if rung.max_slices != 0]
    spare = resume_timeout * 3 // 4 - sum(rung.max_wait * len(rung.zones) for rung in active)
    total = min(resume_timeout // 2, max(resume_timeout // 10, spare))
    requests = sum(len(rung.zones) for rung in active if _lacks_wait(rung))
    return min(RESERVATION_WAIT, max(1, total // max(1, requests)))


def _written_rungs(nodeset: Section, home: Home) -> tuple[Rung, ...]:
    flags = [flag for flag in (*_FLAGS, "reservation") if nodeset.get(flag)]
    if nodeset.written("capacity"):
        for flag in flags:
            nodeset.refuse(flag, "cannot stand beside a capacity list", "make it an entry there")
        rungs: tuple[Section, ...] = nodeset.get("capacity", ())
        return tuple(_rung(rung, home) for rung in rungs if rung.get("kind"))
    kinds = [_FLAGS.get(flag, Tier.RESERVATION) for flag in flags] or [Tier.ON_DEMAND]
    if len(set(kinds)) > 1:
        fix = "keep one, or list them in order under capacity"
        nodeset.refuse(flags[-1], f"{' and '.join(flags)} cannot be set together", fix)
    if nodeset.get("reservation") and nodeset.get("reserved") is False:
        nodeset.refuse("reserved", "is false, but a reservation is named", "remove one")
    reservation = _reservation(nodeset, home.project, home.zones)
    queued = reservation is not None and home.api is Api.TPU
    rung = Rung(
        kind=kinds[0], zones=home.zones, reservation=reservation, queued=queued, api=home.api
    )
    _check_on_api(nodeset, rung, home)
    return (rung,)


def _rung(section: Section, home: Home) -> Rung:
    kind = Tier(section.get("kind"))
    for key, owner in _ONLY_FOR.items():
        if section.written(key) and kind is not owner:
            section.refuse(key, f"applies only to kind {owner.value}", "remove it or change kind")
    if kind is Tier.FLEX_START and not section.written("max_run_duration"):
        section.refuse("max_run_duration", "is required for flex_start", "set it, to 7d at most")
    zones = _zones(section, home)
    reservation = _reservation(section, home.project, zones)
    if kind is Tier.RESERVATION and section.get("calendar") and _names_none(section, reservation):
        section.refuse("calendar", "needs the reservation's name", "set reservation: NAME")
    api = apis.chosen(section, home.accelerator, home.api)
    max_wait = _max_wait(section, kind, api, home)
    rung = Rung(
        kind=kind,
        zones=zones,
        reservation=reservation,
        queued=max_wait > 0 or (reservation is not None and api is Api.TPU),
        max_wait=max_wait,
        api=api,
        **section.pick("max_slices", "max_run_duration", "calendar", "pool"),
    )
    _check_on_api(section, rung, home)
    return rung


def _check_on_api(section: Section, rung: Rung, home: Home) -> None:
    if home.accelerator.name:  # or the type was refused, and its API and hosts are unknown
        apis.check_rung(section, rung, home.accelerator.hosts)


def _reservation(section: Section, project: str, zones: tuple[str, ...]) -> Reservation | None:
    return section.resolve("reservation", resources.reservation, project, zones)


def _names_none(section: Section, reservation: Reservation | None) -> bool:
    """Whether the rung names no particular reservation. An invalid name still counts as one."""
    if reservation is None:
        return not section.written("reservation")
    return reservation.name == resources.ANY_RESERVATION


def _zones(section: Section, home: Home) -> tuple[str, ...]:
    zones: tuple[str, ...] = tuple(dict.fromkeys(section.get("zones") or home.zones))
    region = resources.region_of(home.zone)
    for zone in zones if home.zone else ():
        if home.has_disks and zone != home.zone:
            cause = f"{zone} cannot attach data_disks that are in {home.zone}"
            section.refuse("zones", cause, "remove the zone, or use network_storage")
        elif home.has_subnetwork and resources.region_of(zone) != region:
            cause = f"{zone} is outside {region}, the region of the subnetwork"
            section.refuse("zones", cause, "remove the zone, or give it a nodeset of its own")
    return zones


def _max_wait(section: Section, kind: Tier, api: Api, home: Home) -> int:
    """Seconds in the queue. 0 if the rung does not queue, or takes `_reservation_wait`."""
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
    default = max(1, home.resume_timeout // 2) if queued or kind is Tier.FLEX_START else 0
    if api is Api.COMPUTE and home.accelerator.hosts == 1:
        default = min(default, apis.LONGEST_LONE_WAIT)
    max_wait: int = section.get("max_wait", default)
    if section.written("max_wait") and max_wait >= home.resume_timeout:
        cause = (
            f"{duration_text(max_wait)} leaves no time to boot within the resume_timeout of "
            f"{duration_text(home.resume_timeout)}"
        )
        section.refuse("max_wait", cause, "shorten it, or raise timeouts.resume_timeout")
    return max_wait
