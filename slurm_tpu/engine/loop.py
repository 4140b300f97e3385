"""One round of observe, plan, apply. Resume, suspend and reconcile differ only in their slices."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from msgspec import structs

from slurm_tpu.config.model import Config
from slurm_tpu.core.cloud import Fault, FaultKind
from slurm_tpu.core.events import Kind
from slurm_tpu.core.memory import Memory
from slurm_tpu.core.plan import Plan, plan
from slurm_tpu.core.site import Site
from slurm_tpu.core.snapshot import Policy, Snapshot
from slurm_tpu.engine.apply import apply
from slurm_tpu.engine.journal import Journal
from slurm_tpu.engine.observe import Observer
from slurm_tpu.engine.ports import Ports
from slurm_tpu.state.folder import StateError

log = logging.getLogger(__name__)

_WORRYING = (Kind.FAILED, Kind.REFUSED, Kind.ERROR, Kind.ORPHANED)


@dataclass(frozen=True)
class Round:
    snapshot: Snapshot
    plan: Plan
    unreadable: tuple[str, ...]  # what could not be seen
    mishaps: tuple[str, ...] = ()  # what could not be done
    rate_limited: bool = False

    @property
    def acted(self) -> bool:
        return any(step.actions for step in self.plan.steps.values())


@dataclass(frozen=True)
class Settings:
    config: Config
    no_creating: str = ""  # why not, where that is not the config's own doing
    watching: bool = False  # this process will make further passes


class Engine:
    def __init__(
        self, settings: Callable[[], Settings], site: Site, ports: Ports, journal: Journal
    ) -> None:
        """`settings` is asked before each round: a resume may live for hours, through edits."""
        self.ports = ports
        self.journal = journal
        self._site = site
        self._read_settings = settings
        self._use(settings())
        self._held: frozenset[str] = frozenset()
        self._unclaimed = ""  # why claims cannot be had
        self._stopped_holders: dict[str, int] = {}

    def hold(self, names: Iterable[str]) -> frozenset[str]:
        """Keeps those of the slices that no other process has, and lets all others go."""
        before, self._held = self._held, self._claim(names)
        self._release(before)
        return self._held

    def round(self, policy: Policy) -> Round:
        """Raises SlurmError, having done nothing, if Slurm cannot be read."""
        snapshot, draft = self._draft(policy, self.journal.recover())
        names = draft.steps.keys() | draft.to_confirm.keys()
        if not names and draft.memory == snapshot.memory:
            return _result(snapshot, snapshot, draft, {})
        claimed = self._claim(names)
        try:
            refs = {name: refs for name, refs in draft.to_confirm.items() if name in claimed}
            second, faults = self._observer.look_again(snapshot, refs)
            final = self._commit(second, claimed)
            mishaps = self._record(final) + apply(second, final.steps, self.ports, self.journal)
        finally:
            self._release(claimed)
        _log(final, mishaps)
        return _result(snapshot, second, _merge(draft, final, claimed), faults, tuple(mishaps))

    def rehearse(self, policy: Policy) -> Round:
        """What a round would do."""
        snapshot, draft = self._draft(policy, self.journal.read())
        second, faults = self._observer.look_again(snapshot, draft.to_confirm)
        return _result(snapshot, second, plan(second), faults)

    def _use(self, settings: Settings) -> None:
        self._settings = settings
        self.config = settings.config
        self._observer = Observer(settings.config, self._site, self.ports, self.journal)
        self.slices = self._observer.slices

    def _draft(self, policy: Policy, memory: Memory) -> tuple[Snapshot, Plan]:
        if (settings := self._read_settings()) != self._settings:
            self._use(settings)
        with suppress(StateError):  # a claim reports the folder
            stopped = self.ports.claims.stopped_holders(policy.slices or self.slices)
            policy = structs.replace(policy, stopped_holders=stopped)
        snapshot = self._observer.observe(memory, self._limited(policy))
        return snapshot, plan(snapshot)

    def _limited(self, policy: Policy) -> Policy:
        """With what the config, the cache and the claims allow just now."""
        trouble = self.journal.trouble
        return structs.replace(
            policy,
            no_creating=self._settings.no_creating or self._unclaimed or trouble,
            forgetful=bool(trouble) and not self._settings.watching,
        )

    def _commit(self, snapshot: Snapshot, claimed: frozenset[str]) -> Plan:
        """Plans again under the cache's lock: limits hold across processes, and intent is saved."""
        plans = []

        def decide(memory: Memory) -> Memory:
            # What we observed may be older than what another process has since written.
            steady = {n for n in claimed if _entries(memory, n) == _entries(snapshot.memory, n)}
            policy = structs.replace(
                self._limited(snapshot.policy),
                claimed=frozenset(steady),
                stopped_holders=self._stopped_holders,
            )
            now = self.ports.runtime.now()
            plans.append(plan(structs.replace(snapshot, now=now, memory=memory, policy=policy)))
            return plans[-1].memory

        self.journal.update(decide, claimed)
        return plans[-1]

    def _record(self, final: Plan) -> list[str]:
        events = [event for step in final.steps.values() for event in step.events]
        try:
            self.ports.ledger.append(events)
        except StateError as error:
            return [str(error)]
        return []

    def _claim(self, names: Iterable[str]) -> frozenset[str]:
        """Those of a stopped process count as ours too, though only for releasing."""
        names, claims = frozenset(names), self.ports.claims
        self._unclaimed, self._stopped_holders = "", {}
        try:
            taken = claims.take(names)
            self._stopped_holders = claims.stopped_holders(names - taken)
            return taken.union(self._stopped_holders)
        except StateError as error:
            # Nothing is created without a claim, but releasing twice is safe.
            self._unclaimed = str(error)
            return names

    def _release(self, names: frozenset[str]) -> None:
        self.journal.let_go(names - self._held)
        self.ports.claims.release(names - self._held)


def _log(final: Plan, mishaps: list[str]) -> None:
    for event in (event for step in final.steps.values() for event in step.events):
        level = logging.WARNING if event.event in _WORRYING else logging.INFO
        log.log(level, "%s: %s %s", event.slice, event.event.value, event.cause)
    for mishap in mishaps:
        log.warning("%s", mishap)


def _entries(memory: Memory, name: str) -> tuple[object, object]:
    return memory.records.get(name), memory.requests.get(name)


def _merge(draft: Plan, final: Plan, claimed: frozenset[str]) -> Plan:
    """The final plan speaks only of the slices that it had claimed."""
    problems = {name: text for name, text in draft.problems.items() if name not in claimed}
    notes = {name: text for name, text in draft.notes.items() if name not in claimed}
    return structs.replace(final, problems=problems | final.problems, notes=notes | final.notes)


def _result(
    first: Snapshot,
    second: Snapshot,
    result: Plan,
    faults: dict[str, Fault],
    mishaps: tuple[str, ...] = (),
) -> Round:
    unreadable = [f"cannot list TPUs in {spot}" for spot in first.cloud.blind_spots()]
    unreadable += [f"cannot look at {name}: {fault.message}" for name, fault in faults.items()]
    records = first.memory.records
    missed = [r.name for r in second.cloud.tpus if r.name in records and records[r.name].seen]
    if missed and not first.cloud.tpus:
        unreadable.append(f"the cloud's list of TPUs came back empty, yet {missed[0]} exists")
    all_faults = (*first.cloud.blind.values(), *faults.values())
    limited = any(fault.kind is FaultKind.RATE_LIMIT for fault in all_faults)
    return Round(second, result, tuple(unreadable), mishaps, limited)
