"""Runs the checks of `slurm-tpu check` in their order."""

import shlex
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from slurm_tpu.checks.boot import check_paths, check_resources
from slurm_tpu.checks.cloud import check_cloud, check_compute
from slurm_tpu.checks.config import check_config, check_warm_start
from slurm_tpu.checks.controller import check_controller, check_reconciler
from slurm_tpu.checks.finding import Finding, Level, error, note, ok, warning
from slurm_tpu.checks.key import check_hosts
from slurm_tpu.checks.pools import check_pools
from slurm_tpu.checks.render import check_jobs
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.cloud.lookups import Lookups
from slurm_tpu.config.model import Config
from slurm_tpu.core.jobs.stalls import ADVICE
from slurm_tpu.core.model.inventory import unmanaged_warning
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.slice import destroy
from slurm_tpu.errors import UsageError
from slurm_tpu.hosts.link import TlsLink, with_trust
from slurm_tpu.reports.partial_snapshot import CACHE, SLURM, PartialSnapshot
from slurm_tpu.slurm import site_conf
from slurm_tpu.slurm.hostlist import fold
from slurm_tpu.state.folder import Folder


def check_offline(config: Config, path: Path) -> Iterator[Finding]:
    """Yields the findings that need only the config."""
    yield ok("config", f"{path} is valid")
    yield from check_config(config)
    yield from check_paths(config)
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
    yield from check_paths(config)
    site = yield from check_controller(config, path, open_folder)
    yield from check_warm_start(config, check_reconciler(config, time.time()).level is Level.OK)
    if site:
        yield from check_jobs(config)
    compute = connect_compute(config.endpoints)
    yield from check_cloud(config, connect(config.endpoints), compute, site)
    yield from check_compute(config, compute, site)
    yield from check_pools(config, compute)
    yield from _check_boot_needs(config, site)
    if site:
        observed = observe(site := with_trust(site))
        yield from check_service(observed)
        yield from check_hosts(observed.views, site, TlsLink())


def check_service(observed: PartialSnapshot) -> list[Finding]:
    """Reports stalled jobs, open breakers, TPUs that nothing will release, and closed nodes.

    The other checks report a source that could not be read.
    """
    findings = list(_service_errors(observed))
    if not (findings or SLURM in observed.missing or CACHE in observed.missing):
        findings.append(ok("service", "no job is stalled, and no breaker is open"))
    findings += _drained_by_destroy(observed)
    return findings + [note(name, text) for name, text in observed.snapshot.policy.paused.items()]


def _drained_by_destroy(observed: PartialSnapshot) -> Iterator[Finding]:
    drained = (host for host in observed.snapshot.slurm.hosts.values() if host.drained)
    if nodes := fold([host.name for host in drained if host.reason == destroy.REASON]):
        fix = shlex.join(["scontrol", "update", f"nodename={nodes}", "state=resume"])
        message = f"`slurm-tpu destroy` has drained {nodes}, so no job can start there"
        yield warning("service", message, f"to use them again, run `{fix}`")


def _check_boot_needs(config: Config, site: Site | None) -> Iterator[Finding]:
    # These load Google's libraries, which `check --offline` has no need to wait for.
    from slurm_tpu.checks.images import Slurmctld, check_images
    from slurm_tpu.cloud.http import Authorizer, RestClient
    from slurm_tpu.cloud.registry import read_image

    authorizer = Authorizer(config.endpoints)
    read = partial(read_image, authorizer=authorizer)
    controller = Slurmctld(site.version, _has_blocks(site)) if site else None
    yield from check_images(config, controller, read)
    if config.endpoints.insecure:
        unasked = "secrets, networks, accounts, disks and buckets were not looked up"
        yield note("endpoints", f"{unasked}, as that needs credentials")
    else:
        lookups = Lookups(config.endpoints, partial(RestClient, authorizer))
        yield from check_resources(config, lookups)


def _has_blocks(site: Site) -> bool:
    try:
        return site_conf.has_blocks(site_conf.read_text(Path(site.conf_dir, site_conf.CONF_FILE)))
    except UsageError:  # which the check of Slurm's files has reported
        return False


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
