"""What resume and suspend do after posting their request: see that a driver runs.

A driver cannot replace itself, so one program stays as the standby while any slice is in progress.
It imports neither Google's client nor the planner, and only reads the cache and the leases.
"""

from collections.abc import Callable
from enum import IntEnum

from slurm_tpu.config.model import Config
from slurm_tpu.core.model.cache_state import CacheState, Request
from slurm_tpu.driver import schedule
from slurm_tpu.state.cache import Cache, Contents
from slurm_tpu.state.folder import StateError
from slurm_tpu.state.lease import Lease

# Seconds for which the lease may be free, as it is between two drivers, before one is started.
_HANDOVER = 1
_START_EVERY = 5
# A new driver may be no better off than the impaired one that it replaces.
_REPLACE_IMPAIRED_EVERY = 60


class Priority(IntEnum):
    """Which process is to drive when several could."""

    PROGRAM = 11  # and an admin's command that waits for a task
    SERVICE = 12
    SINGLE_PASS = 13

    @property
    def impaired(self) -> int:
        """The priority of such a process while any that is not impaired would do better."""
        return self - 10


class Standby:
    def __init__(
        self,
        config: Callable[[], Config],
        cache: Cache,
        leases: tuple[Lease, Lease],
        clocks: tuple[Callable[[], float], Callable[[], float]],
        start_driver: Callable[[], None],
    ) -> None:
        """`leases` are the standby's and the driver's, and `clocks` the wall and the steady one."""
        self._config = config
        self._state_dir = config().state_dir
        self._cache = cache
        self._lease, self._drivers_lease = leases
        self._now, self._monotonic = clocks
        self._start_driver = start_driver
        self.requests: dict[str, Request] = {}  # this program's, until a driver has taken them
        self._cache_born_at = 0.0
        self._began_at = self._monotonic()
        self._started_at = self._seen_driver_at = self._seen_work_at = float("-inf")

    def post(self, requests: dict[str, Request]) -> None:
        """Records the program's requests in the cache. Raises StateError."""
        self.requests = requests
        self._cache_born_at = self._cache.post(self._now(), requests, {})

    def expect_driver(self) -> None:
        """Gives a process that is about to become the driver its time to do so."""
        self._started_at = self._monotonic()

    def tick(self) -> float | None:
        """Returns how long to sleep, or None once this process is not needed. Raises StateError."""
        contents = self._cache.contents(self._now())
        self._follow_own_requests(contents)
        holder = self._drivers_lease.holder_priority()
        if self._has_work(contents, holder):
            self._seen_work_at = self._monotonic()
        elif not self._awaits_lost_cache(contents):
            self._lease.release()
            # A program may have come and gone just now, in the belief that this one stays.
            return 0 if self._has_work(self._cache.contents(self._now()), holder) else None
        if self._lease.take(Priority.PROGRAM):
            self._lease.renew()
        elif self._lease.has_seen_a_renewal and not self.requests:
            return None
        if self._needs_driver(holder):
            self._started_at = self._monotonic()
            self._start_driver()
        return schedule.EAGER if self._config().state_dir == self._state_dir else None

    def close(self) -> None:
        self._lease.release()

    def _follow_own_requests(self, contents: Contents) -> None:
        if self.requests and contents.memory.born_at != self._cache_born_at:
            self.post(self.requests)  # they may have been lost with the cache
        else:
            left = contents.requests
            self.requests = {n: r for n, r in self.requests.items() if left.get(n) == r}

    def _has_work(self, contents: Contents, holder: int | None) -> bool:
        config, now = self._config(), self._now()
        posted = CacheState(requests=contents.requests | self.requests)
        if any(schedule.slices_to_follow(each, config, now) for each in (posted, contents.memory)):
            return True
        has_pass_due = schedule.next_pass_due(contents.memory, config, now) > 0
        return has_pass_due and holder != Priority.SERVICE

    def _awaits_lost_cache(self, contents: Contents) -> bool:
        """Returns whether the work may only seem done, until the driver rewrites a lost cache."""
        lost = contents.memory.born_at != self._cache_born_at
        return lost and self._monotonic() < self._seen_work_at + _START_EVERY

    def _can_write(self) -> bool:
        try:
            self._cache.post(self._now(), {}, {})
        except StateError:
            return False
        return True

    def _needs_driver(self, holder: int | None) -> bool:
        now = self._monotonic()
        if holder is not None:
            self._seen_driver_at = now
            due = holder < Priority.PROGRAM and now >= self._started_at + _REPLACE_IMPAIRED_EVERY
            return due and self._can_write()
        if self._seen_driver_at < self._started_at:  # the last one may still be on its way
            return now >= self._started_at + _START_EVERY
        if self._lease.is_held():
            return now >= self._seen_driver_at + _HANDOVER
        # The standby should have started one by now, but it may have been stopped.
        return now >= max(self._began_at, self._seen_driver_at) + _START_EVERY
