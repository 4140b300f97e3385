"""Putting the real parts together."""

import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.cloud.backend import Backends
from slurm_tpu.cloud.compute.backend import ComputeBackend
from slurm_tpu.cloud.connect import connect, connect_compute
from slurm_tpu.cloud.tpu.backend import TpuBackend
from slurm_tpu.config.model import Api, Config, Endpoints, SlurmSettings
from slurm_tpu.core.model.cache_state import Program, Request
from slurm_tpu.core.model.site import Site
from slurm_tpu.driver import processes
from slurm_tpu.driver.loop import Driver
from slurm_tpu.driver.ports import Ports, RealRuntime
from slurm_tpu.driver.processes import Client, ProgramDriver, Waiter
from slurm_tpu.driver.read_only import KnownCloud, ReadOnlyObserver
from slurm_tpu.driver.standby import Priority
from slurm_tpu.hosts.link import TlsLink, with_trust
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.identity import Controllers
from slurm_tpu.slurm.site_conf import find_slurm_conf
from slurm_tpu.state.cache import Cache, PassTask
from slurm_tpu.state.chip_use import ChipUseFile
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.files import ConfigInForce, Heartbeat, Pauses, PoolChips
from slurm_tpu.state.folder import StateError
from slurm_tpu.state.host_logs import HostLogStore
from slurm_tpu.state.lease import DRIVER, Lease
from slurm_tpu.state.logs import start_logging

# Seconds after which a lasting process asks slurmctld again, which may have been restarted.
_SITE_LIFE = 10

Settings = Callable[[], ConfigInForce]


def real_backends(endpoints: Endpoints) -> Backends:
    return {
        Api.TPU: TpuBackend(connect(endpoints)),
        Api.COMPUTE: ComputeBackend(connect_compute(endpoints)),
    }


def real_ports(config: Config) -> Ports:
    folder, slurm = shared_folder(config.state_dir), SlurmClient(config.slurm.bin_dir)
    return Ports(
        cloud=real_backends(config.endpoints),
        slurm=slurm,
        site=_following_site(slurm),
        link=TlsLink(),
        cache=Cache(folder),
        lease=Lease(folder, DRIVER, time.monotonic),
        event_log=EventLog(folder),
        chip_use=ChipUseFile(folder),
        host_logs=HostLogStore(folder),
        pool_chips=PoolChips(folder),
        pauses=Pauses(folder),
        heartbeat=Heartbeat(folder),
        runtime=RealRuntime(),
    )


def read_only_observer(
    config: Config, ports: Ports | None = None, known_cloud: KnownCloud | None = None
) -> ReadOnlyObserver:
    ports = ports or real_ports(config)
    try:
        return ReadOnlyObserver(config, ports.site(config), ports, "", known_cloud)
    except SlurmError as error:
        return ReadOnlyObserver(config, _site_from_slurm_conf(), ports, str(error), known_cloud)


@contextmanager
def client(config: Config, command: str) -> Iterator[Client]:
    """Yields what an admin's command asks the driver through. The command logs from here on."""
    start_logging(shared_folder(config.log_dir), command)
    with closing(Client(_driver(lambda: ConfigInForce(config)))) as made:
        yield made


def ask_for_pass(config: Config, command: str, task: PassTask) -> tuple[str, ...]:
    """Has the driver make a pass, and returns its errors."""
    with client(config, command) as made:
        return made.ask(task)


def drive_for_programs(settings: Settings, unposted: dict[str, Request]) -> list[str]:
    """Drives until nothing is in progress, and returns what went wrong in tidying up after."""
    with closing(_driver(settings)) as driver:
        if unposted:
            driver.post(unposted, {})
        processes.run(ProgramDriver(driver).tick, driver)
    return compress_events(settings().config)


def wait_for(settings: Settings, requests: dict[str, Request]) -> list[str]:
    """Posts the requests, waits for their end, and returns their failures."""
    with closing(_driver(settings)) as driver:
        waiter = Waiter(driver, requests)
        processes.run(waiter.tick, driver)
    failures = [f"{name}: {cause}" for name, cause in waiter.failures.items()]
    return failures + compress_events(settings().config)


def compress_events(config: Config) -> list[str]:
    """Compresses one full file of the event log, if there is any, and returns what went wrong."""
    try:
        EventLog(shared_folder(config.state_dir)).compress_one()
    except StateError as error:
        return [str(error)]
    return []


def turn_away(
    program: Program, names: list[str], settings: Settings | None, broken: str, bin_dir: str
) -> list[str]:
    """Tells Slurm that no slice has these nodes, and has a pass release any TPU behind them."""
    slurm = settings().config.slurm if settings else SlurmSettings(bin_dir=bin_dir)
    failures = processes.turn_away(
        SlurmClient(slurm.bin_dir), program, names, slurm, settings is not None, broken
    )
    if settings:
        with closing(Client(_driver(settings))) as made:
            failures += made.ask(PassTask())
    return failures


def _driver(settings: Settings) -> Driver:
    return Driver(settings, real_ports, Priority.PROGRAM)


def _following_site(slurm: SlurmClient) -> Callable[[Config], Site]:
    """Returns a reader that reuses a recent answer, unless that is at odds with the config.

    Such an answer may date from before a restart of slurmctld, and would fail jobs.
    """
    site, read_at = None, 0.0

    def current(config: Config) -> Site:
        nonlocal site, read_at
        is_old = time.monotonic() >= read_at + _SITE_LIFE
        if site is None or is_old or not all(map(site.fits, config.nodesets)):
            site, read_at = slurm.site(), time.monotonic()
        return with_trust(site)

    return current


def _site_from_slurm_conf() -> Site:
    """Returns enough of the site to recognise our TPUs. Without slurm.conf, none is ours."""
    controllers = Controllers.read(find_slurm_conf())
    primary = next(iter(controllers.names), "")
    return Site(controllers.conf.get("ClusterName") or "", primary, "", 0, (0, 0))
