"""Which slices some process should follow, and how often. This goes by the cache alone."""

from collections.abc import Iterable, Iterator

from slurm_tpu.config.model import Config, Timeouts
from slurm_tpu.core.model.cache_state import CacheState, Phase, Program, Request, SliceRecord
from slurm_tpu.core.model.states import WaitingOn

# Seconds that a program has to itself for its first calls.
FIRST_CALLS = 10
# Pauses between rounds, in seconds.
EAGER, STEADY, SLOW = 0.5, 1.0, 3.0
_EAGER_FOR = 60  # a refusal usually comes within this time
# How long past Slurm's timeout a slice is still followed: a delete outlasts a short one.
_OVERTIME = 300
_PRECEDENCE_EVERY = 15


def in_progress(record: SliceRecord) -> bool:
    """Whether its next step may be due within seconds."""
    if record.phase is Phase.WAKING:
        return True
    if not record.wait.blocked and (record.phase is Phase.RELEASING or record.requeue):
        return True
    # Its hosts have registered, but the create can still fail.
    return record.phase is Phase.RUNNING and record.tpu.call is not None


def time_allowed(name: str, waking: bool, config: Config) -> int:
    """Seconds for which a slice is followed. After that it is left to reconcile passes."""
    timeouts = _timeouts(name, config)
    return (timeouts.resume_timeout if waking else timeouts.suspend_timeout) + _OVERTIME


def slices_to_follow(cached: CacheState, config: Config, now: float) -> frozenset[str]:
    """Those in progress, and those whose program has not made its first calls in time."""
    moving = (
        name
        for name, record in cached.records.items()
        if in_progress(record)
        if now < _last_change(record) + time_allowed(name, _is_waking(record), config)
    )
    warm = (name for name, due in _warm_slices(cached, config) if due <= now < due + _OVERTIME)
    requests = open_requests(cached, config, now)
    return frozenset(moving).union(
        warm, (n for n, r in requests.items() if now >= r.at + FIRST_CALLS)
    )


def open_requests(cached: CacheState, config: Config, now: float) -> dict[str, Request]:
    """The program calls that no process has acted on yet."""
    return {
        name: request
        for name, request in cached.requests.items()
        if name not in cached.records or cached.records[name].last_request_at < request.at
        if now < request.at + time_allowed(name, request.program is Program.RESUME, config)
    }


def pause(names: Iterable[str], cached: CacheState, now: float) -> float:
    """Seconds until these slices are worth another round."""
    records = [cached.records.get(name, SliceRecord(since=now)) for name in names]
    waits = {record.wait.on for record in records}
    if WaitingOn.RATE_LIMIT in waits:
        turns = (pace.next_at - now for pace in cached.throttles.values())
        return min([EAGER, *(turn for turn in turns if turn > 0)])
    if any(now < _last_change(record) + _EAGER_FOR for record in records):
        return EAGER
    return SLOW if waits == {WaitingOn.CAPACITY} else STEADY


def next_pass_due(cached: CacheState, config: Config) -> float:
    """When a closed nodeset, or a kept or warm slice, needs a pass, or 0. Slurm calls nothing."""
    times = [cooldown.until for cooldown in cached.cooldowns.values()] if cached.exhausted else []
    times += (record.kept_until for record in cached.records.values() if record.kept_until)
    times += (first.seen_at + _PRECEDENCE_EVERY for first in cached.precedence.values())
    times += (each.set_aside_until for each in cached.regroupings.values() if each.set_aside)
    times += (due for _, due in _warm_slices(cached, config))
    return min(times, default=0)


def _warm_slices(cached: CacheState, config: Config) -> Iterator[tuple[str, float]]:
    """Each one that is up, with when its idle timer is due."""
    for name, record in cached.records.items():
        if record.warm and record.phase is Phase.RUNNING:
            yield name, record.warm_due(_timeouts(name, config).suspend_time)


def _is_waking(record: SliceRecord) -> bool:
    return record.phase in (Phase.WAKING, Phase.RUNNING)


def _last_change(record: SliceRecord) -> float:
    return max(record.since, record.last_request_at)


def _timeouts(name: str, config: Config) -> Timeouts:
    prefix = name.rpartition("-")[0]
    own = (n.timeouts for n in config.nodesets if prefix == f"{config.cluster_name}-{n.name}")
    return next(own, config.timeouts)
