"""One soak from start to end: the faults, then the checks, with no help for the cluster between."""

import sys
import time
from contextlib import ExitStack
from dataclasses import dataclass

from tests.soak import checks, logs, pool, recovery, report, site, stream
from tests.soak.cluster import SoakCluster
from tests.soak.jobs import Jobs


@dataclass(frozen=True)
class Outcome:
    passed: bool
    text: str


def soak(suite, minutes, seed, folder):
    """The logs are copied to `folder`, also after an error or Ctrl-C."""
    with SoakCluster(suite) as cluster, ExitStack() as on_exit:
        cluster.start()
        on_exit.callback(logs.keep, cluster, folder)
        print(f"The logs are in {cluster.log}, and at the end in {folder}", file=sys.stderr)
        jobs = Jobs(cluster)
        with pool.sampling(cluster) as samples:
            faults = stream.play(cluster, jobs, seed, minutes * 60)
            cluster.note("the faults have stopped", log="faults.log")
            breaches = recovery.breaches(cluster, jobs)
        transitions = cluster.cloud.transitions()
        runs, preemptions = jobs.runs(), site.preemptions(cluster, jobs)
        breaches += checks.jobs_thrown_off(
            jobs.submissions, runs, transitions, time.time(), preemptions
        )
        breaches += site.delayed_jobs(jobs.submissions, runs, cluster.outages)
        breaches += pool.breaches(samples, transitions)
        summary = report.summary(cluster, seed, jobs, faults)
        if not breaches:
            return Outcome(True, f"passed: {summary}")
        text = f"FAILED: {summary}\n\n{report.failure(cluster, breaches, folder)}"
        (cluster.log / "report.txt").write_text(f"{text}\n")
        return Outcome(False, text)
