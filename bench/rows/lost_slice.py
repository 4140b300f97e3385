"""How soon a job of two slices asks for a new one when it loses one with no notice."""

import time
from collections.abc import Iterator
from functools import partial

from bench import clocks, steps
from bench.rig import HOSTS, config, node
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.sandbox.sandbox import Sandbox

_SUITE = "sid"  # whichever the other rows use, as older ones give a job only one slice by -N
_SCRIPT = "srun sh -c 'echo training; exec sleep 3600'"
_LOOKS_EVERY = 3  # seconds between the reconciler's looks for preemptions


def _measure(lost: int, setting: Setting, runs: range) -> Iterator[Sample]:
    """Preempts the slice of that index. The first one has the batch script and srun."""
    for run in runs:
        with Sandbox(config(slices=2), _SUITE) as sandbox:
            options = ("-ppod", f"-N{2 * HOSTS}", "-otraining.out", "--wrap", _SCRIPT)
            sandbox.run("sbatch", *options, user=USER)
            wait_for(partial(_is_training, sandbox, 1), "the job to start", steps.PATIENCE)
            time.sleep(setting.spread(run, _LOOKS_EVERY))
            sandbox.cloud.preempt(node(lost * HOSTS))
            (preempted,) = clocks.entered(sandbox.cloud, "PREEMPTED").values()
            wait_for(partial(_is_training, sandbox, 2), "the job's second run", steps.PATIENCE)
            creates = clocks.called(sandbox.cloud, "CreateNode", since=preempted)
            yield {"seconds": creates[0] - preempted, "creates": len(creates)}


def _is_training(sandbox: Sandbox, runs: int) -> bool:
    output = sandbox.home / USER / "training.out"
    return output.exists() and output.read_text().count("training") == runs * 2 * HOSTS


def _lines(_: Scale, first: Result, second: Result) -> Iterator[Line]:
    for which, result in (("first", first), ("second", second)):
        yield Line(
            f"Preemption of the {which} slice of a -N{2 * HOSTS} job, until the next create",
            f"{result.seconds()}; new TPUs: {max(result.all('creates')):.0f}",
            "",
            "at most 15 s, and one TPU",
            result.median("seconds") <= 15 and max(result.all("creates")) == 1,
        )


LOST_SLICE = Row(
    "lost-slice",
    (
        Trial("lost-slice, first", Pace.ALONE, partial(_measure, 0)),
        Trial("lost-slice, second", Pace.ALONE, partial(_measure, 1)),
    ),
    _lines,
)
