"""What a check has to say."""

from enum import Enum

from msgspec import Struct


class Level(str, Enum):
    OK = "ok"
    NOTE = "note"  # worth knowing, and may well be meant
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
