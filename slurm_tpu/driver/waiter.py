"""Following every slice that is in progress, whichever program began it.

One process does this for all, so that the polling does not grow with the number of jobs.
"""

import logging
from collections.abc import Callable
from contextlib import suppress

from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.snapshot import Policy
from slurm_tpu.driver import following
from slurm_tpu.driver.loop import Engine, Round
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state.folder import StateError

log = logging.getLogger(__name__)

_AFTER_ACTING = 0.05
_QUICK_ROUNDS = 5  # in a row; more would mean that the actions do not take
_BENCH_ROUNDS = 3
_WARNINGS_KEPT = 1000


class Rounds:
    """Makes rounds on some slices, again and again, and logs each obstacle once."""

    def __init__(self, engine: Engine, on_round: Callable[[Round], None] = lambda _: None) -> None:
        self._engine = engine
        self._on_round = on_round
        self._warned: dict[str, None] = {}
        self._busy_rounds = 0
        self._took = 0.0
        self.hindered = False  # the last round could not read Slurm or the cloud
        self.obstacle = ""  # the last
        self.apply_error = ""  # the last

    def make(self, names: frozenset[str]) -> set[str] | None:
        """Returns the slices for which another round is worth making, or None without Slurm."""
        began = self._engine.ports.runtime.now()
        try:
            result = self._round(names)
            self._update_benches(result.plan.bench_changed)
        except SlurmError as error:
            self._busy_rounds, self.hindered = 0, True
            self._warn(str(error))
            return None
        self._busy_rounds = self._busy_rounds + 1 if result.plan.moving else 0
        self.hindered = bool(result.unreadable) and not result.rate_limited
        self._took = self._engine.ports.runtime.now() - began
        return result.plan.moving

    def pause(self, names: frozenset[str], cached: CacheState) -> float:
        """Seconds until the next round on these slices."""
        if 0 < self._busy_rounds <= _QUICK_ROUNDS:
            return _AFTER_ACTING
        pause = following.pause(names, cached, self._engine.ports.runtime.now())
        # However large the cluster, a process that only waits rests for half of its time.
        return max(pause, min(self._took, following.SLOW))

    def _round(self, names: frozenset[str], inferred: int = 0) -> Round:
        result = self._engine.round(Policy(slices=names, inferred_so_far=inferred))
        self._on_round(result)
        self.apply_error = next(iter(result.apply_errors), self.apply_error)
        problems = (f"{name}: {text}" for name, text in result.plan.problems.items())
        for text in (*result.unreadable, *problems):
            self._warn(text)
        return result

    def _update_benches(self, nodesets: frozenset[str]) -> None:
        """Drains or returns the nodesets' other slices, which must not wait for reconcile."""
        slices = self._engine.slices.values() if nodesets else ()
        names = frozenset(each.name for each in slices if each.nodeset.name in nodesets)
        inferred = 0
        for _ in range(_BENCH_ROUNDS if names else 0):
            plan = self._round(names, inferred).plan
            inferred += sum(step.inferred for step in plan.steps.values())
            if not plan.moving:
                return

    def _warn(self, text: str) -> None:
        self.obstacle = text
        if text not in self._warned:
            log.warning("%s", text)
            self._warned[text] = None
        if len(self._warned) > _WARNINGS_KEPT:
            del self._warned[next(iter(self._warned))]


class Waiter:
    """It claims a slice only for the length of a round, so that stopping it holds nothing up."""

    def __init__(self, engine: Engine, on_round: Callable[[Round], None] = lambda _: None) -> None:
        self._engine = engine
        self.rounds = Rounds(engine, on_round)
        self._names: frozenset[str] = frozenset()  # of the last round
        self._moving: frozenset[str] = frozenset()
        self._born_at = 0.0  # of the cache, as of the last round that Slurm answered

    def tick(self, also: frozenset[str] = frozenset()) -> float | None:
        """Makes a round, on these slices too. Returns how long to sleep, or None if all is done."""
        cached = self._engine.session.read()
        due = also | self._to_follow(cached)
        # A lost cache no longer says what was in progress. A round makes it say so again.
        lost = self._names and cached.born_at != self._born_at
        forgotten = self._names.union(self._engine.slices) if lost else ()
        self._names = due.union(forgotten, self._moving)
        moving = self.rounds.make(self._names) if self._names else set()
        # One more round sees what a slice's last actions have led to.
        self._moving = due.intersection(moving or ())
        if moving is None:
            return following.STEADY
        self._born_at = cached.born_at
        after = self._engine.session.read() if self._names else cached
        lost_meanwhile = cached.records and after.born_at != cached.born_at
        return following.EAGER if lost_meanwhile else self._pause(after)

    def _pause(self, cached: CacheState) -> float | None:
        engine = self._engine
        if left := self._moving | self._to_follow(cached):
            return self.rounds.pause(left, cached)
        expected = following.open_requests(cached, engine.config, engine.ports.runtime.now())
        return following.EAGER if expected or self._file_is_behind() else None

    def _file_is_behind(self) -> bool:
        """Whether an unwritable cache shows work that we have done, and that another would redo."""
        engine = self._engine
        if not engine.session.trouble:
            return False
        engine.session.recover()
        with suppress(StateError):
            return bool(self._to_follow(engine.ports.cache.read(engine.ports.runtime.now())))
        return False

    def _to_follow(self, cached: CacheState) -> frozenset[str]:
        engine = self._engine
        return following.slices_to_follow(cached, engine.config, engine.ports.runtime.now())
