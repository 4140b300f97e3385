"""What `check` says of pools and warm slices."""

import json
import re

import pytest
import yaml

from slurm_tpu.checks.config import check_config, check_warm, check_warm_start
from slurm_tpu.checks.pools import check_pools
from slurm_tpu.config.load import parse_config
from tests.config.builders import HOME, ONE_VM, POD, text_of
from tests.support.direct_backend import DirectBackend, FakeClock

ZONE = "us-east5-b"
RESERVED = {"kind": "reservation", "reservation": "res"}
POOLED = RESERVED | {"pool": "big"}


@pytest.fixture
def cloud():
    backend = DirectBackend(FakeClock())
    backend.control.add_reservation("mine", ZONE, "res", 48)
    return backend


def on(*entries, **more):
    return {"capacity": entries, **more}


def text_with(*nodesets, **pools):
    named = [POD | {"nodeset_name": f"n{at}"} | each for at, each in enumerate(nodesets)]
    return text_of({"nodesets": named, "pools": pools})


def said(cloud, *nodesets, **pools):
    findings = check_pools(parse_config(text_with(*nodesets, **pools)), cloud.compute)
    return [(each.level.value, each.subject) for each in findings]


@pytest.mark.parametrize("api", ["tpu", "compute"])
@pytest.mark.parametrize(("chips", "level"), [(64, "warning"), (48, "ok"), (32, "note")])
def test_a_pool_is_compared_with_its_reservation(cloud, api, chips, level):
    both = on(POOLED, "spot", api=api)
    assert said(cloud, both, both, big=chips) == [(level, "pool big")]


def test_a_pool_of_two_reservations_and_a_reservation_of_two_pools(cloud):
    cloud.control.add_reservation("mine", ZONE, "more", 16)
    assert said(cloud, on(POOLED, POOLED | {"reservation": "more"}), big=64) == [("ok", "pool big")]
    halves = on(POOLED), on(POOLED | {"pool": "b"})
    assert said(cloud, *halves, big=32, b=32) == [("warning", "pool big + b")]


def test_a_size_that_cannot_be_read_is_no_failure(cloud):
    assert said(cloud, on(POOLED | {"reservation": "nope"}), big=64) == [("note", "pool big")]
    cloud.control.inject("denied", times=None)
    assert said(cloud, on(POOLED), big=64) == [("note", "pool big")]


def test_nothing_is_read_for_a_lone_nodeset_or_a_pool_that_is_only_a_limit(cloud):
    assert said(cloud, on(RESERVED), on({"kind": "spot", "pool": "big"}), big=16) == []
    assert not cloud.control.calls()


@pytest.mark.parametrize("shared", [on(RESERVED), {"reservation": "res"}])
def test_the_suggested_lines_make_a_pool_that_passes(cloud, shared):
    (finding,) = check_pools(parse_config(text_with(shared, shared)), cloud.compute)
    top, nodeset = map(yaml.safe_load, re.findall("`(.*?)`", finding.fix))
    assert said(cloud, nodeset, nodeset, **top["pools"]) == [("ok", "pool res")]


@pytest.mark.parametrize(
    ("nodesets", "pools", "expected"),
    [
        ([on(RESERVED), on(RESERVED)], {}, [("note", "pools")]),
        ([{"reserved": True}] * 2, {}, [("note", "pools")]),
        ([{"reserved": True}, {"reserved": True, "node_type": "v5p-32"}], {}, []),
        ([on(RESERVED), on(RESERVED, zone="us-east5-a")], {}, []),
        ([on(RESERVED), on(RESERVED | {"max_slices": 0}, "spot")], {}, []),
        ([on(POOLED), on(RESERVED)], {"big": 32}, [("warning", "n1")]),
        ([on("spot")], {"big": 32}, [("warning", "pool big")]),
        ([on(POOLED), on(POOLED, node_type="v5p-32")], {"big": 32}, [("warning", "pool big")]),
    ],
)
def test_what_the_config_alone_shows(cli, saved, nodesets, pools, expected):
    plain = {"egress": "nat", "network_storage": [HOME]}
    path = saved(text_with(*(each | plain for each in nodesets), **pools))
    report = json.loads(cli("check", "--offline", "--json", "--config", path).out)
    found = [(each["level"], each["subject"]) for each in report["findings"]]
    assert report["ok"]
    assert [each for each in found if each[1] not in ("config", "tpu")] == expected


@pytest.mark.parametrize(("written", "notes"), [({}, 0), ({"preserve_tpu": True}, 1)])
def test_preserve_tpu_cannot_apply_in_a_pool(written, notes):
    nodeset = on({"kind": "on_demand", "pool": "big"}, **ONE_VM, **written)
    findings = check_config(parse_config(text_with(nodeset, big=4)))
    assert sum("preserve_tpu" in each.message for each in findings) == notes


def test_warm_slices_have_a_cost_and_need_a_reconciler():
    config = parse_config(text_with(on("spot", "on_demand", keep_warm=2)))
    (cost,) = check_warm(config)
    assert re.findall(r"\$[\d.]+", cost.message) == ["$86.40"]
    assert [len(list(check_warm_start(config, running))) for running in (True, False)] == [0, 1]
    assert not list(check_warm_start(parse_config(text_of()), reconciling=False))


@pytest.mark.parametrize(
    ("other", "fits"),
    [
        (on(POOLED, keep_warm={"slices": 1, "during": "Mon 6-9"}), True),
        (on(POOLED, keep_warm={"slices": 1, "during": "Mon 5-9"}), False),
        (on(POOLED, node_count_static=4), False),
        (on(POOLED, "spot", keep_warm=1), True),
    ],
)
def test_warm_and_static_slices_that_cannot_all_fit(other, fits):
    overnight = on(POOLED, keep_warm={"slices": 1, "during": "Sun 22-6"})
    findings = check_warm(parse_config(text_with(overnight, other, big=16)))
    assert all(each.subject != "pool big" for each in findings) == fits
