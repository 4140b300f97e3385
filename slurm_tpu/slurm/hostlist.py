"""Expands and folds Slurm's hostlists, such as `lab-pod-[0-3,8],login1`.

This is stricter than scontrol, which reads `n[1-` as `n]`, because a guessed name could be
somebody's live node.
"""

import itertools
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from slurm_tpu.errors import UsageError
from slurm_tpu.words import printable

MAX_TEXT = 4 * 1024 * 1024  # characters in one list
MAX_NAMES = 262_144  # names in one list
MAX_RANGE = 65_536  # names in one range; Slurm's own limit
MAX_NAME = 255  # characters in one name
MAX_DIGITS = 18  # in one number; Slurm keeps it in a long

_PLAIN = "[A-Za-z0-9_.-]"
_SEPARATORS = ", \t\r\n"
_ITEM = re.compile(rf"(?:{_PLAIN}|\[[^\[\]]*\]){{1,{MAX_NAME}}}")
_BRACKET = re.compile(r"\[(.*?)\]", re.DOTALL)
_RANGE = re.compile(rf"([0-9]{{1,{MAX_DIGITS}}})(?:-([0-9]{{1,{MAX_DIGITS}}}))?")

_Range = tuple[range, int]  # the numbers, and the width they are padded to


class HostlistError(UsageError):
    """The text is not a hostlist, or is past a limit."""


@dataclass(frozen=True)
class Unexpanded(Sequence[str]):
    """A hostlist that a user wrote, which is expanded only when its names are first needed.

    One that we cannot parse has no names, so that one job's odd option stops no other job.
    """

    text: str

    @cached_property
    def _names(self) -> list[str]:
        try:
            return expand(self.text)
        except HostlistError:
            return []

    def __len__(self) -> int:
        return len(self._names)

    def __getitem__(self, index: Any) -> Any:
        return self._names[index]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)


def expand(text: str) -> list[str]:
    """Returns every name, in the order written and with repeats. The last bracket varies first."""
    try:
        if len(text) > MAX_TEXT:
            raise ValueError(f"it is longer than {MAX_TEXT:,} characters")
        names: list[str] = []
        for item in _items(text):
            names += _names(item, room=MAX_NAMES - len(names))
    except ValueError as error:
        raise HostlistError(f"bad hostlist {printable(text, 80)!r}: {error}") from None
    return names


def fold(names: Iterable[str]) -> str:
    """Returns a short hostlist that expands to the same names in the same order."""
    items = []
    for (prefix, numbered), group in itertools.groupby(map(_split, names), _kind):
        numbers = [number for _, number in group]
        if not numbered or len(numbers) == 1:
            items += [prefix + number for number in numbers]
        else:
            items.append(f"{prefix}[{','.join(_runs(numbers))}]")
    return ",".join(items)


def _items(text: str) -> Iterator[str]:
    position = 0
    while position < len(text):
        if text[position] in _SEPARATORS:
            position += 1
            continue
        item = _ITEM.match(text, position)
        position = item.end() if item else position
        if not item or (position < len(text) and text[position] not in _SEPARATORS):
            raise ValueError(_complaint(text, position))
        yield item[0]


def _complaint(text: str, position: int) -> str:
    if _ITEM.match(text, position):
        return f"a name is longer than {MAX_NAME} characters"
    return f"unexpected {text[position]!r} at character {position + 1}"


def _names(item: str, room: int) -> list[str]:
    parts = _BRACKET.split(item)
    literals, brackets = parts[::2], [_ranges(inside) for inside in parts[1::2]]
    if math.prod(sum(len(numbers) for numbers, _ in ranges) for ranges in brackets) > room:
        raise ValueError(f"it has more than {MAX_NAMES:,} names")
    names = literals[:1]
    for ranges, literal in zip(brackets, literals[1:], strict=True):
        tails = [f"{number:0{width}}{literal}" for numbers, width in ranges for number in numbers]
        if max(map(len, names)) + max(map(len, tails)) > MAX_NAME:
            raise ValueError(f"a name is longer than {MAX_NAME} characters")
        names = [name + tail for name in names for tail in tails]
    return names


def _ranges(inside: str) -> list[_Range]:
    if inside.count(",") >= MAX_NAMES:
        raise ValueError(f"it has more than {MAX_NAMES:,} names")
    return [_range(piece) for piece in inside.split(",")]


def _range(piece: str) -> _Range:
    match = _RANGE.fullmatch(piece)
    if not match:
        raise ValueError(f"{printable(piece, 40)!r} is not a number or a range such as 0-3")
    numbers = range(int(match[1]), int(match[2] or match[1]) + 1)
    if not numbers:
        raise ValueError(f"the range {piece} runs backwards")
    if len(numbers) > MAX_RANGE:
        raise ValueError(f"the range {piece} has more than {MAX_RANGE:,} numbers")
    return numbers, len(match[1])


def _split(name: str) -> tuple[str, str]:
    """Returns the name without its last number, and that number."""
    prefix = name.rstrip("0123456789")
    return (prefix, name[len(prefix) :]) if len(name) - len(prefix) <= MAX_DIGITS else (name, "")


def _kind(split: tuple[str, str]) -> tuple[str, bool]:
    return split[0], bool(split[1])


def _runs(numbers: list[str]) -> list[str]:
    runs: list[list[str]] = []
    for number in numbers:
        if runs and len(runs[-1]) < MAX_RANGE and number == _next(runs[-1]):
            runs[-1].append(number)
        else:
            runs.append([number])
    return [run[0] if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs]


def _next(run: list[str]) -> str:
    """Returns the number that follows the run, padded as the run's first number is."""
    return str(int(run[-1]) + 1).zfill(len(run[0]))
