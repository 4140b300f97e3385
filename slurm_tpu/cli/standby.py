"""A small process that starts a new waiter when the last one has been killed or stopped.

It forks before Google's client is imported, and reads only the cache and the claims.
"""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from enum import Enum, auto

from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.core import following
from slurm_tpu.engine.cache_session import CacheSession
from slurm_tpu.engine.loop import EngineSettings
from slurm_tpu.engine.ports import RealRuntime
from slurm_tpu.state import roles
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.claims import Claims
from slurm_tpu.state.roles import Role

log = logging.getLogger(__name__)

_LOOK_EVERY = 0.5
_START_UP = 5  # seconds for a new waiter to take its role


class Duty(Enum):
    FIRST_CALLS = auto()
    WAIT = auto()
    NONE = auto()


def stand_by(settings: Callable[[], EngineSettings]) -> Duty:
    """Returns in each process that it forks, and in this one, with what that process is to do."""
    standby = _Standby(settings)
    if not standby.role.take() or standby.fork():
        return Duty.FIRST_CALLS
    forked_at = time.monotonic()
    while standby.is_needed():
        if time.monotonic() > forked_at + _START_UP and standby.waiter_is_missing():
            log.warning("no process is waiting for the slices in progress, so another one starts")
            forked_at = time.monotonic()
            if standby.fork():
                return Duty.WAIT
        time.sleep(_LOOK_EVERY)
        with suppress(ChildProcessError):
            os.waitpid(-1, os.WNOHANG)
    return Duty.NONE


class _Standby:
    def __init__(self, settings: Callable[[], EngineSettings]) -> None:
        folder = shared_folder(settings().config.state_dir)
        self._settings = settings
        self._session = CacheSession(Cache(folder), RealRuntime())
        self._claims = Claims(folder)
        self.role = Role(self._claims, roles.STANDBY)
        self._waiter = Role(self._claims, roles.WAITER)

    def fork(self) -> bool:
        """True in the child, which has none of our claims."""
        if child := os.fork() == 0:
            self._claims.close()
        return child

    def is_needed(self) -> bool:
        """Whether to stay. It looks again once it has left its role: a program may have come."""
        if not self._has_work():
            self.role.release()
            return self._has_work() and self.role.take()
        return self.role.take()

    def waiter_is_missing(self) -> bool:
        if roles.other_process_waits(self._claims):
            return False
        config = self._settings().config
        return bool(following.slices_to_follow(self._session.read(), config, time.time()))

    def _has_work(self) -> bool:
        if self._waiter.taken_by_other():
            return True
        known = self._session.read(), self._settings().config, time.time()
        return bool(following.open_requests(*known) or following.slices_to_follow(*known))
