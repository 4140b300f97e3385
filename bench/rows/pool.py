"""How much of a lab's chip time goes to jobs: in one pool, and split among the slice sizes."""

import time
from collections.abc import Iterator
from functools import partial
from random import Random

from bench.rig import ZONE
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox import rehearsal
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.images import WORKER_IMAGE
from slurm_tpu.sandbox.sandbox import Sandbox

_CHIPS = 64
_SHARES = {8: 2, 16: 1, 32: 1}  # slices of each size when the chips are split
_HOSTS = {8: 1, 16: 4, 32: 8}
_DEMAND = (8, 8, 8, 8, 16, 16, 32)  # each size asks for the same chip time
_QUEUE = 8  # jobs, running or waiting
_WARM_UP = 60


def _config(pooled: bool) -> rehearsal.Document:
    nodesets = [
        {
            "nodeset_name": f"v6e-{chips}",
            "zone": ZONE,
            "node_type": f"v6e-{chips}",
            "node_count_dynamic_max": (_CHIPS // chips if pooled else share) * _HOSTS[chips],
            "docker_image": WORKER_IMAGE,
            "capacity": [
                {"kind": "reservation"} | ({"pool": "lab"} if pooled else {"max_slices": share})
            ],
        }
        for chips, share in _SHARES.items()
    ]
    pools = {"pools": {"lab": _CHIPS}} if pooled else {}
    return rehearsal.DEFAULT | pools | {"nodesets": nodesets, "timeouts": {"suspend_time": 300}}


def _measure(setting: Setting, runs: range, pooled: bool) -> Iterator[Sample]:
    for run in runs:
        with Sandbox(_config(pooled), setting.suite) as sandbox:
            sandbox.cloud.add_reservation(rehearsal.DEFAULT["project_id"], ZONE, "lab", _CHIPS)
            began = time.time() + _WARM_UP
            ended = began + setting.scale.pool_seconds
            _keep_queue_full(sandbox, Random(run), setting.scale, ended)
            yield {"share": _chip_seconds(sandbox, began, ended) / (_CHIPS * (ended - began))}


def _keep_queue_full(sandbox: Sandbox, draw: Random, scale: Scale, until: float) -> None:
    """Keeps jobs queued. Each writes its chips and the time to its own file, once a second."""
    while time.time() < until:
        queued = sandbox.run("squeue", "-h", "-tPD,CF,R").stdout.splitlines()
        for _ in range(_QUEUE - len(queued)):
            chips, seconds = draw.choice(_DEMAND), round(scale.pool_job * draw.uniform(0.5, 1.5))
            script = f"for _ in $(seq {seconds}); do echo {chips} $(date +%s.%N); sleep 1; done"
            options = f"-pv6e-{chips}", f"--time={seconds // 60 + 1}", "--output=%j.chips"
            sandbox.run("sbatch", *options, "--wrap", script, user=USER)
        time.sleep(1)
    time.sleep(2)


def _chip_seconds(sandbox: Sandbox, began: float, ended: float) -> float:
    total = 0.0
    for path in (sandbox.home / USER).glob("*.chips"):
        lines = [line.split() for line in path.read_text().splitlines() if line[:1].isdigit()]
        if lines:
            chips, first, last = int(lines[0][0]), float(lines[0][1]), float(lines[-1][1]) + 1
            total += chips * max(0, min(last, ended) - max(first, began))
    return total


def _lines(_: Scale, pooled: Result, split: Result) -> Iterator[Line]:
    yield Line(
        f"Share of {_CHIPS} chips' time in jobs, with a standing queue of mixed sizes, in one pool",
        _percent(pooled),
        f"split by `max_slices`, {_percent(split)}",
        "more than when split",
        pooled.median("share") > split.median("share"),
    )


def _percent(result: Result) -> str:
    shares = result.all("share")
    return f"{result.median('share'):.0%} ({min(shares):.0%} to {max(shares):.0%})"


POOL = Row(
    "pool",
    (
        Trial("pool", Pace.IN_TURN, partial(_measure, pooled=True)),
        Trial("pool, split", Pace.IN_TURN, partial(_measure, pooled=False)),
    ),
    _lines,
)
