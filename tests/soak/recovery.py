"""What follows the faults: wait for the jobs, try each slice, and wait for an empty cloud.

Nothing here restarts or reconfigures slurmctld, as that would end a stall.
"""

import time

from tests.soak import checks, config, site

# Seconds without progress that make a stall. A requeued job may rightly wait out resume_timeout,
# suspend_timeout, Slurm's own 120 s and a scheduling pass, and must then boot and run. Or it
# may be COMPLETING until SlurmdTimeout, on hosts that a heterogeneous job is tied to.
_PATIENCE = 540
_RECONCILE_PASS = 20  # seconds in which the reconciler makes a pass


def breaches(cluster, jobs):
    """Those of the first stage that fails. Each stage needs the one before it."""
    return _await_jobs(cluster, jobs) or _await_last_jobs(cluster, jobs) or _await_release(cluster)


def _await_jobs(cluster, jobs):
    """Small jobs keep coming meanwhile, and must starve none of those that came before."""

    def waiting():
        site.keep_others_waiting(cluster)
        jobs.refresh()
        jobs.release_held()
        jobs.abandon_incomplete()
        return [job for job in jobs.listed() if not job.ended]

    _await_none(waiting)
    site.cancel_others(cluster)
    return checks.unfinished_jobs(jobs.submissions, jobs.listed())


def _await_last_jobs(cluster, jobs):
    cluster.note("every job has finished")
    last_jobs = {
        tpu: jobs.sbatch("last", ["-p", nodeset, "-w", ",".join(nodes)], 1, ["srun"])
        for nodeset in config.NODESETS
        for tpu, nodes in config.slices(nodeset).items()
    }

    def unusable():
        jobs.refresh()
        return checks.unusable_slices(last_jobs, jobs.listed())

    return _await_none(unusable)


def _await_release(cluster):
    """Let static and warm nodes go. The cloud must empty, and still be empty a pass later."""
    cluster.note("every slice has run one more job")
    cluster.config.edit(config.setting("keep_warm", 0, config.SMALL))
    static = f"nodename={','.join(config.slices(config.STATIC))}"
    cluster.run("scontrol", "update", static, "state=drain", "reason=end of the soak")
    cluster.run("scontrol", "update", static, "state=power_down")

    def leftovers():
        cloud = cluster.cloud
        return checks.leftovers(cloud.tpus(), cloud.queued(), cloud.leftovers())

    if left := _await_none(leftovers):
        return left
    time.sleep(_RECONCILE_PASS)
    return leftovers()


def _await_none(find):
    """Poll until `find` returns nothing, or stops returning less. Returns its last answer."""
    found = find()
    fewest, deadline = len(found), time.monotonic() + _PATIENCE
    while found and time.monotonic() < deadline:
        time.sleep(2)
        found = find()
        if len(found) < fewest:
            fewest, deadline = len(found), time.monotonic() + _PATIENCE
    return found
