"""The site's own slurm.conf: what it would say without us."""

import os
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.slurm.conf.rendered import CONF_FILE
from slurm_tpu.slurm.conf.syntax import Line, read_lines

DEFAULT_SLURM_CONF = Path("/etc/slurm/slurm.conf")

# The other keys on such a line belong to the node or partition, not to the cluster.
_RECORDS = frozenset(
    {"nodename", "partitionname", "nodeset", "downnodes", "frontendname", "poweraction"}
)


@dataclass(frozen=True)
class SiteConf:
    path: Path
    lines: tuple[Line, ...] = ()

    def get(self, key: str) -> str | None:
        """The value that Slurm keeps, which is the last."""
        return next(reversed(self.get_all(key)), None)

    def get_all(self, key: str) -> list[str]:
        """Every value of a cluster-wide key, or the names that NodeName and its like declare."""
        return [line.get(key) or "" for line in self.find(key)]

    def find(self, key: str) -> list[Line]:
        key = key.lower()
        return [
            line
            for line in self.lines
            if line.key == key or (line.key not in _RECORDS and line.get(key) is not None)
        ]

    def line(self, key: str) -> Line | None:
        """The line whose value Slurm keeps, which is the last."""
        return next(reversed(self.find(key)), None)

    def words(self, key: str) -> list[str]:
        """The items of a comma-separated value."""
        return [word for word in (self.get(key) or "").split(",") if word]

    def plugins(self, key: str) -> list[str]:
        """The items in lower case and without their type: `linear` for `select/linear`."""
        return [word.rpartition("/")[2].lower() for word in self.words(key)]

    def has(self, key: str, word: str) -> bool:
        return word.lower() in map(str.lower, self.words(key))

    def records(self, key: str) -> list[Line]:
        """The NodeName or PartitionName lines, but for those that only set defaults."""
        return [line for line in self.find(key) if line.value.upper() != "DEFAULT"]

    def resolved(self, key: str) -> dict[Line, dict[str, str]]:
        """Each of those records' values, with what the DEFAULT lines before it hand down."""
        inherited: dict[str, str] = {}
        result = {}
        for line in self.find(key):
            if line.value.upper() == "DEFAULT":
                inherited.update(line.pairs[1:])
            else:
                result[line] = inherited | dict(line.pairs)
        return result

    def defaults(self, key: str) -> dict[str, str]:
        """What `key=DEFAULT` lines hand down to the lines after them, ours included."""
        lines = (line for line in self.find(key) if line.value.upper() == "DEFAULT")
        return {name: value for line in lines for name, value in line.pairs[1:]}

    @property
    def our_include(self) -> Line | None:
        return next(iter(self.find("include")), None)

    @property
    def after_our_include(self) -> "SiteConf":
        """The lines that Slurm reads after ours, and so prefers."""
        include = self.our_include
        return SiteConf(self.path, self.lines[self.lines.index(include) + 1 :] if include else ())


def find_slurm_conf() -> Path:
    """Where Slurm's own commands look. The file may not exist."""
    return Path(os.environ.get("SLURM_CONF") or DEFAULT_SLURM_CONF)


def read_site_conf(path: Path) -> SiteConf:
    """Read slurm.conf and each Include but ours. Raises UsageError, naming the file and line."""
    return SiteConf(path, tuple(read_lines(path, skip=CONF_FILE)))
