"""Adds our lines to the text of the site's files, and takes them out again.

Taking out undoes adding byte for byte, with no record of either. So it also serves for lines that
were added by hand, and keeps whatever else the admin has changed.
"""

import re
import textwrap
from collections.abc import Container

import yaml

from slurm_tpu.slurm import site_conf
from slurm_tpu.slurm.render.install import last_return_line
from slurm_tpu.slurm.render.nodes import TOPOLOGY_NAME

OUR_TOPOLOGY = re.compile(rf"{TOPOLOGY_NAME}(-[0-9]+)?")

_BOM = "\ufeff"
# Slurm reads past the end of an Include that no newline follows, so our lines always have one.
_ADDED_NEWLINE = "slurm-tpu added the newline before this comment."
_DOFILE = re.compile(
    rf"""\s*dofile\s*\(?\s*(["']).*{re.escape(site_conf.GUARD_FILE)}\1\s*\)?\s*;?\s*(--.*)?\s*"""
)


def with_include(text: str | None, name: str) -> str:
    """Returns the text with an Include of that file as its last line. None stands for no file."""
    return _inserted(text, [f"Include {name}"])


def without_include(text: str, name: str) -> str | None:
    """Returns the text without any Include of that file, or None if it held nothing else."""
    include = re.compile(rf"\s*(?i:include)\s+(\S*/)?{re.escape(name)}\s*(#.*)?\s*")
    return _without(text, _matching(text, include))


def with_dofile(text: str | None, line: str) -> str:
    """Returns job_submit.lua with that line last, but before any final `return`."""
    number = last_return_line(text or "")
    return _inserted(text, [line], None if number is None else number - 1, comment="--")


def without_dofile(text: str) -> str | None:
    return _without(text, _matching(text, _DOFILE))


def with_topologies(text: str, entries: list[str]) -> str:
    """Returns topology.yaml with those lines at the end of its list. Raises ValueError."""
    items = _items(text)
    if not items:
        return _inserted(text, entries)
    first_line = _lines(text)[items[0][1].start]
    indent = first_line[: first_line.index("-")]
    return _inserted(text, [textwrap.indent(line, indent) for line in entries], items[-1][1].stop)


def without_topologies(text: str) -> str | None:
    """Returns topology.yaml without our entries, or the notice that was copied along with them.

    Raises ValueError.
    """
    ours = {n for name, numbers in _items(text) if OUR_TOPOLOGY.fullmatch(name) for n in numbers}
    lines = _lines(text)
    for number, line in enumerate(lines[:-1]):
        if line.lstrip().startswith(f"# {site_conf.SIGNATURE}"):
            ours |= {number} if lines[number + 1].strip() else {number, number + 1}
    return _without(text, ours)


def _items(text: str) -> list[tuple[str, range]]:
    """Returns the name and the lines of each entry of topology.yaml, counted from 0."""
    try:
        root = yaml.compose(text, yaml.SafeLoader)
    except yaml.YAMLError as error:
        raise ValueError("it is not valid YAML") from error
    if root is None:
        return []
    if not isinstance(root, yaml.SequenceNode) or root.flow_style:
        raise ValueError("it is not a list with a `-` before each entry")
    dashes = [n for n, line in enumerate(_lines(text)) if line.lstrip().startswith("-")]
    return [
        (_name(item), range(max(n for n in dashes if n <= item.start_mark.line), _end(item)))
        for item in root.value
    ]


def _name(item: yaml.Node) -> str:
    pairs = item.value if isinstance(item, yaml.MappingNode) else ()
    return next((str(value.value) for key, value in pairs if key.value == "topology"), "")


def _end(node: yaml.Node) -> int:
    """Returns the number of the line after a node. Its own end would take in later comments."""
    if isinstance(node, yaml.CollectionNode) and not node.flow_style:
        last = node.value[-1]
        return _end(last[1] if isinstance(node, yaml.MappingNode) else last)
    return int(node.end_mark.line) + bool(node.end_mark.column)


def _lines(text: str) -> list[str]:
    """Returns the lines with their ends. The last has none, and is empty in most files."""
    return re.split(r"(?<=\n)", text.removeprefix(_BOM))


def _matching(text: str, pattern: re.Pattern[str]) -> set[int]:
    return {number for number, line in enumerate(_lines(text)) if pattern.fullmatch(line)}


def _inserted(
    text: str | None, new: list[str], number: int | None = None, comment: str = "#"
) -> str:
    """Inserts lines before that line, or last, with the file's own line ends."""
    if text is None:
        return "".join(f"{line}\n" for line in new)
    lines, end = _lines(text), "\r\n" if "\r\n" in text else "\n"
    if number is None:
        number = len(lines) - 1 if text.endswith("\n") else len(lines)
    if number == len(lines):
        return end.join([text, f"{comment} {_ADDED_NEWLINE}", *new, ""])
    lines[number:number] = (line + end for line in new)
    return _bom(text) + "".join(lines)


def _without(text: str, numbers: Container[int]) -> str | None:
    lines = _lines(text)
    kept = [line for number, line in enumerate(lines) if line and number not in numbers]
    if kept and _ADDED_NEWLINE in kept[-1]:
        return _bom(text) + re.sub(r"\r?\n\Z", "", "".join(kept[:-1]))
    rest = "".join(line for line in kept if _ADDED_NEWLINE not in line)
    return _bom(text) + rest if rest or not any(lines) else None


def _bom(text: str) -> str:
    return _BOM if text.startswith(_BOM) else ""
