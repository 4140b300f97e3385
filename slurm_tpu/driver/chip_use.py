"""Asks hosts about their jobs' chips, and keeps each job's summary and each failure's logs.

The questions run beside the loop. Only a TPU's removal and an idle job's warning or cancellation
wait for them, and only for a few seconds.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Sequence

from msgspec import structs

from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import CacheState, Run, SliceRecord
from slurm_tpu.core.model.cloud import CloudSlice
from slurm_tpu.core.model.events import Event, EventKind, HostLogs
from slurm_tpu.core.model.slices import host_run, nodeset_name
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.plan import Plan
from slurm_tpu.driver.ports import Ports
from slurm_tpu.hosts import questions
from slurm_tpu.hosts.deliveries import dial_interval
from slurm_tpu.hosts.questions import Asked
from slurm_tpu.state.chip_use import Collected, EndedRun
from slurm_tpu.state.folder import StateError
from slurm_tpu.worker.questions import Period, Summary

log = logging.getLogger(__name__)

_PATIENCE = 4  # seconds
_TRIES = 3  # for a run that has ended
_PRUNE_EVERY = 3600
_ENDED_WELL = ("COMPLETED", "CANCELLED")
_GONE = "its TPU went before its hosts could be asked again"


class Collector:
    """Holds each running job's last reading, and the ended runs that are not yet summed up."""

    def __init__(self, ports: Ports, check_lease: Callable[[], None], writes: bool) -> None:
        """Unless it `writes`, as in a dry run or a process with no lease, it changes no file."""
        self._writes = writes
        self._ports = ports
        self._check_lease = check_lease
        self._saved = ports.chip_use.read()
        self.readings = dict(self._saved.readings)
        self._ended: dict[str, list[EndedRun]] = defaultdict(list)  # with no question on its way
        for run in self._saved.ended:
            self._ended[run.event.slice].append(run)
        self._asked: list[Asked] = []
        self._pruned_at = float("-inf")

    def follow(self, snapshot: Snapshot, plan: Plan) -> None:
        """Notes the runs that the plan has seen end, and asks the hosts that are due."""
        for event in (event for step in plan.steps.values() for event in step.events):
            self._note_end(event)
        records, slices = plan.cache_state.records, snapshot.slices
        running = {name: {run.id for run in r.runs} for name, r in records.items() if r.runs}
        self.readings = {
            name: {job: each for job, each in by_job.items() if job in running[name]}
            for name, by_job in self.readings.items()
            if name in running
        }
        pause = dial_interval(sum(len(slices[name].hosts) for name in running if name in slices))
        waiting = {asked.slice for asked in self._asked}
        waiting.update(
            name
            for name, by_job in self.readings.items()
            if any(abs(snapshot.now - each.at) < pause for each in by_job.values())
        )
        due = {*self._ended, *(running.keys() - waiting)}
        scope = snapshot.policy.slices
        self._ask(snapshot, plan.cache_state, due if scope is None else due & scope)

    def read_now(self, snapshot: Snapshot, names: Collection[str]) -> None:
        """Asks these slices' hosts, and waits for them. A slow host's chips read as unknown."""
        self._await_and_take(self._ask(snapshot, snapshot.cache_state, names))

    def awaiting_evidence(self, name: str) -> Callable[[], None]:
        """Returns a function that waits for the answers that would be lost with a slice's TPU."""
        asked = [each for each in self._asked if each.slice == name and each.ended]
        return lambda: self._wait(asked)

    def collect(self) -> None:
        """Takes in the answers of each slice whose hosts have all answered or failed."""
        self._take([each for each in self._asked if all(f.done() for f in each.hosts.values())])

    def finish(self) -> None:
        """Takes in what comes within a few seconds. The next driver asks again for the rest."""
        self._await_and_take(list(self._asked))

    def _await_and_take(self, asked: list[Asked]) -> None:
        self._wait(asked)
        self._take(asked)

    def _wait(self, asked: list[Asked]) -> None:
        if asked:
            futures = [future for each in asked for future in each.hosts.values()]
            self._ports.runtime.wait(futures, _PATIENCE)

    def _note_end(self, event: Event) -> None:
        if event.event is EventKind.JOB_ENDED:
            others = dict(self.readings.get(event.slice, {}))
            last, self.readings[event.slice] = others.pop(event.job, None), others
            wants_logs = event.state not in _ENDED_WELL or bool(last and last.use.errors)
            self._ended[event.slice].append(EndedRun(event, wants_logs, last))
        elif event.event is EventKind.FAILED and event.started_at:
            self._ended[event.slice].append(EndedRun(event, wants_logs=True))

    def _ask(self, snapshot: Snapshot, state: CacheState, names: Iterable[str]) -> list[Asked]:
        """Asks the slices' hosts in one batch, and closes the runs of any TPU that has gone."""
        periods: dict[str, list[Period]] = {}
        drafts, lost = [], list[EndedRun]()
        for name in sorted(names):
            record = state.records.get(name) or SliceRecord()
            tpu = _live_tpu(record, snapshot)
            if tpu and (addresses := _addresses(tpu)):
                ended = tuple(self._ended.pop(name, ()))
                running = tuple(_running(run, record, tpu, snapshot) for run in record.runs)
                asked = questions.periods(ended, running, len(addresses))
                periods |= dict.fromkeys(addresses.values(), asked)
                drafts.append((name, ended, running, addresses))
            elif not tpu and (not record.tpu.ref or snapshot.cloud.knows(record.tpu.ref.location)):
                lost += self._ended.pop(name, ())
        futures = self._ports.link.ask(periods, snapshot.site) if periods else {}
        batch = [
            Asked(name, ended, running, {host: futures[at] for host, at in addresses.items()})
            for name, ended, running, addresses in drafts
        ]
        self._asked += batch
        self._write([e for r in lost for e in questions.closing_events(r, {}, r.failure or _GONE)])
        return batch

    def _take(self, finished: list[Asked]) -> None:
        events: list[Event] = []
        fetched: list[HostLogs | None] = []
        taken = set(map(id, finished))
        self._asked = [each for each in self._asked if id(each) not in taken]
        for asked in finished:
            answers = asked.answers()
            for place, run in enumerate(asked.ended):
                if answers.by_host or run.tries + 1 >= _TRIES:
                    events += questions.closing_events(run, answers.about(place), answers.failure)
                    fetched.append(questions.logs_of(run.event, answers.about(place)))
                else:
                    again = structs.replace(run, tries=run.tries + 1, failure=answers.failure)
                    self._ended[asked.slice].append(again)
            for place, job in enumerate(asked.running, len(asked.ended)):
                events += self._read(job, answers.about(place), answers.failure)
        if finished:
            self._write(events, list(filter(None, fetched)))

    def _read(self, job: Event, hosts: dict[str, Summary], failure: str) -> list[Event]:
        """Takes in a running job's new reading, and returns any new errors of its chips."""
        by_job = self.readings.get(job.slice, {})
        last = by_job.get(job.job)
        last = last if last and last.started_at == job.started_at else None
        new = questions.reading(job, last, hosts, failure)
        self.readings[job.slice] = by_job | {job.job: new}
        return questions.new_errors(job, new.use, last)

    def _write(self, events: Sequence[Event], fetched: Sequence[HostLogs] = ()) -> None:
        """Saves what has been learned. A failure costs only that, so it is no more than logged."""
        if not self._writes:
            return
        ports, now = self._ports, self._ports.runtime.now()
        groups = (*self._ended.values(), *(asked.ended for asked in self._asked))
        collected = Collected(dict(self.readings), tuple(run for runs in groups for run in runs))
        try:
            if events or collected != self._saved:
                self._check_lease()
                self._saved = collected
                ports.event_log.append(events)
                ports.chip_use.write(collected)
            for logs in fetched:
                ports.host_logs.add(logs)
        except StateError as error:
            log.warning("%s", error)
        if fetched or abs(now - self._pruned_at) >= _PRUNE_EVERY:
            self._pruned_at = now
            ports.host_logs.prune(now)


def _live_tpu(record: SliceRecord, snapshot: Snapshot) -> CloudSlice | None:
    """Returns the slice's TPU if it is ours and up. Any other's addresses may be a stranger's."""
    tpu = snapshot.cloud.slices.get(record.tpu.ref) if record.tpu.ref else None
    owner = snapshot.config.cluster_name, snapshot.site.owner
    return tpu if tpu and tpu.live and labels.is_ours(tpu.ref.name, tpu.labels, *owner) else None


def _addresses(tpu: CloudSlice) -> dict[str, str]:
    """Returns each host's address by its node's name, or by its VM's until their order is known."""
    nodes = zip(host_run(tpu.ref.name, len(tpu.addresses)), tpu.addresses, strict=True)
    return dict(nodes) or {name: address for address, name in tpu.vms.items()}


def _running(job: Run, record: SliceRecord, tpu: CloudSlice, snapshot: Snapshot) -> Event:
    """Returns an event that names a job which runs on the slice."""
    return Event(
        time=snapshot.now,
        slice=tpu.ref.name,
        event=EventKind.CHIP_USE,
        job=job.id,
        job_name=job.name,
        user=job.user,
        account=job.account,
        nodeset=nodeset_name(snapshot.config.cluster_name, tpu.ref.name),
        type=tpu.accelerator_type,
        hosts=len(_addresses(tpu)),
        started_at=job.started_at or record.since,
        one_chip=job.one_chip,
    )
