"""What `render` and `check` have to say about a site's files."""

from dataclasses import dataclass
from typing import Literal

from slurm_tpu.slurm.conffile import Line

Severity = Literal["error", "warning"]


@dataclass(frozen=True)
class Finding:
    severity: Severity
    message: str
    fix: str


def error_at(line: Line, message: str, fix: str) -> Finding:
    return Finding("error", f"{line.where}: {message}", fix)


def warning_at(line: Line, message: str, fix: str) -> Finding:
    return Finding("warning", f"{line.where}: {message}", fix)
