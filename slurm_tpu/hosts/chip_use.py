"""Adds up what a slice's hosts say of their chips. Whatever no host has said is unknown."""

from collections.abc import Mapping

from slurm_tpu.core.model.chips import ChipsNow, ChipUse, highest, mean
from slurm_tpu.words import printable
from slurm_tpu.worker.questions import Period, Summary

_MOST_ERRORS = 5
_NO_METRICS = "libtpu has served no metrics for chips that a process held"


def summed(period: Period, chips: int, hosts: Mapping[str, Summary], why_unknown: str) -> ChipUse:
    """Returns the use of a slice with that many chips, from the hosts that have answered."""
    seconds, found = period.end - period.start, hosts.values()
    cycles = {name: each.duty / _known(each) for name, each in hosts.items() if _known(each) > 0}
    least_busy = min(cycles, key=cycles.__getitem__, default="")
    errors = (printable(f"{name}: {text}", 400) for name in hosts for text in hosts[name].errors)
    unknown = chips * seconds - sum(map(_known, found))
    return ChipUse(
        seconds=round(seconds, 3),
        unopened=round(sum(each.unopened for each in found), 1),
        idle=round(sum(each.idle for each in found), 1),
        busy=round(sum(each.busy for each in found), 1),
        unknown=round(max(0.0, unknown), 1),
        duty=round(sum(each.duty for each in found), 1),
        hbm_peak=max((each.hbm_peak for each in found), default=0),
        hbm_total=max((each.hbm_total for each in found), default=0),
        duty_series=tuple(map(mean, zip(*(each.duty_series for each in found), strict=False))),
        hbm_series=tuple(map(highest, zip(*(each.hbm_series for each in found), strict=False))),
        least_busy_host=least_busy,
        least_duty_cycle=round(cycles.get(least_busy, 0.0), 3),
        errors=tuple(errors)[:_MOST_ERRORS],
        why_unknown=why_unknown or (_NO_METRICS if unknown > chips * seconds / 10 else ""),
    )


def counted(chips: int, answers: list[Summary], all_answered: bool) -> ChipsNow:
    samples = [answer.sample for answer in answers]
    known = sum(each.unopened + each.idle + each.busy for each in samples)
    return ChipsNow(
        unopened=sum(each.unopened for each in samples),
        idle=sum(each.idle for each in samples),
        busy=sum(each.busy for each in samples),
        unknown=max(0, chips - known),
        duty_cycle=round(sum(each.duty for each in samples) / known, 3) if known else None,
        hbm_used=max((each.hbm_used for each in samples), default=0),
        hbm_total=max((each.hbm_total for each in samples), default=0),
        unused_for=round(min(each.unused_for for each in answers), 1) if all_answered else 0,
    )


def _known(summary: Summary) -> float:
    return summary.unopened + summary.idle + summary.busy
