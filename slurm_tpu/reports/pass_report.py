"""Builds the report of `reconcile`: the actions, notes and errors of one pass."""

from collections import defaultdict
from collections.abc import Iterable

from msgspec import Struct

from slurm_tpu import words
from slurm_tpu.core.jobs import stalls
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.actions import describe
from slurm_tpu.core.model.cloud import CloudSlice, UnusedResource
from slurm_tpu.core.model.inventory import is_unmanaged, unmanaged_warning
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.plan import Plan


class ActionRow(Struct, frozen=True):
    slice: str
    action: str
    target: str
    reason: str


class Note(Struct, frozen=True):
    slice: str
    note: str
    unrelated: bool = False  # of a TPU that has nothing to do with this cluster


class PassReport(Struct, frozen=True):
    dry_run: bool = False
    actions: list[ActionRow] = []
    notes: list[Note] = []
    errors: list[str] = []


def action_rows(plan: Plan) -> list[ActionRow]:
    """Returns a row for each action, and one for all pending jobs that get the same comment."""
    rows = [
        ActionRow(each.slices[0] if each.slices else "", *describe(action), each.why)
        for each in plan.jobs.values()
        for action in each.actions
    ]
    told = ((name, step) for name, step in plan.steps.items() if not step.routine)
    rows += (ActionRow(name, *describe(a), step.why) for name, step in told for a in step.actions)
    for text, changes in plan.notices.items():
        jobs = words.first_of([change.name or str(change.job) for change in changes])
        rows.append(ActionRow("", "comment", f"job {jobs}", text or "their nodeset is open again"))
    return rows


def unused_rows(resources: Iterable[UnusedResource]) -> list[ActionRow]:
    return [ActionRow("", "delete_unused", each.path, "no slice uses it") for each in resources]


def table_rows(rows: list[ActionRow]) -> list[tuple[str, ...]]:
    """Returns the rows' cells. A reason that a slice's actions share is in its first row only."""
    reasons = [(row.slice, row.reason) for row in rows]
    return [
        (
            row.slice,
            row.action,
            row.target,
            "" if at and reasons[at] == reasons[at - 1] else row.reason,
        )
        for at, row in enumerate(rows)
    ]


def notes(snapshot: Snapshot, plan: Plan) -> list[Note]:
    """Returns the planner's notes, and one for each TPU of another owner."""
    others = (each for each in plan.foreign if not is_unmanaged(each, snapshot))
    return [
        *(Note(name, note) for name, note in plan.notes.items()),
        *(_foreign_note(each, snapshot.config.cluster_name) for each in others),
    ]


def note_lines(new: list[Note]) -> list[str]:
    """Returns one line for each text that slices share, and one for all unrelated TPUs."""
    unrelated = [note for note in new if note.unrelated]
    texts = {note.note for note in unrelated}
    said = texts.pop() if len(texts) == 1 else "TPUs in several zones that are not ours, left alone"
    return _shared((note.slice, said if note.unrelated else note.note) for note in new)


def problems(plan: Plan) -> list[str]:
    """Returns the planner's problems, with one line for a problem that many slices share."""
    return _shared(plan.problems.items())


def alarms(snapshot: Snapshot, plan: Plan) -> list[str]:
    """Returns the problems that belong to no slice of ours: stalled jobs and unmanaged TPUs."""
    unmanaged = (each for each in plan.foreign if is_unmanaged(each, snapshot))
    return [
        *(f"{stall.message}; {stalls.ADVICE}" for stall in plan.stalls),
        *(f"{each.ref.name}: {unmanaged_warning(each)}" for each in unmanaged),
    ]


def _shared(texts: Iterable[tuple[str, str]]) -> list[str]:
    slices = defaultdict(list)
    for name, text in texts:
        slices[text].append(name)
    return [f"{words.first_of(names)}: {text}" for text, names in slices.items()]


def _foreign_note(found: CloudSlice, cluster_name: str) -> Note:
    name, where = found.ref.name, found.ref.location
    of_namesake = found.labels.get(labels.CLUSTER) == cluster_name and labels.OWNER in found.labels
    if of_namesake and labels.has_given_name(name, found.labels):
        return Note(name, f"another controller's TPU in {where}, left alone; see `slurm-tpu adopt`")
    return Note(name, f"a TPU in {where} that is not ours, left alone", unrelated=True)
