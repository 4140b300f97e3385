"""Choosing among the comments that a job's slices have for it in one plan. It keeps only one."""

from msgspec import structs

from slurm_tpu.core.model.actions import Action, ChangeJob, JobChange
from slurm_tpu.core.model.step import Step


def keep_most_important(steps: dict[str, Step]) -> dict[str, Step]:
    """The steps, less each comment that would replace why a job is held, or why it has ended."""
    if not any(step.ends_job for step in steps.values()):
        return steps
    ranks = {name: _rank(step) for name, step in steps.items()}
    most: dict[int | None, int] = {}
    for name, step in steps.items():
        for job in filter(None, map(_commented_job, step.actions)):
            most[job] = max(most.get(job, 0), ranks[name])

    def kept(name: str, step: Step) -> Step:
        actions = (a for a in step.actions if most.get(_commented_job(a), 0) <= ranks[name])
        return structs.replace(step, actions=tuple(actions))

    return {name: kept(name, step) for name, step in steps.items()}


def _rank(step: Step) -> int:
    holds = any(isinstance(a, ChangeJob) and a.change is JobChange.HOLD for a in step.actions)
    return step.ends_job + holds


def _commented_job(action: Action) -> int | None:
    if isinstance(action, ChangeJob) and action.change is JobChange.COMMENT:
        return action.job
    return None
