"""Runs the trial job of `check --live`, and sees its TPU released."""

import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from slurm_tpu.checks import trial_advice
from slurm_tpu.checks.finding import Finding, error, ok
from slurm_tpu.cloud.backend import Backends
from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.config.prices import nodeset_prices
from slurm_tpu.core.model import inventory
from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.events import Event
from slurm_tpu.core.model.slices import Slice, nodeset_slices
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.hostlist import fold
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.folder import Folder, StateError

_POLL = 2
_JOB_TIME = 120  # for Slurm to notice the boot, and for the job itself


def trial_nodeset(config: Config, name: str) -> Nodeset:
    """Returns the nodeset that --live names. Raises UsageError if no trial can run on it."""
    nodesets = {nodeset.name: nodeset for nodeset in config.nodesets}
    if name not in nodesets:
        raise UsageError(f"--live: there is no nodeset {name!r}; choose from {', '.join(nodesets)}")
    if not config.tpu:
        raise UsageError("--live creates a TPU, which needs `tpu: true` in the config")
    return nodesets[name]


def trial_question(config: Config, nodeset: Nodeset) -> str:
    """Returns the question to ask before the trial, with its highest price if that is known."""
    accelerator = nodeset.accelerator
    prices = nodeset_prices(config, nodeset).values()
    highest = None if None in prices else max(filter(None, prices), default=0) * accelerator.chips
    cost = f", at up to ${highest:.2f} an hour" if highest else ""
    return f"Run one job on a real {accelerator.name}, and pay for it{cost}?"


def run_trial(
    config: Config,
    nodeset: Nodeset,
    cloud: Backends,
    progress: Callable[[str], AbstractContextManager[None]],
) -> Iterator[Finding]:
    """Runs one real job on a sleeping slice, and waits until its TPU is released."""
    slurm = SlurmClient(config.slurm.bin_dir)
    slice_ = _sleeping_slice(config, nodeset, slurm)
    if slice_ is None:
        fix = f"`slurm-tpu status {nodeset.name}` shows why; try again once one is asleep"
        if not nodeset.node_count_dynamic_max:
            fix = f"set node_count_dynamic_max, or try a static slice with `srun -p {nodeset.name}`"
        yield error("live", f"no dynamic slice of {nodeset.name} is asleep and in service", fix)
        return
    job_name = f"slurm-tpu-check-{secrets.token_hex(4)}"
    try:
        with progress(f"waking {slice_.name} and running a job on it"):
            outcome = _run_job(config, slice_, job_name)
    finally:
        failures = _cancel_and_power_down(slice_, job_name, slurm)
    yield outcome
    for failure in failures:
        fix = f"as root, run `scontrol update nodename={fold(slice_.hosts)} state=power_down`"
        yield error("live", f"cannot power {slice_.name} down: {failure}", fix)
    with progress(f"waiting for {slice_.name} to be released"):
        released = _await_release(slice_, slurm, cloud)
    yield released


def _sleeping_slice(config: Config, nodeset: Nodeset, slurm: SlurmClient) -> Slice | None:
    """Returns a powered-down dynamic slice that can take the trial job, if there is one.

    A slice that is already up would not test a create, and the trial must not release it.
    """
    hosts = slurm.hosts()
    usable = {
        name
        for name, host in hosts.items()
        if host.asleep and not (host.down or host.drained or host.marked_by_admin)
    }
    slices = nodeset_slices(config.cluster_name, nodeset)
    return next((s for s in slices if not s.static and usable.issuperset(s.hosts)), None)


def _run_job(config: Config, slice_: Slice, job_name: str) -> Finding:
    count, limit = len(slice_.hosts), slice_.nodeset.timeouts.resume_timeout + _JOB_TIME
    command = [
        str(Path(config.slurm.bin_dir) / "srun"),
        *(f"--partition={slice_.nodeset.name}", f"--nodelist={fold(slice_.hosts)}"),
        *(f"--nodes={count}", f"--ntasks={count}", f"--job-name={job_name}", "--chdir=/"),
        *("/bin/sh", "-c", 'echo "$SLURMD_NODENAME"'),
    ]
    began_at = time.time()
    try:
        if trouble := _srun(command, slice_, limit):
            return trial_advice.of_failed_job(slice_, trouble, _events(config, slice_, began_at))
    except OSError as failure:
        fix = "install Slurm's commands on the controller, or correct slurm.bin_dir"
        return error("live", f"cannot run {command[0]}: {failure.strerror}", fix)
    except StateError as failure:
        return error("live", f"{trouble}; {failure}", f"slurm-tpu explain {slice_.name}")
    return ok("live", f"a job ran on {fold(slice_.hosts)} after {time.time() - began_at:.0f} s")


def _srun(command: list[str], slice_: Slice, limit: int) -> str:
    """Runs the job, and returns what went wrong as srun saw it, or ""."""
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=limit
        )
    except subprocess.TimeoutExpired:
        return f"the job gave no result in {limit} s"
    if done.returncode:
        return f"the job failed: {done.stderr[-1000:].strip()}"
    silent = [host for host in slice_.hosts if host not in done.stdout.split()]
    return f"the job did not run on {fold(silent)}" if silent else ""


def _events(config: Config, slice_: Slice, since: float) -> list[Event]:
    """Returns the slice's events since then, oldest first. Raises StateError."""
    found: list[Event] = []
    for block in EventLog(Folder(Path(config.state_dir))).read_backwards():
        events = block.events([slice_.name])
        found[:0] = (event for event in events if event.time >= since)
        if events and events[0].time < since:
            break
    return found


def _cancel_and_power_down(slice_: Slice, job_name: str, slurm: SlurmClient) -> list[str]:
    """Cancels the trial job, powers its slice down, and returns Slurm's errors.

    Slurm delays the power-down until any other job that has taken the slice has ended.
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
        # A failed read says nothing about the TPU, so the wait goes on.
        with suppress(Error):
            if released := _release_outcome(slice_, slurm, cloud):
                return ok("live", f"{slice_.name} is {released}")
        time.sleep(_POLL)
    message = f"{slice_.name} was not seen released in {limit} s, and may still be billed"
    fix = f"`slurm-tpu explain {slice_.name}` shows what holds it: another job, or a refused delete"
    return error("live", message, fix)


def _release_outcome(slice_: Slice, slurm: SlurmClient, cloud: Backends) -> str | None:
    """Returns how the TPU was released (gone or stopped), or None if it has not been yet.

    It asks Slurm first, because a TPU could still appear while Slurm wants the nodes.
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
