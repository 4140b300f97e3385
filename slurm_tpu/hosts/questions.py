"""One question to every host of a slice, and what follows from the answers."""

import pwd
from collections.abc import Iterator
from concurrent.futures import Future
from dataclasses import dataclass

from msgspec import structs

from slurm_tpu.core.model.chips import ChipUse, Reading, points_for, until_end
from slurm_tpu.core.model.events import Event, EventKind, HostLogs
from slurm_tpu.core.model.slices import Failure
from slurm_tpu.hosts import chip_use
from slurm_tpu.reports.billed_time import chips_of
from slurm_tpu.state.chip_use import EndedRun
from slurm_tpu.worker.questions import LOG_BYTES, LOG_NAMES, Answer, Period, Summary

_LOG_BYTES_A_SLICE = 2 << 20
_LOGS_A_QUESTION = 8  # runs, which keeps an answer small and quick

Outcome = Answer | str  # a host's answer, or why there is none


@dataclass(frozen=True)
class Answers:
    by_host: dict[str, Answer]
    failure: str  # why some host has given none

    def about(self, place: int) -> dict[str, Summary]:
        """Returns each host's summary of the period at that place in the question."""
        return {host: answer.summaries[place] for host, answer in self.by_host.items()}


@dataclass(frozen=True)
class Asked:
    """A question that is on its way. Its periods are those of `ended`, and then of `running`."""

    slice: str
    ended: tuple[EndedRun, ...]
    running: tuple[Event, ...]  # each names a job that runs, with the question's time
    hosts: dict[str, Future[Outcome]]

    def answers(self) -> Answers:
        found = {n: f.result() if f.done() else f"{n} is slow" for n, f in self.hosts.items()}
        return Answers(
            {name: each for name, each in found.items() if isinstance(each, Answer)},
            next((each for each in found.values() if isinstance(each, str)), ""),
        )


def periods(ended: tuple[EndedRun, ...], running: tuple[Event, ...], hosts: int) -> list[Period]:
    """Returns what to ask each host about. The logs of a large slice are cut shorter."""
    size = min(LOG_BYTES, _LOG_BYTES_A_SLICE // (hosts * len(LOG_NAMES)))
    with_logs = [run for run in ended if run.wants_logs][-_LOGS_A_QUESTION:]
    found = [_period(run.event, size if run in with_logs else 0) for run in ended]
    return [*found, *(_period(job, 0) for job in running)]


def reading(
    running: Event, last: Reading | None, hosts: dict[str, Summary], failure: str
) -> Reading:
    """Returns the new reading of a job that runs. `last` is its reading before."""
    use = _use(running, last, hosts, failure)
    now = chip_use.counted(_chips(running), list(hosts.values()), not failure)
    return Reading(running.job, running.started_at, running.time, use, now)


def closing_events(run: EndedRun, hosts: dict[str, Summary], failure: str) -> Iterator[Event]:
    """Yields the summary of a job's run, after any error of its chips that is not logged yet."""
    if run.event.event is EventKind.JOB_ENDED:
        use = _use(run.event, run.last_reading, hosts, failure)
        yield from new_errors(run.event, use, run.last_reading)
        yield structs.replace(_about(run.event, EventKind.CHIP_USE), chips=use)


def new_errors(event: Event, use: ChipUse, last: Reading | None) -> list[Event]:
    new = (text for text in use.errors if not last or text not in last.use.errors)
    return [structs.replace(_about(event, EventKind.CHIP_ERROR), cause=text) for text in new]


def logs_of(event: Event, hosts: dict[str, Summary]) -> HostLogs | None:
    """Returns the logs that came. Those of a slice that failed after its boot are no job's."""
    if not (logs := {host: each.logs for host, each in hosts.items() if each.logs}):
        return None
    if event.event is EventKind.JOB_ENDED or event.failure == Failure.BOOT:
        return HostLogs(event.time, event.slice, event.job, event.user, logs)
    return HostLogs(event.time, event.slice, 0, "", logs)


def _period(event: Event, log_bytes: int) -> Period:
    start = min(event.started_at or event.time, event.time)
    is_job = log_bytes and event.event is EventKind.JOB_ENDED
    points = points_for(event.time - start)
    uid, job = _uid(event.user) if is_job else None, event.job if event.one_chip else 0
    return Period(start, event.time, points, log_bytes, uid, job)


def _chips(event: Event) -> int:
    return 1 if event.one_chip else chips_of(event.type, event.hosts)


def _uid(user: str) -> int | None:
    try:
        return pwd.getpwnam(user).pw_uid
    except KeyError:
        return None


def _use(event: Event, last: Reading | None, hosts: dict[str, Summary], failure: str) -> ChipUse:
    """Returns what the hosts say of the run, or else the last reading if that knew more."""
    period, chips = _period(event, 0), _chips(event)
    use = chip_use.summed(period, chips, hosts, failure)
    if last is None or last.use.known <= use.known or (not failure and last.at > event.time):
        return use
    return until_end(last.use, use.seconds, chips, failure)


def _about(event: Event, kind: EventKind) -> Event:
    """Returns an event of that kind, with the other's time, slice and job."""
    return structs.replace(event, event=kind, cause="", state="", exit="", beside=())
