"""What must hold once the faults have stopped. Each check returns a line for each breach.

They judge by Slurm, the emulator and the jobs' own records, and never by what slurm-tpu says.
"""

from datetime import datetime

from tests.soak import config

# From a run's last record to the latest fault that can have ended it. A running script writes
# every second. One that has finished is still lost if its host dies before slurmctld hears so,
# and slurmstepd tries only every 15 s to tell a slurmctld that was restarting.
_LAG_WHILE_RUNNING, _LAG_ONCE_FINISHED = 5, 30


def unfinished_jobs(submissions, jobs):
    """Every job has ended, and as COMPLETED if Slurm may requeue it and the soak did not cancel it.

    An srun or a --no-requeue job rightly fails with its slice, as nothing retries it.
    """
    listed = {job.name for job in jobs}
    lost = [name for name, each in submissions.items() if each.requeues and name not in listed]
    return [f"squeue never listed {name}" for name in lost] + [
        f"job {job.id} ({job.name}) is {job.state} ({job.reason})"
        for job in jobs
        if not _ended_well(job, submissions[job.name])
    ]


def unusable_slices(last_jobs, jobs):
    """Each slice has completed its last job. `last_jobs` has the job's name for each TPU."""
    states = {job.name: job.state for job in jobs}
    return [
        f"{tpu} did not run one more job: {name} is {states.get(name, 'not in the queue')}"
        for tpu, name in last_jobs.items()
        if states.get(name) != "COMPLETED"
    ]


def jobs_thrown_off(submissions, runs, transitions, now, preemptions=()):
    """Each run that was cut short or repeated was cancelled or preempted, or lost its TPU."""
    return [
        f"{run.name} (task {run.task}) was thrown off healthy hosts {run.nodes}, where it ran "
        f"from {_clock(run.start)} to {_clock(run.last_alive)}"
        for run in runs
        if _was_interrupted(run, runs, now)
        and not _is_explained(run, submissions[run.name].cancelled, transitions)
        and not any(_was_preempted(run, *each) for each in preemptions)
    ]


def leftovers(tpus, queued, others=()):
    """Nothing is left but one STOPPED TPU, at most, for each slice that has preserve_tpu."""
    allowed = set(config.slices(config.PRESERVED))
    left = [f"the queued resource {each['name']} is left" for each in queued]
    left += [f"{path} is left" for path in others]
    for tpu in tpus:
        if tpu["state"] == "STOPPED" and tpu["name"] in allowed:
            allowed.remove(tpu["name"])
        else:
            left.append(f"the TPU {tpu['name']} is left in {tpu['zone']}, {tpu['state']}")
    return left


def _ended_well(job, submission):
    cancelled = submission.abandoned or submission.cancelled.keys() & {None, job.component}
    if cancelled or not submission.requeues:
        return job.ended
    return job.state == "COMPLETED"


def _was_interrupted(run, runs, now):
    starts = (other.start for other in runs if (other.name, other.task) == (run.name, run.task))
    fell_silent = not run.finished and now > run.last_alive + _LAG_WHILE_RUNNING
    return fell_silent or max(starts) > run.start


def _was_preempted(run, name, at):
    return (
        name == run.name
        and run.start - _LAG_WHILE_RUNNING < at < run.last_alive + _LAG_ONCE_FINISHED
    )


def _is_explained(run, cancelled, transitions):
    """A component that was cancelled during the run explains nothing that came afterwards."""
    end = run.last_alive + (_LAG_ONCE_FINISHED if run.finished else _LAG_WHILE_RUNNING)
    if None in cancelled and cancelled[None] <= end:
        return True
    for component, nodes in enumerate(run.nodes):
        left_at = cancelled.get(component, 0)
        until = min(left_at, end) if left_at > run.start else end
        if any(_was_taken(node, run.start, until, transitions) for node in nodes):
            return True
    return False


def _was_taken(name, start, until, transitions):
    """Whether Google had taken, by `until`, the TPU that had this name at `start`.

    It may have done so before `start`, as Slurm starts a job on slices that it believes to be up.
    A create that fails after its hosts have booted goes from CREATING straight to GONE, or as an
    instance group, back to WAITING.
    """
    changes = [each for each in transitions if each["name"] == name and each["at"] <= until]
    creates = [i for i, each in enumerate(changes) if each["state"] == "CREATING"]
    ours = [i for i in creates if changes[i]["at"] <= start]
    if not ours:
        return False
    successor = next((i for i in creates if i > ours[-1]), None)
    states = [each["state"] for each in changes[ours[-1] : successor]]
    return "PREEMPTED" in states or states[:2] in (["CREATING", "GONE"], ["CREATING", "WAITING"])


def _clock(at):
    return f"{datetime.fromtimestamp(at):%T}"
