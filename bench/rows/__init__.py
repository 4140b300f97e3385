"""The table's rows, in its order."""

from bench.rows import (
    arrivals,
    daemons,
    jobs,
    latency,
    planning,
    pool,
    reconciler,
    reports,
    reuse,
    waking,
    worker,
)

ROWS = (
    waking.WAKE,
    waking.WAKE_COMPUTE,
    waking.LARGE,
    waking.RATE_LIMIT,
    arrivals.ARRIVALS,
    planning.PLAN,
    latency.FIRST_CREATE,
    latency.ADDRESSES,
    jobs.JOB_START,
    jobs.OTHER_JOBS,
    reuse.REUSE,
    pool.POOL,
    worker.AGENT,
    daemons.DAEMON_START,
    latency.RELEASE,
    reconciler.RECONCILE,
    reconciler.RECONCILE_COMPUTE,
    reconciler.PREEMPTION,
    reports.FOREIGN,
    reports.USAGE,
)
