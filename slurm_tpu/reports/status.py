"""One row a slice: what Slurm, the cache and the cloud say of it, and where they differ."""

import shlex
from collections.abc import Iterator

from msgspec import Struct, structs

from slurm_tpu import words
from slurm_tpu.config.model import Api
from slurm_tpu.config.prices import hourly_price
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.reasons import RENDER_AGAIN
from slurm_tpu.core.model.states import Failure, SliceState, WaitingOn
from slurm_tpu.core.model.view import SliceView, serves
from slurm_tpu.core.slice.states import deadline, recorded_state_of, state_of
from slurm_tpu.reports.charges import chips_of
from slurm_tpu.reports.partial_snapshot import CACHE, SLURM, PartialSnapshot
from slurm_tpu.worker.protocol import PREFIX

# MERGED: The gcloud command that opens a shell on one host of a TPU.


def ssh_command(view: SliceView, node: str) -> str:
    """Empty unless the node's TPU is up. Without a public address it works from inside the VPC."""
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


UNKNOWN = "unknown"
# The cache follows Slurm and the cloud by up to a reconcile pass, which is no disagreement.
_LAG = 60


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
    rollout: str = ""  # where that stands, if its TPU is due to be replaced
    waiting_on: WaitingOn | None = None
    deadline: float | None = None  # of that wait
    failure: Failure | None = None  # why its last wake or run ended badly
    api: Api | None = None  # that its TPU is on
    job_name: str = ""  # its job's id as squeue shows it: 17, 17+1 or 17_3


def rows(observed: PartialSnapshot) -> list[StatusRow]:
    shown = (
        view for view in observed.views if view.slice or view.cloud_slice or view.record.tpu.ref
    )
    shown = (view for view in shown if not view.awaits_adoption)  # its TPU has a row below
    return [
        *(row(view, observed) for view in shown),
        *(_unmanaged_row(view, observed) for view in observed.unmanaged),
    ]


def row(view: SliceView, observed: PartialSnapshot) -> StatusRow:
    cloud_slice, record = view.cloud_slice, view.record
    state = _state(view, observed)
    job, user = _job(view, observed)
    ref = cloud_slice.ref if cloud_slice else record.tpu.ref
    nodeset = view.slice.nodeset if view.slice else None
    wanted_type = nodeset.accelerator.name if nodeset else ""
    return StatusRow(
        slice=view.name,
        nodeset=nodeset_name(view),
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
        hourly_cost=_hourly_cost(view),
        leaked_tpus=_leaked_tpus(view, state),
        detail=_detail(view),
        disagreements=tuple(_disagreements(view, observed, state)),
        rollout=view.rollout,
        waiting_on=record.wait.on,
        deadline=_deadline(view, observed),
        failure=record.failed_by,
        api=ref.api if ref else None,
        job_name=next((each.name for each in view.active_jobs), "") or str(job or ""),
    )


def _unmanaged_row(view: SliceView, observed: PartialSnapshot) -> StatusRow:
    assert view.cloud_slice
    said = (words.unmanaged(view.cloud_slice),)
    return structs.replace(row(view, observed), detail="", disagreements=said)


def nodeset_name(view: SliceView) -> str:
    if view.slice:
        return view.nodeset.name
    if view.cloud_slice:
        return view.cloud_slice.labels.get(labels.NODESET, "")
    return view.name.rpartition("-")[0].removeprefix(f"{view.snapshot.config.cluster_name}-")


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
        and (record.last_job.running or record.phase is Phase.WAKING)
    ):
        return record.last_job.id, record.last_job.user
    return next(((job.id, job.user) for job in view.active_jobs), (None, ""))


def _detail(view: SliceView) -> str:
    if view.kept:
        return f"{_reason(view)}; kept for {words.duration(view.kept_until - view.now)} more"
    paused = view.slice and view.nodeset.name in view.snapshot.policy.paused
    told_once = paused and all(host.marked_by_us for host in view.hosts)
    return view.record.wait.text or ("" if told_once else _reason(view))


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
    return word + "+down" * host.down + "+drain" * host.drained


def _cloud_word(view: SliceView) -> str:
    if view.cloud_slice is None:
        return "none" if view.known else UNKNOWN
    return view.cloud_slice.api_state


def _age(view: SliceView) -> float | None:
    found = view.cloud_slice
    started = view.record.wake.asked_at if view.record.phase is not Phase.ASLEEP else 0
    since = max(found.created_at if found else 0, started)
    return round(max(0, view.now - since), 1) if since else None


def _hourly_cost(view: SliceView) -> float | None:
    if view.cloud_slice is None:
        return 0 if view.known else None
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
    return unwanted + sum(extra.live for extra in view.duplicates)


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
