"""What we add to the cloud's own time: before a create, after it, and after a delete."""

import sys
import time
from collections.abc import Iterator
from functools import partial

from bench import clocks, steps
from bench.rig import Rig
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox.namespace import wait_for

_TIME_THE_IMPORT = """
import time
began = time.perf_counter()
from google.cloud import tpu_v2
print(time.perf_counter() - began)
"""
_DELETE = 5
# Two runs of one polling loop differ a little, but not by this much.
_POLLING_SLACK = 1.25


def _measure_first_create(setting: Setting, runs: range, many: bool) -> Iterator[Sample]:
    for _ in runs:
        with Rig(setting.suite, setting.scale.slices if many else 1) as rig:
            floor = float(rig.run(sys.executable, "-c", _TIME_THE_IMPORT, user="slurm").stdout)
            yield {"seconds": steps.time_first_create(rig, rig.slices), "import": floor}


def _measure_beside_reconciler(setting: Setting, runs: range) -> Iterator[Sample]:
    for _ in runs:
        with Rig(setting.suite, 1) as rig:
            floor = steps.time_command(rig, sys.executable, "-c", "from google.cloud import tpu_v2")
            steps.start_reconciler(rig)
            yield {"seconds": steps.time_first_create(rig, rig.slices), "import": floor}


def _measure_addresses(
    setting: Setting, runs: range, many: bool = False, usual_way: bool = False
) -> Iterator[Sample]:
    scale = setting.scale
    for run in runs:
        with Rig(setting.suite, scale.slow_slices if many else 1, usual_way=usual_way) as rig:
            create = scale.slow_create + setting.spread(run, 1)
            rig.cloud.set_latency(create=create)
            steps.call_resume(rig, rig.slices)
            time.sleep(create)
            ready = steps.await_ready(rig, 0)
            addressed = steps.await_addresses(rig, ready)
            yield {
                "seconds": max(addressed[tpu] - at for tpu, at in ready.items()),
            } | _polling_rates(rig, until=min(ready.values()))


def _polling_rates(rig: Rig, until: float) -> Sample:
    """Returns the API calls a minute. Boot reports count apart, as each needs its own call."""
    since = max(clocks.called(rig.cloud, "CreateNode"))
    methods = [call["method"] for call in rig.cloud.calls() if since < call["at"] < until]
    reports, minutes = methods.count("GetGuestAttributes"), (until - since) / 60
    return {
        "calls_a_minute": (len(methods) - reports) / minutes,
        "reports_a_minute": reports / minutes,
    }


def _measure_release(setting: Setting, runs: range) -> Iterator[Sample]:
    for run in runs:
        with Rig(setting.suite, 1, reachable=True) as rig:
            rig.cloud.set_latency(delete=_DELETE + setting.spread(run, 1))
            steps.call_resume(rig, rig.slices)
            steps.boot(rig)
            steps.await_end_of_resume(rig)
            rig.power("down", rig.slices)
            (gone,) = wait_for(partial(clocks.entered, rig.cloud, "GONE"), "the delete").values()
            wait_for(partial(_schedulable, rig), "the nodes to be free")
            freed = max(rig.slurm_log.catch_up().updated.values())
            yield {"seconds": freed - gone, "update": steps.time_an_update(rig)}


def _schedulable(rig: Rig) -> bool:
    states = {frozenset(state.split("+")) for state in rig.node_field("State").values()}
    return states == {frozenset(("IDLE", "CLOUD", "POWERED_DOWN"))}


def _first_create_lines(scale: Scale, one: Result, many: Result, beside: Result) -> Iterator[Line]:
    for what, result in (("one slice", one), (f"{scale.slices} slices", many)):
        yield Line(
            f"Resume called until the first create arrives, {what}",
            result.seconds(),
            f"importing the Google client {result.seconds('import')}",
            "within 0.5 s of that",
            result.median("seconds") <= result.median("import") + 0.5,
        )
    yield Line(
        "The same for one slice, beside a reconciler",
        beside.seconds(),
        f"a new process that only imports the client {beside.seconds('import')}",
        "at most 0.5 times that",
        beside.median("seconds") <= 0.5 * beside.median("import"),
    )


def _addresses_lines(scale: Scale, many: Result, one: Result, usual: Result) -> Iterator[Line]:
    yield Line(
        f"TPU ready until Slurm has its addresses, after a {scale.slow_create:g} s create: "
        f"the latest of {scale.slow_slices} slices",
        many.seconds(),
        f"usual way, one slice, {usual.seconds()}",
        "under 2 s",
        many.median("seconds") < 2,
    )
    rate, single = many.median("calls_a_minute"), one.median("calls_a_minute")
    yield Line(
        "The same: API calls a minute while waiting",
        f"{rate:.0f}, and {many.median('reports_a_minute'):.0f} reads of boot reports",
        f"{single:.0f} and {one.median('reports_a_minute'):.0f} for one slice",
        "does not grow with slices",
        rate <= _POLLING_SLACK * single,
    )


def _release_lines(_: Scale, ours: Result) -> Iterator[Line]:
    yield Line(
        "TPU gone until its nodes can be scheduled",
        ours.seconds(),
        f"one `scontrol update` {1000 * ours.median('update'):.0f} ms",
        "under 2 s",
        ours.median("seconds") < 2,
    )


FIRST_CREATE = Row(
    "first-create",
    (
        Trial("first-create, one", Pace.ALONE, partial(_measure_first_create, many=False)),
        Trial("first-create, many", Pace.ALONE, partial(_measure_first_create, many=True)),
        Trial("first-create, beside a reconciler", Pace.ALONE, _measure_beside_reconciler),
    ),
    _first_create_lines,
)
ADDRESSES = Row(
    "addresses",
    (
        Trial("addresses, many", Pace.AT_ONCE, partial(_measure_addresses, many=True)),
        Trial("addresses, one", Pace.AT_ONCE, _measure_addresses),
        Trial("addresses, usual way", Pace.AT_ONCE, partial(_measure_addresses, usual_way=True)),
    ),
    _addresses_lines,
)
RELEASE = Row("release", (Trial("release", Pace.IN_TURN, _measure_release),), _release_lines)
