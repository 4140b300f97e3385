"""Reads YAML into a tree of raw text with line numbers, and gathers the file's problems.

No scalar is given a type here, so `2.10` never becomes 2.1, `010` never becomes 8, and `no` never
becomes false. The tree is built from the parser's events, so reading stops as soon as it passes a
limit. Problems are gathered so that one run reports them all.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import yaml
from msgspec import Struct

from slurm_tpu.errors import UsageError

MAX_BYTES = 1024 * 1024
MAX_VALUES = 100_000  # once aliases are expanded; long text counts once for each 100 characters
MAX_DEPTH = 32
_MAX_PROBLEMS = 100

_LOADER = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
_NULLS = ("", "~", "null", "Null", "NULL")
_TAGS = {
    f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "seq", "map")
}


class Node(Struct):
    """A YAML value as it was written: every scalar is still text."""

    line: int  # in a mapping, the line of its key
    value: "str | list[Node] | dict[str, Node] | None"
    reused: bool = False  # an alias refers to it, or to something inside it

    @property
    def unset(self) -> bool:
        return self.value is None or (isinstance(self.value, str) and not self.value.strip())

    def plain(self) -> Any:
        """Returns the value as lists, dicts, text and None."""
        if isinstance(self.value, dict):
            return {key: node.plain() for key, node in self.value.items()}
        if isinstance(self.value, list):
            return [node.plain() for node in self.value]
        return self.value


class Problem(Struct, frozen=True):
    file: str
    line: int  # 0: the file as a whole
    key: str
    cause: str
    fix: str = ""

    @property
    def where(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        return f"{place}: {self.key}" if self.key else place

    def __str__(self) -> str:
        return f"{self.where}: {self.cause}" + (f"; {self.fix}" if self.fix else "")


class ConfigError(UsageError):
    """An invalid config. Its message has one line for each problem, in the file's order."""

    def __init__(self, *problems: Problem) -> None:
        self.problems = tuple(sorted(problems, key=lambda problem: problem.line))
        super().__init__("\n".join(map(str, self.problems)))


class Invalid(Exception):
    """An invalid value. The code that catches this adds the file, line and key."""

    def __init__(self, cause: str, fix: str = "") -> None:
        super().__init__(cause)
        self.cause, self.fix = cause, fix


class ProblemList:
    """The problems found so far in one file."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.problems: list[Problem] = []

    def add(self, line: int, key: str, cause: str, fix: str = "") -> None:
        self.problems.append(Problem(self.file, line, key, cause, fix))
        if len(self.problems) >= _MAX_PROBLEMS:
            raise self.fatal(0, f"stopped after {_MAX_PROBLEMS} problems", "fix these first")

    def fatal(self, line: int, cause: str, fix: str = "") -> ConfigError:
        """Returns the error to raise when reading cannot go on, with the problems so far."""
        return ConfigError(*self.problems, Problem(self.file, line, "", cause, fix))

    def raise_if_any(self) -> None:
        if self.problems:
            raise ConfigError(*self.problems)


def quoted(text: str) -> str:
    """Returns a user's text in quotes, cut short and with its invisible characters escaped."""
    return repr(text if len(text) <= 120 else text[:117] + "...")


def key_path(parent: str, key: str) -> str:
    """Returns the dotted path by which a message names a key."""
    shown = key if key.isprintable() and 0 < len(key) <= 120 else quoted(key)
    return f"{parent}.{shown}" if parent else shown


def closest(word: str, known: Iterable[str]) -> str | None:
    """Returns the known word that `word` is most likely a misspelling of, if any."""
    import difflib  # imported late, as a valid config never needs it

    by_lower = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word[:120].lower(), by_lower, n=1, cutoff=0.75)
    return by_lower[close[0]] if close else None


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """Returns "did you mean X?" for the closest known word, or "" if none is close."""
    meant = closest(word, known)
    return f"did you mean {meant}?" if meant else ""


def read_file(path: Path, if_missing: str = "") -> bytes:
    """Returns the file's bytes, or raises ConfigError. `if_missing` is the fix for no file."""
    report = ProblemList(str(path))
    try:
        with path.open("rb") as file:
            return _within_limit(file.read(MAX_BYTES + 1), report)
    except OSError as error:
        fix = if_missing if isinstance(error, FileNotFoundError) else ""
        raise report.fatal(0, f"cannot read it: {error.strerror}", fix) from None


def parse_document(data: str | bytes, report: ProblemList) -> Node:
    """Parses YAML into a tree. Given bytes, the parser itself tells UTF-8 from UTF-16."""
    raw = _within_limit(data.encode(errors="replace") if isinstance(data, str) else data, report)
    try:
        return _Composer(yaml.parse(raw, Loader=_LOADER), report).document()
    except yaml.reader.ReaderError as error:
        line = raw.count(b"\n", 0, error.position) + 1
        raise report.fatal(line, f"not text: {error.reason}", "save the file as UTF-8") from None
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(error, raw, report) from None


def _within_limit(data: bytes, report: ProblemList) -> bytes:
    if len(data) > MAX_BYTES:
        raise report.fatal(0, "larger than the limit of 1 MiB", "is this the right file?")
    return data


def _syntax_error(error: yaml.MarkedYAMLError, raw: bytes, report: ProblemList) -> ConfigError:
    index = error.problem_mark.line if error.problem_mark else 0
    lines = raw.split(b"\n")
    line = b"".join(lines[index : index + 1])
    if b"\t" in line:
        before = line.partition(b"#")[0].partition(b":")[0]
        key = before.decode(errors="ignore").replace("\0", "").strip("- \t\r")
        cause = "YAML does not allow a tab here"
        report.add(index + 1, key_path("", key) if key else "", cause, "indent with spaces")
        return ConfigError(*report.problems)
    if line.startswith(b"```"):
        return report.fatal(index + 1, "a Markdown fence is not YAML", "remove the ``` lines")
    # The parser notices a colon without its space only on the next line.
    for near in (index, max(index - 1, 0)):
        if "\N{NO-BREAK SPACE}".encode() in b"".join(lines[near : near + 1]):
            cause = "a no-break space, as pasted from a web page, stands where YAML needs a space"
            return report.fatal(near + 1, cause, "type the line's spaces again")
    cause = f"not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != index:
        cause += f" ({error.context} from line {error.context_mark.line + 1})"
    return report.fatal(index + 1, cause, "check the indentation, quotes and brackets")


class _Anchor(Struct):
    node: Node
    weight: int
    ancestors: tuple[Node, ...]


class _Composer:
    """Builds the tree, and counts its values so that aliases cannot expand without limit."""

    def __init__(self, events: Iterator[Any], report: ProblemList) -> None:
        self._events = events
        self._report = report
        self._anchors: dict[str, _Anchor] = {}
        self._open: list[Node] = []
        self._weight = 0

    def document(self) -> Node:
        nodes = (self._node(event, "") for event in self._events if hasattr(event, "anchor"))
        documents = [node for node in nodes if not node.unset]
        if len(documents) > 1:
            raise self._report.fatal(
                documents[1].line, "a second YAML document begins", "remove the --- above it"
            )
        return documents[0] if documents else Node(0, None)

    def _node(self, event: Any, path: str) -> Node:
        line = event.start_mark.line + 1
        if isinstance(event, yaml.AliasEvent):
            return self._alias(str(event.anchor), line)
        if event.tag and event.tag not in _TAGS:
            self._report.add(line, path, f"unknown YAML tag {quoted(event.tag)}", "remove it")
        before = self._weight
        node = Node(line, None)
        if isinstance(event, yaml.ScalarEvent):
            self._count_values(1 + len(event.value) // 100, line)
            node.value = None if not event.style and event.value in _NULLS else event.value
        else:
            self._fill(node, event, path)
        if event.anchor:
            self._anchors[event.anchor] = _Anchor(node, self._weight - before, tuple(self._open))
        return node

    def _fill(self, node: Node, event: Any, path: str) -> None:
        self._count_values(1, node.line)
        if len(self._open) >= MAX_DEPTH:
            raise self._report.fatal(node.line, f"nested deeper than the limit of {MAX_DEPTH}")
        self._open.append(node)
        if isinstance(event, yaml.MappingStartEvent):
            node.value = self._mapping(path)
        else:
            node.value = [self._node(item, f"{path}[{i}]") for i, item in enumerate(self._items())]
        self._open.pop()

    def _items(self) -> Iterator[Any]:
        for event in self._events:
            if isinstance(event, yaml.CollectionEndEvent):
                return
            yield event

    def _mapping(self, path: str) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._items():
            key = self._node(event, path)
            name = key.value if isinstance(key.value, str) else getattr(event, "value", None)
            node = self._node(next(self._events), key_path(path, name or ""))
            node.line = key.line
            if name is None:
                self._report.add(key.line, path, "a key must be text", "quote the value")
            elif name == "<<":
                merged = self._merge(node, path) | merged
            elif name in own:
                cause = f"duplicate key, first set on line {own[name].line}"
                self._report.add(key.line, key_path(path, name), cause, "keep one")
            else:
                own[name] = node
        return merged | own

    def _merge(self, node: Node, path: str) -> dict[str, Node]:
        merged: dict[str, Node] = {}
        for source in node.value if isinstance(node.value, list) else [node]:
            if isinstance(source.value, dict):
                merged = source.value | merged
            else:
                self._report.add(node.line, key_path(path, "<<"), "only mappings can be merged")
        return merged

    def _alias(self, name: str, line: int) -> Node:
        anchor = self._anchors.get(name)
        if anchor is None:
            cause = f"the alias {quoted('*' + name)} has no complete anchor above it"
            raise self._report.fatal(line, cause, "define it first, or quote the text")
        self._count_values(anchor.weight, line)
        for node in (anchor.node, *anchor.ancestors):
            node.reused = True
        return Node(line, anchor.node.value)

    def _count_values(self, weight: int, line: int) -> None:
        self._weight += weight
        if self._weight > MAX_VALUES:
            cause = f"more than the limit of {MAX_VALUES:,} values, counting each use of an alias"
            raise self._report.fatal(line, cause)
