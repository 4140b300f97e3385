"""Removing what the cluster owns: drain, look again, delete, and look until nothing is left."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from functools import partial

from msgspec import structs

from slurm_tpu.core import calls, teardown
from slurm_tpu.core.actions import SlurmAction
from slurm_tpu.core.cloud import Fault, FaultKind, Ref
from slurm_tpu.core.events import Event, Kind
from slurm_tpu.core.hosts import Host
from slurm_tpu.core.memory import Call, Verb
from slurm_tpu.core.teardown import Move, Scope
from slurm_tpu.core.view import Holding, View
from slurm_tpu.engine import survey
from slurm_tpu.engine.look import Lookout
from slurm_tpu.errors import Error
from slurm_tpu.reports.sight import SLURM, Sight
from slurm_tpu.state.folder import StateError

log = logging.getLogger(__name__)

_POLL = 1
_AFTER_RATE_LIMIT = 10
# How long a source may stay silent, or Slurm take over a power-down, once all else is done.
_LINGER = 20
# Of calls by name in one go, to stay well inside the API's quota.
_BATCH = 500


@dataclass(frozen=True)
class Survey:
    sight: Sight
    views: list[View]
    targets: list[tuple[View, Holding]]
    hosts: list[Host]

    @property
    def busy(self) -> list[View]:
        return [view for view in self.views if teardown.busy(view)]


@dataclass
class Outcome:
    removed: list[Ref] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # slice -> why
    unknown: dict[str, str] = field(default_factory=dict)  # source -> why
    drained: list[str] = field(default_factory=list)  # the nodes that carry our Reason
    warnings: list[str] = field(default_factory=list)

    @property
    def proven(self) -> bool:
        return not self.left and self.unknown.keys() <= {SLURM}


@dataclass(frozen=True)
class _Removal:
    view: View
    holding: Holding
    move: Move


class Destroyer:
    """It holds the slices' claims, so that no suspend stops a TPU that it is about to delete."""

    def __init__(self, lookout: Lookout, scope: Scope, force: bool) -> None:
        self._lookout = lookout
        self._ports = lookout.ports
        self._scope = scope
        self._force = force
        self._outcome = Outcome()
        self._seen: set[Ref] = set()
        self._expected: set[Ref] = set()  # seen, and not yet known to be gone
        self._nodes: dict[str, None] = {}
        self._spared: set[str] = set()
        self._calls: dict[Ref, Call] = {}
        self._told: dict[Ref, Event] = {}  # each first call, as the ledger has it

    def plan(self) -> Survey:
        """Changes nothing. A listing may lag, so slices that it shows empty are asked for too."""
        first = self._survey()
        empty = [view for view in first.views if not view.holding]
        empty.sort(key=lambda view: all(host.asleep for host in view.hosts))
        return self._survey([ref for view in empty for ref in view.refs][:_BATCH])

    def run(self, plan: Survey, timeout: float, on_progress: Callable[[int], None]) -> Outcome:
        """Raises Error, having removed nothing, if the nodes cannot be drained."""
        runtime, names = self._ports.runtime, {view.name for view in plan.views}
        if refusals := self._ports.slurm.apply(teardown.drain(plan.hosts)):
            raise Error(f"cannot drain the nodes, so nothing was removed: {refusals[0]}")
        deadline = lingers_until = runtime.now() + timeout
        try:
            while True:
                held = self._claim(names - self._spared)
                found = self._with_operations(self._survey())
                names |= {view.name for view in found.views}
                pending = self._round(found, held)
                on_progress(len(pending))
                now = runtime.now()
                lingers_until = deadline if pending else min(lingers_until, now + _LINGER)
                if now >= lingers_until or not (pending or self._unsettled(found)):
                    return self._conclude(found, pending)
                runtime.sleep(_AFTER_RATE_LIMIT if self._rate_limited() else _POLL)
        finally:
            self._ports.claims.release(names)

    def _survey(self, also: Iterable[Ref] = ()) -> Survey:
        sight = self._lookout.look(self._expected.union(also))
        snapshot, scope = sight.snapshot, self._scope
        views = [view for view in sight.views if scope.covers(view)]
        targets = [(view, holding) for view in views for holding in scope.holdings(view)]
        unseen = {ref for ref in self._expected if not snapshot.cloud.knows(ref.project, ref.zone)}
        self._expected = unseen.union(holding.ref for _, holding in targets)
        self._seen |= self._expected
        self._nodes.update(dict.fromkeys(scope.node_names(snapshot, views)))
        known = snapshot.slurm.hosts
        return Survey(sight, views, targets, [known[n] for n in self._nodes if n in known])

    def _with_operations(self, found: Survey) -> Survey:
        """Of the calls that the cloud shows no sign of: ours, and creates that were in flight."""
        made = [(self._calls.get(holding.ref), holding) for _, holding in found.targets]
        unshown = [call for call, holding in made if call and not calls.shows(call, holding)]
        unshown += [v.record.call for v in found.views if v.record.call and not v.holding]
        names = [call.operation for call in unshown if call.operation][:_BATCH]
        operations = survey.read_operations(self._ports.cloud, self._ports.runtime, names)
        found.sight.snapshot.cloud.operations.update(operations)
        return found

    def _round(self, found: Survey, held: frozenset[str]) -> dict[str, str]:
        """Returns what each unfinished slice is waiting for."""
        self._outcome.left = {}
        self._note_gone()
        if SLURM in found.sight.missing and not self._force:
            why = f"cannot tell whether a job is on it: {found.sight.missing[SLURM]}"
            return {view.name: why for view in found.views if view.holding or view.record.ref}
        self._spare([] if self._force else found.busy)
        views = [view for view in found.views if view.name not in self._spared]
        closed = [view for view in views if teardown.closed(view)]
        power_offs = (action for view in closed for action in teardown.power_off(view))
        self._tell_slurm([*teardown.drain(found.hosts), *power_offs])
        pending = {v.name: "its nodes are not drained yet" for v in views if not teardown.closed(v)}
        hidden = self._expected.difference(holding.ref for _, holding in found.targets)
        pending |= {ref.name: f"{ref.zone} has stopped answering" for ref in hidden}
        pending |= self._remove(closed, found.sight)
        return pending | self._settle([view for view in closed if not view.holding], held)

    def _spare(self, busy: list[View]) -> None:
        """A job landed between the plan and the drain. It keeps its slice, even if it ends soon."""
        self._spared.update(view.name for view in busy)
        self._ports.claims.release(self._spared)
        why = "a job took it before the drain; run this again when that has ended, or use --force"
        self._outcome.left |= dict.fromkeys(sorted(self._spared), why)

    def _remove(self, views: list[View], sight: Sight) -> dict[str, str]:
        removals = [
            _Removal(view, held, teardown.next_move(held, self._calls.get(held.ref), view.snapshot))
            for view in views
            for held in self._scope.holdings(view)
        ]
        due = self._still_ours([each for each in removals if each.move.send][:_BATCH], sight)
        events = [event for each in due for event in self._announce(each)]
        self._write(events)
        sent = self._ports.runtime.gather([partial(self._send, each) for each in due])
        self._calls.update(zip((each.holding.ref for each in due), sent, strict=True))
        self._outcome.left |= {r.view.name: r.move.stage for r in removals if r.move.hopeless}
        return {r.view.name: r.move.stage for r in removals if not r.move.hopeless}

    def _still_ours(self, due: list[_Removal], sight: Sight) -> list[_Removal]:
        """By name, as a listing may show a TPU of ours where a stranger's now is."""
        cloud = self._lookout.look_by_name(sight.snapshot.cloud, (r.holding.ref for r in due))
        ours = Sight(structs.replace(sight.snapshot, cloud=cloud)).inventory.ours
        return [
            each
            for each in due
            if each.view.name in cloud.confirmed
            and cloud.knows(each.holding.ref.project, each.holding.ref.zone)
            and any(
                (fresh.ref, fresh.labels) == (each.holding.ref, each.holding.labels)
                for fresh in ours.get(each.view.name, ())
            )
        ]

    def _announce(self, removal: _Removal) -> list[Event]:
        ref, move = removal.holding.ref, removal.move
        assert move.send
        log.info("%s: %s in %s: %s", ref.name, move.send.value, ref.zone, teardown.REASON)
        if ref not in self._told:
            events = teardown.farewell(removal.view, removal.holding, move.send)
            self._told[ref] = events[-1]
            return events
        if move.fault is None or move.fault.kind is FaultKind.RATE_LIMIT:
            return []
        return [self._sequel(ref, Kind.ERROR, move.stage, move.fault.kind.value)]

    def _send(self, removal: _Removal) -> Call:
        ref, verb, cloud = removal.holding.ref, removal.move.send, self._ports.cloud
        assert verb
        call = calls.next_call(verb, self._calls.get(ref), self._ports.runtime.now())
        answer = survey.attempt(
            partial(cloud.withdraw if verb is Verb.WITHDRAW else cloud.delete, ref)
        )
        if isinstance(answer, Fault):
            return structs.replace(call, fault=answer)
        return structs.replace(call, operation=answer)

    def _note_gone(self) -> None:
        gone = sorted(self._calls.keys() - self._expected)
        self._write(
            [self._sequel(ref, kind) for ref in gone for kind in (Kind.GONE, Kind.RELEASED)]
        )
        for ref in gone:
            del self._calls[ref]

    def _settle(self, empty: list[View], held: frozenset[str]) -> dict[str, str]:
        """A slice with no TPU is done once nobody can be about to make one."""
        pending, done = {}, []
        for view in empty:
            if view.name not in held:
                pending[view.name] = "another slurm-tpu process is still working on it"
            elif view.known and calls.in_doubt(view):
                pending[view.name] = "a TPU that was asked for earlier may yet appear"
            elif view.known and teardown.remembered(view):
                done.append(view)
        if done:
            told, now = {ref.name for ref in self._told}, self._ports.runtime.now()
            self._write([e for v in done if v.name not in told for e in teardown.closing_events(v)])
            self._keep(
                lambda: self._ports.cache.update(now, lambda m: teardown.forget(m, done, now))
            )
        return pending

    def _unsettled(self, found: Survey) -> bool:
        spared = {h for view in found.views if view.name in self._spared for h in view.host_names}
        hosts = (host for host in found.hosts if host.name not in spared)
        return bool(found.sight.missing.keys() - {SLURM}) or not all(map(teardown.at_rest, hosts))

    def _conclude(self, found: Survey, pending: dict[str, str]) -> Outcome:
        outcome = self._outcome
        outcome.removed = sorted(self._seen - self._expected)
        outcome.left |= pending
        outcome.unknown = found.sight.missing
        outcome.drained = [host.name for host in found.hosts if host.reason == teardown.REASON]
        return outcome

    def _rate_limited(self) -> bool:
        faults = (call.fault for call in self._calls.values())
        return any(fault and fault.kind is FaultKind.RATE_LIMIT for fault in faults)

    def _sequel(self, ref: Ref, kind: Kind, cause: str = "", failure: str = "") -> Event:
        now = self._ports.runtime.now()
        return structs.replace(self._told[ref], time=now, event=kind, cause=cause, failure=failure)

    def _claim(self, names: set[str]) -> frozenset[str]:
        try:
            return self._ports.claims.take(names)
        except StateError as error:
            self._warn(str(error))
            return frozenset(names)

    def _tell_slurm(self, actions: list[SlurmAction]) -> None:
        for refusal in self._ports.slurm.apply(actions):
            self._warn(refusal)

    def _write(self, events: list[Event]) -> None:
        self._keep(lambda: self._ports.ledger.append(events))

    def _keep(self, write: Callable[[], object]) -> None:
        """An unwritable state folder must not keep a TPU alive."""
        try:
            write()
        except StateError as error:
            self._warn(str(error))

    def _warn(self, text: str) -> None:
        if text not in self._outcome.warnings:
            log.warning("%s", text)
            self._outcome.warnings.append(text)
