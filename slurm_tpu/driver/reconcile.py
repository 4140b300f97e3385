"""Reconcile passes, and the two that make them: the reconciler, or a program in its absence."""

import logging
from contextlib import suppress
from dataclasses import dataclass, replace

from slurm_tpu.core.model.cloud import UnusedResource
from slurm_tpu.core.model.snapshot import Policy
from slurm_tpu.core.model.step import Step
from slurm_tpu.driver import following, unused
from slurm_tpu.driver.follow import ProgramWaiter
from slurm_tpu.driver.loop import Engine, Round
from slurm_tpu.driver.lost_launches import LostLaunches
from slurm_tpu.driver.waiter import Waiter
from slurm_tpu.errors import Error
from slurm_tpu.reports import pass_report
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state import roles
from slurm_tpu.state.claims import PASS, WATCH
from slurm_tpu.state.folder import StateError
from slurm_tpu.state.heartbeat import Heartbeat
from slurm_tpu.state.roles import Role

log = logging.getLogger(__name__)

# Enough to take a slice down, delete it and bench its nodeset.
_ROUNDS = 5
_WAIT_FOR_TURN = 60
# Seconds between the listings that look for a preemption, and at least this many times their cost.
_PROBE_EVERY, _PROBE_REST = 3, 5
# For a program that stands in for the reconciler.
_PASS_EVERY, _LOOK_EVERY = 60, 5


@dataclass(frozen=True)
class PassResult:
    steps: tuple[tuple[str, Step], ...]  # with their slices, in the order taken
    errors: tuple[str, ...]
    last: Round
    unused: tuple[UnusedResource, ...] = ()  # that it has deleted


def run_pass(
    engine: Engine, uncapped: bool = False, slices: frozenset[str] | None = None
) -> PassResult:
    """Makes rounds until nothing more can be done at once. It never waits for the cloud."""
    steps: list[tuple[str, Step]] = []
    errors: list[str] = []
    for _ in range(_ROUNDS):
        inferred = sum(step.inferred for _, step in steps)
        last = engine.round(Policy(slices=slices, inferred_so_far=inferred, uncapped=uncapped))
        steps += last.plan.steps.items()
        errors += [*last.apply_errors, *pass_report.problems(last.plan)]
        errors += () if last.rate_limited else last.unreadable
        # The cache has just turned out to be unwritable, which changes what may wait.
        surprised = engine.session.trouble and not last.snapshot.policy.no_creating
        if not last.plan.moving and not last.rate_limited and not surprised:
            break
    errors += [*last.unreadable, *pass_report.alarms(last.snapshot, last.plan)]
    cleanup = unused.remove(engine, last.snapshot) if slices is None else unused.Cleanup()
    errors += [*cleanup.errors, engine.session.trouble]
    distinct = tuple(dict.fromkeys(filter(None, errors)))
    return PassResult(tuple(steps), distinct, last, cleanup.resources)


def run_exclusive_pass(engine: Engine, uncapped: bool = False) -> PassResult | None:
    """A pass over every slice, or None while another process makes one."""
    claims = engine.ports.claims
    with suppress(StateError):  # the pass reports the folder, and releasing must go on
        if not claims.take([PASS]) and not claims.stopped_holders([PASS]):
            return None
    try:
        return run_pass(engine, uncapped)
    finally:
        claims.release([PASS])


def dry_run_pass(engine: Engine, uncapped: bool = False) -> PassResult:
    """What the first round of a pass would do."""
    last = engine.dry_run(Policy(uncapped=uncapped))
    alarms = pass_report.alarms(last.snapshot, last.plan)
    cleanup = unused.due(engine, last.snapshot)
    errors = (*last.unreadable, *pass_report.problems(last.plan), *alarms, *cleanup.errors)
    return PassResult(tuple(last.plan.steps.items()), errors, last, cleanup.resources)


class Reconciler:
    """`slurm-tpu reconcile`. Between passes it is the waiter, and looks for preemptions."""

    def __init__(self, engine: Engine, uncapped: bool = False) -> None:
        self._engine = engine
        self._uncapped = uncapped
        self._steps: list[tuple[str, Step]] = []  # taken since the last pass
        self._waiter = Waiter(engine, lambda result: self._steps.extend(result.plan.steps.items()))
        self._role = Role(engine.ports.claims, roles.RECONCILER)
        self._launches = LostLaunches(engine.ports.slurm)
        self._last: Round | None = None  # of the last pass, unless that failed
        self._probed_at = self._probe_pause = 0.0

    def make_pass(self) -> PassResult:
        """Its steps include those taken since the last pass. Raises Error."""
        runtime, self._last = self._engine.ports.runtime, None
        self._engine.ports.cache.refuse_newer()
        deadline = runtime.now() + _WAIT_FOR_TURN
        while (result := run_exclusive_pass(self._engine, self._uncapped)) is None:
            if runtime.now() > deadline:
                raise Error(f"another process has been making a pass for {_WAIT_FOR_TURN} s")
            runtime.sleep(0.2)
        earlier, self._steps = self._steps, []
        self._last = result.last
        self._probed_at, self._probe_pause = runtime.now(), _PROBE_EVERY
        errors = (*result.errors, *self._launches.check(result.last.snapshot, runtime.now()))
        return replace(result, steps=(*earlier, *result.steps), errors=errors)

    def follow(self) -> float:
        """Makes a round on what is in progress or was preempted. Returns how long to sleep.

        The programs leave the waiting to it only while its passes can read and write everything.
        """
        with suppress(StateError):  # the pass reports the folder
            self._engine.ports.claims.take([WATCH])
        if self._last and not self._last.unreadable and not self._engine.session.trouble:
            self._role.take()
        else:
            self._role.release()
        if self._last is None:
            return following.STEADY
        return self._waiter.tick(self._interrupted()) or following.EAGER

    def _interrupted(self) -> frozenset[str]:
        runtime = self._engine.ports.runtime
        began = runtime.now()
        if abs(began - self._probed_at) < self._probe_pause:
            return frozenset()
        found = self._engine.find_interrupted()
        self._probed_at = began
        self._probe_pause = max(_PROBE_EVERY, _PROBE_REST * (runtime.now() - began))
        return found


def stand_in(engine: Engine, waiter: ProgramWaiter, heartbeat: Heartbeat) -> None:
    """Waits for whatever no other process does, and makes the passes that no reconciler does."""
    runtime = engine.ports.runtime
    passed_at, owed, repeat_at = runtime.now(), True, 0.0
    while True:
        pause, now = waiter.tick(), runtime.now()
        owed = pause is not None or (owed and not waiter.relieved)
        planned = following.next_pass_due(engine.session.read(), engine.config)
        due = min(filter(None, (planned, repeat_at)), default=0)
        watching = bool(engine.hold([WATCH] if due else ()))
        overdue = watching and due <= now and abs(now - passed_at) >= _LOOK_EVERY
        if overdue or (owed and (pause is None or abs(now - passed_at) >= _PASS_EVERY)):
            if (overdue or not heartbeat.lately(now)) and (result := pass_for_reconciler(engine)):
                # Slurm calls no program for the slices that are drained for a stopped process.
                held_up = result.last.snapshot.policy.stopped_holders
                repeat_at = runtime.now() + _PASS_EVERY if held_up else 0
            passed_at, owed = runtime.now(), False
        elif pause is None and not watching:
            return
        else:
            runtime.sleep(pause or _LOOK_EVERY)


def pass_for_reconciler(engine: Engine) -> PassResult | None:
    """Makes a pass in a program, if it can, and logs its errors."""
    log.info("no reconciler is running, so this process makes a pass")
    try:
        result = run_exclusive_pass(engine)
    except SlurmError as error:
        log.warning("%s", error)
        return None
    for text in result.errors if result else ():
        log.warning("%s", text)
    return result
