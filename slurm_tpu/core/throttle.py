"""The pace that all processes share once the cloud has reported a rate limit."""

from slurm_tpu.core.memory import Throttle

RATE_LIMITED = "slowed by Google's rate limit"
PAUSE = 3.0
_BURST_GAP = 0.2
_FULL_SPEED = 512


def tripped(now: float) -> Throttle:
    return Throttle(next_at=now + PAUSE)


def allowance(throttle: Throttle, now: float) -> int:
    # A pause that ends further off than any we set means that the clock was put back.
    return 0 if now < throttle.next_at <= now + 2 * PAUSE else throttle.burst


def spent(throttle: Throttle, calls: int, now: float) -> Throttle | None:
    burst = throttle.burst + calls
    return Throttle(now + _BURST_GAP, burst) if burst < _FULL_SPEED else None
