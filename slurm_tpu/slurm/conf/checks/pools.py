"""What keeps Slurm's licenses from handing out a pool's chips in order of priority."""

import math
import re
from collections import Counter
from collections.abc import Iterator

from slurm_tpu.config.problems import Invalid
from slurm_tpu.config.slurm_options import time_limit
from slurm_tpu.core.model.pools import licenses
from slurm_tpu.slurm.conf.findings import ConfFinding, error_at, warning_at
from slurm_tpu.slurm.render import guard, nodes
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.worker.protocol import split_licenses

_BF_WINDOW = re.compile(r"bf_window=([0-9]{1,9})", re.IGNORECASE)
_DEFAULT_BF_WINDOW = 1440  # minutes
_LONGEST_BF_WINDOW = 43200  # that Slurm accepts
_HELD_BACK = "the reconciler then holds smaller jobs back until the large one has its chips"


def parse_licenses(text: str) -> Counter[str]:
    """The counts in a Licenses value, or in a job's request."""
    counts: Counter[str] = Counter()
    for name, count in split_licenses(text):
        counts[name] += count
    return counts


def license_counts(target: Target) -> dict[str, int]:
    """The licenses that slurm.conf has with our Include, the site's among them."""
    ours = {each.name: each.count for each in licenses(target.config)}
    return {**parse_licenses(target.site.get("Licenses") or ""), **ours}


def taken_licenses(target: Target) -> Iterator[ConfFinding]:
    line = target.site.line("Licenses")
    theirs = parse_licenses(target.site.get("Licenses") or "")
    for each in licenses(target.config):
        if line and each.name in theirs:
            message = f"the license {each.name} stands for the chips of the pool {each.pool}"
            yield error_at(line, message, "remove it from this line, as slurm-tpu writes its own")


def pool_hazards(target: Target) -> Iterator[ConfFinding]:
    yield from _crowded_out(target)
    if not (limits := _time_limits(target)):
        return
    if (line := target.site.line("SchedulerType")) and not target.has_backfill:
        message = "without backfill, small jobs can take a pool's licenses ahead of a large one"
        yield warning_at(line, message, "set SchedulerType=sched/backfill")
    else:
        yield from _unlimited_jobs(limits)
        yield from _short_window(target, limits)


def _crowded_out(target: Target) -> Iterator[ConfFinding]:
    for each in licenses(target.config):
        for nodeset in each.nodesets:
            if nodeset.accelerator.chips > each.count:
                message = (
                    f"static slices leave {each.count} chips of the pool {each.pool}, so every job "
                    f"on {nodeset.name}, which needs {nodeset.accelerator.chips}, is refused"
                )
                fix = f"raise pools.{each.pool}.chips, or keep fewer static slices"
                yield ConfFinding("warning", message, fix)


def _unlimited_jobs(limits: dict[str, float]) -> Iterator[ConfFinding]:
    if unlimited := [name for name, minutes in limits.items() if math.isinf(minutes)]:
        yield ConfFinding(
            "note",
            f"jobs on {', '.join(unlimited)} have no time limit unless they give one, so Slurm "
            f"cannot plan a start for a large job that waits for their chips, and {_HELD_BACK}",
            "set DefaultTime or MaxTime on those partitions (partition_conf), which lets Slurm "
            "run short jobs in the gap instead",
        )


def _short_window(target: Target, limits: dict[str, float]) -> Iterator[ConfFinding]:
    chosen = _BF_WINDOW.search(target.site.get("SchedulerParameters") or "")
    window = int(chosen[1]) if chosen else _DEFAULT_BF_WINDOW
    if longer := {name: each for name, each in limits.items() if window < each < math.inf}:
        wanted = math.ceil(max(longer.values()))
        fix = f"set bf_window={wanted} in SchedulerParameters, and render again"
        yield ConfFinding(
            "note",
            f"jobs on {', '.join(longer)} may outlast bf_window ({window} minutes), beyond which "
            f"Slurm plans no start for a large job that waits for their chips, and {_HELD_BACK}",
            fix if wanted <= _LONGEST_BF_WINDOW else "lower their time limits to 30 days at most",
        )


def _time_limits(target: Target) -> dict[str, float]:
    """In minutes, each pooled partition's MaxTime, or with none its DefaultTime."""
    values = {line.value: each for line, each in target.site.resolved("PartitionName").items()}
    for nodeset in target.nodesets:
        record = nodes.partition_record(target, nodeset)
        own = {key.lower(): value for key, value in record.items()}
        values[nodeset.name] = target.site.defaults("PartitionName") | own
    return {name: _time_limit(values[name]) for name in guard.partition_licenses(target)}


def _time_limit(partition: dict[str, str]) -> float:
    longest, usual = (_minutes(partition.get(key, "")) for key in ("maxtime", "defaulttime"))
    return usual if math.isinf(longest) else longest


def _minutes(text: str) -> float:
    try:
        return time_limit(text) / 60
    except Invalid:
        return math.inf
