"""The tasks of a job array, as squeue lists them after the underscore: 3, [4-9%2] or [1,4-10:2]."""

import re
from bisect import bisect_left
from itertools import product
from string import digits

_MOST_TASKS = 4_000_001  # that Slurm allows
_RANGE = re.compile(r"(?:^|[\[,])([0-9]{1,9})(?:-([0-9]{1,9})(?::([1-9][0-9]{0,8}))?)?")


def share_a_task(one: str, other: str) -> bool:
    """Returns whether the two lists of tasks may have a task in common."""
    return any(_overlap(a, b) for a, b in product(_possible(one), _possible(other)))


def before(asked: str, listed: str) -> str:
    """Returns the tasks of `listed` that come before all of `asked`, in the same form, if any."""
    first = min((each.start for each in _named(asked)), default=0)
    earlier = (each[: bisect_left(each, first)] for each in _named(listed))
    text = ",".join(map(_spelled, filter(None, earlier)))
    return f"[{text}]" if text else ""


def _is_cut(tasks: str) -> bool:
    return tasks.startswith("[") and not tasks.endswith("]")


def _named(tasks: str) -> list[range]:
    found = _RANGE.findall(tasks.rstrip(".").rstrip(digits) if _is_cut(tasks) else tasks)
    return [range(int(a), int(b or a) + 1, int(step or 1)) for a, b, step in found]


def _possible(tasks: str) -> list[range]:
    """Returns the tasks that the list names, and all later ones if squeue has cut it short."""
    ranges = _named(tasks)
    rest = range(ranges[-1].start if ranges else 0, _MOST_TASKS)
    return [*ranges, rest] if _is_cut(tasks) else ranges


def _overlap(one: range, other: range) -> bool:
    rest = one[bisect_left(one, other.start) :]
    return any(task in other for task in rest[: other.step])


def _spelled(tasks: range) -> str:
    if len(tasks) == 1:
        return str(tasks[0])
    return f"{tasks[0]}-{tasks[-1]}" + (f":{tasks.step}" if tasks.step > 1 else "")
