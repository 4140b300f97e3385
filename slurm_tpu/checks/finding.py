"""The result of a check: its level, what it is about, what was found and how to fix it."""

from enum import Enum

from msgspec import Struct

from slurm_tpu.slurm.site_conf import Line

SLURM = "slurm"  # the subject of a finding about Slurm's configuration


class Level(str, Enum):
    OK = "ok"
    NOTE = "note"  # worth knowing, and may be intended
    WARNING = "warning"  # may be a fault, or could not be checked
    ERROR = "error"  # jobs will fail, or TPUs will leak


class Finding(Struct, frozen=True):
    level: Level
    subject: str
    message: str
    fix: str = ""


def ok(subject: str, message: str) -> Finding:
    return Finding(Level.OK, subject, message)


def note(subject: str, message: str, fix: str = "") -> Finding:
    return Finding(Level.NOTE, subject, message, fix)


def warning(subject: str, message: str, fix: str = "") -> Finding:
    return Finding(Level.WARNING, subject, message, fix)


def error(subject: str, message: str, fix: str = "") -> Finding:
    return Finding(Level.ERROR, subject, message, fix)


def warning_at(line: Line, message: str, fix: str) -> Finding:
    """Returns a warning that names a line of one of Slurm's files."""
    return warning(SLURM, f"{line.where}: {message}", fix)


def error_at(line: Line, message: str, fix: str) -> Finding:
    """Returns an error that names a line of one of Slurm's files."""
    return error(SLURM, f"{line.where}: {message}", fix)
