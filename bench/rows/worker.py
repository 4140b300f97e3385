"""A host's boot, in the full sandbox: the agent, a real dockerd, and slurmd in its container."""

import time
from collections.abc import Iterator
from functools import partial

from bench.clocks import LOG_SETTINGS, SlurmLog
from bench.rig import config, node
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.sandbox.images import WORKER_IMAGE
from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.sandbox.sandbox import Sandbox

_NODE = node(0)


def _measure(setting: Setting, runs: range) -> Iterator[Sample]:
    """Times boots of a single-host TPU, which is only stopped and so keeps its image."""
    document = config(slices=1, node_type="v6e-8", hosts=1)
    with Sandbox(document, setting.suite, slurm_conf=LOG_SETTINGS, reconciler=False) as sandbox:
        log = SlurmLog(sandbox)
        _boot(sandbox, log)
        for _ in runs:
            _power(sandbox, "down")
            wait_for(partial(_is_stopped, sandbox), "the TPU to be stopped")
            registered = _boot(sandbox, log)
            host = sandbox.host(_NODE)
            # The sandbox runs the startup script as soon as this socket appears.
            started = float(host.run("stat", "--format=%.3Y", "/run/docker.sock").stdout)
            began = time.time()
            host.run("docker", "run", "--rm", "--network=host", WORKER_IMAGE, "true")
            yield {"seconds": registered - started, "docker_run": time.time() - began}


def _power(sandbox: Sandbox, state: str) -> None:
    sandbox.run("scontrol", "update", f"nodename={_NODE}", f"state=power_{state}")


def _boot(sandbox: Sandbox, log: SlurmLog) -> float:
    asked = time.time()
    _power(sandbox, "up")
    wait_for(lambda: log.catch_up().registered.get(_NODE, 0) > asked, "slurmd to register")
    return log.registered[_NODE]


def _is_stopped(sandbox: Sandbox) -> bool:
    asleep = sandbox.run("sinfo", "-h", f"-n{_NODE}", "-ppod", "-o%t").stdout.strip() == "idle~"
    return asleep and [tpu["state"] for tpu in sandbox.cloud.tpus()] == ["STOPPED"]


def _lines(_: Scale, result: Result) -> Iterator[Line]:
    yield Line(
        "Agent start until slurmd registers, image already present",
        result.seconds(),
        f"`docker run` of `true` {result.seconds('docker_run')}",
        "under 3 s",
        result.median("seconds") < 3,
    )


AGENT = Row("agent", (Trial("agent", Pace.ALONE, _measure),), _lines)
