"""What the running controller says about its own configuration."""

import re
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.slurm.conf.site_conf import SiteConf
from slurm_tpu.slurm.conf.syntax import Line
from slurm_tpu.slurm.controller.answers import SlurmError, parse_settings
from slurm_tpu.slurm.controller.client import SlurmClient

_UNIT = re.compile(r"(?<=[0-9]) (sec|nodes/min)$")


@dataclass(frozen=True)
class Live:
    """The output of `scontrol show config`, `-o show partition` and `show topology`."""

    config: str
    partitions: str
    topology: str

    @property
    def settings(self) -> SiteConf:
        """Its settings, as if they were a slurm.conf."""
        source, found = Path("scontrol show config"), parse_settings(self.config)
        pairs = ((key, _UNIT.sub("", value)) for key, values in found.items() for value in values)
        lines = (Line(source, number, (pair,)) for number, pair in enumerate(pairs, start=1))
        return SiteConf(source, tuple(lines))


def parse_records(text: str, key: str) -> dict[str, dict[str, str]]:
    """The Key=Value lines that begin with `key`, by its value."""
    lines = (line for line in text.splitlines() if line.startswith(f"{key}="))
    records = (dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in lines)
    return {record[key]: record for record in records}


def read_live(bin_dir: str, slurm_conf: Path) -> Live:
    """What the controller of that slurm.conf says. Raises SlurmError if it does not answer."""
    client = SlurmClient(bin_dir, slurm_conf)
    try:
        config = client.run("scontrol", "show", "config")
        partitions = client.run("scontrol", "--all", "--oneliner", "show", "partition")
    except SlurmError as error:
        raise SlurmError(f"cannot ask Slurm for its configuration: {error}") from None
    try:
        return Live(config, partitions, client.run("scontrol", "show", "topology"))
    except SlurmError:
        return Live(config, partitions, "")  # it has none
