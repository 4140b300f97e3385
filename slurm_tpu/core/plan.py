"""The planner: a snapshot in, each slice's next step and the new cache out."""

from msgspec import Struct, structs

from slurm_tpu.core import calls, removal, tracking
from slurm_tpu.core.cloud import Ref
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.hosts import Host
from slurm_tpu.core.memory import Memory, Phase, Program
from slurm_tpu.core.phases import releasing, resting, running, stray, waking
from slurm_tpu.core.snapshot import Snapshot
from slurm_tpu.core.step import Step, after
from slurm_tpu.core.view import Holding, View, build_views, take_inventory

# A resume that Slurm shows no sign of was started by hand if it is this fresh, and else is stale.
_FRESH = 60


class Plan(Struct, frozen=True):
    memory: Memory
    steps: dict[str, Step]  # by slice: those that change something
    to_confirm: dict[str, list[Ref]]  # slices that wait for a second look, and where to look
    problems: dict[str, str]
    notes: dict[str, str]
    strangers: tuple[Holding, ...]


def plan(snapshot: Snapshot) -> Plan:
    policy = snapshot.policy
    inventory = take_inventory(snapshot.cloud, snapshot.config, snapshot.site.owner)
    fleet = Fleet(snapshot, inventory)
    allowance = deletion_cap(snapshot, len(inventory.ours)) - policy.inferred_so_far
    steps, to_confirm, problems, notes = {}, {}, {}, {}
    for view in build_views(snapshot, inventory):
        if policy.claimed is not None and view.name not in policy.claimed:
            continue
        try:
            step = decide(view, fleet)
        except Exception as error:  # noqa: BLE001 - one slice's trouble stays its own
            step = Step(view.record, problem=f"cannot be planned for: {error!r}")
        if step.inferred and not policy.uncapped and allowance <= 0:
            held = f"held back by the cap on deletions ({step.why}); --no-cap lifts it"
            step = Step(view.record, note=held)
        allowance -= step.inferred
        fleet.reserve(step)
        problems[view.name], notes[view.name] = step.problem, step.note
        if step.confirm and view.name not in snapshot.cloud.confirmed:
            to_confirm[view.name] = view.refs
        elif step.actions or step.record != view.record or _leaves_litter(view):
            fleet.accept(view, step)
            steps[view.name] = step
    return Plan(
        memory=fleet.memory(),
        steps=steps,
        to_confirm=to_confirm,
        problems={name: text for name, text in problems.items() if text},
        notes={name: text for name, text in notes.items() if text},
        strangers=tuple(found for group in inventory.strangers.values() for found in group),
    )


def deletion_cap(snapshot: Snapshot, tpus: int) -> int:
    limits = snapshot.config.limits
    return max(limits.deletions_floor, tpus * limits.deletions_percent // 100)


def decide(view: View, fleet: Fleet) -> Step:
    holding, record = view.holding, view.record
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
    return step.then(_by_phase(after(view, step), fleet))


def _leaves_litter(view: View) -> bool:
    """A request that a later one overtook, or the empty record of a slice that is no more."""
    memory = view.snapshot.memory
    overtaken = view.request is None and view.name in memory.requests
    return overtaken or (not view.slice and not view.record.ref and view.name in memory.records)


def _by_phase(view: View, fleet: Fleet) -> Step:
    if view.slice is None:
        return stray.decide(view, fleet, "its slice has left the config")
    if len(view.hosts) < len(view.host_names):
        return _unknown_to_slurm(view, fleet)
    phase = _asked_phase(view) or _shown_phase(view)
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
    advice = "Slurm lacks some of its nodes; run `slurm-tpu render` and restart slurmctld"
    step = stray.decide(view, fleet, "Slurm does not have all of its nodes")
    asked = view.request is not None and view.request.program is Program.RESUME
    if asked:
        return step.then(
            Step(structs.replace(step.record, failure=advice, since=view.now), problem=advice)
        )
    return step.then(Step(step.record, note=step.note or advice))


def _asked_phase(view: View) -> Phase | None:
    """What a program was called for, unless Slurm has since moved on."""
    request, hosts = view.request, view.hosts
    if request is None:
        return None
    if request.program is Program.SUSPEND:
        wanted = any(host.allocated for host in hosts) or view.active_jobs
        return None if wanted else Phase.RELEASING
    if request.program is Program.RESUME_FAIL:
        return None
    if any(host.waking for host in hosts) and not any(host.power_down_pending for host in hosts):
        return Phase.WAKING
    by_hand = view.now - request.at < _FRESH and all(map(_free_to_wake, hosts))
    return Phase.WAKING if by_hand else None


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
