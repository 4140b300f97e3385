"""Putting the real parts together."""

from collections.abc import Callable

from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.cloud.connect import connect
from slurm_tpu.config.model import Config
from slurm_tpu.engine.journal import Journal
from slurm_tpu.engine.loop import Engine, Settings
from slurm_tpu.engine.ports import Ports, RealRuntime
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.claims import Claims
from slurm_tpu.state.ledger import Ledger


def real_ports(config: Config) -> Ports:
    folder = shared_folder(config.state_dir)
    return Ports(
        cloud=connect(config.endpoints),
        slurm=SlurmClient(config.slurm.bin_dir),
        cache=Cache(folder),
        claims=Claims(folder),
        ledger=Ledger(folder),
        runtime=RealRuntime(),
    )


def real_engine(
    config: Config,
    ports: Ports,
    journal: Journal | None = None,
    no_creating: str = "",
    watching: bool = False,
) -> Engine:
    """For one pass or command, which keeps the config that it began with."""
    journal = journal or Journal(ports.cache, ports.runtime)
    return lasting_engine(lambda: Settings(config, no_creating, watching), ports, journal)


def lasting_engine(settings: Callable[[], Settings], ports: Ports, journal: Journal) -> Engine:
    """Asks slurmctld who it is, so it raises SlurmError when that is down."""
    site = SlurmClient(settings().config.slurm.bin_dir).site()
    return Engine(settings, site, ports, journal)
