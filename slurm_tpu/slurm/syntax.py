"""The syntax that slurm.conf and topology.conf share: Key=Value lines, with Includes."""

import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.errors import UsageError

_MAX_BYTES = 64 * 1024 * 1024  # of one file
MAX_FILES = 500  # read through Includes

_UNCOMMENTED = re.compile(r"(?:[^\\#]+|\\.?)*")
_INCLUDE = re.compile(r"include\s+(\S+)", re.IGNORECASE)
_PAIR = re.compile(r'\s*([\w.]+)\s*[-*+/]?=\s*(?:"([^"]*)"|(\S*))')


@dataclass(frozen=True)
class Line:
    """One logical line. An Include of a skipped file has the single key `include`."""

    path: Path
    number: int
    pairs: tuple[tuple[str, str], ...]  # keys in lower case

    @property
    def where(self) -> str:
        return f"{self.path}:{self.number}"

    @property
    def key(self) -> str:
        return self.pairs[0][0]

    @property
    def value(self) -> str:
        return self.pairs[0][1]

    def get(self, key: str) -> str | None:
        return dict(self.pairs).get(key.lower())


def read_text(path: Path) -> str:
    """Returns a file's text. Bytes that are not UTF-8 are kept, as Slurm allows them."""
    try:
        with path.open(encoding="utf-8-sig", errors="surrogateescape") as file:
            text = file.read(_MAX_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(text) > _MAX_BYTES:
        raise UsageError(f"{path} is larger than {_MAX_BYTES >> 20} MiB")
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, which Slurm cannot read; save it as UTF-8")
    return text


def read_lines(path: Path, skip: str = "") -> list[Line]:
    """Returns every line in Slurm's order, following each Include except that of a file `skip`."""
    reader = _Reader(path.parent, skip)
    reader.read(path, parents=())
    return reader.lines


def parse_lines(text: str, path: Path) -> Iterator[Line]:
    for number, content in _logical_lines(text):
        if include := _INCLUDE.fullmatch(content):
            yield Line(path, number, (("include", include[1]),))
        elif content:
            yield Line(path, number, _pairs(content, f"{path}:{number}"))


class _Reader:
    def __init__(self, folder: Path, skip: str) -> None:
        self.lines: list[Line] = []
        self._folder = folder
        self._skip = skip
        self._files = 0
        self._cluster_name = ""

    def read(self, path: Path, parents: tuple[str, ...]) -> None:
        self._files += 1
        for line in parse_lines(read_text(path), path):
            if line.key == "include" and Path(line.value).name != self._skip:
                self._include(line, (*parents, os.path.realpath(path)))
            else:
                self.lines.append(line)
                self._cluster_name = line.get("ClusterName") or self._cluster_name

    def _include(self, line: Line, parents: tuple[str, ...]) -> None:
        """Reads an Include. Slurm looks beside the top file, but 22.05 beside the including one."""
        name = line.value.replace("%c", self._cluster_name.lower())
        places = (self._folder / name, line.path.parent / name)
        path = next(filter(os.path.exists, places), places[0])
        if os.path.realpath(path) in parents:
            raise UsageError(f"{line.where}: {path} includes itself")
        if self._files >= MAX_FILES:
            raise UsageError(f"{line.where}: more than {MAX_FILES} files are included")
        if not os.path.exists(path):
            raise UsageError(f"{line.where}: cannot find the included file {path}")
        self.read(path, parents)


def _logical_lines(text: str) -> Iterator[tuple[int, str]]:
    """Yields each line and its number, without comments or escapes, and with continuations."""
    pieces: list[str] = []
    for number, raw in enumerate([*text.split("\n"), ""], start=1):
        uncommented = _UNCOMMENTED.match(raw)
        piece = uncommented[0].rstrip() if uncommented else ""
        continued = (len(piece) - len(piece.rstrip("\\"))) % 2 == 1
        pieces.append(piece[:-1] if continued else piece)
        if not continued:
            yield number - len(pieces) + 1, re.sub(r"\\(.)", r"\1", "".join(pieces)).strip()
            pieces = []


def _pairs(content: str, where: str) -> tuple[tuple[str, str], ...]:
    pairs, position = [], 0
    while position < len(content):
        pair = _PAIR.match(content, position)
        if not pair:
            raise UsageError(
                f"{where}: expected Key=Value, not {content[position:].strip()[:60]!r}"
            )
        pairs.append((pair[1].lower(), pair[2] or pair[3] or ""))
        position = pair.end()
    return tuple(pairs)


def quote(value: str) -> str:
    """Returns `value` quoted and escaped so that Slurm reads it back unchanged."""
    if '"' in value or not value.isprintable():
        raise UsageError(f"slurm.conf has no way to hold {value!r}")
    escaped = re.sub(r"[\\#]", r"\\\g<0>", value)
    return escaped if value and " " not in value else f'"{escaped}"'


def format_line(pairs: dict[str, str]) -> str:
    return " ".join(f"{key}={quote(value)}" for key, value in pairs.items())
