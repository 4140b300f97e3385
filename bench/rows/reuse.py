"""How many slices one user's commands wake when each follows the last at once."""

import time
from collections.abc import Iterator
from functools import partial

from bench.rig import config
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.sandbox import Sandbox

_COMMANDS = 4
_COMPLETE_WAIT = "CompleteWait=5\nSchedulerParameters=reduce_completing_frag\n"


def _measure(setting: Setting, runs: range, slurm_conf: str = "") -> Iterator[Sample]:
    document = config(slices=_COMMANDS, node_type="v6e-8", hosts=1)
    for _ in runs:
        with Sandbox(document, setting.suite, slurm_conf=slurm_conf) as sandbox:
            _run_in_turn(sandbox, "pod")
            cpu_seconds = _run_in_turn(sandbox, "cpu") / _COMMANDS
            yield {"slices": len(sandbox.cloud.tpus()), "seconds": cpu_seconds}


def _run_in_turn(sandbox: Sandbox, partition: str) -> float:
    loop, began = f"for i in $(seq {_COMMANDS}); do srun -p {partition} hostname; done", time.time()
    sandbox.run("bash", "-ec", loop, user=USER, timeout=600)
    return time.time() - began


def _lines(_: Scale, rendered: Result, waiting: Result) -> Iterator[Line]:
    for words, result in (("as rendered", rendered), ("with the site's `CompleteWait=5`", waiting)):
        yield Line(
            f"Slices woken by {_COMMANDS} `srun` commands in a row, {words}",
            f"{result.median('slices'):.0f}",
            f"each such command on a CPU node takes {result.seconds()}",
            "one",
            result.median("slices") == 1,
        )


REUSE = Row(
    "reuse",
    (
        Trial("reuse", Pace.IN_TURN, _measure),
        Trial("reuse, CompleteWait", Pace.IN_TURN, partial(_measure, slurm_conf=_COMPLETE_WAIT)),
    ),
    _lines,
)
