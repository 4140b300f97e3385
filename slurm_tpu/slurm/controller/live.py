"""What the running controller says about its own configuration."""

import os
import re
import subprocess
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.core.values.text import printable
from slurm_tpu.errors import Error
from slurm_tpu.slurm.conf.site_conf import SiteConf
from slurm_tpu.slurm.conf.syntax import Line

_TIMEOUT = 20
_SETTING = re.compile(r"^(\w+)(?:\[[0-9]+\])? *= *(.*?)\s*$", re.MULTILINE)
_UNIT = re.compile(r"(?<=[0-9]) (sec|nodes/min)$")


@dataclass(frozen=True)
class Live:
    """The output of `scontrol show config`, `-o show partition` and `show topology`."""

    config: str
    partitions: str
    topology: str

    @property
    def settings(self) -> SiteConf:
        """As if they were a slurm.conf."""
        source = Path("scontrol show config")
        lines = (
            Line(source, number, ((key.lower(), _UNIT.sub("", value)),))
            for number, (key, value) in enumerate(_SETTING.findall(self.config), start=1)
            if value not in ("", "(null)")
        )
        return SiteConf(source, tuple(lines))


def parse_records(text: str, key: str) -> dict[str, dict[str, str]]:
    """The Key=Value lines that begin with `key`, by its value."""
    lines = (line for line in text.splitlines() if line.startswith(f"{key}="))
    records = (dict(re.findall(r"(?<!\S)(\w+)=(\S*)", line)) for line in lines)
    return {record[key]: record for record in records}


def read_live(bin_dir: str, slurm_conf: Path) -> Live:
    """Raises Error when the controller does not answer."""

    def ask(*words: str, required: bool = True) -> str:
        command = [os.path.join(bin_dir, "scontrol"), *words]
        environment = {**os.environ, "SLURM_CONF": str(slurm_conf)}
        try:
            answer = subprocess.run(
                command, env=environment, capture_output=True, errors="replace", timeout=_TIMEOUT
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise Error(f"cannot ask Slurm for its configuration: {error}") from None
        if answer.returncode and required:
            cause = printable(answer.stderr or answer.stdout, 300)
            raise Error(f"`scontrol {' '.join(words)}` failed: {cause}")
        return answer.stdout

    return Live(
        config=ask("show", "config"),
        partitions=ask("--all", "--oneliner", "show", "partition"),
        topology=ask("show", "topology", required=False),  # fails where there is none
    )
