"""What one slice's step changes for the whole fleet."""

from msgspec import Struct

from slurm_tpu.config.model import Api
from slurm_tpu.core.values.cache_state import Refusal, Shortfall, Verb


class BootFailed(Struct, frozen=True):
    """Counts towards the nodeset's breaker."""

    cause: str


class Booted(Struct, frozen=True):
    """Closes the nodeset's breaker."""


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


class RolloutAdvanced(Struct, frozen=True):
    proven: bool  # a TPU of today's config has come up; or else one is making way for it


# A Refusal cools its place down.
FleetEffect = (
    Refusal
    | BootFailed
    | Booted
    | Exhausted
    | RateLimited
    | PreemptedEarly
    | FellShort
    | RolloutAdvanced
)
