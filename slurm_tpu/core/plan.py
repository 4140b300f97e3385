"""The planner: a snapshot in, each slice's next step and the new cache out."""

from msgspec import Struct, structs

from slurm_tpu.core import calls, components, nodes, removal, requeues, rollout, tracking
from slurm_tpu.core.actions import ChangeNodes, NodeChange
from slurm_tpu.core.cloud import Ref
from slurm_tpu.core.fleet import RENDER_AGAIN, Fleet
from slurm_tpu.core.hosts import Host
from slurm_tpu.core.memory import Memory, Phase, Program
from slurm_tpu.core.phases import intents, keeping, releasing, resting, running, stray, waking
from slurm_tpu.core.snapshot import Adopt, Destroy, Snapshot
from slurm_tpu.core.stalls import QueueReview, Stall, review_queue
from slurm_tpu.core.step import Step, after
from slurm_tpu.core.view import Holding, Inventory, View, build_views, take_inventory

# A resume that Slurm shows no sign of was started by hand if it is this fresh, and else is stale.
_FRESH = 60


class Plan(Struct, frozen=True):
    memory: Memory
    steps: dict[str, Step]  # by slice: those that change something
    to_confirm: dict[str, list[Ref]]  # slices that wait for a second look, and where to look
    problems: dict[str, str]
    notes: dict[str, str]
    strangers: tuple[Holding, ...]
    stalls: tuple[Stall, ...] = ()


def plan(snapshot: Snapshot) -> Plan:
    policy = snapshot.policy
    inventory = take_inventory(snapshot.cloud, snapshot.config, snapshot.site.owner)
    fleet = Fleet(snapshot, inventory)
    allowance = deletion_cap(snapshot, len(inventory.ours)) - policy.inferred_so_far
    steps, to_confirm, problems, notes = {}, {}, {}, {}
    views, queue = _decide_for_fleet(snapshot, inventory, fleet)
    for view in views:
        if policy.claimed is not None and view.name not in policy.claimed:
            continue
        try:
            step = _nudged(decide(view, fleet), queue.nudges.get(view.name, ()))
        except Exception as error:  # noqa: BLE001 - one slice's trouble stays its own
            step = Step(view.record, problem=f"cannot be planned for: {error!r}")
        if step.inferred and not policy.uncapped and allowance <= 0:
            held = f"held back by the cap on deletions ({step.why}); --no-cap lifts it"
            step = Step(view.record, note=held)
        allowance -= step.inferred
        fleet.reserve(step)
        problems[view.name], notes[view.name] = (
            step.problem or fleet.stopped_holder(view.name),
            step.note,
        )
        if step.confirm and view.name not in snapshot.cloud.confirmed:
            to_confirm[view.name] = view.refs
        elif step.actions or step.record != view.record or _leaves_litter(view):
            fleet.accept(view, step)
            steps[view.name] = step
    return Plan(
        memory=structs.replace(fleet.memory(), waits=queue.waits),
        steps=steps,
        to_confirm=to_confirm,
        problems={name: text for name, text in problems.items() if text},
        notes={name: text for name, text in notes.items() if text},
        strangers=tuple(found for group in inventory.strangers.values() for found in group),
        stalls=queue.stalls,
    )


def _decide_for_fleet(
    snapshot: Snapshot, inventory: Inventory, fleet: Fleet
) -> tuple[list[View], QueueReview]:
    """The slices to plan for. Only a pass over all can judge a rollout or the queue."""
    policy, unchanged = snapshot.policy, QueueReview(snapshot.memory.waits)
    if isinstance(policy.intent, Adopt):
        return intents.views_to_adopt(snapshot, inventory, policy.intent), unchanged
    views = build_views(snapshot, inventory)
    if policy.intent:
        return [view for view in views if view.name in policy.intent.slices], unchanged
    if policy.slices is not None:
        return views, unchanged
    return rollout.take_turns(views, fleet), review_queue(snapshot, views)


def _nudged(step: Step, nudges: nodes.Actions) -> Step:
    """A slice that has other business is left to it."""
    if step.actions or not nudges:
        return step
    return step.then(Step(step.record, "a job is waiting beside it", nudges))


def deletion_cap(snapshot: Snapshot, tpus: int) -> int:
    limits = snapshot.config.limits
    return max(limits.deletions_floor, tpus * limits.deletions_percent // 100)


def decide(view: View, fleet: Fleet) -> Step:
    holding, record, intent = view.holding, view.record, view.snapshot.policy.intent
    if isinstance(intent, Adopt):
        return intents.adopt(view)
    if holding and record.ref and holding.ref != record.ref and calls.in_doubt(view):
        return Step(record)
    if limited := tracking.follow_rate_limit(view):
        return limited
    step = tracking.follow_tpu(view)
    step = step.then(tracking.follow_jobs(after(view, step)))
    if view.request and (view.slice or view.name not in view.snapshot.slices):
        step = step.then(Step(structs.replace(step.record, heard=view.request.at)))
    if view.duplicates:
        step = step.then(removal.remove_duplicates(after(view, step)))
    if isinstance(intent, Destroy):
        return step.then(intents.destroy(after(view, step), fleet, intent.force))
    return _in_any_phase(view, fleet, step.then(_by_phase(after(view, step), fleet)))


def _in_any_phase(view: View, fleet: Fleet, step: Step) -> Step:
    """Adds what does not depend on the phase. Some of it waits for a step with nothing else."""
    # Slurm requeues the job of a booting host that is drained, so none may land just before that.
    if not any(isinstance(a, ChangeNodes) and a.change is NodeChange.DRAIN for a in step.actions):
        step = step.then(requeues.set_begin_time(after(view, step)))
    if step.record.phase in (Phase.RELEASING, Phase.ASLEEP):
        step = step.then(components.postpone_timeout(after(view, step)))
    if not step.actions:
        step = step.then(components.end_broken_job(after(view, step)))
    if not step.actions and (stale := nodes.forget_addresses(view)):
        step = step.then(Step(step.record, "it has no TPU", stale, confirm=True))
    return step


def _leaves_litter(view: View) -> bool:
    """A request that a later one overtook, or the empty record of a slice that is no more."""
    memory = view.snapshot.memory
    overtaken = view.request is None and view.name in memory.requests
    return overtaken or (not view.slice and not view.record.ref and view.name in memory.records)


def _by_phase(view: View, fleet: Fleet) -> Step:
    if view.kept:
        return keeping.decide(view)
    step = keeping.end(view)
    return step if step.actions else step.then(_by_slurms_phase(after(view, step), fleet))


def _by_slurms_phase(view: View, fleet: Fleet) -> Step:
    if view.slice is None:
        return stray.decide(view, fleet, "its slice has left the config")
    if len(view.hosts) < len(view.host_names):
        return _unknown_to_slurm(view, fleet)
    left = components.left_powering_up(view)
    phase = Phase.RELEASING if left else _asked_phase(view) or _shown_phase(view)
    if phase is Phase.WAKING:
        return waking.decide(view, fleet)
    if phase is Phase.RUNNING:
        return running.decide(view, fleet)
    if phase is Phase.ASLEEP:
        return resting.decide(view, fleet)
    step = releasing.decide(view, fleet)
    if step.actions and step.record.phase is Phase.RELEASING:
        return step
    return step.then(resting.tend_hosts(after(view, step), fleet))


def _unknown_to_slurm(view: View, fleet: Fleet) -> Step:
    advice = f"Slurm lacks some of its nodes; {RENDER_AGAIN}"
    step = stray.decide(view, fleet, "Slurm does not have all of its nodes")
    asked = view.request is not None and view.request.program is Program.RESUME
    if asked:
        return step.then(
            Step(structs.replace(step.record, failure=advice, since=view.now), problem=advice)
        )
    return step.then(Step(step.record, problem=step.problem or advice))


def _asked_phase(view: View) -> Phase | None:
    """What a program was called for, unless Slurm has since moved on."""
    request, hosts = view.request, view.hosts
    if request is None:
        return None
    if request.program is Program.SUSPEND:
        wanted = any(host.allocated for host in hosts) or view.active_jobs
        return None if wanted or _is_late(view) else Phase.RELEASING
    if request.program is Program.RESUME_FAIL:
        return None
    if any(host.waking for host in hosts) and not any(host.power_down_pending for host in hosts):
        return Phase.WAKING
    by_hand = view.now - request.at < _FRESH and all(map(_free_to_wake, hosts))
    return Phase.WAKING if by_hand else None


def _is_late(view: View) -> bool:
    """Whether this suspend is for the power-down that we cut short, and not for a later wake."""
    overtaken = view.record.freed_at and view.now < view.record.freed_at + _FRESH
    return bool(overtaken) and not any(host.closing or host.asleep for host in view.hosts)


def _free_to_wake(host: Host) -> bool:
    return host.asleep and not host.down and not host.marked_by_admin


def _shown_phase(view: View) -> Phase:
    """Slurm's own state is enough to go by, which is why the cache may be lost."""
    hosts, recorded = view.hosts, view.record.phase
    if any(host.closing for host in hosts):
        return Phase.RELEASING
    if any(host.asleep and host.broken and host.down for host in hosts):
        return Phase.WAKING  # ResumeTimeout has passed, and the wake has yet to be failed
    asleep = any(host.asleep for host in hosts)
    if any(host.waking for host in hosts):
        return Phase.WAKING
    if not asleep:
        return Phase.RUNNING
    return Phase.RELEASING if recorded is Phase.RELEASING else Phase.ASLEEP
