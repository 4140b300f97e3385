"""Times are in minutes. The slice has 16 chips, at $2.70 a chip-hour."""

from math import inf
from typing import get_args

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.reports.billed_time import Window
from slurm_tpu.reports.queries import Grouping
from slurm_tpu.reports.usage import usage
from tests.support.world import make_config, nodeset

CONFIG = make_config(nodeset(capacity=[{"kind": "on_demand", "pool": "big"}]), pools={"big": 32})
UP = "0 requested, 1 create, 2 creating, 5 ready, 8 registered"
WORKED = f"{UP}, 10 job_started, 40 job_ended"
WHOLE = f"{WORKED}, 45 releasing, 46 delete, 47 deleting, 50 gone, 51 released"


def events(story, name="lab-pod-0", **fields):
    """From `MINUTE KIND [FAILURE]`, with commas between."""
    same = {"job": 1, "user": "ada", "zone": "a", "tier": "on_demand", "type": "v6e-16"}
    same |= {"price": 2.7, **fields}
    steps = ([*step.split(), ""] for step in story.split(","))
    return [Event(float(s[0]) * 60, name, EventKind(s[1]), failure=s[2], **same) for s in steps]


def report(event_log, by="user", since=0, until=inf, existing=None):
    return usage(event_log, CONFIG, by, Window(since * 60, until * 60), 100 * 60, existing)


def minutes(line):
    """Booting, running, idle and leaked."""
    return tuple(round(hours * 60 / 16) for hours in line.chip_hours.values())[:4]


@pytest.mark.parametrize(
    ("story", "expected"),
    [
        pytest.param(WHOLE, (3, 30, 8, 0), id="whole"),
        pytest.param("0 requested, 0 create, 0 stage, 90 withdraw", (0, 0, 0, 0), id="queued"),
        pytest.param("0 create, 1 creating, 9 refused stockout", (0, 0, 0, 0), id="stockout"),
        pytest.param(f"{WORKED}, 45 stop, 47 stopped", (3, 30, 7, 0), id="stopped"),
        pytest.param(
            f"{WORKED}, 45 stop, 47 stopped, 90 start, 92 ready", (11, 30, 7, 0), id="restarted"
        ),
        pytest.param(f"{UP}, 10 job_started", (3, 90, 2, 0), id="still running"),
        pytest.param(
            f"{UP}, 8 job_started, 20 preempted, 30 delete", (3, 12, 0, 0), id="preempted"
        ),
        pytest.param(f"{UP}, 8 job_started, 20 failed lost", (3, 12, 0, 0), id="vanished"),
        pytest.param(f"{UP}, 10 repairing, 90 ready", (3, 0, 12, 0), id="repaired"),
        pytest.param("0 create, 5 ready, 9 failed boot, 9 delete", (4, 0, 0, 0), id="bad boot"),
        pytest.param(f"{WORKED}, 45 delete, 99 gone", (3, 30, 7, 0), id="end seen late"),
        pytest.param("10 ready, 10 orphaned, 15 releasing, 15 delete", (0, 0, 0, 5), id="orphan"),
        pytest.param(
            f"{WORKED}, 45 releasing, 45 delete, 50 error, 60 error, 61 gone",
            (3, 30, 8, 14),
            id="deletes fail",
        ),
        pytest.param(f"{WORKED}, 45 releasing", (3, 30, 8, 54), id="never deleted"),
        pytest.param(
            f"{UP}, 8 job_started, 20 releasing, 40 job_ended, 40 delete",
            (3, 32, 0, 0),
            id="released under a job",
        ),
        pytest.param(f"{UP}, 8 job_started, 20 delete", (3, 92, 0, 0), id="a twin is deleted"),
        pytest.param(
            "0 create, 10 job_started, 40 job_ended, 45 gone", (0, 30, 5, 0), id="no ready"
        ),
        pytest.param(f"{UP}, 10 job_started, 45 gone", (3, 35, 2, 0), id="no job end"),
        pytest.param(f"{WORKED}, 80 requested, 80 create", (3, 30, 2, 0), id="no end"),
        pytest.param(f"{UP}, 20 ready, 30 stopped", (3, 0, 22, 0), id="cache rebuilt"),
    ],
)
def test_what_is_charged(story, expected):
    assert minutes(report(events(story)).total) == expected


def test_cost_follows_the_split():
    cost = report(events(WHOLE)).total.cost
    assert cost == {"booting": 2.16, "running": 21.6, "idle": 5.76, "leaked": 0, "total": 29.52}


@pytest.mark.parametrize(
    ("accelerator", "price", "chips", "cost"),
    [
        ("v4-32", 0.97, 16, 15.52),
        ("v6e-16", 0, 16, 0),
        ("v6e-16", None, 16, None),
        ("v9-8", 1, 8, 8),
    ],
)
def test_an_hour_of(accelerator, price, chips, cost):
    total = report(events("0 ready, 60 gone", type=accelerator, price=price, hosts=2)).total
    assert (total.chip_hours["total"], total.cost["total"]) == (chips, cost)


def test_a_tpu_that_outlives_a_price_has_each_in_its_time():
    event_log = events("0 ready", price=None) + events("30 job_started", price=1)
    event_log += events("45 stage", zone="b", price=50) + events("60 job_ended, 90 gone", price=2)
    total = report(event_log).total
    assert (total.unpriced_chip_hours, total.known_cost) == (8, 8 * 1 + 8 * 2)


def test_idle_time_goes_to_the_last_user():
    event_log = events(WORKED) + events("50 job_started, 60 job_ended, 65 gone", job=2, user="bob")
    lines = report(event_log).lines
    assert [(n.name, minutes(n)) for n in lines] == [
        ("ada", (3, 30, 12, 0)),
        ("bob", (0, 10, 5, 0)),
    ]


def test_a_job_whose_end_is_written_after_the_next_start():
    event_log = events("0 job_started") + events("10 job_started", job=2, user="bob")
    lines = report(event_log + events("10 job_ended")).lines
    assert [(n.name, minutes(n)) for n in lines] == [("bob", (0, 90, 0, 0)), ("ada", (0, 10, 0, 0))]


def test_a_job_has_one_line_for_all_its_runs():
    event_log = [
        *events("0 create, 2 ready", user="", account=""),
        *events("3 registered, 3 job_started, 13 preempted", account="lab"),
        *events("20 create, 21 ready, 22 job_started, 42 job_ended", "lab-pod-4", account="lab"),
        *events("50 job_started, 55 job_ended, 56 gone", "lab-pod-4", job=2),
        *events("0 ready, 2 gone", "lab-pod-8", job=0, user=""),
    ]
    assert [(n.job, n.user, n.account, minutes(n)) for n in report(event_log, "job").lines] == [
        (1, "ada", "lab", (2, 30, 8, 0)),
        (2, "ada", "", (0, 5, 1, 0)),
        (0, "", "", (0, 0, 2, 0)),
    ]


def test_an_id_that_comes_round_again_is_not_charged_to_its_first_user():
    event_log = events("0 job_started, 9 gone") + events("50 job_started, 55 gone", user="bob")
    assert [(n.job, n.user) for n in report(event_log, "job").lines] == [(1, "ada"), (1, "bob")]


def nobodys(story):
    return events(story, job=0, user="")


WARMED = nobodys(f"0 warm, {UP}")


@pytest.mark.parametrize(
    ("event_log", "warm", "others"),
    [
        pytest.param(WARMED, (3, 0, 92, 0), {}, id="never taken"),
        pytest.param(WARMED + nobodys("20 warm, 30 gone"), (3, 0, 22, 0), {}, id="repeated"),
        pytest.param(
            nobodys("0 warm, 0 requested, 0 create, 1 refused, 1 gone, 1 create, 5 ready, 9 gone"),
            (4, 0, 0, 0),
            {},
            id="after a refusal",
        ),
        pytest.param(
            WARMED + events("20 job_started, 30 job_ended, 35 gone"),
            (3, 0, 12, 0),
            {"ada": (0, 10, 5, 0)},
            id="taken, with no warm_ended",
        ),
        pytest.param(
            nobodys("0 warm, 0 requested, 1 create, 5 ready")
            + events("6 warm_ended, 6 stage, 8 job_started, 9 gone"),
            (1, 0, 0, 0),
            {"ada": (2, 1, 0, 0)},
            id="taken while booting",
        ),
        pytest.param(
            events(f"{WORKED}, 41 warm, 80 warm_ended, 85 releasing, 85 delete"),
            (0, 0, 44, 0),
            {"ada": (3, 30, 3, 0)},
            id="held after a job, then let go",
        ),
        pytest.param(
            WARMED + nobodys("10 gone, 20 requested, 20 create, 21 ready, 25 gone"),
            (3, 0, 2, 0),
            {"": (4, 0, 0, 0)},
            id="the next wake is not warm",
        ),
    ],
)
def test_warm_time_is_charged_to_nobody(event_log, warm, others):
    found = {line.name: minutes(line) for line in report(event_log).lines}
    assert found == {"(warm)": warm, **others}


@pytest.mark.parametrize("by", get_args(Grouping))
def test_warm_time_is_a_line_under_every_grouping_and_changes_no_total(by):
    event_log = WARMED + events("20 job_started, 30 job_ended, 35 gone")
    found = report(event_log, by)
    assert [minutes(line) for line in found.lines if line.warm] == [(3, 0, 12, 0)]
    assert sum(line.known_cost for line in found.lines) == pytest.approx(found.total.known_cost)
    assert found.total == report(event_log[1:], by).total


@pytest.mark.parametrize(
    ("event_log", "since", "expected"),
    [
        pytest.param(events(WHOLE, pool="big"), 0, (0, 30, 19, 151), id="create until gone"),
        pytest.param(events(WHOLE, pool="big"), 30, (30, 10, 10, 120), id="a window"),
        pytest.param(
            events("0 ready, 0 job_started, 9 gone", "x-0") + events("60 create", pool="big"),
            0,
            (60, 0, 40, 40),
            id="from its first event",
        ),
        pytest.param(
            events("0 create, 2 refused, 10 create, 11 failed invalid, 50 released", pool="big"),
            0,
            (0, 0, 3, 197),
            id="attempts",
        ),
        pytest.param(
            events("0 job_started") + events("80 job_ended, 80 job_started", pool="big"),
            0,
            (80, 20, 0, 20),
            id="added under a live TPU",
        ),
        pytest.param(
            [each for name in "abc" for each in events("0 job_started", name, pool="big")],
            0,
            (0, 300, 0, 0),
            id="it has shrunk",
        ),
    ],
)
def test_where_a_pools_time_went(event_log, since, expected):
    """Its start, then the slice-minutes in jobs, with a TPU and no job, and with no TPU."""
    (pool,) = report(event_log, since=since).pools
    parts = (pool.job_chip_hours, pool.no_job_chip_hours, pool.no_tpu_chip_hours)
    assert (pool.since / 60, *(round(hours * 60 / 16) for hours in parts)) == expected
    assert pool.unused_share == pytest.approx(sum(parts[1:]) / pool.chip_hours, abs=1e-5)


def test_a_pool_with_no_event_has_no_share():
    (pool,) = report(events(WHOLE)).pools
    assert (pool.chip_hours, pool.unused_share) == (0, None)


def test_a_tpu_that_the_cache_no_longer_has_is_not_charged_for_ever():
    found = report(events(WORKED), existing=set())
    assert (minutes(found.total), found.still_running, found.ends_missing) == ((3, 30, 2, 0), 0, 1)


def test_zones():
    event_log = [
        *events("0 requested, 0 create, 1 refused stockout", tier="spot"),
        *events("1 create, 2 ready, 3 registered, 32 preempted, 32 failed preempted", zone="b"),
        *events(
            "40 requested, 41 ready, 45 registered, 71 deleting, 72 failed preempted", zone="b"
        ),
        *events(
            "0 requested, 0 ready, 9 registered, 60 terminated, 60 failed preempted",
            "x-0",
            zone="b",
        ),
    ]
    a, b = report(event_log).zones
    assert (a.zone, a.tier, a.starts, a.refusals, a.ready_median) == ("a", "spot", 0, 1, None)
    assert (b.starts, b.preemptions, b.slice_hours, b.preemptions_per_100_hours) == (3, 2, 2, 100)
    assert (b.ready_median, b.ready_p90) == (300, 540)


@settings(max_examples=50)
@given(st.permutations(events(WHOLE) * 2))
def test_order_and_repeats_do_not_matter(event_log):
    assert report(event_log) == report(events(WHOLE))


@settings(max_examples=200)
@given(
    st.lists(st.tuples(st.integers(0, 100), st.sampled_from(EventKind)), min_size=1),
    st.integers(0, 100),
)
def test_no_event_log_charges_a_minute_twice_and_windows_add_up(steps, cut):
    event_log = events(",".join(f"{minute} {kind.value}" for minute, kind in steps))
    whole = minutes(report(event_log).total)
    halves = (
        minutes(report(event_log, until=cut).total),
        minutes(report(event_log, since=cut).total),
    )
    assert 0 <= sum(whole) <= 100 - min(minute for minute, _ in steps)
    assert whole == tuple(map(sum, zip(*halves, strict=True)))
