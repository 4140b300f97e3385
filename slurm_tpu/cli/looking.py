"""What the commands that look at a live cluster share."""

from datetime import datetime

from rich.console import Console
from rich.text import Text

from slurm_tpu.cli import output
from slurm_tpu.cli.wiring import real_ports
from slurm_tpu.config.model import Config
from slurm_tpu.core.site import Site
from slurm_tpu.core.text import printable
from slurm_tpu.engine.look import Lookout
from slurm_tpu.engine.ports import Ports
from slurm_tpu.errors import UsageError
from slurm_tpu.reports.sight import CACHE, CLOUD, SLURM
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.siteconf import find_slurm_conf, read_site_conf

_SOURCES = {SLURM: "Slurm", CACHE: "the cache", CLOUD: "the cloud"}


def real_lookout(config: Config, ports: Ports | None = None) -> Lookout:
    ports = ports or real_ports(config)
    try:
        return Lookout(config, SlurmClient(config.slurm.bin_dir).site(), ports)
    except SlurmError as error:
        return Lookout(config, _site_on_paper(), ports, no_slurm=str(error))


def complaints(missing: dict[str, str]) -> list[str]:
    return [printable(f"cannot read {_SOURCES[name]}: {why}") for name, why in missing.items()]


def complain(missing: dict[str, str]) -> None:
    for complaint in complaints(missing):
        output.warn(complaint)


def print_line(line: Text) -> None:
    Console(soft_wrap=True).print(line)


def local_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds):%Y-%m-%d %H:%M:%S}"


def _site_on_paper() -> Site:
    """Only good for telling our TPUs from others'. With no slurm.conf, it owns none."""
    try:
        conf = read_site_conf(find_slurm_conf())
    except UsageError:
        return Site("", "", "", 0, (0, 0))
    controllers = conf.get_all("SlurmctldHost") or [conf.get("ControlMachine") or ""]
    return Site(conf.get("ClusterName") or "", controllers[0].partition("(")[0], "", 0, (0, 0))
