"""What jobs are billed: a sweep of one-chip jobs, and a queue after its pool has been freed."""

import time
from collections.abc import Iterator
from functools import partial

from bench.rig import ZONE
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox import rehearsal
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.images import WORKER_IMAGE
from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.sandbox.sandbox import Sandbox

_CHIPS = 8  # of a host
_SWEEP_HOSTS, _SWEEP_SUSPEND_TIME = 4, 5
_TASK = 20  # seconds, of each job in the standing queue
_POOLED = {"kind": "reservation", "pool": "lab"}


def _nodeset(name: str, hosts: int, **keys: object) -> rehearsal.Document:
    return {
        "nodeset_name": name,
        "zone": ZONE,
        "node_type": f"v6e-{_CHIPS}",
        "node_count_dynamic_max": hosts,
        "docker_image": WORKER_IMAGE,
        "preserve_tpu": False,
        **keys,
    }


def _running(sandbox: Sandbox, partition: str) -> int:
    return len(sandbox.run("squeue", "-h", "-tR", f"-p{partition}").stdout.splitlines())


def _measure_sweep(setting: Setting, runs: range, shared: bool) -> Iterator[Sample]:
    scale = setting.scale
    config = rehearsal.DEFAULT | {
        "nodesets": [_nodeset("sweep", _SWEEP_HOSTS, share_hosts=shared)],
        "timeouts": {"suspend_time": _SWEEP_SUSPEND_TIME},
    }
    options = "--wait", "-psweep", "--gres=tpu:1", f"--array=1-{scale.sweep_jobs}"
    for _ in runs:
        with Sandbox(config, setting.suite) as sandbox:
            work, patience = f"sleep {scale.sweep_job}", scale.sweep_jobs * scale.sweep_job
            sandbox.run("sbatch", *options, "--wrap", work, user=USER, timeout=patience + 300)
            wait_for(lambda: not sandbox.cloud.tpus(), "the TPUs to go", 300)
            yield {"chip_hours": _billed_seconds(sandbox) * _CHIPS / 3600}


def _billed_seconds(sandbox: Sandbox) -> float:
    """Returns the time for which the emulator has had its TPUs READY."""
    total, ready_at = 0.0, dict[str, float]()
    for change in (each for each in sandbox.cloud.transitions() if each["kind"] == "node"):
        total += change["at"] - ready_at.pop(change["name"], change["at"])
        ready_at |= {change["name"]: change["at"]} if change["state"] == "READY" else {}
    return total


def _sweep_lines(scale: Scale, shared: Result, whole: Result) -> Iterator[Line]:
    ours, theirs = shared.median("chip_hours"), whole.median("chip_hours")
    yield Line(
        f"Chip-hours billed for {scale.sweep_jobs} one-chip jobs of {scale.sweep_job} s",
        f"{ours:.2f}, which is {theirs / ours:.1f} times fewer",
        f"without `share_hosts`, {theirs:.2f}",
        "7 times fewer",
        theirs >= 7 * ours,
    )


def _measure_failback(setting: Setting, runs: range, later: object) -> Iterator[Sample]:
    nodesets = [
        _nodeset("work", 2, capacity=[_POOLED, later]),
        _nodeset("other", 2, capacity=[_POOLED]),
    ]
    config = rehearsal.DEFAULT | {"nodesets": nodesets, "pools": {"lab": 2 * _CHIPS}}
    for _ in runs:
        with Sandbox(config | {"timeouts": {"suspend_time": 300}}, setting.suite) as sandbox:
            for name in ("lab", "spare"):
                sandbox.cloud.add_reservation(rehearsal.DEFAULT["project_id"], ZONE, name, 64)
            yield {"share": _share_on_first_tpus(sandbox, setting.scale.pool_seconds)}


def _share_on_first_tpus(sandbox: Sandbox, seconds: float) -> float:
    """Fills the pool and frees it, and returns the share of later work on the TPUs made meanwhile.

    Each job writes the time and its node to its own file, once a second.
    """
    sandbox.run("sbatch", "-pother", "--array=0-1", "--wrap", "sleep 9999", user=USER)
    wait_for(lambda: _running(sandbox, "other") == 2, "the pool to fill", 300)
    work = f"for _ in $(seq {_TASK}); do echo $(date +%s) $SLURMD_NODENAME; sleep 1; done"
    sandbox.run("sbatch", "-pwork", "--array=0-999", "-o%j.ran", "--wrap", work, user=USER)
    wait_for(lambda: _running(sandbox, "work") == 2, "the queue to start", 300)
    time.sleep(seconds / 8)
    sandbox.run("scancel", "-pother")
    freed = time.time()
    time.sleep(seconds)
    deletes = (each for each in reversed(sandbox.cloud.transitions()) if each["state"] == "GONE")
    gone_at = {each["name"]: each["at"] for each in deletes}
    texts = (path.read_text() for path in (sandbox.home / USER).glob("*.ran"))
    marks = (line.split() for text in texts for line in text.splitlines() if line[:1].isdigit())
    late = [float(at) < gone_at.get(node, float("inf")) for at, node in marks if float(at) > freed]
    return sum(late) / len(late)


def _failback_lines(scale: Scale, moved: Result, unmoved: Result) -> Iterator[Line]:
    yield Line(
        f"Share of a standing queue's time on demand, in the {scale.pool_seconds:.0f} s after its"
        " pool is freed",
        f"{moved.median('share'):.1%}",
        f"on a second reservation, from which no work moves, {unmoved.median('share'):.0%}",
        "under 10%",
        moved.median("share") < 0.1,
    )


SWEEP = Row(
    "sweep",
    (
        Trial("sweep", Pace.ALONE, partial(_measure_sweep, shared=True)),
        Trial("sweep, whole hosts", Pace.IN_TURN, partial(_measure_sweep, shared=False)),
    ),
    _sweep_lines,
)
FAILBACK = Row(
    "failback",
    (
        Trial("failback", Pace.IN_TURN, partial(_measure_failback, later="on_demand")),
        Trial(
            "failback, one tier",
            Pace.IN_TURN,
            partial(_measure_failback, later={"kind": "reservation", "reservation": "spare"}),
        ),
    ),
    _failback_lines,
)
