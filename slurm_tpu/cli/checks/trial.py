"""One real job on one sleeping slice, followed until its TPU is released."""

import secrets
import subprocess
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slurm_tpu.cli import output
from slurm_tpu.cli.checks.findings import Finding, error, ok
from slurm_tpu.cloud.backend import Backends
from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.config.prices import nodeset_prices
from slurm_tpu.core.model import inventory
from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.slices import Slice, nodeset_slices
from slurm_tpu.errors import Error
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.hostlist import fold

_POLL = 2
_JOB_TIME = 120  # for Slurm to notice the boot, and for the job itself


def sleeping_slice(config: Config, nodeset: Nodeset, slurm: SlurmClient) -> Slice | None:
    """A powered-down dynamic slice that can take the trial job, if there is one.

    One that is up would not test creating, and is not ours to release.
    """
    hosts = slurm.hosts()
    usable = {
        name
        for name, host in hosts.items()
        if host.asleep and not (host.down or host.drained or host.marked_by_admin)
    }
    slices = nodeset_slices(config.cluster_name, nodeset)
    return next((s for s in slices if not s.static and usable.issuperset(s.hosts)), None)


def question(config: Config, nodeset: Nodeset) -> str:
    accelerator = nodeset.accelerator
    prices = nodeset_prices(config, nodeset).values()
    dearest = None if None in prices else max(filter(None, prices), default=0) * accelerator.chips
    cost = f", at up to ${dearest:.2f} an hour" if dearest else ""
    return f"Run one job on a real {accelerator.name}, and pay for it{cost}?"


def run_trial(
    config: Config, slice_: Slice, slurm: SlurmClient, cloud: Backends
) -> Iterator[Finding]:
    job_name = f"slurm-tpu-check-{secrets.token_hex(4)}"
    try:
        with output.progress(f"waking {slice_.name} and running a job on it"):
            outcome = _run_job(config, slice_, job_name)
    finally:
        refusals = _cancel_and_power_down(slice_, job_name, slurm)
    yield outcome
    yield from (error("live", f"cannot power {slice_.name} down: {each}") for each in refusals)
    with output.progress(f"waiting for {slice_.name} to be released"):
        released = _await_release(slice_, slurm, cloud)
    yield released


def _run_job(config: Config, slice_: Slice, job_name: str) -> Finding:
    count, limit = len(slice_.hosts), slice_.nodeset.timeouts.resume_timeout + _JOB_TIME
    command = [
        str(Path(config.slurm.bin_dir) / "srun"),
        *(f"--partition={slice_.nodeset.name}", f"--nodelist={fold(slice_.hosts)}"),
        *(f"--nodes={count}", f"--ntasks={count}", f"--job-name={job_name}", "--chdir=/"),
        *("/bin/sh", "-c", 'echo "$SLURMD_NODENAME"'),
    ]
    fix, began = f"slurm-tpu explain {slice_.name}", time.monotonic()
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=limit
        )
    except (OSError, subprocess.TimeoutExpired) as failure:
        cause = failure.strerror if isinstance(failure, OSError) else f"no result in {limit} s"
        return error("live", f"srun failed: {cause}", fix)
    if done.returncode:
        return error("live", f"the job failed: {done.stderr[-1000:]}", fix)
    if silent := [host for host in slice_.hosts if host not in done.stdout.split()]:
        return error("live", f"the job did not run on {fold(silent)}", fix)
    return ok("live", f"a job ran on {fold(slice_.hosts)} after {time.monotonic() - began:.0f} s")


def _cancel_and_power_down(slice_: Slice, job_name: str, slurm: SlurmClient) -> list[str]:
    """Cancel the trial job and power its slice down. Returns Slurm's errors.

    `power_down` waits for any other job that has taken the slice since.
    """
    try:
        slurm.run("scancel", f"--name={job_name}")
        hosts = slurm.hosts(slice_.hosts)
    except Error as failure:
        return [str(failure)]
    up = tuple(name for name in slice_.hosts if not (hosts[name].asleep or hosts[name].closing))
    return slurm.apply([ChangeNodes(NodeChange.POWER_DOWN, up)] if up else [])


def _await_release(slice_: Slice, slurm: SlurmClient, cloud: Backends) -> Finding:
    limit = slice_.nodeset.timeouts.suspend_timeout + _JOB_TIME
    deadline = time.monotonic() + limit
    while time.monotonic() < deadline:
        # A failed read proves nothing either way.
        with suppress(Error):
            if released := _release_outcome(slice_, slurm, cloud):
                return ok("live", f"{slice_.name} is {released}")
        time.sleep(_POLL)
    message = f"{slice_.name} was not seen released in {limit} s, and may still be billed"
    return error("live", message, "slurm-tpu status shows what holds it")


def _release_outcome(slice_: Slice, slurm: SlurmClient, cloud: Backends) -> str | None:
    """How the TPU was released (gone or stopped), or None if it has not been yet.

    Slurm is asked first: while it wants the nodes, a TPU could yet appear.
    """
    hosts = slurm.hosts(slice_.hosts)
    if not all(hosts[name].asleep or hosts[name].powering_down for name in slice_.hosts):
        return None
    nodeset = slice_.nodeset
    refs = inventory.refs_of(nodeset, slice_.name)
    states = [found.state for ref in refs if (found := cloud[ref.api].get_slice(ref))]
    if states == [TpuState.STOPPED] and nodeset.preserve_tpu:
        return "stopped, as preserve_tpu asks"
    return None if states else "gone"
