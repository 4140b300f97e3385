"""Putting the real parts together."""

import time
from collections.abc import Callable

from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.cloud.backend import Backends
from slurm_tpu.cloud.compute.backend import ComputeBackend
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.cloud.tpu.backend import TpuBackend
from slurm_tpu.config.model import Api, Config, Endpoints
from slurm_tpu.core.model.site import Site
from slurm_tpu.driver.cache_session import CacheSession
from slurm_tpu.driver.loop import Engine, EngineSettings
from slurm_tpu.driver.observe import ReadOnlyObserver
from slurm_tpu.driver.ports import Ports, RealRuntime
from slurm_tpu.errors import UsageError
from slurm_tpu.hosts.keys import with_trust
from slurm_tpu.hosts.link import TlsLink
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.site_conf import find_slurm_conf, read_site_conf
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.claims import Claims
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.pauses import Pauses

# Seconds after which a lasting process asks slurmctld again, which may have been restarted.
_SITE_LIFE = 10


def real_backends(endpoints: Endpoints) -> Backends:
    return {
        Api.TPU: TpuBackend(connect(endpoints)),
        Api.COMPUTE: ComputeBackend(connect_compute(endpoints)),
    }


def real_ports(config: Config) -> Ports:
    folder = shared_folder(config.state_dir)
    return Ports(
        cloud=real_backends(config.endpoints),
        slurm=SlurmClient(config.slurm.bin_dir),
        cache=Cache(folder),
        claims=Claims(folder),
        event_log=EventLog(folder),
        runtime=RealRuntime(),
        pauses=Pauses(folder),
        link=TlsLink(),
    )


def real_engine(config: Config, ports: Ports) -> Engine:
    """An engine for one command, which keeps the config that it began with."""
    return lasting_engine(lambda: EngineSettings(config), ports)


def lasting_engine(
    settings: Callable[[], EngineSettings], ports: Ports, session: CacheSession | None = None
) -> Engine:
    """An engine that follows edits. It asks slurmctld who it is, so it raises SlurmError."""
    site = _following_site(settings)
    return Engine(settings, site, ports, session or CacheSession(ports.cache, ports.runtime))


def read_only_observer(config: Config, ports: Ports | None = None) -> ReadOnlyObserver:
    ports = ports or real_ports(config)
    try:
        return ReadOnlyObserver(config, with_trust(SlurmClient(config.slurm.bin_dir).site()), ports)
    except SlurmError as error:
        return ReadOnlyObserver(config, _site_from_slurm_conf(), ports, no_slurm=str(error))


def _following_site(settings: Callable[[], EngineSettings]) -> Callable[[], Site]:
    """The site as last read. One at odds with the config would fail jobs, so it is never reused."""
    client = SlurmClient(settings().config.slurm.bin_dir)
    site, read_at = client.site(), time.monotonic()

    def current() -> Site:
        nonlocal site, read_at
        if time.monotonic() >= read_at + _SITE_LIFE or not all(
            map(site.fits, settings().config.nodesets)
        ):
            site, read_at = client.site(), time.monotonic()
        return with_trust(site)

    return current


def _site_from_slurm_conf() -> Site:
    """Enough of the site to tell our TPUs from others'. With no slurm.conf, it owns none."""
    try:
        conf = read_site_conf(find_slurm_conf())
    except UsageError:
        return Site("", "", "", 0, (0, 0))
    controllers = conf.get_all("SlurmctldHost") or [conf.get("ControlMachine") or ""]
    return Site(conf.get("ClusterName") or "", controllers[0].partition("(")[0], "", 0, (0, 0))
