"""What one slice's step changes for the whole fleet."""

from msgspec import Struct

from slurm_tpu.config.model import Api
from slurm_tpu.core.values.cache_state import Refusal, Regrouping, Shortfall, Verb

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
    """Benches the nodeset for as long as no place on its ladder is open."""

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
