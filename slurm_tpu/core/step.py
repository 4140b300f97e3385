"""The planner's answer for one slice."""

from msgspec import Struct, structs

from slurm_tpu.core import labels
from slurm_tpu.core.actions import Action
from slurm_tpu.core.events import Event, Kind
from slurm_tpu.core.memory import Record, Refusal, Shortfall, Verb
from slurm_tpu.core.view import View


class BootFailed(Struct, frozen=True):
    cause: str


class Booted(Struct, frozen=True):
    pass


class Exhausted(Struct, frozen=True):
    cause: str


class RateLimited(Struct, frozen=True):
    verb: Verb


class PreemptedEarly(Struct, frozen=True):
    place: str


class FellShort(Struct, frozen=True):
    job: int
    shortfall: Shortfall


class RolloutAdvanced(Struct, frozen=True):
    proven: bool  # a TPU of today's config has come up; or else one is making way for it


# What one slice's step teaches the others.
Lesson = (
    Refusal
    | BootFailed
    | Booted
    | Exhausted
    | RateLimited
    | PreemptedEarly
    | FellShort
    | RolloutAdvanced
)


class Step(Struct, frozen=True):
    record: Record  # saved before the actions are applied
    why: str = ""
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    lessons: tuple[Lesson, ...] = ()
    confirm: bool = False  # only after looking again, by name
    inferred: bool = False  # destroys what nobody asked us to, so it counts against the cap
    problem: str = ""  # needs an admin
    note: str = ""  # worth telling one

    def then(self, later: "Step") -> "Step":
        return Step(
            record=later.record,
            why=later.why or self.why,
            actions=self.actions + later.actions,
            events=self.events + later.events,
            lessons=self.lessons + later.lessons,
            confirm=self.confirm or later.confirm,
            inferred=self.inferred or later.inferred,
            problem=later.problem or self.problem,
            note=later.note or self.note,
        )


def after(view: View, step: Step) -> View:
    """The view that a further step starts from."""
    return structs.replace(view, record=step.record)


def wait(view: View, stage: str, parked: bool = False) -> Step:
    return Step(structs.replace(view.record, stage=stage, parked=parked))


def inferred(step: Step) -> Step:
    return structs.replace(step, confirm=True, inferred=True)


def confirmed(step: Step) -> Step:
    return structs.replace(step, confirm=True)


def event(view: View, kind: Kind, cause: str = "", failure: str = "", at: float = 0) -> Event:
    record, holding = view.record, view.holding
    found = holding.labels if holding else {}
    nodeset = view.slice.nodeset if view.slice else None
    wanted_type = nodeset.accelerator.name if nodeset else ""
    return Event(
        time=at or view.now,
        slice=view.name,
        event=kind,
        cause=cause,
        failure=failure,
        job=record.job,
        user=record.user,
        account=record.account,
        nodeset=nodeset.name if nodeset else found.get(labels.NODESET, ""),
        zone=record.ref.zone if record.ref else "",
        tier=labels.tier_of(record.rung),
        type=holding.accelerator_type if holding else wanted_type,
        hosts=len(view.host_names),
    )
