"""The planner's answer for one slice: its new record, its actions, and its effects on the fleet."""

from msgspec import Struct, structs

from slurm_tpu.config.model import Api
from slurm_tpu.config.prices import chip_price
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.actions import (
    Action,
    CallCloud,
    ChangeJob,
    ChangeNodes,
    JobChange,
    NodeChange,
)
from slurm_tpu.core.model.cache_state import (
    BadHost,
    Refusal,
    Regrouping,
    Shortfall,
    SliceRecord,
    Verb,
)
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.jobs import JobNews, MayStart, News
from slurm_tpu.core.model.pools import pool_of
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.view import SliceView

# In place of a user's name: the TPU had no job, or had one that Slurm requeued before we saw it.
NO_JOB, UNSEEN_JOB = "", "?"

# These lead to the release of a TPU, or keep a job from running.
_DESTRUCTIVE_CHANGES = (
    NodeChange.DOWN,
    NodeChange.POWER_DOWN,
    NodeChange.POWER_DOWN_ASAP,
    JobChange.HOLD,
    JobChange.REQUEUE,
    JobChange.CANCEL,
)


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
    """Closes the nodeset to jobs for as long as no place on its capacity list is open."""

    cause: str


class PoolFull(Struct, frozen=True):
    """Closes the nodeset's sleeping slices, until a pass finds that the pool has chips for them."""

    pool: str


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
    """Steers a job's next try, and the slices that were released for it, to one zone."""

    job: int
    regrouping: Regrouping


class BadHostJudged(Struct, frozen=True):
    """Notes the slice that is replaced for a user's array, or with None that this has helped."""

    user: str
    bad_host: BadHost | None


class FailedBack(Struct, frozen=True):
    """The slice is released for an earlier entry. If that comes to nothing, its nodeset waits."""


class RolloutAdvanced(Struct, frozen=True):
    proven: bool  # True: a TPU of today's config has come up. False: an old one is being released


# What one slice's step changes for the whole fleet. A Refusal starts a cool-down of its place.
FleetEffect = (
    Refusal
    | BootFailed
    | Booted
    | FailedAfterBoot
    | JobServed
    | Exhausted
    | PoolFull
    | RateLimited
    | PreemptedEarly
    | FellShort
    | Regrouped
    | RolloutAdvanced
    | BadHostJudged
    | FailedBack
)


class Step(Struct, frozen=True):
    record: SliceRecord  # saved before the actions are applied
    why: str = ""
    actions: tuple[Action, ...] = ()
    events: tuple[Event, ...] = ()
    effects: tuple[FleetEffect, ...] = ()
    job_news: tuple[JobNews | MayStart, ...] = ()  # for the stage that decides about jobs
    recheck: bool = False  # it destroys nothing, and needs a second read all the same
    exempt_because: str = ""  # why its changes to Slurm must not wait for a second read
    inferred: bool = False  # destroys what nobody asked us to, so it counts against the cap
    ends_job: bool = False  # the job on it cannot go on
    routine: bool = False  # its actions are too frequent and too dull to be logged or listed
    problem: str = ""  # what an admin has to fix
    note: str = ""  # what an admin may want to know

    @property
    def needs_second_read(self) -> bool:
        """Whether the step is taken only if a second read of the slice, by name, leads to it too.

        Every destructive step does, without asking. No exemption covers a stop or a delete.
        """
        removes = any(isinstance(a, CallCloud) and not a.verb.acquires for a in self.actions)
        disrupts = self.ends_job or any(
            isinstance(a, ChangeNodes | ChangeJob) and a.change in _DESTRUCTIVE_CHANGES
            for a in self.actions
        )
        kinds = (news.kind for news in self.job_news if isinstance(news, JobNews))
        disrupts = disrupts or any(kind in (News.SENT_BACK, News.HELD) for kind in kinds)
        return self.recheck or self.inferred or removes or (disrupts and not self.exempt_because)

    def plus(
        self,
        why: str = "",
        actions: tuple[Action, ...] = (),
        effects: tuple[FleetEffect, ...] = (),
        problem: str = "",
        note: str = "",
    ) -> "Step":
        """Returns the step with these added. `why` counts only if there are `actions`."""
        why = why if actions else ""
        return self.then(Step(self.record, why, actions, (), effects, problem=problem, note=note))

    def then(self, later: "Step") -> "Step":
        """Returns this step and a later one of the same slice as a single step."""
        if later == Step(later.record):  # as most are, and this is several times faster
            return structs.replace(self, record=later.record)
        return Step(
            record=later.record,
            why=later.why or self.why,
            actions=self.actions + later.actions,
            events=self.events + later.events,
            effects=self.effects + later.effects,
            job_news=self.job_news + later.job_news,
            recheck=self.recheck or later.recheck,
            exempt_because=self.exempt_because or later.exempt_because,
            inferred=self.inferred or later.inferred,
            ends_job=self.ends_job or later.ends_job,
            routine=self.routine or later.routine,
            problem=later.problem or self.problem,
            note=later.note or self.note,
        )


class StepBuilder:
    """Joins several steps of one slice, each of which starts from the record that the last left."""

    def __init__(self, view: SliceView) -> None:
        self.view = view
        self.step = Step(view.record)

    def add(self, step: Step) -> Step:
        """Adds a step that was decided from `self.view`, and returns all steps so far as one."""
        if step.record is not self.view.record:
            self.view = after(self.view, step)
        self.step = self.step.then(step)
        return self.step


def after(view: SliceView, step: Step) -> SliceView:
    """Returns the view with the record that the step leaves, for a further step to start from."""
    return structs.replace(view, record=step.record)


def wait(view: SliceView, on: WaitingOn, text: str, blocked: bool = False) -> Step:
    """Returns a step that only records what the slice waits on."""
    return Step(view.with_wait(on, text, blocked).record)


def act(view: SliceView, why: str, actions: tuple[Action, ...]) -> Step:
    """Returns a step with these actions, or an empty step if there are none."""
    return Step(view.record, why if actions else "", actions)


def inferred(step: Step) -> Step:
    """Returns the step, marked as destroying something that nobody has asked us to destroy."""
    return structs.replace(step, inferred=True)


def needs_recheck(step: Step) -> Step:
    """Returns the step, marked as needing a second read even if it destroys nothing."""
    return structs.replace(step, recheck=True)


def without_recheck(step: Step, because: str) -> Step:
    """Returns the step, marked to change Slurm even while the cloud cannot be read again."""
    return structs.replace(step, exempt_because=because)


def event(
    view: SliceView, kind: EventKind, cause: str = "", failure: str = "", at: float = 0
) -> Event:
    """Returns an entry for the event log, with the slice's TPU and job as its record has them."""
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
        job_name=record.last_job.name,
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
        beside=tuple(each for each in view.sharing_jobs if each != record.last_job.id),
        earlier_free=bool(record.tpu.earlier_free_since),
    )
