"""The planner's answer for one slice."""

from msgspec import Struct, structs

from slurm_tpu.config.model import Api
from slurm_tpu.config.prices import chip_price
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.actions import Action
from slurm_tpu.core.model.cache_state import Refusal, Regrouping, Shortfall, SliceRecord, Verb
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.pools import pool_of
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.core.model.view import SliceView

# MERGED: What one slice's step changes for the whole fleet.

# In place of a user's name: the TPU had no job, or had one that Slurm requeued before we saw it.
NO_JOB, UNSEEN_JOB = "", "?"


class BootFailed(Struct, frozen=True):
    """Counts towards the nodeset's breaker."""

    cause: str


class Booted(Struct, frozen=True):
    """Ends the nodeset's run of failed boots."""


class FailedAfterBoot(Struct, frozen=True):
    """Counts a TPU that failed before it had served a job towards the nodeset's breaker."""

    cause: str
    user: str
    asked_at: float


class JobServed(Struct, frozen=True):
    """Ends the nodeset's run of failures after a boot."""

    user: str


class Exhausted(Struct, frozen=True):
    """Benches the nodeset for as long as no place on its capacity list is open."""

    cause: str


class RateLimited(Struct, frozen=True):
    """Slows all calls of this kind to that API."""

    verb: Verb
    api: Api


class PreemptedEarly(Struct, frozen=True):
    """Counts towards a cool-down of the place."""

    place: str


class FellShort(Struct, frozen=True):
    """Counts a round in which a job got only some of its slices."""

    job: int
    shortfall: Shortfall


class Regrouped(Struct, frozen=True):
    """Steers a job's next try, and the slices that made way for it, to one zone."""

    job: int
    regrouping: Regrouping


class RolloutAdvanced(Struct, frozen=True):
    proven: bool  # a TPU of today's config has come up; or else one is making way for it


# A Refusal cools its place down.
FleetEffect = (
    Refusal
    | BootFailed
    | Booted
    | FailedAfterBoot
    | JobServed
    | Exhausted
    | RateLimited
    | PreemptedEarly
    | FellShort
    | Regrouped
    | RolloutAdvanced
)


class Step(Struct, frozen=True):
    record: SliceRecord  # saved before the actions are applied
    why: str = ""
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    effects: tuple[FleetEffect, ...] = ()
    recheck: bool = False  # taken only once the slice has been read again, by name
    inferred: bool = False  # destroys what nobody asked us to, so it counts against the cap
    ends_job: bool = False  # the job on it cannot go on, so its other slices must go too
    routine: bool = False  # its actions are too frequent and too dull to be logged or listed
    problem: str = ""  # needs an admin
    note: str = ""  # worth telling one

    def then(self, later: "Step") -> "Step":
        """Both steps as one."""
        return Step(
            record=later.record,
            why=later.why or self.why,
            actions=self.actions + later.actions,
            events=self.events + later.events,
            effects=self.effects + later.effects,
            recheck=self.recheck or later.recheck,
            inferred=self.inferred or later.inferred,
            ends_job=self.ends_job or later.ends_job,
            routine=self.routine or later.routine,
            problem=later.problem or self.problem,
            note=later.note or self.note,
        )


def after(view: SliceView, step: Step) -> SliceView:
    """The view that a further step starts from."""
    return structs.replace(view, record=step.record)


def wait(view: SliceView, on: WaitingOn, text: str, blocked: bool = False) -> Step:
    """A step that only records what the slice waits on."""
    return Step(view.with_wait(on, text, blocked).record)


def inferred(step: Step) -> Step:
    """The step, marked as destroying something that nobody has asked us to."""
    return structs.replace(step, recheck=True, inferred=True)


def needs_recheck(step: Step) -> Step:
    """The step, to be taken only if a second read, by name, leads to it too."""
    return structs.replace(step, recheck=True)


def event(
    view: SliceView, kind: EventKind, cause: str = "", failure: str = "", at: float = 0
) -> Event:
    record, cloud_slice = view.record, view.cloud_slice
    found = cloud_slice.labels if cloud_slice else {}
    nodeset = view.slice.nodeset if view.slice else None
    wanted_type = nodeset.accelerator.name if nodeset else ""
    zone = record.tpu.ref.zone if record.tpu.ref else ""
    tier = labels.tier_of(record.tpu.entry)
    type_ = cloud_slice.accelerator_type if cloud_slice else wanted_type
    return Event(
        time=at or view.now,
        slice=view.name,
        event=kind,
        cause=cause,
        failure=failure,
        job=record.last_job.id,
        user=record.last_job.user,
        account=record.last_job.account,
        nodeset=nodeset.name if nodeset else found.get(labels.NODESET, ""),
        zone=zone,
        tier=tier,
        type=type_,
        hosts=len(view.host_names),
        waiting_on=record.wait.on if kind is EventKind.STAGE else None,
        pool=pool_of(view.snapshot.config, nodeset, record.tpu.entry, zone),
        price=chip_price(view.snapshot.config, type_, tier, zone) if zone else None,
    )
