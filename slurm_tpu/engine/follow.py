"""A power-save program's part: its own first calls, and the waiting if no other process does it."""

import logging

from msgspec import structs

from slurm_tpu.core import following
from slurm_tpu.core.values import clock
from slurm_tpu.core.values.cache_state import Phase, Program, Request, SliceRecord
from slurm_tpu.core.values.states import WaitingOn
from slurm_tpu.engine.loop import Engine
from slurm_tpu.engine.waiter import Rounds, Waiter
from slurm_tpu.state import roles
from slurm_tpu.state.roles import Role

log = logging.getLogger(__name__)

_BLANK = SliceRecord()


class ProgramWaiter:
    """A Waiter that works only while neither the reconciler nor another program does."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._endpoints = engine.config.endpoints
        self._waiter = Waiter(engine)
        self._role = Role(engine.ports.claims, roles.WAITER)
        self._reconciler = Role(engine.ports.claims, roles.RECONCILER)
        self.relieved = False  # another process does the waiting

    def volunteer(self) -> bool:
        """Takes the role if it is free. Once the endpoints are edited, a new process must."""
        outdated = self._engine.config.endpoints != self._endpoints
        self.relieved = outdated or self._reconciler.taken_by_other() or not self._role.take()
        if self.relieved:
            self._role.release()
        return not self.relieved

    def tick(self) -> float | None:
        """Returns how long to sleep, or None if there is nothing for this process to wait for."""
        pause = self._waiter.tick() if self.volunteer() else None
        if pause is None:
            self._role.release()
        return pause


class Follower:
    """Call `tick` until it returns None. Whatever it leaves undone, the waiter finishes."""

    def __init__(self, engine: Engine, requests: dict[str, Request], wait: bool) -> None:
        """`wait`: stay until its slices are up or released, rather than after the first calls."""
        self._engine = engine
        self._open = dict(requests)
        self._wait = wait
        self._rounds = Rounds(engine)
        self._moving: set[str] = set(requests)
        self._seemed_done: set[str] = set()
        self.waiter = ProgramWaiter(engine)
        self.failures: dict[str, str] = {}

    def tick(self) -> float | None:
        """Returns how long to sleep."""
        engine = self._engine
        self._follow_clock(engine.ports.runtime.now())
        self.waiter.volunteer()
        own = self._own_slices()
        held = engine.hold(own)
        self._moving = (self._rounds.make(held) or set()) if held else set()
        self._close_finished(held)
        engine.hold(held.intersection(self._open if engine.session.trouble else self._moving))
        if not self._open:
            engine.hold(())
            return None
        if own:
            return self._rounds.pause(own, engine.session.read())
        return self.waiter.tick() or following.EAGER

    def _own_slices(self) -> frozenset[str]:
        """Those for which it makes a round itself. No waiter learns what the cache cannot hold."""
        session = self._engine.session
        records = session.read().records
        return frozenset(
            name
            for name, request in self._open.items()
            if session.trouble
            or name in self._moving
            or name in self._seemed_done
            or records.get(name, _BLANK).last_request_at < request.at
        )

    def _close_finished(self, held: frozenset[str]) -> None:
        """Closes the requests that are done, or handed over, or out of time.

        A record is saved before its actions are applied. So one that another process wrote counts
        only on the next tick, by when we have tried a round of our own.
        """
        records = self._engine.session.read().records
        done = {
            n for n in self._open.keys() - self._moving if self._done(n, records.get(n, _BLANK))
        }
        for name, request in list(self._open.items()):
            record = records.get(name, _BLANK)
            if name in done and (name in held or name in self._seemed_done):
                if failure := self._failure(name, record):
                    self.failures[name] = failure
            elif not self._handed_over(name, request, record) and not self._overdue(name, request):
                continue
            del self._open[name]
        self._seemed_done = done

    def _done(self, name: str, record: SliceRecord) -> bool:
        request = self._open[name]
        if name not in self._engine.slices:
            return True  # it has left the config meanwhile, so reconcile takes it from here
        if record.last_request_at < request.at:
            return False
        if request.program is not Program.RESUME:
            awake = record.phase in (Phase.WAKING, Phase.RUNNING)
            return awake or not following.in_progress(record)
        # Slurm has the addresses, and no worker tells us any more.
        booting_unseen = record.phase is Phase.WAKING and record.ready_at and not record.reporting
        return bool(self._wait and booting_unseen) or not following.in_progress(record)

    def _handed_over(self, name: str, request: Request, record: SliceRecord) -> bool:
        if self._wait or self._engine.session.trouble:
            return False
        late = self._engine.ports.runtime.now() >= request.at + following.FIRST_CALLS
        return late or (record.last_request_at >= request.at and name not in self._moving)

    def _overdue(self, name: str, request: Request) -> bool:
        waking = request.program is Program.RESUME
        allowed = following.time_allowed(name, waking, self._engine.config)
        if self._engine.ports.runtime.now() < request.at + allowed:
            return False
        last = self._rounds.obstacle or self._rounds.apply_error
        last = last or self._engine.session.read().records.get(name, _BLANK).stage
        cause = f": {last}" if last else ""
        self.failures[name] = f"not done after {allowed} s{cause}; reconcile will go on with it"
        return True

    def _failure(self, name: str, record: SliceRecord) -> str:
        """Why a request that is done has not had its way, if it has not."""
        request = self._open[name]
        if name not in self._engine.slices or record.phase is Phase.WAKING:
            return ""
        if request.program is Program.RESUME:
            return _why_not_woken(request, record)
        if record.phase is not Phase.RUNNING:
            stuck = record.blocked and record.waiting_on in (WaitingOn.ADMIN, WaitingOn.API)
            return record.stage if stuck else ""
        if not self._rounds.apply_error:
            log.warning("%s: left as it is, since Slurm has a use for it", name)
        return self._rounds.apply_error

    def _follow_clock(self, now: float) -> None:
        """Makes a request anew if the clock has been put back, or it would never be done."""
        ahead = {
            name: structs.replace(request, at=now)
            for name, request in self._open.items()
            if request.at > now + clock.SKEW
        }
        if ahead:
            self._open |= ahead
            self._engine.session.recover()  # or they would be moved back with all the rest
            self._engine.session.post(ahead)


def _why_not_woken(request: Request, record: SliceRecord) -> str:
    if record.phase is Phase.RUNNING:
        return ""
    if record.failed and record.since >= request.at:
        return record.failure
    return "not woken, as Slurm has its nodes drained, down or powering down"
