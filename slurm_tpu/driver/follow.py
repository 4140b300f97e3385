"""A power-save program's part: its own first calls, and the waiting if no other process does it."""

import logging

from msgspec import structs

from slurm_tpu.config.model import Config
from slurm_tpu.core.model.cache_state import Phase, Program, Request, SliceRecord
from slurm_tpu.core.model.states import WaitingOn
from slurm_tpu.driver import clock, following
from slurm_tpu.driver.loop import Engine
from slurm_tpu.driver.waiter import Rounds, Waiter
from slurm_tpu.state import roles
from slurm_tpu.state.roles import Role

log = logging.getLogger(__name__)

_BLANK = SliceRecord()


class ProgramWaiter:
    """A Waiter that works only while neither the reconciler nor another program does."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._wiring = _wiring(engine.config)
        self._waiter = Waiter(engine)
        self._role = Role(engine.ports.claims, roles.WAITER)
        self._reconciler = Role(engine.ports.claims, roles.RECONCILER)
        self.relieved = False  # another process does the waiting

    @property
    def hindered(self) -> bool:
        """Whether its last round could not read Slurm or the cloud."""
        return self._waiter.rounds.hindered

    def volunteer(self) -> bool:
        """Takes the role if it is free, and if the config still names what we are connected to."""
        outdated = _wiring(self._engine.config) != self._wiring
        self.relieved = outdated or self._reconciler.taken_by_other() or not self._role.take()
        if self.relieved:
            self.resign()
        return not self.relieved

    def resign(self) -> None:
        self._role.release()

    def tick(self) -> float | None:
        """Returns how long to sleep, or None if there is nothing for this process to wait for."""
        pause = self._waiter.tick() if self.volunteer() else None
        if pause is None:
            self.resign()
        return pause


class Follower:
    """Call `tick` until it returns None. Whatever it leaves undone, the waiter finishes."""

    def __init__(self, engine: Engine, requests: dict[str, Request], wait: bool) -> None:
        """`wait`: stay until its slices are up or released, rather than after the first calls."""
        self._engine = engine
        self._open = dict(requests)
        self._wait = wait
        self._rounds = Rounds(engine)
        self._acted_on: set[str] = set()  # which a lost cache would no longer show
        self._moving: set[str] = set(requests)
        self._seemed_done: set[str] = set()
        self._began_at = engine.ports.runtime.now()
        self.waiter = ProgramWaiter(engine)
        self.failures: dict[str, str] = {}

    def tick(self) -> float | None:
        """Returns how long to sleep."""
        engine, now = self._engine, self._engine.ports.runtime.now()
        self._follow_clock(now)
        own = self._own_slices()
        # A program that is about to be the waiter says so, or the standby would start another.
        if abs(now - self._began_at) < following.FIRST_CALLS and not self.waiter.hindered:
            self.waiter.volunteer()
        elif own:
            self.waiter.resign()
        held = engine.hold(own)
        moving = self._rounds.make(held) if held else set()
        self._moving = set(held) if moving is None else moving
        self._close_finished(held)
        engine.hold(held.intersection(self._open if engine.session.trouble else moving or ()))
        if not self._open:
            engine.hold(())
            return None
        if own:
            return self._rounds.pause(own, engine.session.read())
        return self.waiter.tick() or following.EAGER

    def _own_slices(self) -> frozenset[str]:
        """Those for which it makes a round itself.

        That is all of them if no waiter could learn of them, or if it has failed as the waiter:
        whoever ran `--wait` may lack what SlurmUser has.
        """
        self._read_records()
        if self._engine.session.trouble or self.waiter.hindered:
            return frozenset(self._open)
        settled = self._acted_on - self._moving - self._seemed_done
        return frozenset(self._open.keys() - settled)

    def _read_records(self) -> dict[str, SliceRecord]:
        """The records of its open requests' slices. It notes which requests they have acted on."""
        cached = self._engine.session.read().records
        records = {name: cached.get(name, _BLANK) for name in self._open}
        self._acted_on.update(
            n for n, r in records.items() if r.last_request_at >= self._open[n].at
        )
        return records

    def _close_finished(self, held: frozenset[str]) -> None:
        """Closes the requests that are done, or handed over, or out of time.

        A record is saved before its actions are applied. So one that another process wrote counts
        only on the next tick, by when we have tried a round of our own.
        """
        records = self._read_records()
        done = {n for n in records.keys() - self._moving if self._done(n, records[n])}
        for name, record in records.items():
            if name in done and (name in held or name in self._seemed_done):
                if failure := self._failure(name, record):
                    self.failures[name] = failure
            elif not self._handed_over(name) and not self._overdue(name, record):
                continue
            del self._open[name]
        self._seemed_done = done

    def _done(self, name: str, record: SliceRecord) -> bool:
        if name not in self._engine.slices:
            return True  # it has left the config meanwhile, so reconcile takes it from here
        if name not in self._acted_on:
            return False
        if self._open[name].program is not Program.RESUME:
            awake = record.phase in (Phase.WAKING, Phase.RUNNING)
            return awake or not following.in_progress(record)
        # Slurm has the addresses, no worker tells us any more, and none waits for our key.
        booting_unseen = (
            record.phase is Phase.WAKING and record.boot.ready_at and not record.boot.reporting
        )
        must_dial = self._engine.dials_hosts and not self.waiter.relieved
        return bool(self._wait and booting_unseen and not must_dial) or not following.in_progress(
            record
        )

    def _handed_over(self, name: str) -> bool:
        if self._wait or self._engine.session.trouble:
            return False
        late = self._engine.ports.runtime.now() >= self._open[name].at + following.FIRST_CALLS
        return late or (name in self._acted_on and name not in self._moving)

    def _overdue(self, name: str, record: SliceRecord) -> bool:
        request = self._open[name]
        waking = request.program is Program.RESUME
        allowed = following.time_allowed(name, waking, self._engine.config)
        if self._engine.ports.runtime.now() < request.at + allowed:
            return False
        last = self._rounds.obstacle or self._rounds.apply_error or record.wait.text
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
            stuck = record.wait.blocked and record.wait.on in (WaitingOn.ADMIN, WaitingOn.API)
            return record.wait.text if stuck else ""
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
            self._engine.session.post({n: r for n, r in ahead.items() if n not in self._acted_on})


def _wiring(config: Config) -> tuple[object, ...]:
    return config.endpoints, config.slurm.bin_dir, config.state_dir


def _why_not_woken(request: Request, record: SliceRecord) -> str:
    if record.phase is Phase.RUNNING:
        return ""
    if record.failure and record.since >= request.at:
        return record.failure.cause
    return "not woken, as Slurm has its nodes drained, down or powering down"
