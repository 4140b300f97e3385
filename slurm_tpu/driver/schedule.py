"""Which slices the driver follows between passes, and how often. It goes by the cache alone."""

from collections.abc import Iterable, Iterator

from slurm_tpu.config.model import Config, Timeouts
from slurm_tpu.core.model.cache_state import CacheState, Phase, Program, SliceRecord
from slurm_tpu.core.model.labels import tier_of
from slurm_tpu.core.model.pools import licenses
from slurm_tpu.core.model.slices import WaitingOn, nodeset_name

# Seconds between rounds.
EAGER, STEADY, SLOW = 0.5, 1.0, 3.0
# Seconds by which another controller's clock may be ahead of ours.
CLOCK_SKEW = 5
# Seconds after which the driver drops a task. A command that still waits renews it.
COMMAND_LIFE = 60
_EAGER_FOR = 60  # a zone usually refuses within this time
# How long past Slurm's timeout a slice is still followed, as a delete outlasts a short timeout.
_OVERTIME = 300
_POOLS_EVERY = 15  # seconds between looks at who waits for a pool, where no reconciler runs


def in_progress(record: SliceRecord) -> bool:
    """Returns whether a slice's next step may be due within seconds."""
    if record.phase is Phase.WAKING:
        return True
    if not record.wait.blocked and (record.phase is Phase.RELEASING or record.requeue):
        return True
    # The hosts have registered, but the create can still fail.
    return record.phase is Phase.RUNNING and record.tpu.call is not None


def time_allowed(name: str, waking: bool, config: Config) -> int:
    """Returns the seconds for which a slice is followed. After that, only passes see to it."""
    timeouts = _timeouts(name, config)
    return (timeouts.resume_timeout if waking else timeouts.suspend_timeout) + _OVERTIME


def slices_to_follow(state: CacheState, config: Config, now: float) -> frozenset[str]:
    """Returns the slices that are in progress, have an open request, or must be kept warm now."""
    moving = (
        name
        for name, record in state.records.items()
        if in_progress(record)
        if now < _last_change(record) + time_allowed(name, _is_awake(record), config)
    )
    requested = (
        name
        for name, request in state.requests.items()
        if now < request.at + time_allowed(name, request.program is Program.RESUME, config)
    )
    warm = (name for name, due in _warm_slices(state, config) if due <= now < due + _OVERTIME)
    return frozenset(moving).union(requested, warm)


def round_interval(names: Iterable[str], state: CacheState, now: float) -> float:
    """Returns the seconds until these slices are worth another round."""
    records = [state.records.get(name) or SliceRecord(since=now) for name in names]
    waits = {record.wait.on for record in records}
    if WaitingOn.RATE_LIMIT in waits:
        turns = (pace.next_at - now for pace in state.throttles.values())
        return min([EAGER, *(turn for turn in turns if turn > 0)])
    if any(now < _last_change(record) + _EAGER_FOR for record in records):
        return EAGER
    return SLOW if waits == {WaitingOn.CAPACITY} else STEADY


def next_pass_due(state: CacheState, config: Config, last_pass: float) -> float:
    """Returns when a drained nodeset, a pool in use, or a kept or warm slice needs a pass, or 0.

    Slurm calls no program at these times, so without a reconciler some process has to stay.
    """
    times = [cooldown.until for cooldown in state.cooldowns.values()] if state.exhausted else []
    times += (record.kept_until for record in state.records.values() if record.kept_until)
    times += (each.seen_at + _POOLS_EVERY for each in state.precedence.values())
    times += (
        [last_pass + _POOLS_EVERY] if state.closed_slices or _needs_watching(state, config) else []
    )
    times += (each.set_aside_until for each in state.regroupings.values() if each.set_aside)
    times += (due for _, due in _warm_slices(state, config))
    return min(times, default=0)


def _needs_watching(state: CacheState, config: Config) -> bool:
    """Returns whether a slice is up that a pass may have to close to new jobs.

    Small jobs could overtake a large one in a pool or on a shared host, and the work on a later
    tier has to go back.
    """
    contested = {nodeset.name for each in licenses(config) for nodeset in each.nodesets}
    contested.update(each.name for each in config.nodesets if each.share_hosts)
    first_tiers = {n.name: entry.kind for n in config.nodesets for entry in n.active_capacity[:1]}
    for name, record in state.records.items():
        if record.phase is Phase.RUNNING and record.tpu.ref:
            nodeset, tier = nodeset_name(config.cluster_name, name), tier_of(record.tpu.entry)
            if nodeset in contested or first_tiers.get(nodeset, tier) != tier:
                return True
    return False


def _warm_slices(state: CacheState, config: Config) -> Iterator[tuple[str, float]]:
    """Yields each warm slice that is up, with the time at which to restart its idle timer."""
    for name, record in state.records.items():
        if record.warm and record.phase is Phase.RUNNING:
            yield name, record.warm_due(_timeouts(name, config).suspend_time)


def _is_awake(record: SliceRecord) -> bool:
    return record.phase in (Phase.WAKING, Phase.RUNNING)


def _last_change(record: SliceRecord) -> float:
    return max(record.since, record.last_request_at)


def _timeouts(name: str, config: Config) -> Timeouts:
    own_name = nodeset_name(config.cluster_name, name)
    return next((n.timeouts for n in config.nodesets if n.name == own_name), config.timeouts)
