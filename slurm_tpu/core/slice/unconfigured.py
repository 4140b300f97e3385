"""Dealing with TPUs of ours, and with nodes, for which the config or Slurm has no slice."""

from collections.abc import Iterable, Sequence

from msgspec import structs

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet import rollouts
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.jobs import comments
from slurm_tpu.core.model import calls
from slurm_tpu.core.model.actions import NodeChange
from slurm_tpu.core.model.cache_state import FailureRecord, Phase, Program, SliceRecord
from slurm_tpu.core.model.hosts import RENDER_AGAIN, Host, our_reason
from slurm_tpu.core.model.jobs import Job, News, news_for
from slurm_tpu.core.model.slices import Failure, Slice, host_run
from slurm_tpu.core.model.snapshot import SlurmSnapshot
from slurm_tpu.core.model.step import Step, inferred, needs_recheck
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.core.slice import node_changes, releasing, running, whole_job
from slurm_tpu.core.slice.failing import fail


def decide(view: SliceView, fleet: Fleet, why: str) -> Step:
    """Returns the next step for a TPU with no slice. It is kept for as long as Slurm uses it."""
    cloud_slice = view.cloud_slice
    if cloud_slice is None:
        return _forget(view)
    resized = rollouts.resized_nodeset(view, fleet) if view.slice is None else None
    in_use = any(not host.asleep and not host.waking for host in view.hosts)
    if _in_the_way(view) and (resized or not in_use):
        if not cloud_slice.live:
            return releasing.remove(view, fleet, why)
        if view.record.phase is Phase.WAKING:
            return Step(view.record)  # it was booting when the config changed
        cause = f"the TPU behind {view.name} no longer fits the config, and is being released"
        return inferred(fail(view, cause, Failure.CONFIG))
    begun = view.record.phase is Phase.RELEASING
    if begun or cloud_slice.dead or any(host.closing for host in view.hosts):
        return releasing.decide(view, fleet, why)
    if resized and (in_use or not cloud_slice.live):
        return _replace(view, resized, fleet)
    if in_use or (view.hosts and not cloud_slice.live and cloud_slice.has_hosts):
        problem = (
            f"{why}, but Slurm still has it, so its TPU is kept; fix the config, or {RENDER_AGAIN}"
        )
        return Step(view.with_record(orphaned_since=0).record, problem=problem)
    return releasing.orphan(view, fleet, why)


def decide_without_nodes(view: SliceView, fleet: Fleet) -> Step:
    """Returns the next step for a configured slice of which Slurm lacks some nodes."""
    advice = f"Slurm lacks some of its nodes; {RENDER_AGAIN}"
    step = decide(view, fleet, "Slurm does not have all of its nodes")
    if view.request is None or view.request.program is not Program.RESUME:
        return step.plus(problem=step.problem or advice)
    failed = structs.replace(
        step.record, failure=FailureRecord(Failure.CONFIG, advice), since=view.now
    )
    return step.then(Step(failed, problem=advice))


def why_turn_away(program: Program, has_config: bool, config_error: str) -> str:
    """Returns what to tell Slurm of nodes that no slice has, or "" if a pass will release them."""
    if has_config and program is Program.SUSPEND:
        return ""
    return config_error or "it has left the config; run `sudo slurm-tpu install`"


def turn_away(
    names: Sequence[str], slurm: SlurmSnapshot, cause: str, placeholder_address: str
) -> node_changes.Actions:
    """Fails the wake of nodes that no slice has, or else drains them with the cause."""
    index, reason = slurm.index, our_reason(cause)
    hosts = [slurm.hosts[name] for name in names if name in slurm.hosts]
    failed = dict.fromkeys(host for host in hosts if host.waking or (host.asleep and host.broken))
    tied = [h for h in failed if whole_job.ties_other_job(index.on_hosts([h.name]), index)]
    others = [host for host in hosts if host not in failed and not host.marked_by_admin]

    def waiting_on(some: Iterable[Host]) -> list[Job]:
        return [job for job in index.on_hosts(host.name for host in some) if job.waiting]

    return (
        *comments.tell(news_for(waiting_on(failed), News.FAILED, cause)),
        *whole_job.vacate(tied, waiting_on(tied), reason),
        *node_changes.take_down([h for h in failed if h not in tied], reason, placeholder_address),
        *node_changes.change(NodeChange.DRAIN, others, reason),
    )


def _replace(view: SliceView, nodeset: Nodeset, fleet: Fleet) -> Step:
    """Replaces a TPU of an old size when the rollout allows it, and drains its hosts until then.

    A job of the new size would span several TPUs.
    """
    why = "its slices have changed size"
    step = releasing.replace(view, fleet, why)
    if step.record.phase is Phase.RELEASING:
        return step
    static = view.name in host_run(
        f"{view.snapshot.config.cluster_name}-{nodeset.name}-0", nodeset.node_count_static
    )
    if idle := running.release_if_idle_too_long(
        view, Slice(view.host_names, nodeset, static), fleet
    ):
        return idle
    open_hosts = [host for host in view.hosts if host.open]
    actions = node_changes.mark(NodeChange.DRAIN, open_hosts, our_reason(why))
    return step.plus(why, actions)


def _in_the_way(view: SliceView) -> bool:
    """Returns whether Slurm waits for hosts that this TPU, of another size, will never bring up."""
    known = view.snapshot.slurm.hosts
    awaited = {host for job in view.jobs if job.waiting for host in job.hosts}
    others = () if view.slice else awaited.difference(view.host_names)
    stalled = any(name not in known or known[name].waking for name in others)
    return not view.running_job and (stalled or any(host.waking for host in view.hosts))


def _forget(view: SliceView) -> Step:
    blank = SliceRecord(last_request_at=view.record.last_request_at)
    if view.record.tpu.ref is None:
        return Step(blank)
    if not view.known or calls.may_yet_appear(view):
        return Step(view.record)
    return needs_recheck(releasing.forget_tpu(view).then(Step(blank)))
