"""Writes the Prometheus textfile at the end of each reconcile pass."""

from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import msgspec
from msgspec import Struct, field
from prometheus_client import generate_latest
from prometheus_client.core import (
    CounterMetricFamily,
    GaugeMetricFamily,
    HistogramMetricFamily,
    Metric,
)

from slurm_tpu.core.jobs.stalls import Stall
from slurm_tpu.core.model.chips import STATES
from slurm_tpu.core.model.cloud import FaultKind
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.slices import Failure, SliceState
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.reports import status
from slurm_tpu.reports.partial_snapshot import PartialSnapshot
from slurm_tpu.reports.usage import times_to_ready
from slurm_tpu.state import event_log
from slurm_tpu.state.folder import PRIVATE, PUBLIC, Folder, StateError

DEFAULT_FILE = "slurm-tpu.prom"
_TALLY_FILE = "tally.json"

# Prometheus cannot see the first increase of a series that was not there before.
_CLASSES = {
    EventKind.FAILED: tuple(each.value for each in Failure if each is not Failure.UNKNOWN),
    EventKind.REFUSED: ("stockout", "quota", "reservation", "transient"),
    EventKind.ERROR: tuple(kind.value for kind in FaultKind),
}
_COUNTERS = {
    EventKind.FAILED: ("failures", "Slices given up."),
    EventKind.REFUSED: ("refusals", "Zones and tiers that had no capacity when asked."),
    EventKind.ERROR: ("call_errors", "Calls to Google's APIs that were sent again."),
}
_READY_BOUNDS = (15, 30, 60, 120, 180, 300, 450, 600, 900, 1200, 1800, 3600)


class _ReadyHistogram(Struct):
    """How many times to ready fell in each bucket. The last bucket has no upper bound."""

    counts: list[int] = field(default_factory=lambda: [0] * (len(_READY_BOUNDS) + 1))
    seconds: float = 0


class _Counters(Struct):
    """The running counts behind the Prometheus counters. Losing them is only a counter reset."""

    troubles: dict[EventKind, dict[str, dict[str, int]]] = {}  # by kind, nodeset and class
    orphans: dict[str, int] = {}  # by nodeset
    chip_errors: dict[str, int] = {}  # by nodeset
    waits: dict[str, _ReadyHistogram] = {}  # by nodeset
    asked: dict[str, float] = {}  # when each wake under way began, by slice

    def add(self, events: Sequence[Event]) -> None:
        for event in events:
            if event.event in _COUNTERS:
                classes = self.troubles.setdefault(event.event, {}).setdefault(event.nodeset, {})
                classes[event.failure] = classes.get(event.failure, 0) + 1
            elif event.event is EventKind.ORPHANED:
                self.orphans[event.nodeset] = self.orphans.get(event.nodeset, 0) + 1
            elif event.event is EventKind.CHIP_ERROR:
                self.chip_errors[event.nodeset] = self.chip_errors.get(event.nodeset, 0) + 1
        for event, wait in times_to_ready(events, self.asked):
            waits = self.waits.setdefault(event.nodeset, _ReadyHistogram())
            waits.counts[bisect_left(_READY_BOUNDS, wait)] += 1
            waits.seconds += max(wait, 0)


class _ChipSums(Struct):
    """Adds up the slices on which one user's jobs run, in one nodeset."""

    chips: Counter[str] = field(default_factory=Counter)  # by state
    duty: float = 0  # in chips
    hbm: float | None = None
    unused_dollars: float = 0

    @property
    def known(self) -> int:
        return self.chips.total() - self.chips["unknown"]

    def add(self, view: SliceView, job: Job) -> None:
        now, chips = view.chips_now(job), view.nodeset.accelerator.chips
        self.chips.update(
            now.counts if now else {"unknown": 1 if view.has_one_chip(job) else chips}
        )
        if now:
            self.duty += (now.duty_cycle or 0) * (now.unopened + now.idle + now.busy)
            self.unused_dollars += (
                (status.hourly_cost(view) or 0) * (now.unopened + now.idle) / chips
            )
        if now and now.hbm_total:
            self.hbm = max(self.hbm or 0, now.hbm_used / now.hbm_total)


class _Saved(msgspec.Struct):
    bookmark: event_log.Bookmark = event_log.Bookmark()
    tally: _Counters = msgspec.field(default_factory=_Counters)


@dataclass(frozen=True)
class Textfile:
    folder: Folder
    name: str
    state: Folder

    def publish(self, observed: PartialSnapshot, stalls: Sequence[Stall], errors: int) -> None:
        """Writes the textfile. If the counts cannot be saved, raises StateError after writing."""
        tally, save_error = self._count()
        names_users = self.state.privacy().past is False
        text = generate_latest(_Collector(observed, stalls, tally, errors, names_users))
        try:
            # node_exporter reads it as a user of its own, so under PrivateData it names no user.
            self.folder.replace(self.name, text, PUBLIC)
        except OSError as error:
            raise self.folder.error(self.name, error) from error
        if save_error:
            raise save_error

    def _count(self) -> tuple[_Counters, StateError | None]:
        """Adds the new events to the saved counts. Returns the counts, and any error."""
        try:
            saved = msgspec.json.decode((self.state.path / _TALLY_FILE).read_bytes(), type=_Saved)
        except (OSError, msgspec.DecodeError, UnicodeDecodeError):
            saved = _Saved()
        try:
            events, bookmark = event_log.read_on(self.state.path, saved.bookmark)
            saved.tally.add(events)
            if bookmark != saved.bookmark:
                content = msgspec.json.encode(_Saved(bookmark, saved.tally))
                self.state.replace(_TALLY_FILE, content, PRIVATE)
        except StateError as error:
            return saved.tally, error
        except OSError as error:
            return saved.tally, self.state.error(_TALLY_FILE, error)
        return saved.tally, None


class _Collector:
    def __init__(
        self,
        observed: PartialSnapshot,
        stalls: Sequence[Stall],
        tally: _Counters,
        errors: int,
        names_users: bool,
    ) -> None:
        self._names_users = names_users
        self._observed = observed
        self._stalled = {stall.nodeset for stall in stalls}
        self._tally = tally
        self._errors = errors
        self._config = observed.snapshot.config
        self._rows = list(status.figures(observed))
        names = [nodeset.name for nodeset in self._config.nodesets]
        self._nodesets = list(dict.fromkeys([*names, *(row.nodeset for row in self._rows)]))

    def collect(self) -> Iterator[Metric]:
        now = self._observed.snapshot.now
        yield self._gauge("heartbeat_timestamp_seconds", "When the last pass ended.", {(): now})
        yield self._gauge("reconcile_errors", "Errors in the last pass.", {(): self._errors})
        yield from self._slices()
        yield from self._pools()
        yield from self._chips()
        yield from self._counters()
        yield self._time_to_ready()

    def _slices(self) -> Iterator[Metric]:
        states = Counter({(n, state.value): 0 for n in self._nodesets for state in SliceState})
        leaks = {(name,): 0 for name in self._nodesets}
        costs = {(name,): 0.0 for name in self._nodesets}
        unpriced = {(name,): 0 for name in self._nodesets}
        for row in self._rows:
            states[row.nodeset, row.state.value] += 1
            leaks[row.nodeset,] += row.leaked_tpus
            costs[row.nodeset,] += row.hourly_cost or 0
            unpriced[row.nodeset,] += row.hourly_cost is None
        fleet = self._observed.fleet
        breakers = {(n.name,): bool(fleet.breakers.cause(n)) for n in self._config.nodesets}
        stalls = {(n.name,): n.name in self._stalled for n in self._config.nodesets}
        notices = self._observed.snapshot.policy.paused
        paused = {(n.name,): n.name in notices for n in self._config.nodesets}
        unmanaged = {(): len(self._observed.unmanaged)}
        yield self._gauge("slices", "Slices, by state.", states, "nodeset", "state")
        yield self._gauge("leaked_tpus", "Live TPUs that Slurm has no use for.", leaks, "nodeset")
        yield self._gauge("dollars_per_hour", "Known price of READY TPUs.", costs, "nodeset")
        yield self._gauge("unpriced_slices", "Slices of unknown cost.", unpriced, "nodeset")
        yield self._gauge("breaker_open", "1 after too many failed TPUs.", breakers, "nodeset")
        yield self._gauge("job_stalled", "1 while its first job in line is.", stalls, "nodeset")
        yield self._gauge("paused", "1 while an admin has paused it.", paused, "nodeset")
        yield self._gauge("unmanaged_tpus", "Ours by label, and not by the config.", unmanaged)

    def _pools(self) -> Iterator[Metric]:
        rows = status.pool_rows(self._observed)
        chips = {(r.pool, use): getattr(r, use) for r in rows for use in ("busy", "idle", "free")}
        unused = {(r.pool,): max(0, 1 - (r.busy or 0) / r.chips) for r in rows}
        yield self._gauge("pool_chips", "A pool's chips, by use.", chips, "pool", "use")
        yield self._gauge("pool_unused_ratio", "The share that no job has.", unused, "pool")

    def _chips(self) -> Iterator[Metric]:
        # With no job, a nodeset has zeros under no user's name, so that a sum is 0 and not absent.
        sums = defaultdict(_ChipSums, {(name, ""): _ChipSums() for name in self._nodesets})
        for view in self._observed.views:
            for job in view.running_jobs if view.slice else ():
                sums[view.nodeset.name, self._user(job.user)].add(view, job)
        idle = Counter(
            (job.nodeset, self._user(job.user)) for job in status.idle_jobs(self._observed)
        )
        chips = {(*key, state): each.chips[state] for key, each in sums.items() for state in STATES}
        duty = {key: each.duty / each.known for key, each in sums.items() if each.known}
        hbm = {key: each.hbm for key, each in sums.items() if each.hbm is not None}
        unused = {key: each.unused_dollars for key, each in sums.items()}
        keys = ("nodeset", "user")
        yield self._gauge("job_chips", "Running jobs' chips, by state.", chips, *keys, "state")
        yield self._gauge("duty_cycle_ratio", "Their mean duty cycle, where known.", duty, *keys)
        yield self._gauge("hbm_used_ratio", "The HBM in use on their fullest chip.", hbm, *keys)
        yield self._gauge("unused_dollars_per_hour", "The price of unused ones.", unused, *keys)
        yield self._gauge("idle_jobs", "Jobs that use none.", {k: idle[k] for k in sums}, *keys)

    def _user(self, name: str) -> str:
        return name if self._names_users else ""

    def _counters(self) -> Iterator[Metric]:
        for kind, (name, meaning) in _COUNTERS.items():
            family = CounterMetricFamily(
                f"slurm_tpu_{name}", meaning, labels=_keys("nodeset", "class")
            )
            for nodeset in self._nodesets:
                counted = self._tally.troubles.get(kind, {}).get(nodeset, {})
                for class_, number in (dict.fromkeys(_CLASSES[kind], 0) | counted).items():
                    family.add_metric(self._values(nodeset, class_), number)
            yield family
        tally = self._tally
        yield self._counter(
            "orphans", "TPUs found running with nobody to want them.", tally.orphans
        )
        yield self._counter("chip_errors", "Errors from libtpu's gauges.", tally.chip_errors)

    def _counter(self, name: str, meaning: str, by_nodeset: dict[str, int]) -> Metric:
        family = CounterMetricFamily(f"slurm_tpu_{name}", meaning, labels=_keys("nodeset"))
        for nodeset, number in (dict.fromkeys(self._nodesets, 0) | by_nodeset).items():
            family.add_metric(self._values(nodeset), number)
        return family

    def _time_to_ready(self) -> Metric:
        family = HistogramMetricFamily(
            "slurm_tpu_time_to_ready_seconds",
            "From Slurm's request until every host had registered.",
            labels=_keys("nodeset"),
        )
        bounds = [*(str(float(bound)) for bound in _READY_BOUNDS), "+Inf"]
        for nodeset in self._nodesets:
            waits = self._tally.waits.get(nodeset, _ReadyHistogram())
            buckets = list(zip(bounds, accumulate(waits.counts), strict=True))
            family.add_metric(self._values(nodeset), buckets, waits.seconds)
        return family

    def _gauge(self, name: str, meaning: str, samples: Mapping[Any, float], *keys: str) -> Metric:
        family = GaugeMetricFamily(f"slurm_tpu_{name}", meaning, labels=_keys(*keys))
        for values, number in samples.items():
            family.add_metric(self._values(*values), number)
        return family

    def _values(self, *values: str) -> Sequence[str]:
        return self._config.cluster_name, *values


def _keys(*keys: str) -> Sequence[str]:
    return "cluster", *keys
