"""Staying with the slices that a program was called for, until they are up or released."""

import logging

from slurm_tpu.core.memory import Memory, Phase, Program, Record, Request
from slurm_tpu.core.snapshot import Policy
from slurm_tpu.engine.loop import Engine, Round
from slurm_tpu.engine.sweep import sweep
from slurm_tpu.slurm.answers import SlurmError

log = logging.getLogger(__name__)

_POLL = 0.5
_LONGEST_POLL = 3
_AFTER_ACTING = 0.05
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
        self.failures: dict[str, str] = {}

    def tick(self) -> float | None:
        """Returns how long to sleep."""
        engine = self._engine
        began, held = engine.ports.runtime.now(), engine.hold(self._open)
        acted: frozenset[str] = frozenset()
        try:
            if held:
                result = engine.round(Policy(slices=held))
                acted = frozenset(n for n, step in result.plan.steps.items() if step.actions)
                self._report(result)
                self._tend_benches(result.snapshot.memory, result.plan.memory)
        except SlurmError as error:
            self._say(str(error))
        memory = engine.journal.read()
        for name in self._open.keys() - acted:
            if self._done(name, memory.records.get(name, Record())) or self._overdue(name):
                del self._open[name]
        if not self._open:
            engine.hold(())
            return None
        # However large the cluster, a process that only waits rests for half of its time.
        spent = engine.ports.runtime.now() - began
        return _AFTER_ACTING if acted else max(_POLL, min(spent, _LONGEST_POLL))

    def _done(self, name: str, record: Record) -> bool:
        request = self._open[name]
        if record.heard < request.at:
            return False
        resuming = request.program is Program.RESUME
        if record.phase is Phase.WAKING:
            return not resuming or self._booting_unseen(name, record)
        if record.phase is Phase.RELEASING and not record.parked:
            return False
        if not resuming and record.phase is Phase.RUNNING:
            log.warning("%s: left as it is, since Slurm has a use for it", name)
        elif resuming and record.failure:
            self.failures[name] = record.failure
        elif record.parked and record.stage.startswith("cannot"):
            self.failures[name] = record.stage
        return True

    def _booting_unseen(self, name: str, record: Record) -> bool:
        """Slurm has had the addresses for a round, and no worker tells us any more."""
        if self._patient or not record.ready_at or record.reporting:
            return False
        already = name in self._addressed
        self._addressed.add(name)
        return already

    def _overdue(self, name: str) -> bool:
        request, timeouts = self._open[name], self._engine.slices[name].nodeset.timeouts
        resuming = request.program is Program.RESUME
        allowed = (timeouts.resume_timeout if resuming else timeouts.suspend_timeout) + _OVERTIME
        if self._engine.ports.runtime.now() < request.at + allowed:
            return False
        cause = f": {self._obstacle}" if self._obstacle else ""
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
        problems = (f"{name}: {text}" for name, text in result.plan.problems.items())
        for text in (*result.unreadable, *problems):
            self._say(text)

    def _say(self, text: str) -> None:
        self._obstacle = text
        if text not in self._said:
            self._said.add(text)
            log.warning("%s", text)


def _benched(memory: Memory, boot_failures: int) -> set[str]:
    tripped = {
        name for name, breaker in memory.breakers.items() if breaker.failures >= boot_failures
    }
    return memory.benches.keys() | tripped
