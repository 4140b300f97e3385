"""Builds the report of `status`: what Slurm, the cache and the cloud say of each slice and pool."""

import shlex
from collections import Counter
from collections.abc import Collection, Iterator

from msgspec import Struct, structs

from slurm_tpu import words
from slurm_tpu.config.model import Api, Config
from slurm_tpu.config.prices import hourly_price
from slurm_tpu.core.fleet.pools import Holder, Use, holders
from slurm_tpu.core.jobs import idle
from slurm_tpu.core.jobs.stalls import Stall
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.chips import CURRENT_FOR, ChipsNow
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.hosts import RENDER_AGAIN, Host
from slurm_tpu.core.model.inventory import unmanaged_warning
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.slices import Failure, SliceState, WaitingOn, nodeset_name
from slurm_tpu.core.model.view import SliceView, serves
from slurm_tpu.core.slice.states import deadline, recorded_state_of, state_of
from slurm_tpu.errors import UsageError
from slurm_tpu.reports.billed_time import HOUR, chips_of
from slurm_tpu.reports.chip_use import NOT_ASKED, IdleJob
from slurm_tpu.reports.partial_snapshot import CACHE, CLOUD, SLURM, PartialSnapshot
from slurm_tpu.worker.protocol import PREFIX

UNKNOWN = "unknown"

# The cache follows Slurm and the cloud by up to a reconcile pass, which is no disagreement.
_LAG = 60
_NAMED = 6  # holders in one sentence


class SharingJob(Struct, frozen=True):
    """A job that has one chip of a shared host."""

    job: int
    job_name: str  # as squeue shows it
    chips: ChipsNow | None
    hourly_cost: float | None  # its share of the host's, while it runs


class StatusRow(Struct, frozen=True):
    slice: str
    nodeset: str
    hosts: tuple[str, ...]
    state: SliceState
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
    rollout: str = ""  # the state of its nodeset's rollout, if its TPU is to be replaced
    waiting_on: WaitingOn | None = None
    deadline: float | None = None  # of that wait
    failure: Failure | None = None  # why its last wake or run ended badly
    api: Api | None = None  # that its TPU is on
    job_name: str = ""  # its job's id as squeue shows it: 17, 17+1 or 17_3
    chips: ChipsNow | None = None  # while a job runs, if its hosts have been asked lately
    why_unknown: str = ""  # why some of that job's chips are
    sharing: tuple[SharingJob, ...] = ()  # each job, where they share the host
    earlier_free_for: float | None = None  # seconds for which an earlier entry has had room for it


class SliceFigures(Struct, frozen=True):
    nodeset: str
    state: SliceState
    hourly_cost: float | None
    leaked_tpus: int


class HolderRow(Struct, frozen=True):
    slice: str
    chips: int
    busy: bool
    state: SliceState
    job: int | None
    user: str  # of its job, or of the last if it is idle; empty if it is warm or static
    job_name: str = ""  # as squeue shows it


class UserRow(Struct, frozen=True):
    user: str
    busy: int
    idle: int


class PoolRow(Struct, frozen=True):
    pool: str
    chips: int
    busy: int | None  # on slices that have a job; None if the sources that answer cannot tell
    idle: int | None  # on all other TPUs, those that are being deleted too
    free: int | None
    users: list[UserRow]
    holders: list[HolderRow]
    first_in_line: int | None  # of the jobs that wait in Slurm for its chips


class StatusReport(Struct, frozen=True):
    time: float
    missing: dict[str, str]
    slices: list[StatusRow]
    stalls: list[Stall] = []
    pools: list[PoolRow] = []
    paused: dict[str, str] = {}  # nodeset -> its notice
    idle_jobs: list[IdleJob] = []
    private: bool = False  # PrivateData has hidden what concerns other users


def report(observed: PartialSnapshot, nodeset: str | None, only_active: bool) -> StatusReport:
    """Returns the status of one nodeset, or of all. `only_active` leaves out sleeping slices."""
    snapshot = observed.snapshot
    shown = [each for each in rows(observed) if nodeset in (None, each.nodeset)]
    if only_active:
        shown = [r for r in shown if r.state is not SliceState.ASLEEP or r.disagreements]
    return StatusReport(
        time=snapshot.now,
        missing=observed.missing,
        slices=shown,
        stalls=[stall for stall in observed.stalls if nodeset in (None, stall.nodeset)],
        pools=pools_of([nodeset], observed) if nodeset else pool_rows(observed),
        paused={n: text for n, text in snapshot.policy.paused.items() if nodeset in (None, n)},
        idle_jobs=[each for each in idle_jobs(observed) if nodeset in (None, each.nodeset)],
    )


def idle_jobs(observed: PartialSnapshot) -> Iterator[IdleJob]:
    """Yields the jobs that have left all of their chips unused for long enough to be named."""
    warnings, now = observed.snapshot.cache_state.idle_warnings, observed.snapshot.now
    for each in idle.allocations(observed.views, observed.fleet):
        if each.is_idle:
            job, cost = each.job, jobs_hourly_cost(each.views)
            due = each.cancel_at(warnings.get(job.group, now)) if each.cancel_after else None
            nodeset = _nodeset_of(each.views[0])
            yield IdleJob(job.id, job.squeue_id, job.user, nodeset, each.unused_for, cost, due)


def refuse_unknown_nodeset(nodeset: str, found: StatusReport, config: Config) -> None:
    """Raises UsageError unless the config or a TPU has that nodeset, or the cloud is unread."""
    known = {*(each.name for each in config.nodesets), *(each.nodeset for each in found.slices)}
    if nodeset not in known and CLOUD not in found.missing:
        raise UsageError(f"there is no nodeset {nodeset!r}; choose from {', '.join(sorted(known))}")


def ssh_command(view: SliceView, node: str) -> str:
    """Returns the gcloud command that opens a shell on the node, or nothing if its TPU is not up.

    For a host with no public address, the command works from inside the VPC.
    """
    if not view.live or node not in view.host_names:
        return ""
    assert view.cloud_slice
    found, worker = view.cloud_slice, view.host_names.index(node)
    public = view.slice is not None and view.nodeset.enable_public_ip
    place = [f"--project={found.ref.project}", f"--zone={found.ref.zone}"]
    if found.ref.api is Api.TPU:
        words = ["tpus", "tpu-vm", "ssh", found.ref.name, *place, f"--worker={worker}"]
    elif worker < len(found.addresses):
        words = ["ssh", found.vms[found.addresses[worker]], *place]
    else:
        return ""
    return shlex.join(["gcloud", "compute", *words, *([] if public else ["--internal-ip"])])


def rows(observed: PartialSnapshot) -> list[StatusRow]:
    """Returns a row for each slice, and one for each TPU that we pay for and do not manage."""
    return [
        *(row(view, observed) for view in _shown(observed)),
        *(_unmanaged_row(view, observed) for view in observed.unmanaged),
    ]


def figures(observed: PartialSnapshot) -> Iterator[SliceFigures]:
    """Yields the part of each of `rows` that the metrics need, at a fraction of its cost."""
    for view in (*_shown(observed), *observed.unmanaged):
        state = _state(view, observed)
        yield SliceFigures(_nodeset_of(view), state, hourly_cost(view), _leaked_tpus(view, state))


def row(view: SliceView, observed: PartialSnapshot) -> StatusRow:
    cloud_slice, record = view.cloud_slice, view.record
    state = _state(view, observed)
    job, user = _job(view, observed)
    ref = cloud_slice.ref if cloud_slice else record.tpu.ref
    nodeset = view.slice.nodeset if view.slice else None
    wanted_type = nodeset.accelerator.name if nodeset else ""
    since = record.tpu.earlier_free_since
    return StatusRow(
        slice=view.name,
        nodeset=_nodeset_of(view),
        hosts=view.host_names,
        state=state,
        slurm=UNKNOWN if SLURM in observed.missing else _slurm_word(view),
        cache=UNKNOWN if CACHE in observed.missing else record.phase.value,
        cloud=_cloud_word(view),
        job=job,
        user=user,
        type=cloud_slice.accelerator_type if cloud_slice else wanted_type,
        zone=ref.zone if ref else "",
        tier=labels.tier_of(cloud_slice.entry if cloud_slice else record.tpu.entry),
        age=_age(view),
        hourly_cost=hourly_cost(view),
        leaked_tpus=_leaked_tpus(view, state),
        detail=_detail(view),
        disagreements=tuple(_disagreements(view, observed, state)),
        rollout=view.rollout,
        waiting_on=record.wait.on,
        deadline=_deadline(view, observed),
        failure=record.failed_by,
        api=ref.api if ref else None,
        job_name=next((each.name for each in view.active_jobs), "") or str(job or ""),
        chips=next(map(view.chips_now, view.running_jobs), None),
        why_unknown=next(filter(None, (_why_unknown(view, j) for j in view.running_jobs)), ""),
        sharing=tuple(_sharing(view, j) for j in view.active_jobs if view.has_one_chip(j)),
        earlier_free_for=round(view.now - since, 1) if since and view.live else None,
    )


def pool_rows(observed: PartialSnapshot) -> list[PoolRow]:
    return [_pool_row(name, observed) for name in observed.snapshot.config.pools]


def pools_of(nodesets: Collection[str], observed: PartialSnapshot) -> list[PoolRow]:
    """Returns a row for each pool that those nodesets draw on."""
    chosen = (each for each in observed.snapshot.config.nodesets if each.name in nodesets)
    names = dict.fromkeys(pool for each in chosen for pool in each.pool_order if pool)
    return [_pool_row(name, observed) for name in names]


def avoidable_summary(shown: list[StatusRow]) -> str:
    """Returns a sentence on the slices that an earlier capacity entry has room for, if any."""
    later = [each for each in shown if each.earlier_free_for is not None]
    if not later:
        return ""
    tiers = " and ".join(dict.fromkeys(each.tier for each in later))
    text = (
        f"{words.count(len(later), 'slice')} on {tiers}, though an earlier capacity entry has room"
    )
    if any(each.hourly_cost is None for each in later):
        return text
    hourly = sum(each.hourly_cost or 0 for each in later)
    spent = sum((each.hourly_cost or 0) * (each.earlier_free_for or 0) / HOUR for each in later)
    return f"{text}: {words.dollars(hourly)} an hour, and {words.dollars(spent)} so far"


def pool_summary(pool: PoolRow) -> str:
    """Returns words such as: pool big, 64 chips: 32 busy (ada 32), 8 idle (bob 8), 24 free."""
    if pool.busy is None or pool.idle is None:
        return f"pool {pool.pool}, {pool.chips} chips: {_free(pool)} free, and their use is unknown"
    busy = _by_user(pool.busy, "busy", {each.user: each.busy for each in pool.users})
    unused = _by_user(pool.idle, "idle", {each.user: each.idle for each in pool.users})
    return f"pool {pool.pool}, {pool.chips} chips: {busy}, {unused}, {pool.free} free"


def who_holds(pool: PoolRow) -> str:
    """Returns a sentence that names the slices with the pool's chips, the largest first."""
    named = [_holder_words(each) for each in pool.holders[:_NAMED]]
    if rest := pool.holders[_NAMED:]:
        named.append(f"{sum(each.chips for each in rest)} on {len(rest)} more slices")
    if pool.first_in_line:
        named.append(f"job {pool.first_in_line} is first in line")
    return "; ".join([f"pool {pool.pool} has {_free(pool)} of {pool.chips} chips free", *named])


def _free(pool: PoolRow) -> str:
    return "an unknown number" if pool.free is None else str(pool.free)


def _shown(observed: PartialSnapshot) -> Iterator[SliceView]:
    """Yields the slices that have a row. One whose TPU awaits adoption has that TPU's instead."""
    for view in observed.views:
        if (view.slice or view.cloud_slice or view.record.tpu.ref) and not view.awaits_adoption:
            yield view


def _unmanaged_row(view: SliceView, observed: PartialSnapshot) -> StatusRow:
    assert view.cloud_slice
    said = (unmanaged_warning(view.cloud_slice),)
    return structs.replace(row(view, observed), detail="", disagreements=said)


def _nodeset_of(view: SliceView) -> str:
    if view.slice:
        return view.nodeset.name
    if view.cloud_slice:
        return view.cloud_slice.labels.get(labels.NODESET, "")
    return nodeset_name(view.snapshot.config.cluster_name, view.name)


def _state(view: SliceView, observed: PartialSnapshot) -> SliceState:
    if SLURM not in observed.missing:
        return state_of(view)
    if CACHE in observed.missing and view.slice:
        return SliceState.UNKNOWN
    return recorded_state_of(view)


def _deadline(view: SliceView, observed: PartialSnapshot) -> float | None:
    on = view.record.wait.on
    return (deadline(on, view, observed.fleet) or None) if on else None


def _job(view: SliceView, observed: PartialSnapshot) -> tuple[int | None, str]:
    record = view.record
    if (
        SLURM in observed.missing
        and record.last_job.id
        and (record.runs or record.phase is Phase.WAKING)
    ):
        return record.last_job.id, record.last_job.user
    return next(((job.id, job.user) for job in view.active_jobs), (None, ""))


def _detail(view: SliceView) -> str:
    if view.kept:
        return f"{_reason(view)}; kept for {words.duration(view.kept_until - view.now)} more"
    paused = view.slice and view.nodeset.name in view.snapshot.policy.paused
    is_pause_notice = paused and all(host.marked_by_us for host in view.hosts)
    return view.record.wait.text or ("" if is_pause_notice else _reason(view))


def _reason(view: SliceView) -> str:
    reasons = (host.verdict or host.reason for host in view.hosts if not host.reason_is_spent)
    return next(filter(None, reasons), "").removeprefix(PREFIX).strip()


def _slurm_word(view: SliceView) -> str:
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
    if host.down:
        word += "+down"
    return f"{word}+drain" if host.drained else word


def _cloud_word(view: SliceView) -> str:
    if view.cloud_slice is None:
        return "none" if view.known else UNKNOWN
    return view.cloud_slice.api_state


def _age(view: SliceView) -> float | None:
    found = view.cloud_slice
    started = view.record.wake.asked_at if view.record.phase is not Phase.ASLEEP else 0
    since = max(found.created_at if found else 0, started)
    return round(max(0, view.now - since), 1) if since else None


def _why_unknown(view: SliceView, job: Job) -> str:
    if (reading := view.reading(job)) and view.chips_now(job):
        return reading.use.why_unknown if reading.now.unknown else ""
    return NOT_ASKED if view.now > job.started_at + CURRENT_FOR else ""


def _sharing(view: SliceView, job: Job) -> SharingJob:
    cost = jobs_hourly_cost([view]) if job.running else 0
    return SharingJob(job.id, job.squeue_id, view.chips_now(job), cost)


def _recorded_cost(view: SliceView) -> float | None:
    """Returns what a running job's TPU costs by the cache, for those who cannot read the cloud."""
    tpu = view.record.tpu
    if not (view.running_job and view.slice and tpu.ref and tpu.seen is TpuState.READY):
        return None
    accelerator, tier = view.nodeset.accelerator, labels.tier_of(tpu.entry)
    config = view.snapshot.config
    return hourly_price(config, accelerator.name, tier, tpu.ref.zone, accelerator.chips)


def jobs_hourly_cost(views: list[SliceView]) -> float | None:
    """Returns what one running job on each of the slices pays, or None if none does or is known."""
    shares = [(hourly_cost(view), len(view.running_jobs)) for view in views]
    known = [cost / jobs for cost, jobs in shares if cost is not None]
    return sum(known) if len(known) == len(shares) > 0 else None


def hourly_cost(view: SliceView) -> float | None:
    if view.cloud_slice is None:
        return 0 if view.known else _recorded_cost(view)
    total = 0.0
    for cloud_slice in (view.cloud_slice, *view.duplicates):
        if cloud_slice.state is TpuState.READY:
            type_, tier = cloud_slice.accelerator_type, labels.tier_of(cloud_slice.entry)
            chips = chips_of(type_, len(view.host_names))
            price = hourly_price(view.snapshot.config, type_, tier, cloud_slice.ref.zone, chips)
            if price is None:
                return None
            total += price
    return total


def _leaked_tpus(view: SliceView, state: SliceState) -> int:
    unwanted = (
        state in (SliceState.LEAKED, SliceState.UNCONFIGURED) and view.live and not view.occupied
    )
    return int(unwanted) + sum(extra.live for extra in view.duplicates)


def _disagreements(view: SliceView, observed: PartialSnapshot, state: SliceState) -> Iterator[str]:
    if state is SliceState.UNCONFIGURED:
        yield "the config has no such slice"
    elif SLURM not in observed.missing and not view.in_slurm:
        yield f"Slurm lacks some of its nodes; {RENDER_AGAIN}"
    elif state is SliceState.LEAKED:
        yield f"its TPU is {_cloud_word(view)}, but Slurm has its nodes powered down"
    elif state is SliceState.LOST:
        tpu = f"its TPU is {_cloud_word(view)}" if view.cloud_slice else "it has no TPU"
        yield f"its nodes are taken to be up, but {tpu}"
    elif _misaddressed(view):
        yield "Slurm's addresses for its nodes are not its TPU's"
    for extra in view.duplicates:
        yield f"it has a second TPU, in {extra.ref.zone}"
    for other in view.foreign:
        yield f"a TPU in {other.ref.zone} has its name, and is not this cluster's"
    if CACHE not in observed.missing and state is not SliceState.LOST:
        yield from _against_cache(view)


def _misaddressed(view: SliceView) -> bool:
    cloud_slice = view.cloud_slice
    up = [host for host in view.hosts if host.registered and host.has_address]
    if cloud_slice is None or cloud_slice.state is not TpuState.READY:
        return False
    return not all(serves(cloud_slice, [host]) for host in up)


def _against_cache(view: SliceView) -> Iterator[str]:
    cloud_slice, record = view.cloud_slice, view.record
    changed = max(record.since, record.tpu.call.at if record.tpu.call else 0)
    if view.now < changed + _LAG or not view.known:
        return
    if cloud_slice and cloud_slice.ref != record.tpu.ref:
        yield f"the cache does not know of its TPU in {cloud_slice.ref.zone}"
    elif (
        cloud_slice is None
        and record.tpu.ref
        and record.tpu.seen
        and record.phase is not Phase.RELEASING
    ):
        yield f"the cache has a TPU in {record.tpu.ref.zone} that the cloud does not"


def _pool_row(pool: str, observed: PartialSnapshot) -> PoolRow:
    config = observed.snapshot.config
    found = holders(pool, observed.views, observed.fleet)
    held = [_holder_row(each, observed) for each in found]
    held.sort(key=lambda each: (-each.chips, each.slice))
    busy: Counter[str] = Counter()
    unused: Counter[str] = Counter()
    for each in held:
        (busy if each.busy else unused)[each.user] += each.chips
    firsts = (job.group for line in observed.pool_lines if line.pool == pool for job in line.first)
    limits, chips = observed.fleet.limits, config.pools[pool].chips
    free = int(max(0, limits.room(limits.pools[pool]))) if observed.knows_holders else None
    if free is None or (held and SLURM in observed.missing):
        return PoolRow(pool, chips, None, None, free, [], [], None)
    return PoolRow(
        pool=pool,
        chips=chips,
        busy=busy.total(),
        idle=unused.total(),
        free=free,
        users=[UserRow(u, busy[u], unused[u]) for u, _ in (busy + unused).most_common()],
        holders=held,
        first_in_line=next(firsts, None),
    )


def _holder_row(holder: Holder, observed: PartialSnapshot) -> HolderRow:
    view, shown = holder.view, row(holder.view, observed)
    has_no_user = view.record.warm or (view.slice is not None and view.slice.static)
    user = shown.user or ("" if has_no_user else view.record.last_job.user)
    busy = holder.use is Use.BUSY or shown.job is not None
    return HolderRow(view.name, holder.chips, busy, shown.state, shown.job, user, shown.job_name)


def _by_user(total: int, word: str, chips: dict[str, int]) -> str:
    shares = ", ".join(f"{user} {count}" for user, count in chips.items() if user and count)
    return f"{total} {word} ({shares})" if shares else f"{total} {word}"


def _holder_words(holder: HolderRow) -> str:
    doing = f"job {holder.job_name} of {holder.user}" if holder.job else holder.state.value
    return f"{holder.chips} on {holder.slice} ({doing})"
