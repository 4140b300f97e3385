"""Boot reports, which any user on a worker can forge."""

from collections.abc import Sequence
from typing import Annotated

import msgspec
from msgspec import Meta, Struct

from slurm_tpu.core.model.cloud import BootReport
from slurm_tpu.words import printable
from slurm_tpu.worker.protocol import REPORT_ERROR_LIMIT

_MAX_REPORT = 16 * 1024


class _Report(Struct):
    worker: int
    at: Annotated[float, Meta(ge=0, le=1e11)]  # what a date can still be made of
    stage: Annotated[str, Meta(pattern=r"^[a-z]{1,20}\Z")]
    error: str = ""


_DECODER = msgspec.json.Decoder(_Report)


def parse_reports(values: Sequence[str]) -> tuple[BootReport, ...]:
    """Read one value for each entry of the API's reply, "" where the entry has no report.

    Entries come in worker order with no worker id. A report counts only in its own worker's place,
    so that one host cannot report for another.
    """
    return tuple(
        report
        for position, report in enumerate(map(_parse, values))
        if report and report.worker == position
    )


def _parse(value: str) -> BootReport | None:
    if len(value) > _MAX_REPORT:
        return None
    try:
        report = _DECODER.decode(value)
    except (msgspec.DecodeError, RecursionError):
        return None
    # The end of an error says the most.
    error = printable(report.error, _MAX_REPORT)[-REPORT_ERROR_LIMIT:]
    return BootReport(report.worker, report.at, report.stage, error)
