"""One occurrence of a fault: what it may act on, and how it waits and picks its target."""

import threading
import time
from dataclasses import dataclass
from random import Random

from tests.soak.cluster import SoakCluster
from tests.soak.jobs import Jobs


class NoTarget(Exception):
    """There was nothing for the fault to strike, so it is not counted."""


@dataclass(frozen=True)
class Strike:
    name: str
    cluster: SoakCluster
    jobs: Jobs
    rng: Random
    end: float  # of the stream, on the monotonic clock
    aborted: threading.Event  # ends every wait, so that Ctrl-C takes effect at once

    def note(self, text):
        self.cluster.note(f"{self.name}: {text}", log="faults.log")

    def last(self, shortest=16, longest=45):
        """Let the fault last. By default that covers at least one pass of the reconciler."""
        self.aborted.wait(self.rng.randint(shortest, longest))

    def choose(self, find_targets, wait=45):
        """One of the targets, if any comes within `wait` seconds and before the stream's end."""
        deadline = min(time.monotonic() + wait, self.end)
        while not (targets := find_targets()):
            if self.aborted.wait(0.5) or time.monotonic() > deadline:
                raise NoTarget
        return self.rng.choice(sorted(targets))

    def ready_tpus(self, names):
        tpus = self.cluster.cloud.tpus()
        return {tpu["name"] for tpu in tpus if tpu["state"] == "READY" and tpu["name"] in names}
