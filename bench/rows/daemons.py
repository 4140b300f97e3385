"""How long Slurm's own daemons take to start, with slices as blocks and as switches."""

import json
import time
from collections.abc import Iterator
from functools import partial

from bench.rig import config, install
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox import rehearsal, site
from slurm_tpu.sandbox.cluster import Cluster
from slurm_tpu.sandbox.namespace import wait_for

_SUITE = "sid"  # whichever the other rows use, as older ones have no blocks
_PATIENCE = 600


def _measure(topology: str, setting: Setting, runs: range) -> Iterator[Sample]:
    """Times both daemons. The site's CPU node stands for a worker, as any slurmd is as slow."""
    written = config(10 * setting.scale.slices) | {"slurm": {"topology": topology}}
    document, _ = rehearsal.adapt(written)
    for _ in runs:
        with Cluster(_SUITE) as cluster:
            install(cluster, json.dumps(document))
            began = time.monotonic()
            cluster.start_slurmctld()
            answered = time.monotonic()
            cluster.start_slurmd(site.CPU_NODE, address=site.CPU_ADDRESS)
            wait_for(partial(_has_registered, cluster), "slurmd to register", _PATIENCE)
            yield {"slurmctld": answered - began, "slurmd": time.monotonic() - answered}


def _has_registered(cluster: Cluster) -> bool:
    return "SlurmdStartTime=2" in cluster.run("scontrol", "show", "node", site.CPU_NODE).stdout


def _lines(scale: Scale, blocks: Result, switches: Result) -> Iterator[Line]:
    for daemon, until in (("slurmctld", "answers"), ("slurmd", "has registered")):
        yield Line(
            f"Start of {daemon} until it {until}, with {10 * scale.slices:,} slices as blocks",
            blocks.seconds(daemon),
            f"as switches {switches.seconds(daemon)}",
            "under 2 s",
            blocks.median(daemon) < 2,
        )


DAEMON_START = Row(
    "daemon-start",
    [
        Trial(f"daemon-start-{kind}", Pace.ALONE, partial(_measure, kind))
        for kind in ("block", "tree")
    ],
    _lines,
)
