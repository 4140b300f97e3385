"""Replaces the healthy TPUs that an edit of the config has outdated, a few at a time.

The edit may be a mistake. So one slice of a nodeset goes first, the others serve on until a TPU of
the new config has come up, and none goes while none can be created.
"""

from collections import defaultdict
from collections.abc import Container

from msgspec import structs

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.view import SliceView


def why_replace(view: SliceView, fleet: Fleet) -> str:
    """Returns why the config has outdated the slice's TPU, if that is ready or stopped."""
    found = view.cloud_slice
    if found is None or found.state not in (TpuState.READY, TpuState.STOPPED):
        return ""
    if view.slice is None:
        return "its slices have changed size" if resized_nodeset(view, fleet) else ""
    return fleet.why_outdated(view.nodeset, found)


def resized_nodeset(view: SliceView, fleet: Fleet) -> Nodeset | None:
    """Returns the nodeset of a TPU whose hosts the config and Slurm now cut into other slices."""
    slices = [fleet.job_slices.with_host(host.name) for host in view.hosts]
    first = slices[0] if slices and all(slices) else None
    if first and view.snapshot.site.slice_size(first.nodeset.name) == len(first.hosts):
        return first.nodeset
    return None


def choose_replacements(
    views: list[SliceView], fleet: Fleet, skipped: Container[str] = ()
) -> list[SliceView]:
    """Returns the views with `rollout` and `may_replace` filled in, but for `skipped` nodesets.

    It needs a view of every slice.
    """
    by_nodeset: dict[str, list[SliceView]] = defaultdict(list)
    nodesets = {}
    for view in views:
        if nodeset := view.nodeset if view.slice else resized_nodeset(view, fleet):
            by_nodeset[nodeset.name].append(view)
            nodesets[nodeset.name] = nodeset
    decided: dict[str, SliceView] = {}
    for name in (name for name in by_nodeset if name not in skipped):
        with fleet.guard(f"the rollout of {name}"):
            decided |= {view.name: view for view in _roll(nodesets[name], by_nodeset[name], fleet)}
    return [decided.get(view.name, view) for view in views]


def _roll(nodeset: Nodeset, members: list[SliceView], fleet: Fleet) -> list[SliceView]:
    """Returns the views of the nodeset's outdated slices, with the decision for each."""
    held = [view for view in members if view.cloud_slice]
    due = [view for view in held if why_replace(view, fleet) and not view.kept]
    if not due:
        return []
    out = [view for view in members if _out_of_service(view)]
    serving = sorted((v for v in due if v.live and not _out_of_service(v)), key=_replacement_order)
    obstacle = _obstacle(nodeset, fleet, due[0].name)
    room, words = (0, obstacle) if obstacle else _room(nodeset, fleet, serving, len(held), len(out))
    chosen = {name for view in serving[: max(room, 0)] for name in _new_slices(view, fleet)}
    if not obstacle and _proven(nodeset, fleet):
        chosen |= {view.name for view in due if not view.live}
    state = f"rollout of {nodeset.name}: {len(due)} of {len(held)} TPUs to replace; {words}"
    return [
        structs.replace(v, rollout=state, may_replace=not chosen.isdisjoint(_new_slices(v, fleet)))
        for v in due
    ]


def _proven(nodeset: Nodeset, fleet: Fleet) -> bool:
    """Returns whether a TPU of today's config has come up."""
    progress = fleet.rollout(nodeset)
    return progress is not None and progress.proven


def _obstacle(nodeset: Nodeset, fleet: Fleet, name: str) -> str:
    cause = fleet.why_not_create(nodeset)
    if not cause and not fleet.open_places(nodeset, name):
        cause = "no zone or tier has room"
    return f"none goes while none can be created: {cause}" if cause else ""


def _room(
    nodeset: Nodeset, fleet: Fleet, serving: list[SliceView], tpus: int, out: int
) -> tuple[int, str]:
    """Returns how many more TPUs may be released now, and the rule in words."""
    if _proven(nodeset, fleet):
        snapshot = fleet.snapshot
        share = max(1, tpus * snapshot.config.limits.deletions_percent // 100)
        room = len(serving) if snapshot.policy.uncapped else share - out
        return room, f"{share} may be out of service at a time; --no-cap lifts that"
    # A static slice is out until it is replaced. A dynamic one just sleeps until a job comes.
    begun = fleet.rollout(nodeset) and not any(_static(view) for view in serving)
    return 0 if begun else 1 - out, "one goes first, and the others once a new TPU has come up"


def _out_of_service(view: SliceView) -> bool:
    if any(host.waking or host.closing for host in view.hosts):
        return True
    kept_out = view.foreign or any(host.marked_by_admin for host in view.hosts)
    return _static(view) and not kept_out and any(host.asleep for host in view.hosts)


def _replacement_order(view: SliceView) -> tuple[bool, bool, bool, float]:
    """Sorts first the slices whose replacement comes soonest, with no job to wait for."""
    kept_out = any(host.marked_by_admin for host in view.hosts)
    ends_at = max((job.ended_at or float("inf") for job in view.active_jobs), default=0)
    return kept_out, not _static(view), bool(view.active_jobs), ends_at


def _static(view: SliceView) -> bool:
    if view.slice:
        return view.slice.static
    return view.name in (view.snapshot.site.never_suspended or ())


def _new_slices(view: SliceView, fleet: Fleet) -> set[str]:
    """Returns the configured slices of a TPU's hosts. Old TPUs that share one go together."""
    return {found.name for host in view.host_names if (found := fleet.job_slices.with_host(host))}
