"""The planner: a snapshot in, each slice's next step and the new cache out.

The fleet's decisions come first, and then each slice takes one step.
"""

from msgspec import Struct, structs

from slurm_tpu.core.fleet.decisions import decide_for_fleet
from slurm_tpu.core.fleet.fleet import Fleet, benched_nodesets
from slurm_tpu.core.fleet.stalls import Stall
from slurm_tpu.core.model.actions import CallCloud
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.cloud import CloudSlice, Ref
from slurm_tpu.core.model.inventory import Inventory, take_inventory
from slurm_tpu.core.model.snapshot import Adopt, Snapshot
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.core.model.step import Step
from slurm_tpu.core.model.view import SliceView, build_views
from slurm_tpu.core.slice import destroy, job_comments, machine, whole_job


class Plan(Struct, frozen=True):
    cache_state: CacheState
    steps: dict[str, Step]  # by slice: those that change something
    to_recheck: dict[str, list[Ref]]  # slices that wait for a second read, and where to read
    problems: dict[str, str]
    notes: dict[str, str]
    foreign: tuple[CloudSlice, ...]
    stalls: tuple[Stall, ...] = ()
    bench_changed: frozenset[str] = frozenset()  # nodesets that it has benched or returned

    @property
    def moving(self) -> set[str]:
        """The slices for which another round is worth making at once."""
        return {
            name
            for name, step in self.steps.items()
            if (step.actions and not step.routine) or step.record.wait.on is WaitingOn.PLACEMENT
        }


def plan(snapshot: Snapshot) -> Plan:
    config = snapshot.config
    inventory = take_inventory(snapshot.cloud, config, snapshot.site.owner)
    fleet = Fleet(snapshot, inventory)
    decisions = decide_for_fleet(_views(snapshot, inventory), fleet)
    steps = _Steps(fleet)
    for view in decisions.views:
        if view.name in snapshot.policy.busy:
            continue
        try:
            step = machine.decide(view, fleet, decisions.queue.nudges.get(view.name))
        except Exception as error:  # noqa: BLE001 - one slice's trouble stays its own
            step = Step(view.record, problem=f"cannot be planned for: {error!r}")
        steps.add(view, step)
    cached = structs.replace(fleet.cache_state(), first_in_line=decisions.queue.waits)
    benched = benched_nodesets(snapshot.cache_state, config) ^ benched_nodesets(cached, config)
    return Plan(
        cache_state=cached,
        steps=job_comments.keep_most_important(steps.taken),
        to_recheck=steps.to_recheck,
        problems=steps.problems,
        notes=steps.notes,
        foreign=tuple(found for group in inventory.foreign.values() for found in group),
        stalls=decisions.queue.stalls,
        bench_changed=frozenset(benched),
    )


def deletion_cap(snapshot: Snapshot, tpus: int) -> int:
    """How many deletions that nobody has asked for one pass may make."""
    limits = snapshot.config.limits
    return max(limits.deletions_floor, tpus * limits.deletions_percent // 100)


def _views(snapshot: Snapshot, inventory: Inventory) -> list[SliceView]:
    intent = snapshot.policy.intent
    if isinstance(intent, Adopt):
        return destroy.views_to_adopt(snapshot, inventory, intent)
    views = build_views(snapshot, inventory)
    return [view for view in views if view.name in intent.slices] if intent else views


class _Steps:
    """Takes each slice's step, unless the cap on deletions or a pending recheck holds it back."""

    def __init__(self, fleet: Fleet) -> None:
        snapshot = fleet.snapshot
        self._fleet = fleet
        self._deletions_left = deletion_cap(snapshot, len(fleet.inventory.ours))
        self._deletions_left -= snapshot.policy.inferred_so_far
        self._ended_jobs: set[int] = set()
        self.taken: dict[str, Step] = {}
        self.to_recheck: dict[str, list[Ref]] = {}
        self.problems: dict[str, str] = {}
        self.notes: dict[str, str] = {}

    def add(self, view: SliceView, step: Step) -> None:
        fleet, step = self._fleet, self._capped(view, step)
        fleet.throttles.count(a for a in step.actions if isinstance(a, CallCloud))
        if problem := step.problem:
            self.problems[view.name] = problem
        if step.note:
            self.notes[view.name] = step.note
        if step.needs_second_read and view.name not in view.snapshot.cloud.rechecked:
            self.to_recheck[view.name] = view.refs
        elif step.actions or step.record != view.record or _has_stale_entry(view):
            fleet.accept(view, step)
            self.taken[view.name] = self._with_whole_job(view, step) if step.ends_job else step

    def _capped(self, view: SliceView, step: Step) -> Step:
        if step.inferred and not view.snapshot.policy.uncapped and self._deletions_left <= 0:
            note = f"held back by the cap on deletions ({step.why}); --no-cap lifts it"
            return Step(view.record, note=note)
        self._deletions_left -= step.inferred
        return step

    def _with_whole_job(self, view: SliceView, step: Step) -> Step:
        """Adds what ends the job on its other slices, once a job, however many of them fail."""
        group = whole_job.last_group(view)
        if group in self._ended_jobs:
            return step
        cause = step.record.failure.cause if step.record.failure else ""
        if actions := whole_job.give_up(view, self._fleet, cause):
            self._ended_jobs.add(group)
        return structs.replace(step, actions=tuple(dict.fromkeys((*step.actions, *actions))))


def _has_stale_entry(view: SliceView) -> bool:
    """Whether the cache has an overtaken request for it, or a record though it is no more."""
    cached = view.snapshot.cache_state
    overtaken = view.request is None and view.name in cached.requests
    return overtaken or (not view.slice and not view.record.tpu.ref and view.name in cached.records)
