"""A reconcile pass over every slice. It never waits for the cloud to finish anything."""

from collections import defaultdict
from dataclasses import dataclass

from slurm_tpu.core import labels, stalls
from slurm_tpu.core.snapshot import Policy
from slurm_tpu.core.step import Step
from slurm_tpu.engine.loop import Engine, Round
from slurm_tpu.reports import words
from slurm_tpu.state.claims import SWEEP
from slurm_tpu.state.folder import StateError

# Enough to take a slice down, delete it and bench its nodeset.
_ROUNDS = 5


@dataclass(frozen=True)
class Sweep:
    steps: tuple[tuple[str, Step], ...]  # with their slices, in the order taken
    errors: tuple[str, ...]
    last: Round


def sweep(engine: Engine, uncapped: bool = False, slices: frozenset[str] | None = None) -> Sweep:
    steps: list[tuple[str, Step]] = []
    errors: list[str] = []
    for _ in range(_ROUNDS):
        inferred = sum(step.inferred for _, step in steps)
        last = engine.round(Policy(slices=slices, inferred_so_far=inferred, uncapped=uncapped))
        steps += last.plan.steps.items()
        errors += [*last.mishaps, *_problems(last), *(() if last.rate_limited else last.unreadable)]
        # The cache has just turned out to be unwritable, which changes what may wait.
        surprised = engine.journal.trouble and not last.snapshot.policy.no_creating
        if not last.acted and not last.rate_limited and not surprised:
            break
    errors += [*last.unreadable, *_alarms(last), engine.journal.trouble]
    return Sweep(tuple(steps), tuple(dict.fromkeys(filter(None, errors))), last)


def sweep_alone(engine: Engine, uncapped: bool = False) -> Sweep | None:
    """None while another process makes its pass."""
    claims = engine.ports.claims
    try:
        if not claims.take([SWEEP]) and not claims.stopped_holders([SWEEP]):
            return None
    except StateError:
        pass  # the journal reports the folder, and releasing must go on
    try:
        return sweep(engine, uncapped)
    finally:
        claims.release([SWEEP])


def rehearse(engine: Engine, uncapped: bool = False) -> Sweep:
    last = engine.rehearse(Policy(uncapped=uncapped))
    errors = (*last.unreadable, *_problems(last), *_alarms(last))
    return Sweep(tuple(last.plan.steps.items()), errors, last)


def _problems(result: Round) -> list[str]:
    """One that many slices share is told once."""
    slices = defaultdict(list)
    for name, text in result.plan.problems.items():
        slices[text].append(name)
    return [f"{words.first_of(names)}: {text}" for text, names in slices.items()]


def _alarms(result: Round) -> list[str]:
    """What is wrong beyond any one of our slices."""
    owner = result.snapshot.site.owner
    unmanaged = (each for each in result.plan.strangers if each.labels.get(labels.OWNER) == owner)
    return [
        *(f"{stall.message}; {stalls.ADVICE}" for stall in result.plan.stalls),
        *(f"{each.ref.name}: {words.unmanaged(each)}" for each in unmanaged),
    ]
