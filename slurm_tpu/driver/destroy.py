"""Removes the cluster's TPUs: drains their nodes, and has the driver delete until none is left."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from msgspec import Struct

from slurm_tpu.core.model import calls, labels
from slurm_tpu.core.model.cache_state import SliceRecord, TpuRecord
from slurm_tpu.core.model.cloud import CloudSlice, Ref
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.snapshot import CloudSnapshot
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import destroy
from slurm_tpu.core.slice.destroy import DestroyScope
from slurm_tpu.core.slice.failing import name_conflict
from slurm_tpu.driver import cloud_reads, unused
from slurm_tpu.driver.processes import Client
from slurm_tpu.driver.read_only import ReadOnlyObserver
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.reports.partial_snapshot import CLOUD, SLURM, PartialSnapshot
from slurm_tpu.slurm.hostlist import fold
from slurm_tpu.state.cache import DestroyTask

log = logging.getLogger(__name__)

_POLL = 1
# Seconds to wait, once all else is done, for an unreadable source or for Slurm to power nodes down.
_LINGER = 20
# The most TPUs that a plan reads by name, to stay well inside the API's quota.
_BATCH = 500
_NO_SLURM = "cannot tell whether a job is on it"


class DestroyTarget(Struct, frozen=True):
    name: str
    project: str
    zone: str
    type: str
    state: str
    jobs: list[int]


class DestroyPlan(Struct, frozen=True):
    remove: list[DestroyTarget]
    drain: list[str]
    busy: list[str]
    not_ours: list[str]  # another controller's, under our cluster_name
    missing: dict[str, str]


@dataclass(frozen=True)
class Remaining:
    """The slices, TPUs and nodes that are in scope at one moment."""

    observed: PartialSnapshot
    views: list[SliceView]
    targets: list[tuple[SliceView, CloudSlice]]
    hosts: list[Host]

    @property
    def busy(self) -> list[SliceView]:
        return [view for view in self.views if view.wanted]

    def summary(self) -> DestroyPlan:
        """Returns the plan as the admin is shown it."""
        snapshot = self.observed.snapshot
        foreign = (each for group in self.observed.inventory.foreign.values() for each in group)
        return DestroyPlan(
            remove=[
                DestroyTarget(
                    cloud_slice.ref.name,
                    cloud_slice.ref.project,
                    cloud_slice.ref.zone,
                    cloud_slice.accelerator_type,
                    cloud_slice.api_state,
                    [job.id for job in view.active_jobs],
                )
                for view, cloud_slice in self.targets
            ],
            drain=[host.name for host in self.hosts],
            busy=[view.name for view in self.busy],
            not_ours=[
                each.ref.name
                for each in foreign
                if each.labels.get(labels.CLUSTER) == snapshot.config.cluster_name
            ],
            missing=self.observed.missing,
        )


@dataclass
class Outcome:
    removed: list[Ref] = field(default_factory=list)
    left: dict[str, str] = field(default_factory=dict)  # slice -> why
    unknown: dict[str, str] = field(default_factory=dict)  # source -> why
    drained: list[str] = field(default_factory=list)  # the nodes that carry our Reason
    warnings: list[str] = field(default_factory=list)

    @property
    def proven(self) -> bool:
        """Whether the last listing has shown that nothing is left."""
        return not self.left and self.unknown.keys() <= {SLURM}


class Destroyer:
    """Closes the nodes, has the driver delete their TPUs, and checks that all are gone."""

    def __init__(self, observer: ReadOnlyObserver, scope: DestroyScope, force: bool) -> None:
        self._observer = observer
        self._ports = observer.ports
        self._scope = scope
        self._force = force
        self._outcome = Outcome()
        self._seen: set[Ref] = set()
        self._expected: set[Ref] = set()  # seen, and not yet known to be gone
        self._nodes: dict[str, None] = {}
        self._spared: set[str] = set()
        self._began_at = self._ports.runtime.now()

    def plan(self) -> Remaining:
        """Returns what would be removed.

        A listing may lag, so the slices for which it shows no TPU are also read by name.
        """
        first = self._observe()
        empty = [view for view in first.views if not view.cloud_slice]
        empty.sort(key=lambda view: all(host.asleep for host in view.hosts))
        return self._observe([ref for view in empty for ref in view.refs][:_BATCH])

    def refuse_unknown_nodeset(self, found: Remaining) -> None:
        """Raises UsageError for a misspelt nodeset, which would seem to have nothing left."""
        name, config = self._scope.nodeset, self._observer.config
        known = [nodeset.name for nodeset in config.nodesets]
        if name not in (None, *known) and not found.views and CLOUD not in found.observed.missing:
            raise UsageError(
                f"there is no nodeset {name!r}, and no TPU of ours has that label;"
                f" the config has: {', '.join(known)}"
            )

    def refuse_unless_safe(self, found: Remaining) -> None:
        """Raises Error if our TPUs cannot be told from others', or a job might be ended unasked."""
        if SLURM in found.observed.missing and not found.observed.snapshot.site.cluster_name:
            raise Error("with neither Slurm nor its slurm.conf, nothing tells which TPUs are ours")
        if SLURM in found.observed.missing and not self._force:
            raise Error("without Slurm, no node can be drained or seen to be idle; --force goes on")
        if found.busy and not self._force:
            names = fold([view.name for view in found.busy])
            raise Error(f"a job is on {names}, so nothing was changed; wait for it, or use --force")

    def run(
        self, plan: Remaining, client: Client, timeout: float, on_progress: Callable[[int], None]
    ) -> Outcome:
        """Removes the TPUs. Raises Error, having removed none, if the nodes cannot be drained."""
        runtime, names = self._ports.runtime, {view.name for view in plan.views}
        if refusals := self._ports.slurm.apply(destroy.drain(plan.hosts)):
            raise Error(f"cannot drain the nodes, so nothing was removed: {refusals[0]}")
        # Once it has answered, the driver starts no create for these slices, and stops no TPU.
        client.ask(DestroyTask(frozenset(names)))
        deadline = lingers_until = runtime.now() + timeout
        while True:
            found = self._observe()
            names |= {view.name for view in found.views}
            pending = self._round(found, client, names)
            on_progress(len(pending))
            now = runtime.now()
            lingers_until = deadline if pending else min(lingers_until, now + _LINGER)
            if now >= lingers_until or not (pending or self._unsettled(found)):
                return self._conclude(found, client, pending)
            runtime.sleep(_POLL)

    def _observe(self, also: Iterable[Ref] = ()) -> Remaining:
        observed = self._observer.observe(self._expected.union(also))
        snapshot, scope = observed.snapshot, self._scope
        views = [view for view in observed.views if scope.covers(view)]
        targets = [
            (view, cloud_slice) for view in views for cloud_slice in scope.cloud_slices(view)
        ]
        unseen = {ref for ref in self._expected if not snapshot.cloud.knows(ref.location)}
        self._expected = unseen.union(cloud_slice.ref for _, cloud_slice in targets)
        self._seen |= self._expected
        self._nodes.update(dict.fromkeys(scope.node_names(snapshot, views)))
        known = snapshot.slurm.hosts
        return Remaining(observed, views, targets, [known[n] for n in self._nodes if n in known])

    def _round(self, found: Remaining, client: Client, names: set[str]) -> dict[str, str]:
        """Drains and removes what it can, and returns what each unfinished slice waits for."""
        self._outcome.left = {}
        if SLURM in found.observed.missing and not self._force:
            why = f"{_NO_SLURM}: {found.observed.missing[SLURM]}"
            return {
                view.name: why for view in found.views if view.cloud_slice or view.record.tpu.ref
            }
        self._spare([] if self._force else found.busy)
        views = [view for view in found.views if view.name not in self._spared]
        closed = [view for view in views if destroy.closed(view)]
        power_offs = (action for view in closed for action in destroy.power_off(view))
        for refusal in self._ports.slurm.apply([*destroy.drain(found.hosts), *power_offs]):
            self._warn(refusal)
        pending = {v.name: "its nodes are not drained yet" for v in views if not destroy.closed(v)}
        hidden = self._expected.difference(cloud_slice.ref for _, cloud_slice in found.targets)
        pending |= {ref.name: f"{ref.zone} has stopped answering" for ref in hidden}
        return pending | self._remove(closed, client, frozenset(names - self._spared), found)

    def _spare(self, busy: list[SliceView]) -> None:
        """Leaves out the slices on which a job landed between the plan and the drain."""
        self._spared.update(view.name for view in busy)
        why = "a job took it before the drain; run this again when that has ended, or use --force"
        self._outcome.left |= dict.fromkeys(sorted(self._spared), why)

    def _remove(
        self, views: list[SliceView], client: Client, scope: frozenset[str], found: Remaining
    ) -> dict[str, str]:
        """Asks the driver for one step, and returns what each unfinished slice waits for.

        A slice is finished once no TPU can still appear for it.
        """
        due = [view for view in views if view.cloud_slice or destroy.in_cache(view)]
        site, no_slurm = self._observer.site, SLURM in found.observed.missing
        identity = (site.cluster_name, site.primary) if no_slurm else None
        task = DestroyTask(scope, frozenset(view.name for view in due), self._force, identity)
        for error in client.ask(task):
            self._warn(error)
        records, pending = client.state().records, {}
        for view in due:
            record = records.get(view.name, SliceRecord())
            if refusal := self._refusal(record.tpu, view.cloud_slice):
                self._outcome.left[view.name] = refusal
            elif view.awaits_adoption:
                self._outcome.left[view.name] = name_conflict(view)
            elif view.cloud_slice or (view.known and record.tpu.ref):
                pending[view.name] = record.wait.text or "its TPU is still listed"
        return pending

    def _refusal(self, tpu: TpuRecord, found: CloudSlice | None) -> str:
        """Returns why Google has turned down a call of this run, if waiting cannot mend that."""
        call, ports = tpu.call, self._ports
        if not call or not tpu.ref or call.verb.acquires or call.at < self._began_at:
            return ""
        unexplained = call.operation and not calls.has_taken_effect(call, found)
        asked = {call.operation: tpu.ref.api} if unexplained else {}
        cloud = CloudSnapshot(operations=cloud_reads.read_operations(ports, asked))
        fault = calls.call_failure(call, cloud, ports.runtime.now())
        lasting = fault is not None and fault.kind in calls.PERMANENT
        return f"cannot {call.verb.word} it: {fault.message}" if fault and lasting else ""

    def _unsettled(self, found: Remaining) -> bool:
        spared = {h for view in found.views if view.name in self._spared for h in view.host_names}
        hosts = (host for host in found.hosts if host.name not in spared)
        return bool(found.observed.missing.keys() - {SLURM}) or not all(map(destroy.at_rest, hosts))

    def _conclude(self, found: Remaining, client: Client, pending: dict[str, str]) -> Outcome:
        outcome = self._outcome
        snapshot = found.observed.snapshot
        cleanup = unused.remove(self._ports, snapshot, client.state(), self._scope.nodeset)
        for error in cleanup.errors:
            self._warn(error)
        outcome.removed = sorted(self._seen - self._expected)
        outcome.left |= pending
        outcome.unknown = found.observed.missing
        outcome.drained = [host.name for host in found.hosts if host.reason == destroy.REASON]
        return outcome

    def _warn(self, text: str) -> None:
        if text not in self._outcome.warnings:
            log.warning("%s", text)
            self._outcome.warnings.append(text)
