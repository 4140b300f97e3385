"""The TPU types on offer, with their prices: which zones to ask, and which types to show."""

from collections.abc import Iterable

from msgspec import Struct

from slurm_tpu.config import accelerators, resources
from slurm_tpu.config.document import Invalid, quoted
from slurm_tpu.config.model import Api, Config, Tier
from slurm_tpu.config.prices import PRICES_DATE, hourly_price
from slurm_tpu.core.model import inventory
from slurm_tpu.core.model.cloud import Location
from slurm_tpu.errors import UsageError

TIERS = (Tier.ON_DEMAND, Tier.SPOT, Tier.FLEX_START)


class Offer(Struct, frozen=True):
    zone: str
    accelerator_type: str
    hosts: int | None
    chips: int | None
    usd_per_hour: dict[Tier, float | None]
    prices_date: str = PRICES_DATE
    api: Api = Api.TPU


def locations_to_ask(
    config: Config, zones: list[str] | None, named: list[str] | None
) -> list[Location]:
    """Returns each zone to list, with a project that can ask about it, once for each API."""
    used = [location for each in config.nodesets for location in inventory.locations_of(each)]
    projects = {location.zone: location.project for location in used}
    try:
        wanted = [resources.ZONE.parse(zone) for zone in zones or projects]
    except Invalid as error:
        raise UsageError(f"--zone: {error.cause}; {error.fix}") from None
    if not wanted or not config.projects:
        raise UsageError("the config has no nodeset; set project_id and pass --zone")
    found = []
    for zone in dict.fromkeys(wanted):
        project = projects.get(zone, config.projects[0])
        asked = named or [api.value for api in Api if project in config.projects_on(api)]
        found += [Location(project, zone, api) for api in Api if api.value in asked]
    return found


def offers_in(config: Config, location: Location, types: Iterable[str]) -> list[Offer]:
    """Returns an offer for each of the types that Google lists there, the newest first."""
    return [
        _offer(config, location.zone, name, location.api)
        for name in sorted(types, key=_newest_first)
    ]


def of_types(
    offers: list[Offer], texts: list[str], config: Config
) -> tuple[list[Offer], list[str]]:
    """Returns the offers of these types or generations, and the names that have no offer.

    Raises UsageError for a name that neither we nor Google know.
    """
    wanted = dict.fromkeys(map(accelerators.type_name, texts))
    offered = {name for offer in offers for name in _type_names(offer.accelerator_type)}
    configured = {name for each in config.nodesets for name in _type_names(each.accelerator.name)}
    absent = [name for name in wanted if name not in offered]
    for name in absent:
        if not (name in accelerators.GENERATIONS or name in configured or accelerators.find(name)):
            raise UsageError(f"--type: {quoted(name)} is not a known TPU type; {_choices(name)}")
    return [each for each in offers if wanted.keys() & _type_names(each.accelerator_type)], absent


def _offer(config: Config, zone: str, name: str, api: Api) -> Offer:
    configured = {each.accelerator.name: each.accelerator for each in config.nodesets}
    found = accelerators.find(name) or configured.get(name)
    if found is None:
        return Offer(zone, name, None, None, dict.fromkeys(TIERS), api=api)
    prices = {tier: hourly_price(config, name, tier.value, zone, found.chips) for tier in TIERS}
    return Offer(zone, name, found.hosts, found.chips, prices, api=api)


def _newest_first(name: str) -> tuple[int, str, int, str]:
    """Returns a key that sorts by generation, then size. An unknown generation is the newest."""
    generation, _, size = name.partition("-")
    known = list(accelerators.GENERATIONS)
    age = len(known) - known.index(generation) if generation in known else 0
    return age, generation, len(size), size


def _type_names(accelerator_type: str) -> set[str]:
    return {accelerator_type, accelerator_type.partition("-")[0]}


def _choices(name: str) -> str:
    generation = name.partition("-")[0]
    if generation in accelerators.GENERATIONS:
        return f"--type {generation} lists its sizes"
    known = ", ".join(reversed(accelerators.GENERATIONS))
    return f"write a generation ({known}) or a type such as v6e-16"
