"""Reading only the end of the event log gives the same sums as reading it all."""

import random
from itertools import count
from math import inf

import pytest

from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.reports import billed_time, history
from slurm_tpu.reports.billed_time import Window, charges, job_cost
from slurm_tpu.reports.usage import usage
from slurm_tpu.state import event_log as event_log_module
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.folder import Folder
from tests.support.world import make_config, nodeset

HOUR = 3600
NOW = 400 * HOUR
NAMES = [f"lab-pod-{4 * number}" for number in range(5)]
CONFIG = make_config(nodeset(), pools={"big": 80, "rare": 16, "unused": 4})
WAKES = (
    "warm requested create creating ready registered",
    "requested create creating ready registered",
    "requested create creating registered ready",
    "requested create refused gone create creating ready registered",
)
ENDS = ("releasing delete deleting gone released", "preempted failed delete gone released", "")


def slice_events(name, draw, longest, ids):
    """Wakes, jobs and ends, with a pause of up to `longest` seconds after any event."""
    time = job = 0
    while True:
        jobs = ["job_started", "job_ended"] * draw.randrange(4)
        jobs += draw.choice(([], ["warm"], ["warm", "warm_ended"]))
        user, pool = draw.choice(("ada", "bob")), "big" if draw.randrange(20) else "rare"
        same = {"user": user, "pool": pool, "zone": "a", "type": "v6e-16", "hosts": 4}
        same["price"] = draw.choice((None, 1, 2))
        woken_for = draw.choice((0, next(ids)))
        for kind in (*draw.choice(WAKES).split(), *jobs, *draw.choice(ENDS).split()):
            if time > NOW:
                return
            if kind == "requested":
                job = woken_for
            elif kind == "job_started":
                job, woken_for = woken_for or next(ids), 0
            yield Event(time, name, EventKind(kind), job=job, **same)
            lasts = kind in ("job_started", "job_ended", "released", "registered")
            time += draw.randrange(1, longest if lasts else 100)


@pytest.fixture
def event_log(tmp_path, monkeypatch):
    monkeypatch.setattr(event_log_module, "_BLOCK_BYTES", 1000)
    return EventLog(Folder(tmp_path), max_bytes=20_000)


def fill(event_log, seed, lengths):
    draw = random.Random(seed)
    ids = count(1)
    found = [e for n in NAMES for e in slice_events(n, draw, draw.choice(lengths) * HOUR, ids)]
    found.sort(key=lambda event: event.time)
    for start in range(0, len(found), 50):
        event_log.append(found[start : start + 50])
        if not draw.randrange(3):
            event_log.compress_one()
    return draw


@pytest.mark.parametrize("seed", range(30))
def test_the_sums_are_those_of_the_whole_event_log(event_log, seed):
    draw = fill(event_log, seed, (5, 50, 500))
    window = Window(draw.randrange(NOW), inf)
    existing = draw.choice([None, set(draw.sample(NAMES, 3))])
    recent = history.events_needed(
        window.since,
        event_log.read_backwards(),
        existing or NAMES,
        is_complete=existing is not None,
    )
    older = history.pools_older_than(window.since, CONFIG.pools, recent, event_log.read_backwards())
    short = usage(recent, CONFIG, "user", window, NOW, existing, older)
    assert short == usage(event_log.read(), CONFIG, "user", window, NOW, existing)


def story_of(job, events):
    histories = history.by_slice(events)
    tpus = [tpu for bill in billed_time.slice_bills(histories, NOW, None) for tpu in bill.tpus]
    steps = [
        history.entries_of_jobs(history.timeline(each, NOW), {job}) for each in histories.values()
    ]
    return job_cost({job}, charges(tpus, Window(0, inf))), list(filter(None, steps))


@pytest.mark.parametrize("seed", range(5))
def test_a_jobs_story_is_that_of_the_whole_event_log(tmp_path, seed):
    event_log = EventLog(Folder(tmp_path), max_bytes=1)
    draw = fill(event_log, seed, (5, 20))
    whole = list(event_log.read())
    for job in draw.sample(sorted({event.job for event in whole} - {0}), 10):
        around = history.around_jobs({job}, event_log.segments())
        assert story_of(job, around) == story_of(job, whole)
        assert len(around) < len(whole) / 5
    assert history.around_jobs({10**6}, event_log.segments()) == []


def test_a_pool_in_daily_use_needs_no_further_reading(event_log):
    fill(event_log, 0, (5,))
    since, blocks = NOW - 24 * HOUR, event_log.read_backwards()
    recent = history.events_needed(since, event_log.read_backwards(), NAMES, is_complete=True)
    assert history.pools_older_than(since, ["big"], recent, blocks) == {"big"}
    assert len(list(blocks)) == len(list(event_log.read_backwards()))


def test_it_stops_reading_soon_before_the_window(event_log):
    fill(event_log, 0, (5,))
    blocks = event_log.read_backwards()
    history.events_needed(NOW - 24 * HOUR, blocks, NAMES, is_complete=True)
    assert len(list(blocks)) > 0.8 * len(list(event_log.read_backwards()))


def test_no_line_is_lost_between_blocks(event_log, tmp_path):
    fill(event_log, 0, (5,))
    with (tmp_path / "events.jsonl").open("ab") as file:
        file.write(b"x" * 5000 + b'\n{"time":1,"slice":"lab-pod-0","event":"gone"}\n{"time":')
    blocks = [block.events() for block in event_log.read_backwards()]
    assert [event for events in reversed(blocks) for event in events] == list(event_log.read())
