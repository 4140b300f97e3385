"""The table's rows, in its order."""

from bench.rows import jobs, keeping, latency, waking, worker

ROWS = (
    waking.WAKE,
    waking.LARGE,
    waking.RATE_LIMIT,
    latency.FIRST_CREATE,
    latency.ADDRESSES,
    jobs.JOB_START,
    jobs.OTHER_JOBS,
    worker.AGENT,
    latency.RELEASE,
    keeping.RECONCILE,
    keeping.PREEMPTION,
)
