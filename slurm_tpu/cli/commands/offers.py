"""List the TPU types that Google offers in the configured zones, with list prices an hour.

In each zone, the newest generation comes first. A type on offer may still be out of stock, or
beyond the project's quota.

examples:
  slurm-tpu offers
  slurm-tpu offers --type v6e --type v5p-8
  slurm-tpu offers --zone europe-west4-a --json
  slurm-tpu offers --zone us-central1-c --api compute
"""

import argparse

from msgspec import Struct

from slurm_tpu.cli import output
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute.api import accelerator_types
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.config import accelerators, capacity, names
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.config.model import Api, Config, Tier
from slurm_tpu.config.prices import PRICES_DATE, hourly_price
from slurm_tpu.config.problems import Invalid, quoted
from slurm_tpu.core.model import inventory
from slurm_tpu.core.model.cloud import Location
from slurm_tpu.errors import UsageError
from slurm_tpu.words import printable

TIERS = (Tier.ON_DEMAND, Tier.SPOT, Tier.FLEX_START)


class Offer(Struct, frozen=True):
    zone: str
    accelerator_type: str
    hosts: int | None
    chips: int | None
    usd_per_hour: dict[Tier, float | None]
    prices_date: str = PRICES_DATE
    api: Api = Api.TPU


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--zone", action="append", help="list this zone instead; may be repeated")
    parser.add_argument(
        "--type",
        action="append",
        default=[],
        help="list only this generation (v6e) or type (v6e-16); may be repeated",
    )
    parser.add_argument(
        "--api",
        action="append",
        choices=[api.value for api in Api],
        help="ask this API, instead of those that the config uses; may be repeated",
    )
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    path = find_config(args.config)
    config = load_config(path)
    if config.tpu:
        offers, complete = _offers(config, _locations(config, args.zone, args.api))
    else:
        offers, complete = [], True
        output.warn(f"TPUs are off, so none are listed; set `tpu: true` in {path} to turn them on")
    if args.type:
        offers = _of_types(offers, ",".join(args.type).split(","), config)
    if args.json:
        output.print_json(offers)
    elif offers:
        headers = ("ZONE", "TYPE", "HOSTS", "CHIPS", *(tier.value.upper() for tier in TIERS), "API")
        output.print_table(headers, [_row(offer) for offer in offers])
        output.warn(f"US dollars a slice-hour: list prices of {PRICES_DATE}, or those in `prices`")
    return 0 if complete else 1


def _locations(config: Config, zones: list[str] | None, named: list[str] | None) -> list[Location]:
    """The zones to list, each with a project that can ask, and each API to ask."""
    used = [location for each in config.nodesets for location in inventory.locations_of(each)]
    projects = {location.zone: location.project for location in used}
    try:
        wanted = [names.ZONE.parse(zone) for zone in zones or projects]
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


def _offers(config: Config, places: list[Location]) -> tuple[list[Offer], bool]:
    tpu_api, compute = connect(config.endpoints), connect_compute(config.endpoints)
    offers, complete = [], True
    for project, zone, api in places:
        try:
            with output.progress(f"asking {zone}"):
                if api is Api.TPU:
                    types = tpu_api.accelerator_types(project, zone)
                else:
                    types = accelerator_types(compute, project, zone)
        except CloudError as error:
            output.warn(f"cannot list {zone} on {capacity.NAMES[api]}: {printable(str(error))}")
            complete = False
            continue
        offers += [_offer(config, zone, name, api) for name in sorted(types, key=_newest_first)]
    return offers, complete


def _offer(config: Config, zone: str, name: str, api: Api) -> Offer:
    configured = {each.accelerator.name: each.accelerator for each in config.nodesets}
    found = accelerators.find(name) or configured.get(name)
    if found is None:
        return Offer(zone, name, None, None, dict.fromkeys(TIERS), api=api)
    prices = {tier: hourly_price(config, name, tier.value, zone, found.chips) for tier in TIERS}
    return Offer(zone, name, found.hosts, found.chips, prices, api=api)


def _newest_first(name: str) -> tuple[int, str, int, str]:
    """Sorts by generation, then by size. One that we do not know is newer than any that we do."""
    generation, _, size = name.partition("-")
    known = list(accelerators.GENERATIONS)
    age = len(known) - known.index(generation) if generation in known else 0
    return age, generation, len(size), size


def _of_types(offers: list[Offer], texts: list[str], config: Config) -> list[Offer]:
    """The offers of these types. A name that we do not know is a mistake, unless Google has it."""
    wanted = dict.fromkeys(map(accelerators.type_name, texts))
    offered = {name for offer in offers for name in _type_names(offer.accelerator_type)}
    configured = {name for each in config.nodesets for name in _type_names(each.accelerator.name)}
    for name in (name for name in wanted if name not in offered):
        if not (name in accelerators.GENERATIONS or name in configured or accelerators.find(name)):
            raise UsageError(f"--type: {quoted(name)} is not a known TPU type; {_choices(name)}")
        if offers:
            output.warn(f"none of the zones listed offers {name}")
    return [offer for offer in offers if wanted.keys() & _type_names(offer.accelerator_type)]


def _type_names(accelerator_type: str) -> set[str]:
    return {accelerator_type, accelerator_type.partition("-")[0]}


def _choices(name: str) -> str:
    generation = name.partition("-")[0]
    if generation in accelerators.GENERATIONS:
        return f"--type {generation} lists its sizes"
    known = ", ".join(reversed(accelerators.GENERATIONS))
    return f"write a generation ({known}) or a type such as v6e-16"


def _row(offer: Offer) -> list[str]:
    sizes = (str(size or "unknown") for size in (offer.hosts, offer.chips))
    prices = ("unknown" if usd is None else f"{usd:.2f}" for usd in offer.usd_per_hour.values())
    return [offer.zone, offer.accelerator_type, *sizes, *prices, offer.api.value]
