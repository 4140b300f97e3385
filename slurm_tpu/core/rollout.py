"""Replacing the healthy TPUs that an edit of the config has outdated, a few at a time.

The edit may be a mistake. So one slice of a nodeset goes first, the others serve on until a TPU of
the new config has come up, and none goes while none can be created.
"""

from collections import defaultdict

from msgspec import structs

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core import removal, tracking
from slurm_tpu.core.cloud import TpuState
from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.step import after
from slurm_tpu.core.view import View


def why_replace(view: View, fleet: Fleet) -> str:
    """What the config has against its TPU, if that is ready or stopped."""
    if view.state not in (TpuState.READY, TpuState.STOPPED):
        return ""
    if view.slice is None:
        return "its slices have changed size" if resized_nodeset(view, fleet) else ""
    if not removal.place_of(view, fleet):
        return "its zone or rung has left the config"
    return "its image or spec has changed" if removal.outdated(view, fleet) else ""


def resized_nodeset(view: View, fleet: Fleet) -> Nodeset | None:
    """The nodeset of a stray whose hosts both the config and Slurm now cut into other slices."""
    slices = [fleet.slice_of(host.name) for host in view.hosts]
    first = slices[0] if slices and all(slices) else None
    if first and view.snapshot.site.slice_size(first.nodeset.name) == len(first.hosts):
        return first.nodeset
    return None


def take_turns(views: list[View], fleet: Fleet) -> list[View]:
    """The same views, with `rollout` and `may_replace` filled in. It needs every slice's view."""
    by_nodeset: dict[str, list[View]] = defaultdict(list)
    nodesets = {}
    for view in views:
        if nodeset := view.nodeset if view.slice else resized_nodeset(view, fleet):
            by_nodeset[nodeset.name].append(view)
            nodesets[nodeset.name] = nodeset
    decided = {
        view.name: view
        for name, members in by_nodeset.items()
        for view in _roll(nodesets[name], members, fleet)
    }
    return [decided.get(view.name, view) for view in views]


def _roll(nodeset: Nodeset, members: list[View], fleet: Fleet) -> list[View]:
    """The views of those that are due."""
    held = [view for view in members if view.holding]
    due = [view for view in held if why_replace(after(view, tracking.follow_tpu(view)), fleet)]
    due = [view for view in due if not view.kept]
    if not due:
        return []
    out = [view for view in members if _out_of_service(view)]
    serving = sorted((v for v in due if v.live and not _out_of_service(v)), key=_cost_of_going)
    obstacle = _obstacle(nodeset, fleet, due[0].name)
    room, words = (0, obstacle) if obstacle else _room(nodeset, fleet, serving, len(held), len(out))
    chosen = {name for view in serving[: max(room, 0)] for name in _new_slices(view, fleet)}
    if not obstacle and fleet.rollout_proven(nodeset):
        chosen |= {view.name for view in due if not view.live}
    state = f"rollout of {nodeset.name}: {len(due)} of {len(held)} TPUs to replace; {words}"
    return [
        structs.replace(v, rollout=state, may_replace=not chosen.isdisjoint(_new_slices(v, fleet)))
        for v in due
    ]


def _obstacle(nodeset: Nodeset, fleet: Fleet, name: str) -> str:
    cause = fleet.why_not_create(nodeset)
    if not cause and not fleet.open_places(nodeset, name):
        cause = "no zone or rung has room"
    return f"none goes while none can be created: {cause}" if cause else ""


def _room(
    nodeset: Nodeset, fleet: Fleet, serving: list[View], tpus: int, out: int
) -> tuple[int, str]:
    """How many more may go now, and why in words."""
    if fleet.rollout_proven(nodeset):
        snapshot = fleet.snapshot
        share = max(1, tpus * snapshot.config.limits.deletions_percent // 100)
        room = len(serving) if snapshot.policy.uncapped else share - out
        return room, f"{share} may be out of service at a time; --no-cap lifts that"
    # A static slice is out until it is replaced. A dynamic one just sleeps until a job comes.
    begun = fleet.rollout_begun(nodeset) and not any(_static(view) for view in serving)
    return 0 if begun else 1 - out, "one goes first, and the others once a new TPU has come up"


def _out_of_service(view: View) -> bool:
    if any(host.waking or host.closing for host in view.hosts):
        return True
    kept_out = view.strangers or any(host.marked_by_admin for host in view.hosts)
    return _static(view) and not kept_out and any(host.asleep for host in view.hosts)


def _cost_of_going(view: View) -> tuple[bool, bool, bool, float]:
    """First those whose replacement comes soonest, with no job to wait for or to bring it."""
    kept_out = any(host.marked_by_admin for host in view.hosts)
    ends_at = max((job.ended_at or float("inf") for job in view.active_jobs), default=0)
    return kept_out, not _static(view), bool(view.active_jobs), ends_at


def _static(view: View) -> bool:
    if view.slice:
        return view.slice.static
    return view.name in (view.snapshot.site.never_suspended or ())


def _new_slices(view: View, fleet: Fleet) -> set[str]:
    """Old TPUs that share a slice of the new size must go together."""
    return {found.name for host in view.host_names if (found := fleet.slice_of(host))}
