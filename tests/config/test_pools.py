"""`pools`, `keep_warm` and its hours, as the loader reads them."""

from datetime import datetime, timezone

import pytest

from slurm_tpu.config import hours
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Api
from slurm_tpu.core.model import labels
from tests.config.builders import POD, nodeset_with, problems_in, text_of

BIG = {"pools": {"big": {"chips": 32}}}
IN_BIG = {"kind": "spot", "pool": "big"}
DAYS = ("Mon", "Tue", "Wed", "Thu", "Fri", "Sat", "Sun")


def spans(during):
    return nodeset_with(keep_warm={"slices": 1, "during": during}).keep_warm.during


def local_time(text):
    day, hour, minute = DAYS.index(text[:3]), int(text[4:6]), int(text[7:])
    return datetime(2026, 6, 1 + day, hour, minute, tzinfo=timezone.utc).timestamp()


@pytest.mark.parametrize(
    ("during", "inside", "outside"),
    [
        ("Mon-Fri 08:00-19:00", "Mon 08:00,Fri 18:59", "Mon 07:59,Fri 19:00,Sat 12:00"),
        ("8:30 - 17", "Sun 08:30,Wed 16:59", "Sun 08:29,Wed 17:00"),
        ("saturday, SUNDAY", "Sat 00:00,Sun 23:59", "Fri 23:59,Mon 00:00"),
        ("Mon,Wed 22:00-06:00", "Mon 22:00,Tue 05:59,Thu 01:00", "Mon 01:00,Tue 06:00,Tue 23:00"),
        ("Sun 22:00-06:00", "Sun 23:00,Mon 05:59", "Sun 05:00,Mon 06:00"),
        ("Fri-Mon 18:00-00:00", "Sat 18:00,Mon 23:59", "Tue 00:00,Thu 19:00"),
        ("Mon 8-9 ; Tue 20-24", "Mon 08:00,Tue 23:59", "Mon 20:00,Tue 08:00"),
        (["Mon\N{EN DASH}Tue 8-9", "Sun"], "Tue 08:00,Sun 03:00", "Wed 08:00"),
    ],
)
def test_hours(during, inside, outside):
    found = spans(during)
    assert all(hours.cover(found, local_time(each)) for each in inside.split(","))
    assert not any(hours.cover(found, local_time(each)) for each in outside.split(","))
    assert spans(hours.text(found)) == found


@pytest.mark.parametrize(
    "during",
    [
        *("weekdays", "T 8-9", "Mon-", "Mon Tue", "8", "8-8", "8-25", "24-6", "8:60-9", "8am-5pm"),
        *("8-9 Mon", ",", [], "Mon" + " " * 300 + "x"),
    ],
    ids=lambda during: str(during)[:20],
)
def test_bad_hours_are_refused_rather_than_read_as_always(during):
    (problem,) = problems_in(text_of(keep_warm={"slices": 1, "during": during}))
    assert (problem.file, problem.line > 0) == ("tpu.yaml", True)
    assert problem.key.startswith("nodesets[0].keep_warm.during")


def test_a_stray_semicolon_does_not_mean_always():
    assert spans("Mon 8-9; ") == spans(["Mon 8-9", ""]) == spans("Mon 8-9")


def test_short_forms():
    config = parse_config(text_of({"pools": {"big": 32}}, capacity=[IN_BIG], keep_warm=2))
    assert config == parse_config(text_of(BIG, capacity=[IN_BIG], keep_warm={"slices": 2}))
    (pod,) = config.nodesets
    assert (config.pools["big"].chips, pod.keep_warm.slices, pod.keep_warm.during) == (32, 2, ())


@pytest.mark.parametrize(
    ("capacity", "order", "only"),
    [
        ([IN_BIG, {"kind": "on_demand", "pool": "big"}], ("big",), "big"),
        ([IN_BIG, "on_demand"], ("big", ""), ""),
        ([IN_BIG, {"kind": "on_demand", "max_slices": 0}], ("big",), "big"),
    ],
)
def test_a_capacity_lists_pools(capacity, order, only):
    (pod,) = parse_config(text_of(BIG, capacity=capacity)).nodesets
    assert (pod.pool_order, pod.only_pool) == (order, only)


def test_an_entry_that_is_off_need_not_fit_its_pool():
    entries = [IN_BIG | {"max_slices": 0}, "on_demand"]
    assert parse_config(text_of({"pools": {"big": 8}}, capacity=entries)).pools


STATIC = POD | {"capacity": [IN_BIG], "node_count_static": 8}
POOL_KEY = "nodesets[0].capacity[0].pool"


@pytest.mark.parametrize(
    ("top", "pod", "key", "cause"),
    [
        ({}, {"capacity": [IN_BIG]}, POOL_KEY, "no pool big"),
        (BIG, {"capacity": [IN_BIG | {"pool": "bigg"}]}, POOL_KEY, "did you mean big"),
        ({"pools": {"big": 8}}, {"capacity": [IN_BIG]}, POOL_KEY, "needs 16"),
        ({"pools": {"big": 0}}, {"capacity": [IN_BIG]}, "pools.big", "0"),
        ({"pools": {"big": "many"}}, {"capacity": [IN_BIG]}, "pools.big", "many"),
        ({"pools": {"big": {}}}, {"capacity": [IN_BIG]}, "pools.big", "required"),
        ({"pools": {"Big one": 8}}, {}, "pools.Big one", "not a pool's name"),
        (BIG, {"capacity": [IN_BIG, "spot"]}, "nodesets[0].capacity", "differ in their pool"),
        (BIG | {"nodesets": [STATIC, STATIC | {"nodeset_name": "b"}]}, {}, "pools.big", "need 64"),
        (BIG, {"capacity": [IN_BIG], "node_type": "v6e-3"}, "nodesets[0].node_type", "v6e-3"),
        ({}, {"keep_warm": 3}, "nodesets[0].keep_warm", "node_count_dynamic_max"),
        ({}, {"keep_warm": -1}, "nodesets[0].keep_warm", "-1"),
        ({}, {"keep_warm": {"during": "Mon"}}, "nodesets[0].keep_warm", "required"),
    ],
)
def test_a_mistake_is_one_problem_with_its_place_and_cause(top, pod, key, cause):
    (problem,) = problems_in(text_of(top, **pod))
    assert (problem.file, problem.line > 0) == ("tpu.yaml", True)
    assert problem.key.startswith(key)
    assert cause in str(problem)


@pytest.mark.parametrize("api", Api)
def test_neither_a_pool_nor_keep_warm_replaces_a_tpu(api):
    def marks(text):
        config = parse_config(text)
        (pod,) = config.nodesets
        return labels.spec_hash(config, pod, api), labels.entry_label(pod.capacity[0])

    warm = {"slices": 1, "during": "Mon"}
    plain = marks(text_of(capacity=["spot"], api=api))
    assert marks(text_of(BIG, capacity=[IN_BIG], keep_warm=warm, api=api)) == plain
