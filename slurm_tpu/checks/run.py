"""Runs the checks of `slurm-tpu check` in their order, and the trial job of `check --live`."""

import secrets
import subprocess
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from pathlib import Path

from slurm_tpu.checks.cloud import check_cloud, check_compute
from slurm_tpu.checks.config import check_config, check_warm_start
from slurm_tpu.checks.controller import check_controller, check_reconciler
from slurm_tpu.checks.finding import Finding, Level, error, note, ok
from slurm_tpu.checks.key import check_hosts
from slurm_tpu.checks.pools import check_pools
from slurm_tpu.checks.render import check_jobs
from slurm_tpu.cloud.backend import Backends
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.config.prices import nodeset_prices
from slurm_tpu.core.jobs.stalls import ADVICE
from slurm_tpu.core.model import inventory
from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.inventory import unmanaged_warning
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import Slice, nodeset_slices
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.hosts.link import TlsLink, with_trust
from slurm_tpu.reports.partial_snapshot import CACHE, SLURM, PartialSnapshot
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.hostlist import fold
from slurm_tpu.state.folder import Folder

_POLL = 2
_JOB_TIME = 120  # for Slurm to notice the boot, and for the job itself


def check_offline(config: Config, path: Path) -> Iterator[Finding]:
    """Yields the findings that need only the config."""
    yield ok("config", f"{path} is valid")
    yield from check_config(config)
    yield from check_pools(config, None)


def check_cluster(
    config: Config,
    path: Path,
    open_folder: Callable[[str], Folder],
    observe: Callable[[Site], PartialSnapshot],
) -> Iterator[Finding]:
    """Yields the findings about the config, the controller, the cloud and the jobs."""
    yield ok("config", f"{path} is valid")
    yield from check_config(config)
    site = yield from check_controller(config, path, open_folder)
    yield from check_warm_start(config, check_reconciler(config, time.time()).level is Level.OK)
    if site:
        yield from check_jobs(config)
    compute = connect_compute(config.endpoints)
    yield from check_cloud(config, connect(config.endpoints), compute, site)
    yield from check_compute(config, compute, site)
    yield from check_pools(config, compute)
    if site:
        observed = observe(site := with_trust(site))
        yield from check_service(observed)
        yield from check_hosts(observed.views, site, TlsLink())


def check_service(observed: PartialSnapshot) -> list[Finding]:
    """Reports stalled jobs, open breakers, and TPUs that nothing will release.

    The other checks report a source that could not be read.
    """
    findings = list(_service_errors(observed))
    if not (findings or SLURM in observed.missing or CACHE in observed.missing):
        findings.append(ok("service", "no job is stalled, and no breaker is open"))
    return findings + [note(name, text) for name, text in observed.snapshot.policy.paused.items()]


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
        fix = "wait for one, or raise node_count_dynamic_max"
        yield error("live", f"no dynamic slice of {nodeset.name} is asleep and in service", fix)
        return
    job_name = f"slurm-tpu-check-{secrets.token_hex(4)}"
    try:
        with progress(f"waking {slice_.name} and running a job on it"):
            outcome = _run_job(config, slice_, job_name)
    finally:
        failures = _cancel_and_power_down(slice_, job_name, slurm)
    yield outcome
    yield from (error("live", f"cannot power {slice_.name} down: {each}") for each in failures)
    with progress(f"waiting for {slice_.name} to be released"):
        released = _await_release(slice_, slurm, cloud)
    yield released


def _service_errors(observed: PartialSnapshot) -> Iterator[Finding]:
    for stall in observed.stalls:
        yield error(stall.nodeset, stall.message, ADVICE)
    for nodeset in observed.snapshot.config.nodesets:
        if cause := observed.fleet.breakers.cause(nodeset):
            fix = f"fix the cause, then run `slurm-tpu reset {nodeset.name}`"
            yield error(nodeset.name, f"its breaker is open, so it gets no new TPU: {cause}", fix)
        for user in observed.fleet.breakers.refused_users(nodeset):
            cause = observed.fleet.breakers.cause_for_user(nodeset, user)
            yield error(nodeset.name, cause, "then release their jobs with `scontrol release`")
    for view in observed.unmanaged:
        assert view.cloud_slice
        yield error(view.name, unmanaged_warning(view.cloud_slice))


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
    return error("live", message, "slurm-tpu status shows what holds it")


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
