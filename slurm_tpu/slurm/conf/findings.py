"""What `render` and `check` have to say about a site's files."""

from dataclasses import dataclass
from typing import Literal

from slurm_tpu.slurm.syntax import Line

Severity = Literal["error", "warning", "note"]


@dataclass(frozen=True)
class ConfFinding:
    severity: Severity
    message: str
    fix: str


def error_at(line: Line, message: str, fix: str) -> ConfFinding:
    return ConfFinding("error", f"{line.where}: {message}", fix)


def warning_at(line: Line, message: str, fix: str) -> ConfFinding:
    return ConfFinding("warning", f"{line.where}: {message}", fix)
