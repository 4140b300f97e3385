"""Many slices at once, from the resume call until Slurm has every address."""

from collections.abc import Iterator
from functools import partial

from bench import clocks, steps
from bench.footprint import Footprint
from bench.rig import HOSTS, ON_COMPUTE, OPEN_FILES, Rig
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial, figure

_TARGET = 1.05  # times the floor
_LIMITED_TARGET = 1.1
_COMPUTE_TARGET = 1.3
_LARGER = 10
_PROCESSES = 4
_FEWEST_THREADS = 5  # of a default pool


def _wake(
    rig: Rig, create: float, expected: float, processes: int = 1, method: str = "CreateNode"
) -> Sample:
    rig.cloud.set_latency(create=create)
    share = len(rig.slices) // processes
    with Footprint(rig) as footprint:
        calls = [steps.call_resume(rig, rig.slices[n : n + share]) for n in rig.slices[::share]]
        ready = steps.await_ready(rig, expected)
        addressed = max(steps.await_addresses(rig, ready).values())
    return footprint.peaks() | {
        "seconds": addressed - calls[0],
        "until_last_create": max(clocks.called(rig.cloud, method)) - calls[0],
        "after_last_ready": addressed - max(ready.values()),
        "api_calls": len(rig.cloud.calls()),
    }


def _measure(setting: Setting, runs: range, usual_way: bool = False) -> Iterator[Sample]:
    scale = setting.scale
    turns = scale.slices / _FEWEST_THREADS if usual_way else 1
    for _ in runs:
        with Rig(setting.suite, scale.slices, usual_way=usual_way) as rig:
            yield _wake(rig, scale.create, turns * scale.create)


def _measure_large(setting: Setting, runs: range) -> Iterator[Sample]:
    scale = setting.scale
    for _ in runs:
        with Rig(setting.suite, _LARGER * scale.slices) as rig:
            yield _wake(rig, scale.large_create, scale.large_create)


def _measure_compute(setting: Setting, runs: range) -> Iterator[Sample]:
    scale = setting.scale
    for _ in runs:
        with Rig(setting.suite, scale.slices, node_type=ON_COMPUTE) as rig:
            yield _wake(rig, scale.create, scale.create, method="CreateGroup")


def _measure_limited(setting: Setting, runs: range) -> Iterator[Sample]:
    scale = setting.scale
    for _ in runs:
        with Rig(setting.suite, scale.slices) as rig:
            rig.cloud.set_create_rate(scale.creates_a_minute)
            sample = _wake(rig, scale.create, _limited_floor(scale), _PROCESSES)
            waking = sum("POWERING_UP" in state for state in rig.node_field("State").values())
            yield sample | {
                "failed_hosts": scale.slices * HOSTS - waking,
                "resume_calls": len(rig.slurm_log.resume_calls),
                "refused": len(clocks.called(rig.cloud, "CreateNode")) - scale.slices,
            }


def _limited_floor(scale: Scale) -> float:
    """Returns the best time: a full burst as each minute begins, then the last create."""
    return (scale.slices - 1) // scale.creates_a_minute * 60 + scale.create


def _wake_lines(scale: Scale, ours: Result, usual: Result) -> Iterator[Line]:
    yield Line(
        f"{scale.slices} four-host slices, {scale.create:g} s creates: "
        f"resume call until Slurm has all {scale.slices * HOSTS:,} addresses",
        ours.seconds(),
        f"floor {scale.create:g} s; usual way {usual.seconds()}",
        f"at most {_TARGET * scale.create:g} s",
        ours.median("seconds") <= _TARGET * scale.create,
    )
    yield Line(
        "The same: peak memory of the resume process",
        f"{ours.median('megabytes'):.0f} MB",
        f"usual way {usual.median('megabytes'):.0f} MB",
        "under 150 MB",
        ours.median("megabytes") < 150,
    )


def _compute_lines(scale: Scale, ours: Result) -> Iterator[Line]:
    yield Line(
        f"The same {scale.slices} slices as instance groups on Compute Engine",
        f"{ours.seconds()}; {ours.median('megabytes'):.0f} MB",
        f"floor {scale.create:g} s",
        f"at most {_COMPUTE_TARGET * scale.create:g} s",
        ours.median("seconds") <= _COMPUTE_TARGET * scale.create,
    )


def _large_lines(scale: Scale, large: Result, small: Result) -> Iterator[Line]:
    slices, floor = _LARGER * scale.slices, scale.large_create
    yield Line(
        f"{slices:,} slices, {floor:g} s creates: "
        f"resume call until Slurm has all {slices * HOSTS:,} addresses",
        large.seconds(),
        f"floor {floor:g} s",
        f"at most {_TARGET * floor:g} s",
        large.median("seconds") <= _TARGET * floor,
    )
    late = large.median("seconds") - floor, small.median("seconds") - scale.create
    memory = large.median("megabytes"), small.median("megabytes")
    for what, unit, (more, less) in (("time over the floor", "s", late), ("memory", "MB", memory)):
        yield Line(
            f"The same: {what}",
            f"{figure(more)} {unit}, or {more / less:.1f} times",
            f"{figure(less)} {unit} for {scale.slices} slices",
            f"at most {_LARGER} times",
            more <= _LARGER * less,
        )
    limit = max(large.all("open_files_limit"))
    yield Line(
        "The same: most open files seen",
        f"{large.median('open_files'):.0f}",
        f"hard limit {limit:,.0f}",
        f"works within {OPEN_FILES:,}",
        limit <= OPEN_FILES,
    )


def _limited_lines(scale: Scale, ours: Result) -> Iterator[Line]:
    floor, failed = _limited_floor(scale), sum(ours.all("failed_hosts"))
    yield Line(
        f"{scale.slices} slices under a limit of {scale.creates_a_minute} creates a minute, "
        f"from {ours.median('resume_calls'):.0f} resume processes",
        f"{ours.seconds()}; {failed:.0f} hosts failed",
        f"floor {floor:g} s",
        f"at most {_LIMITED_TARGET * floor:.0f} s; none fails",
        ours.median("seconds") <= _LIMITED_TARGET * floor and not failed,
    )


_OURS = Trial("wake", Pace.ALONE, _measure)
_USUAL = Trial("wake, usual way", Pace.AT_ONCE, partial(_measure, usual_way=True))

WAKE = Row("wake", (_OURS, _USUAL), _wake_lines)
WAKE_COMPUTE = Row(
    "wake-compute", (Trial("wake-compute", Pace.ALONE, _measure_compute),), _compute_lines
)
LARGE = Row("large", (Trial("large", Pace.ALONE, _measure_large), _OURS), _large_lines)
RATE_LIMIT = Row(
    "rate-limit", (Trial("rate-limit", Pace.IN_TURN, _measure_limited),), _limited_lines
)
