"""List the TPU types that Google offers in the configured zones, with list prices an hour.

A type on offer may still be out of stock, or beyond the project's quota.

examples:
  slurm-tpu offers
  slurm-tpu offers --zone europe-west4-a --json
  slurm-tpu offers --zone us-central1-c --api compute
"""

import argparse

from msgspec import Struct

from slurm_tpu.cli import output
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute import catalog
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.config import accelerators, apis, names
from slurm_tpu.config.load import load_config
from slurm_tpu.config.locate import find_config
from slurm_tpu.config.model import Api, Config, Tier
from slurm_tpu.config.prices import PRICES_DATE, hourly_price
from slurm_tpu.config.problems import Invalid
from slurm_tpu.core.values import locations
from slurm_tpu.core.values.cloud import Location
from slurm_tpu.core.values.text import printable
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


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--zone", action="append", help="list this zone instead; may be repeated")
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
    if args.json:
        output.print_json(offers)
    elif offers:
        headers = ("ZONE", "TYPE", "HOSTS", "CHIPS", *(tier.value.upper() for tier in TIERS), "API")
        output.print_table(headers, [_row(offer) for offer in offers])
        output.warn(f"US dollars a slice-hour: list prices of {PRICES_DATE}, or those in `prices`")
    return 0 if complete else 1


def _locations(config: Config, zones: list[str] | None, named: list[str] | None) -> list[Location]:
    """The zones to list, each with a project that can ask, and each API to ask."""
    used = [location for each in config.nodesets for location in locations.on_ladder(each)]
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
                    types = catalog.accelerator_types(compute, project, zone)
        except CloudError as error:
            output.warn(f"cannot list {zone} on {apis.NAMES[api]}: {printable(str(error))}")
            complete = False
            continue
        offers += [_offer(config, zone, name, api) for name in sorted(types, key=_by_size)]
    return offers, complete


def _offer(config: Config, zone: str, name: str, api: Api) -> Offer:
    configured = {each.accelerator.name: each.accelerator for each in config.nodesets}
    found = accelerators.find(name) or configured.get(name)
    if found is None:
        return Offer(zone, name, None, None, dict.fromkeys(TIERS), api=api)
    prices = {tier: hourly_price(config, name, tier, found.chips) for tier in TIERS}
    return Offer(zone, name, found.hosts, found.chips, prices, api=api)


def _by_size(name: str) -> tuple[str, int, str]:
    generation, _, size = name.partition("-")
    return generation, len(size), size


def _row(offer: Offer) -> list[str]:
    sizes = (str(size or "unknown") for size in (offer.hosts, offer.chips))
    prices = ("unknown" if usd is None else f"{usd:.2f}" for usd in offer.usd_per_hour.values())
    return [offer.zone, offer.accelerator_type, *sizes, *prices, offer.api.value]
