"""Staying with the slices that a program was called for, until they are up or released."""

import logging

from msgspec import structs

from slurm_tpu.core import clock
from slurm_tpu.core.memory import Memory, Phase, Program, Record, Request
from slurm_tpu.core.snapshot import Policy
from slurm_tpu.core.throttle import RATE_LIMITED
from slurm_tpu.engine.loop import Engine, Round
from slurm_tpu.engine.sweep import sweep
from slurm_tpu.slurm.answers import SlurmError

log = logging.getLogger(__name__)

_AFTER_ACTING = 0.05
_QUICK_ROUNDS = 5  # in a row; more would mean that the actions do not take
_EAGER, _STEADY, _QUEUED = 0.5, 1.0, 3.0
_EAGER_FOR = 60  # a refusal usually comes within this time
# A delete outlasts a short SuspendTimeout.
_OVERTIME = 300


class Follower:
    """Call `tick` until it returns None. Whatever it leaves undone, reconcile finishes."""

    def __init__(self, engine: Engine, requests: dict[str, Request], patient: bool) -> None:
        """`patient`: stay until the hosts register, even if they send no boot reports."""
        self._engine = engine
        self._open = dict(requests)
        self._patient = patient
        self._addressed: set[str] = set()
        self._said: set[str] = set()
        self._obstacle = ""
        self._mishap = ""
        self._busy_rounds = 0
        self.failures: dict[str, str] = {}

    def tick(self) -> float | None:
        """Returns how long to sleep."""
        engine = self._engine
        began = engine.ports.runtime.now()
        self._follow_clock(began)
        acted = self._round(engine.hold(self._open))
        memory = engine.journal.read()
        for name in list(self._open):
            done = name not in acted and self._done(name, memory.records.get(name, Record()))
            if done or self._overdue(name):
                del self._open[name]
        if not self._open:
            engine.hold(())
            return None
        self._busy_rounds = self._busy_rounds + 1 if acted else 0
        if 0 < self._busy_rounds <= _QUICK_ROUNDS:
            return _AFTER_ACTING
        return self._pause(memory, began)

    def _follow_clock(self, now: float) -> None:
        """A request from before the clock was put back is made anew, or it would never be done."""
        ahead = {
            name: structs.replace(request, at=now)
            for name, request in self._open.items()
            if request.at > now + clock.SKEW
        }
        if ahead:
            self._open |= ahead
            self._engine.journal.recover()  # or they would be moved back with all the rest
            self._engine.journal.post(ahead)

    def _round(self, held: frozenset[str]) -> set[str]:
        """Returns the slices that it acted on."""
        if not held:
            return set()
        try:
            result = self._engine.round(Policy(slices=held))
            self._report(result)
            self._tend_benches(result.snapshot.memory, result.plan.memory)
        except SlurmError as error:
            self._say(str(error))
            return set()
        return {name for name, step in result.plan.steps.items() if step.actions}

    def _pause(self, memory: Memory, began: float) -> float:
        now = self._engine.ports.runtime.now()
        waiting = [memory.records.get(name, Record()) for name in self._open]
        if now < max(request.at for request in self._open.values()) + _EAGER_FOR:
            pause = _EAGER
        else:
            pause = _QUEUED if all(r.queued and r.seen is None for r in waiting) else _STEADY
        if any(record.stage == RATE_LIMITED for record in waiting):
            turns = (pace.next_at - now for pace in memory.throttles.values())
            pause = min(pause, *(turn for turn in turns if turn > 0), _EAGER)
        # However large the cluster, a process that only waits rests for half of its time.
        return max(pause, min(now - began, _QUEUED))

    def _done(self, name: str, record: Record) -> bool:
        request = self._open[name]
        if name not in self._engine.slices:
            return True  # it has left the config meanwhile, so reconcile takes it from here
        if record.heard < request.at:
            return False
        resuming = request.program is Program.RESUME
        if record.phase is Phase.WAKING:
            return not resuming or self._booting_unseen(name, record)
        if record.phase is Phase.RELEASING and not record.parked:
            return False
        if record.requeue and not record.parked:
            return False  # its job has yet to be given a begin time
        if record.phase is Phase.RUNNING and record.call and resuming:
            return False  # its hosts have registered, but the create can still fail
        if failure := _unwoken(request, record) if resuming else self._unreleased(name, record):
            self.failures[name] = failure
        return True

    def _unreleased(self, name: str, record: Record) -> str:
        if record.phase is not Phase.RUNNING:
            return record.stage if record.parked and record.stage.startswith("cannot") else ""
        if not self._mishap:
            log.warning("%s: left as it is, since Slurm has a use for it", name)
        return self._mishap

    def _booting_unseen(self, name: str, record: Record) -> bool:
        """Slurm has had the addresses for a round, and no worker tells us any more."""
        if self._patient or not record.ready_at or record.reporting:
            return False
        already = name in self._addressed
        self._addressed.add(name)
        return already

    def _overdue(self, name: str) -> bool:
        request, slice_ = self._open[name], self._engine.slices.get(name)
        timeouts = slice_.nodeset.timeouts if slice_ else self._engine.config.timeouts
        resuming = request.program is Program.RESUME
        allowed = (timeouts.resume_timeout if resuming else timeouts.suspend_timeout) + _OVERTIME
        if self._engine.ports.runtime.now() < request.at + allowed:
            return False
        cause = f": {last}" if (last := self._obstacle or self._mishap) else ""
        self.failures[name] = f"not done after {allowed} s{cause}; reconcile will go on with it"
        return True

    def _tend_benches(self, before: Memory, after: Memory) -> None:
        """A bench concerns the nodeset's other slices too, and must not wait for reconcile."""
        limit = self._engine.config.limits.boot_failures
        changed = _benched(before, limit) ^ _benched(after, limit)
        slices = self._engine.slices.values()
        if names := frozenset(s.name for s in slices if s.nodeset.name in changed):
            sweep(self._engine, slices=names)

    def _report(self, result: Round) -> None:
        self._mishap = next(iter(result.mishaps), self._mishap)
        problems = (f"{name}: {text}" for name, text in result.plan.problems.items())
        for text in (*result.unreadable, *problems):
            self._say(text)

    def _say(self, text: str) -> None:
        self._obstacle = text
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)


def _unwoken(request: Request, record: Record) -> str:
    if record.phase is Phase.RUNNING:
        return ""
    if record.failure and record.since >= request.at:
        return record.failure
    return "not woken, as Slurm has its nodes drained, down or powering down"


def _benched(memory: Memory, boot_failures: int) -> set[str]:
    tripped = {
        name for name, breaker in memory.breakers.items() if breaker.failures >= boot_failures
    }
    return memory.benches.keys() | tripped
