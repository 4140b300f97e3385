"""The planner, which turns a snapshot into actions and the new cache.

It has three stages: decisions for the fleet, one step for each slice, and one decision for each
job. An exception costs only the slice, the job or the decision in which it was raised.
"""

from collections.abc import Collection

from msgspec import Struct, structs

from slurm_tpu.core.fleet import failback, placement, pools, precedence, rollouts, sharing, warm
from slurm_tpu.core.fleet.fleet import Fleet, benched_nodesets
from slurm_tpu.core.fleet.pool_line import pool_lines
from slurm_tpu.core.fleet.queue import Queue
from slurm_tpu.core.jobs.decisions import JobStage
from slurm_tpu.core.jobs.stalls import Stall
from slurm_tpu.core.model.actions import CallCloud, ChangeJob, JobDecision
from slurm_tpu.core.model.cache_state import CacheState, Phase
from slurm_tpu.core.model.cloud import CloudSlice, Ref
from slurm_tpu.core.model.events import EventKind
from slurm_tpu.core.model.inventory import take_inventory
from slurm_tpu.core.model.problems import Problems
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.snapshot import Adopt, Snapshot
from slurm_tpu.core.model.step import Step
from slurm_tpu.core.model.view import SliceView, build_views
from slurm_tpu.core.slice import destroy, machine


class Plan(Struct, frozen=True):
    cache_state: CacheState
    steps: dict[str, Step]  # by slice: those that change something
    jobs: dict[int, JobDecision]  # by job; sent to Slurm in one batch with the steps' actions
    # Comments for pending jobs whose nodeset is closed, by text; "" erases. Nothing waits for them.
    notices: dict[str, tuple[ChangeJob, ...]]
    to_recheck: dict[str, list[Ref]]  # slices that wait for a second read, and where to read
    to_ask: frozenset[str]  # those of them whose hosts must be asked about their chips too
    problems: dict[str, str]  # by slice, or by the job or decision that failed
    notes: dict[str, str]
    foreign: tuple[CloudSlice, ...]
    stalls: tuple[Stall, ...]
    bench_changed: frozenset[str]  # nodesets that have become `benched`, or have ceased to be
    available_chips: dict[str, int]  # by pool, for the submit guard; empty if not known
    needs_pass: bool  # slices are closed for a job that has started, and only a pass opens them

    @property
    def moving(self) -> set[str]:
        """Returns the slices for which another round is worth making at once."""
        return {
            name
            for name, step in self.steps.items()
            if (step.actions and not step.routine) or step.record.wait.on is WaitingOn.PLACEMENT
        }.union(*(decision.slices for decision in self.jobs.values()))


def plan(snapshot: Snapshot) -> Plan:
    config, policy, problems = snapshot.config, snapshot.policy, Problems()
    inventory = take_inventory(snapshot.cloud, config, snapshot.site.owner, problems.guard)
    unreadable = set(problems.found)  # slices that would seem to have no TPU
    fleet = Fleet(snapshot, inventory, problems.guard)
    for name in unreadable:
        fleet.limits.mark_uncounted(name)
    views = [view for view in _views(fleet) if view.name not in unreadable]
    queue = Queue(fleet, views) if policy.slices is None and not policy.intent else None
    views = _decide_for_fleet(views, queue, fleet, problems.found)

    jobs = JobStage(fleet)
    slices = _SliceStage(fleet, jobs, problems)
    for view in views:
        if view.name not in policy.busy:
            with problems.guard(view.name):
                slices.decide(view)
    jobs.decide(slices.quiet, queue)

    cached = structs.replace(
        fleet.cache_state(), first_in_line=jobs.first_in_line, idle_warnings=jobs.idle_warnings
    )
    benched = benched_nodesets(snapshot.cache_state, config) ^ benched_nodesets(cached, config)
    return Plan(
        cache_state=cached,
        steps=slices.taken,
        jobs=jobs.decisions,
        notices=jobs.notices,
        to_recheck=slices.to_recheck | jobs.to_recheck,
        to_ask=frozenset(jobs.to_ask),
        problems=problems.found,
        notes=slices.notes,
        foreign=tuple(found for group in inventory.foreign.values() for found in group),
        stalls=tuple(jobs.stalls),
        bench_changed=frozenset(benched),
        available_chips=fleet.available_chips,
        needs_pass=_first_has_started(snapshot.cache_state, slices.taken),
    )


def _first_has_started(before: CacheState, steps: dict[str, Step]) -> bool:
    """Returns whether these steps begin to wake a slice for a job that was first for a pool."""
    firsts = {each.job for each in before.precedence.values() if each.job}
    woken = (step.record for step in steps.values() if _begins_wake(step))
    return bool(firsts) and any(record.wake.job in firsts for record in woken)


def _begins_wake(step: Step) -> bool:
    return any(event.event is EventKind.REQUESTED for event in step.events)


def _views(fleet: Fleet) -> list[SliceView]:
    snapshot, intent = fleet.snapshot, fleet.snapshot.policy.intent
    if isinstance(intent, Adopt):
        with fleet.guard("the TPUs to adopt"):
            return destroy.views_to_adopt(snapshot, fleet.inventory, intent)
        return []
    views = build_views(snapshot, fleet.inventory, fleet.guard)
    return [view for view in views if view.name in intent.slices] if intent else views


def _decide_for_fleet(
    views: list[SliceView], queue: Queue | None, fleet: Fleet, failed: Collection[str]
) -> list[SliceView]:
    """Returns the views, each with the fleet's decisions that concern it.

    Only a plan that covers every slice has a `queue`, and chooses warm slices and rollouts. It
    leaves out a nodeset with a slice that has `failed`, as both go by counting all of its slices.
    """
    snapshot, guard = fleet.snapshot, fleet.guard
    free: dict[str, int] = {}
    with guard("the pools' chips"):
        free = pools.hand_out_chips(views, fleet) if snapshot.config.pools else {}
    with guard("the choice of zones"):
        views = placement.place_jobs(views, fleet)
    if queue is None:
        return views
    spare: dict[str, int] = {}
    fleet.closed_for_pool, fleet.preemptors = {}, {}
    with guard("the pools' lines"):
        lines = list(pool_lines(queue))
        for line in lines:
            fleet.closed_for_pool |= precedence.closures(line)
            fleet.preemptors |= precedence.preemptors(line)
            fleet.pool_requeues += precedence.requeues(line)
        spare = warm.spare_chips(free, {line.pool for line in lines if line.first}, views)
    skipped = {snapshot.slices[name].nodeset.name for name in failed if name in snapshot.slices}
    with guard("keep_warm"):
        views = warm.choose_warm(views, queue, spare, skipped)
    fleet.closed_slices = {}
    with guard("shared hosts"):
        fleet.closed_slices |= sharing.closures(queue)
    with guard("the way back to earlier capacity"):
        views = failback.choose(views, queue, spare)
    with guard("rollouts"):
        return rollouts.choose_replacements(views, fleet, skipped)
    return views


class _SliceStage:
    """Takes each slice's step, unless the cap on deletions or a due second read holds it back."""

    def __init__(self, fleet: Fleet, jobs: JobStage, problems: Problems) -> None:
        self.taken: dict[str, Step] = {}
        self.quiet: dict[str, SliceView] = {}  # slices that change nothing but their record
        self.to_recheck: dict[str, list[Ref]] = {}
        self.notes: dict[str, str] = {}
        self._fleet = fleet
        self._jobs = jobs
        self._problems = problems
        # The cap is on the deletions in one pass that nobody has asked for.
        limits, tpus = fleet.snapshot.config.limits, len(fleet.inventory.ours)
        cap = max(limits.deletions_floor, tpus * limits.deletions_percent // 100)
        self._deletions_left = cap - fleet.snapshot.policy.inferred_so_far

    def decide(self, view: SliceView) -> None:
        fleet, name = self._fleet, view.name
        if _has_nothing_to_do(view, fleet):
            self.quiet[name] = view
            return
        step = self._capped(view, machine.decide(view, fleet))
        if step.actions:
            fleet.throttles.count(a for a in step.actions if isinstance(a, CallCloud))
        if step.problem:
            self._problems.found[name] = step.problem
        if step.note:
            self.notes[name] = step.note
        if step.needs_second_read and name not in view.snapshot.cloud.rechecked:
            self.to_recheck[name] = view.refs
            return
        acts = step.actions or step.job_news
        if acts or step.effects or step.record != view.record or _has_stale_entry(view):
            fleet.accept(view, step)
            self.taken[name] = step  # its record is saved now, even if the next line raises
            self.taken[name] = self._jobs.take_over(view, step)
        if not acts:
            self.quiet[name] = view

    def _capped(self, view: SliceView, step: Step) -> Step:
        if step.inferred and not view.snapshot.policy.uncapped and self._deletions_left <= 0:
            note = f"held back by the cap on deletions ({step.why}); --no-cap lifts it"
            return Step(view.record, note=note)
        self._deletions_left -= step.inferred
        return step


def _has_nothing_to_do(view: SliceView, fleet: Fleet) -> bool:
    """Returns whether the slice sleeps with no TPU, no job and nothing left to finish.

    Most slices of a large fleet do, so this spares them the state machine. It may return True only
    where the machine would change nothing, and a test holds it to that.
    """
    record, snapshot = view.record, view.snapshot
    if record.phase is not Phase.ASLEEP or not view.slice or view.slice.static or view.warm:
        return False
    if record.tpu.ref or record.requeue or record.warm or record.kept_until:
        return False
    if view.cloud_slice or view.foreign or view.jobs or record.wake.timeout_restarted_at:
        return False
    if snapshot.policy.intent or view.name in snapshot.cache_state.requests or not view.in_slurm:
        return False
    no_address = snapshot.config.slurm.placeholder_address
    if not all(
        host.plainly_asleep and host.address in (host.name, no_address) for host in view.hosts
    ):
        return False
    return not fleet.bench_cause(view)


def _has_stale_entry(view: SliceView) -> bool:
    """Returns whether the cache has an overtaken request, or the record of a slice that is gone."""
    cached = view.snapshot.cache_state
    overtaken = view.request is None and view.name in cached.requests
    return overtaken or (not view.slice and not view.record.tpu.ref and view.name in cached.records)
