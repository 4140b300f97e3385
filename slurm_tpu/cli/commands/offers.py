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

from slurm_tpu.cli import output
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute.api import accelerator_types
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.config import capacity
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.config.model import Api, Config
from slurm_tpu.config.prices import PRICES_DATE
from slurm_tpu.core.model.cloud import Location
from slurm_tpu.reports.offers import TIERS, Offer, locations_to_ask, of_types, offers_in
from slurm_tpu.words import printable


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
        offers, complete = _offers(config, locations_to_ask(config, args.zone, args.api))
    else:
        offers, complete = [], True
        output.warn(f"TPUs are off, so none are listed; set `tpu: true` in {path} to turn them on")
    if args.type:
        chosen, absent = of_types(offers, ",".join(args.type).split(","), config)
        for name in absent if offers else ():
            output.warn(f"none of the zones listed offers {name}")
        offers = chosen
    if args.json:
        output.print_json(offers)
    elif offers:
        headers = ("ZONE", "TYPE", "HOSTS", "CHIPS", *(tier.value.upper() for tier in TIERS), "API")
        output.print_table(headers, [_row(offer) for offer in offers])
        output.warn(f"US dollars a slice-hour: list prices of {PRICES_DATE}, or those in `prices`")
    return 0 if complete else 1


def _offers(config: Config, locations: list[Location]) -> tuple[list[Offer], bool]:
    """Returns the offers in those locations, and whether every location could be listed."""
    tpu_api, compute = connect(config.endpoints), connect_compute(config.endpoints)
    offers, complete = [], True
    for location in locations:
        project, zone, api = location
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
        offers += offers_in(config, location, types)
    return offers, complete


def _row(offer: Offer) -> list[str]:
    sizes = (str(size or "unknown") for size in (offer.hosts, offer.chips))
    prices = ("unknown" if usd is None else f"{usd:.2f}" for usd in offer.usd_per_hour.values())
    return [offer.zone, offer.accelerator_type, *sizes, *prices, offer.api.value]
