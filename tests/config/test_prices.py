import pytest

from slurm_tpu.config.document import ConfigError
from slurm_tpu.config.prices import chip_price
from tests.config.builders import config_with

PRICES = {
    "V5E": {"spot": 0.25},
    "v6e": {"reservation": 0, "spot": {"us-east5": 1.4, "Europe-West4": 1.78}},
}


@pytest.mark.parametrize(
    ("accelerator", "tier", "zone", "price"),
    [
        ("v6e-16", "on_demand", "us-east5-b", 2.7),
        ("v6e-16", "on_demand", "europe-west4-a", 2.97),
        ("v6e-16", "on_demand", "australia-southeast1-a", None),
        ("v6e-16", "flex_start", "europe-west4-a", None),
        ("v3-32", "on_demand", "us-central1-a", None),
        ("v3-32", "on_demand", "europe-west4-a", 2),
        ("v3-8", "on_demand", "europe-west4-a", 2.2),
        ("v5p-8", "spot", "us-east5-a", None),
        ("v9-8", "on_demand", "us-east5-b", None),
        ("v6e-16", "", "us-east5-b", None),
        ("v5litepod-8", "preemptible", "asia-east1-c", 0.25),
        ("v6e-16", "reservation", "us-east5-b", 0),
        ("v6e-16", "spot", "us-east5-b", 1.4),
        ("v6e-16", "preemptible", "europe-west4-a", 1.78),
        ("v6e-16", "spot", "us-east1-d", None),
    ],
)
def test_a_price_is_that_of_its_region_or_none(accelerator, tier, zone, price):
    assert chip_price(config_with(prices=PRICES), accelerator, tier, zone) == price


@pytest.mark.parametrize(
    ("written", "error"),
    [
        ({"us-east5-b": 1}, r"prices\.v6e\.spot\.us-east5-b.* is not a region"),
        ({"us-east5": "cheap"}, r"prices\.v6e\.spot\.us-east5.* is not a price"),
        ([1], r"prices\.v6e\.spot.* expected one value"),
    ],
)
def test_a_bad_regional_price_is_refused(written, error):
    with pytest.raises(ConfigError, match=error):
        config_with(prices={"v6e": {"spot": written}})
