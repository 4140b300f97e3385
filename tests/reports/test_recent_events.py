"""Reading only the end of the ledger gives the same sums as reading it all."""

import random
from math import inf

import pytest

from slurm_tpu.core.values.events import Event, EventKind
from slurm_tpu.reports import history
from slurm_tpu.reports.usage import Window, usage
from slurm_tpu.state import ledger as ledger_module
from slurm_tpu.state.folder import Folder
from slurm_tpu.state.ledger import Ledger
from tests.support.world import make_config

HOUR = 3600
NOW = 400 * HOUR
NAMES = [f"lab-pod-{4 * number}" for number in range(5)]
WAKES = (
    "requested create creating ready registered",
    "requested create creating registered ready",
    "requested create refused gone create creating ready registered",
)
ENDS = ("releasing delete deleting gone released", "preempted failed delete gone released", "")


def slice_events(name, draw, longest):
    """Wakes, jobs and ends, with a pause of up to `longest` seconds after any event."""
    time = 0
    while True:
        jobs = ["job_started", "job_ended"] * draw.randrange(4)
        user = draw.choice(("ada", "bob"))
        for kind in (*draw.choice(WAKES).split(), *jobs, *draw.choice(ENDS).split()):
            if time > NOW:
                return
            yield Event(time, name, EventKind(kind), user=user, zone="a", type="v6e-16", hosts=4)
            lasts = kind in ("job_started", "job_ended", "released")
            time += draw.randrange(1, longest if lasts else 100)


@pytest.fixture
def ledger(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_module, "_BLOCK_BYTES", 1000)
    return Ledger(Folder(tmp_path), max_bytes=20_000)


def fill(ledger, seed, lengths):
    draw = random.Random(seed)
    found = [e for name in NAMES for e in slice_events(name, draw, draw.choice(lengths) * HOUR)]
    found.sort(key=lambda event: event.time)
    for start in range(0, len(found), 50):
        ledger.append(found[start : start + 50])
    return draw


@pytest.mark.parametrize("seed", range(30))
def test_the_sums_are_those_of_the_whole_ledger(ledger, seed):
    draw = fill(ledger, seed, (5, 50, 500))
    window = Window(draw.randrange(NOW), inf)
    existing = draw.choice([None, set(draw.sample(NAMES, 3))])
    recent = history.bearing_on(
        window.since, ledger.read_backwards(), existing or NAMES, sure=existing is not None
    )
    whole, short = (
        usage(e, make_config(), "user", window, NOW, existing) for e in (ledger.read(), recent)
    )
    assert short == whole


def test_it_stops_reading_soon_before_the_window(ledger):
    fill(ledger, 0, (5,))
    blocks = ledger.read_backwards()
    history.bearing_on(NOW - 24 * HOUR, blocks, NAMES, sure=True)
    assert len(list(blocks)) > 0.8 * len(list(ledger.read_backwards()))


def test_no_line_is_lost_between_blocks(ledger, tmp_path):
    fill(ledger, 0, (5,))
    with (tmp_path / "events.jsonl").open("ab") as file:
        file.write(b"x" * 5000 + b'\n{"time":1,"slice":"lab-pod-0","event":"gone"}\n{"time":')
    blocks = [block.events() for block in ledger.read_backwards()]
    assert [event for events in reversed(blocks) for event in events] == list(ledger.read())
