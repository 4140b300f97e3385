"""One round of observe, plan, apply. Resume, suspend and reconcile differ only in their slices."""

import logging
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass

from msgspec import structs

from slurm_tpu.config.model import Config
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.snapshot import Policy, Snapshot
from slurm_tpu.core.plan import Plan, plan
from slurm_tpu.driver.apply import apply
from slurm_tpu.driver.cache_session import CacheSession
from slurm_tpu.driver.observe import Observer
from slurm_tpu.driver.ports import Ports
from slurm_tpu.hosts.deliveries import Deliveries
from slurm_tpu.state.folder import StateError

log = logging.getLogger(__name__)

_WORRYING = (EventKind.FAILED, EventKind.REFUSED, EventKind.ERROR, EventKind.ORPHANED)


@dataclass(frozen=True)
class Round:
    snapshot: Snapshot
    plan: Plan
    unreadable: tuple[str, ...]  # what could not be seen
    apply_errors: tuple[str, ...] = ()  # what could not be done
    rate_limited: bool = False


@dataclass(frozen=True)
class EngineSettings:
    config: Config
    no_creating: str = ""  # why not, where that is not the config's own doing
    watching: bool = False  # this process will make further passes


class Engine:
    def __init__(
        self,
        settings: Callable[[], EngineSettings],
        site: Callable[[], Site],
        ports: Ports,
        session: CacheSession,
    ) -> None:
        """`settings` and `site` are asked before each round, as a process may outlive both."""
        self.ports = ports
        self.session = session
        self._read_site = site
        self._read_settings = settings
        self._use(settings(), site())
        self._deliveries = Deliveries(ports.link)
        self._held: frozenset[str] = frozenset()
        self._unclaimed = ""  # why claims cannot be had
        self._stopped_holders: dict[str, int] = {}

    @property
    def dials_hosts(self) -> bool:
        """Whether a host's boot waits for some process's rounds to bring it the key or a file."""
        return self._site.needs_link(self.config.auth)

    def hold(self, names: Iterable[str]) -> frozenset[str]:
        """Keeps those of the slices that no other process has, and lets all others go."""
        before, self._held = self._held, self._claim(names)
        self._release(before)
        return self._held

    def round(self, policy: Policy) -> Round:
        """Observes, plans and applies. Raises SlurmError, having done nothing, without Slurm."""
        snapshot = self._deliveries.follow(self._observe(policy, self.session.recover()))
        draft = plan(snapshot)
        names = draft.steps.keys() | draft.to_recheck.keys()
        if not names and draft.cache_state == snapshot.cache_state:
            return _result(snapshot, snapshot, draft, {})
        claimed = self._claim(names)
        try:
            refs = {name: refs for name, refs in draft.to_recheck.items() if name in claimed}
            second, faults = self._observer.recheck(snapshot, refs)
            final = self._commit(second, claimed)
            apply_errors = self._record(final) + apply(
                second, final.steps, self.ports, self.session
            )
        finally:
            self._release(claimed)
        _log(final, apply_errors)
        return _result(snapshot, second, _merge(draft, final, claimed), faults, tuple(apply_errors))

    def dry_run(self, policy: Policy) -> Round:
        """What a round would do."""
        snapshot = self._observe(policy, self.session.read())
        second, faults = self._observer.recheck(snapshot, plan(snapshot).to_recheck)
        return _result(snapshot, second, plan(second), faults)

    def find_interrupted(self) -> frozenset[str]:
        """The running slices whose TPU has stopped working since their last round."""
        return self._observer.find_interrupted(self.session.read())

    def refresh(self) -> None:
        """Takes up any edit of the config, or of Slurm's."""
        settings, site = self._read_settings(), self._read_site()
        if (settings, site) != (self._settings, self._site):
            self._use(settings, site)

    def _use(self, settings: EngineSettings, site: Site) -> None:
        self._settings, self._site = settings, site
        self.config = settings.config
        self._observer = Observer(settings.config, self._site, self.ports, self.session)
        self.slices = self._observer.slices

    def _observe(self, policy: Policy, cache_state: CacheState) -> Snapshot:
        self.refresh()
        with suppress(StateError):  # a claim reports the folder
            stopped = self.ports.claims.stopped_holders(policy.slices or self.slices)
            policy = structs.replace(policy, stopped_holders=stopped)
        return self._observer.observe(cache_state, self._limited(policy))

    def _limited(self, policy: Policy) -> Policy:
        """The policy, less what the config, the key, a pause, the cache and the claims forbid."""
        trouble = self.session.trouble
        no_key = self._site.key_error if self.dials_hosts else ""
        try:
            paused, unread = self.ports.pauses.read(self.config), ""
        except StateError as error:
            paused, unread = {}, str(error)
        return structs.replace(
            policy,
            paused=paused,
            no_creating=self._settings.no_creating
            or self._unclaimed
            or trouble
            or unread
            or no_key,
            unsaved=bool(trouble) and not self._settings.watching,
        )

    def _commit(self, snapshot: Snapshot, claimed: frozenset[str]) -> Plan:
        """Plans again under the cache's lock: limits hold across processes, and intent is saved."""
        plans = []

        def decide(cache_state: CacheState) -> CacheState:
            # What we observed may be older than what another process has since written.
            steady = {
                n for n in claimed if _entries(cache_state, n) == _entries(snapshot.cache_state, n)
            }
            policy = structs.replace(
                self._limited(snapshot.policy),
                claimed=frozenset(steady),
                stopped_holders=self._stopped_holders,
            )
            now = self.ports.runtime.now()
            plans.append(
                plan(structs.replace(snapshot, now=now, cache_state=cache_state, policy=policy))
            )
            return plans[-1].cache_state

        self.session.update(decide, claimed)
        return plans[-1]

    def _record(self, final: Plan) -> list[str]:
        events = [event for step in final.steps.values() for event in step.events]
        try:
            self.ports.event_log.append(events)
        except StateError as error:
            return [str(error)]
        return []

    def _claim(self, names: Iterable[str]) -> frozenset[str]:
        """Claims the slices. Those of a stopped process count as ours too, but only to release."""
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
        self.session.let_go(names - self._held)
        self.ports.claims.release(names - self._held)


def _log(final: Plan, apply_errors: list[str]) -> None:
    for event in (event for step in final.steps.values() for event in step.events):
        level = logging.WARNING if event.event in _WORRYING else logging.INFO
        log.log(level, "%s: %s %s", event.slice, event.event.value, event.cause)
    for apply_error in apply_errors:
        log.warning("%s", apply_error)


def _entries(cache_state: CacheState, name: str) -> tuple[object, object]:
    return cache_state.records.get(name), cache_state.requests.get(name)


def _merge(draft: Plan, final: Plan, claimed: frozenset[str]) -> Plan:
    """The final plan, with the draft's problems and notes for slices that it had not claimed."""
    problems = {name: text for name, text in draft.problems.items() if name not in claimed}
    notes = {name: text for name, text in draft.notes.items() if name not in claimed}
    return structs.replace(final, problems=problems | final.problems, notes=notes | final.notes)


def _result(
    first: Snapshot,
    second: Snapshot,
    result: Plan,
    faults: dict[str, Fault],
    apply_errors: tuple[str, ...] = (),
) -> Round:
    unreadable = [f"cannot list TPUs in {spot}" for spot in first.cloud.unreadable_places()]
    unreadable += [f"cannot look at {name}: {fault.message}" for name, fault in faults.items()]
    records = first.cache_state.records
    found = (ref.name for ref, each in second.cloud.slices.items() if each.has_hosts)
    missed = [name for name in found if name in records and records[name].tpu.seen]
    if missed and not any(each.has_hosts for each in first.cloud.slices.values()):
        unreadable.append(f"the cloud's list of TPUs came back empty, yet {missed[0]} exists")
    all_faults = (*first.cloud.unreadable.values(), *faults.values())
    limited = any(fault.kind is FaultKind.RATE_LIMIT for fault in all_faults)
    return Round(second, result, tuple(unreadable), apply_errors, limited)
