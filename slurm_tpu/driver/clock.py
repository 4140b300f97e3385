"""Keeping the cache's times usable after the clock has been put back."""

from typing import Any, TypeVar, cast

from msgspec import Struct, structs

from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.calls import MAX_BACKOFF

T = TypeVar("T")

# Seconds that another process's or controller's time may be ahead of ours.
SKEW = 5


def rewind(cache_state: CacheState, now: float) -> CacheState:
    """Moves all times back together if any event lies ahead, or else returns it unchanged.

    Left there, it would hold up every retry and outrank every new request. How long ago it really
    was cannot be known, so it is taken to be just long enough for a retry to be due.
    """
    ahead = _latest(cache_state) - now
    return _shifted(cache_state, ahead + MAX_BACKOFF) if ahead > SKEW else cache_state


def _latest(cache_state: CacheState) -> float:
    times = [cache_state.born_at, *(request.at for request in cache_state.requests.values())]
    times += (max(wait.since, wait.nudged_at) for wait in cache_state.first_in_line.values())
    for r in cache_state.records.values():
        times += (r.since, r.last_request_at, r.orphaned_since, r.warmed_at)
        times += (r.tpu.repairing_since, r.tpu.removing_since)
        times += (r.wake.timeout_restarted_at, r.tpu.call.at if r.tpu.call else 0)
    return max(times)


def _shifted(value: T, seconds: float) -> T:
    if isinstance(value, dict):
        return cast(T, {key: _shifted(item, seconds) for key, item in value.items()})
    if isinstance(value, tuple):
        return cast(T, tuple(_shifted(item, seconds) for item in value))
    if not isinstance(value, Struct):
        return value
    changes: dict[str, Any] = {}
    for field in structs.fields(value):
        old = getattr(value, field.name)
        changes[field.name] = (
            old - seconds if field.type is float and old else _shifted(old, seconds)
        )
    return structs.replace(value, **changes)
