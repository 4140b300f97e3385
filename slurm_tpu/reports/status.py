"""One row a slice: what Slurm, the cache and the cloud say of it, and where they differ."""

from collections.abc import Iterator
from enum import Enum

from msgspec import Struct, structs

from slurm_tpu.core import labels
from slurm_tpu.core.cloud import TpuState
from slurm_tpu.core.fleet import RENDER_AGAIN
from slurm_tpu.core.hosts import PREFIX, Host
from slurm_tpu.core.memory import Phase
from slurm_tpu.core.view import Holding, View, serves
from slurm_tpu.reports import words
from slurm_tpu.reports.rates import Rates
from slurm_tpu.reports.sight import CACHE, SLURM, Sight

UNKNOWN = "unknown"
# The cache follows Slurm and the cloud by up to a reconcile pass, which is no disagreement.
_LAG = 60


class State(str, Enum):
    ASLEEP = "asleep"
    STOPPED = "stopped"  # asleep, with a preserved TPU
    QUEUED = "queued"
    BOOTING = "booting"
    RUNNING = "running"
    IDLE = "idle"
    KEPT = "kept"  # for an admin to look at
    REPAIRING = "repairing"
    RELEASING = "releasing"
    BENCHED = "benched"  # by us, until there is capacity or the breaker closes
    DRAINED = "drained"  # by an admin, or by Slurm
    LOST = "lost"  # Slurm has it up, and its TPU is not
    LEAKED = "leaked"  # its TPU is up, and Slurm has it powered down
    STRAY = "stray"  # a TPU of ours that the config has no slice for
    UNKNOWN = "unknown"


class Row(Struct, frozen=True):
    slice: str
    nodeset: str
    hosts: tuple[str, ...]
    state: State
    slurm: str
    cache: str
    cloud: str
    job: int | None
    user: str
    type: str
    zone: str
    tier: str
    age: float | None  # seconds since its TPU was created, or last started
    hourly_cost: float | None  # None: its price or its TPU's state is unknown
    leaked_tpus: int
    detail: str
    disagreements: tuple[str, ...]
    rollout: str = ""  # where that stands, if its TPU is due to be replaced


def rows(sight: Sight) -> list[Row]:
    rates = Rates(sight.snapshot.config)
    shown = (view for view in sight.views if view.slice or view.holding or view.record.ref)
    return [
        *(row(view, sight, rates) for view in shown),
        *(_unmanaged_row(view, sight, rates) for view in sight.unmanaged),
    ]


def row(view: View, sight: Sight, rates: Rates) -> Row:
    holding, record = view.holding, view.record
    state = _state(view, sight)
    job, user = _job(view, sight)
    ref = holding.ref if holding else record.ref
    nodeset = view.slice.nodeset if view.slice else None
    wanted_type = nodeset.accelerator.name if nodeset else ""
    return Row(
        slice=view.name,
        nodeset=nodeset_name(view),
        hosts=view.host_names,
        state=state,
        slurm=UNKNOWN if SLURM in sight.missing else _slurm_word(view),
        cache=UNKNOWN if CACHE in sight.missing else record.phase.value,
        cloud=_cloud_word(view),
        job=job,
        user=user,
        type=holding.accelerator_type if holding else wanted_type,
        zone=ref.zone if ref else "",
        tier=labels.tier_of(holding.rung if holding else record.rung),
        age=_age(view),
        hourly_cost=_hourly_cost(view, rates),
        leaked_tpus=_leaked_tpus(view, state),
        detail=_detail(view),
        disagreements=tuple(_disagreements(view, sight, state)),
        rollout=view.rollout,
    )


def _unmanaged_row(view: View, sight: Sight, rates: Rates) -> Row:
    assert view.holding
    said = (words.unmanaged(view.holding),)
    return structs.replace(row(view, sight, rates), detail="", disagreements=said)


def nodeset_name(view: View) -> str:
    if view.slice:
        return view.nodeset.name
    if view.holding:
        return view.holding.labels.get(labels.NODESET, "")
    return view.name.rpartition("-")[0].removeprefix(f"{view.snapshot.config.cluster_name}-")


def _state(view: View, sight: Sight) -> State:
    if view.kept:
        return State.KEPT
    if view.slice is None:
        return State.STRAY
    if SLURM not in sight.missing:
        return _shown_state(view)
    if CACHE in sight.missing or (view.record.phase is Phase.ASLEEP and view.live):
        return State.UNKNOWN
    return _in_phase(view, view.record.phase, view.record.job_running)


def _shown_state(view: View) -> State:
    """As in the planner, Slurm's word outranks the cache's."""
    hosts = view.hosts
    if len(hosts) < len(view.host_names):
        return State.LEAKED if view.live else State.UNKNOWN
    if any(host.waking for host in hosts):
        return _in_phase(view, Phase.WAKING)
    if view.known and not view.live and any(h.registered and not h.closing for h in hosts):
        return State.LOST
    if view.occupied:
        return _in_phase(view, Phase.RUNNING, busy=True)
    if any(host.closing for host in hosts):
        return State.RELEASING
    if not any(host.asleep for host in hosts):
        held_back = any(host.down or host.drained for host in hosts)
        up = _in_phase(view, Phase.RUNNING)
        return State.DRAINED if held_back and up is State.IDLE else up
    return _resting_state(view)


def _resting_state(view: View) -> State:
    if view.live:
        return State.LEAKED
    if view.holding and view.state is not TpuState.STOPPED:
        return State.RELEASING
    if held_back := [host for host in view.hosts if host.down or host.drained]:
        return State.BENCHED if all(host.marked_by_us for host in held_back) else State.DRAINED
    return _in_phase(view, Phase.ASLEEP)


def _in_phase(view: View, phase: Phase, busy: bool = False) -> State:
    seen = view.state if view.known else view.record.seen
    if phase is Phase.WAKING:
        return State.QUEUED if view.holding and view.holding.tpu is None else State.BOOTING
    if phase is Phase.RELEASING:
        return State.RELEASING
    if phase is Phase.ASLEEP:
        return State.STOPPED if seen is TpuState.STOPPED else State.ASLEEP
    if view.known and not view.live:
        return State.LOST
    if seen is TpuState.REPAIRING:
        return State.REPAIRING
    return State.RUNNING if busy else State.IDLE


def _job(view: View, sight: Sight) -> tuple[int | None, str]:
    record = view.record
    if (
        SLURM in sight.missing
        and record.job
        and (record.job_running or record.phase is Phase.WAKING)
    ):
        return record.job, record.user
    return next(((job.id, job.user) for job in view.active_jobs), (None, ""))


def _detail(view: View) -> str:
    if view.kept:
        return f"{_reason(view)}; kept for {words.duration(view.kept_until - view.now)} more"
    return view.record.stage or _reason(view)


def _reason(view: View) -> str:
    reasons = (host.verdict or host.reason for host in view.hosts if not host.reason_is_spent)
    return next(filter(None, reasons), "").removeprefix(PREFIX).strip()


def _slurm_word(view: View) -> str:
    states = [_host_word(host) for host in view.hosts]
    states += ["absent"] * (len(view.host_names) - len(view.hosts))
    return ",".join(dict.fromkeys(states))


def _host_word(host: Host) -> str:
    if host.waking:
        word = "powering_up"
    elif host.powering_down:
        word = "powering_down"
    elif "powered_down" in host.flags:
        word = "powered_down"
    else:
        word = "allocated" if host.allocated else "up"
    return word + "+down" * host.down + "+drain" * host.drained


def _cloud_word(view: View) -> str:
    if view.holding is None:
        return "none" if view.known else UNKNOWN
    return cloud_word(view.holding)


def cloud_word(holding: Holding) -> str:
    if holding.tpu:
        return holding.tpu.state.value
    assert holding.queue
    return f"queue:{holding.queue.state.value}"


def _age(view: View) -> float | None:
    found = view.holding and (view.holding.tpu or view.holding.queue)
    started = view.record.asked_at if view.record.phase is not Phase.ASLEEP else 0
    since = max(found.created_at if found else 0, started)
    return round(max(0, view.now - since), 1) if since else None


def _hourly_cost(view: View, rates: Rates) -> float | None:
    if view.holding is None:
        return 0 if view.known else None
    total = 0.0
    for holding in (view.holding, *view.duplicates):
        if holding.state is TpuState.READY:
            tier = labels.tier_of(holding.rung)
            price = rates.of(holding.accelerator_type, tier, len(view.host_names)).dollars
            if price is None:
                return None
            total += price
    return total


def _leaked_tpus(view: View, state: State) -> int:
    unwanted = state in (State.LEAKED, State.STRAY) and view.live and not view.occupied
    return unwanted + sum(extra.live for extra in view.duplicates)


def _disagreements(view: View, sight: Sight, state: State) -> Iterator[str]:
    if state is State.STRAY:
        yield "the config has no such slice"
    elif SLURM not in sight.missing and len(view.hosts) < len(view.host_names):
        yield f"Slurm lacks some of its nodes; {RENDER_AGAIN}"
    elif state is State.LEAKED:
        yield f"its TPU is {_cloud_word(view)}, but Slurm has its nodes powered down"
    elif state is State.LOST:
        tpu = f"its TPU is {_cloud_word(view)}" if view.holding else "it has no TPU"
        yield f"its nodes are taken to be up, but {tpu}"
    elif _misaddressed(view):
        yield "Slurm's addresses for its nodes are not its TPU's"
    for extra in view.duplicates:
        yield f"it has a second TPU, in {extra.ref.zone}"
    for stranger in view.strangers:
        yield f"a TPU in {stranger.ref.zone} has its name, and is not this cluster's"
    if CACHE not in sight.missing and state is not State.LOST:
        yield from _against_cache(view)


def _misaddressed(view: View) -> bool:
    holding = view.holding
    up = [host for host in view.hosts if host.registered and host.has_address]
    if holding is None or holding.state is not TpuState.READY:
        return False
    return not all(serves(holding, [host]) for host in up)


def _against_cache(view: View) -> Iterator[str]:
    holding, record = view.holding, view.record
    changed = max(record.since, record.call.at if record.call else 0)
    if view.now < changed + _LAG or not view.known:
        return
    if holding and holding.ref != record.ref:
        yield f"the cache does not know of its TPU in {holding.ref.zone}"
    elif holding is None and record.ref and record.seen and record.phase is not Phase.RELEASING:
        yield f"the cache has a TPU in {record.ref.zone} that the cloud does not"
