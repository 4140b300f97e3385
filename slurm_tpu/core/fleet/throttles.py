"""Paces our calls once the cloud has reported a rate limit: a pause, then doubling bursts."""

from collections import Counter
from collections.abc import Iterable

from slurm_tpu.config.model import Api
from slurm_tpu.core.model.actions import CallCloud
from slurm_tpu.core.model.cache_state import CacheState, Throttle, Verb

PAUSE = 3.0
_BURST_GAP = 0.2
_FULL_SPEED = 512
_LIFE = 120


def key(verb: Verb, api: Api) -> str:
    """Returns the name of the throttle for such calls. Each API has rate limits of its own."""
    return verb.value if api is Api.TPU else f"{api.value}/{verb.value}"


def tripped(now: float) -> Throttle:
    """Returns the throttle for just after a rate limit."""
    return Throttle(next_at=now + PAUSE)


def allowance(throttle: Throttle, now: float) -> int:
    """Returns how many calls may go now."""
    # A pause that ends further off than any we set means that the clock was put back.
    return 0 if now < throttle.next_at <= now + 2 * PAUSE else throttle.burst


def spent(throttle: Throttle, calls: int, now: float) -> Throttle | None:
    """Returns the throttle after a burst of calls, or None once we are back at full speed."""
    burst = throttle.burst + calls
    return Throttle(now + _BURST_GAP, burst) if burst < _FULL_SPEED else None


class Throttles:
    """Counts one plan's calls against the throttle of each verb."""

    def __init__(self, cached: CacheState, now: float) -> None:
        self._now = now
        self._paces = dict(cached.throttles)
        self._sent: Counter[str] = Counter()

    def may_send(self, verb: Verb, api: Api) -> bool:
        pace = self._paces.get(key(verb, api))
        return not pace or self._sent[key(verb, api)] < allowance(pace, self._now)

    def count(self, calls: Iterable[CallCloud]) -> None:
        self._sent.update(key(call.verb, call.ref.api) for call in calls)

    def trip(self, verb: Verb, api: Api) -> None:
        self._paces[key(verb, api)] = tripped(self._now)
        self._sent[key(verb, api)] = 0

    def paces(self) -> dict[str, Throttle]:
        """Returns the throttles for the cache, as the counted calls leave them."""
        paces = {
            verb: spent(pace, self._sent[verb], self._now) if self._sent[verb] else pace
            for verb, pace in self._paces.items()
            if self._now < pace.next_at + _LIFE
        }
        return {verb: pace for verb, pace in paces.items() if pace}
