"""A blueprint's `$(...)` references, as far as they are known without deploying it."""

import re
from typing import Any

from slurm_tpu.config.document import MAX_BYTES, MAX_DEPTH, MAX_VALUES
from slurm_tpu.config.importers.cluster import Settings

_REFERENCE = re.compile(r"(?<!\\)\$\(([^()]*)\)")
_OTHER_EXPRESSION = re.compile(r"(?<!\\)\$\(|^\(\(")


class Unknown(Exception):
    """A value that only a deployment knows. The argument is the expression."""


class Scope:
    def __init__(self, names: Settings) -> None:
        self.names = names  # vars, and the outputs of modules by id
        self._steps = 0

    def value(self, value: Any, depth: int = 0) -> Any:
        self._steps += 1
        if depth > MAX_DEPTH or self._steps > MAX_VALUES:
            raise Unknown("a variable that refers to itself or expands without end")
        if isinstance(value, dict):
            return {key: self.value(item, depth + 1) for key, item in value.items()}
        if isinstance(value, list):
            return [self.value(item, depth + 1) for item in value]
        if _OTHER_EXPRESSION.search(_REFERENCE.sub("", value)):
            raise Unknown(value)
        whole = _REFERENCE.fullmatch(value)
        return self._look_up(whole, depth) if whole else self._interpolate(value, depth)

    def _interpolate(self, text: str, depth: int) -> str:
        size = len(text)

        def part(reference: re.Match[str]) -> str:
            nonlocal size
            found = self._look_up(reference, depth)
            size += len(found)
            if not isinstance(found, str) or size > MAX_BYTES:
                raise Unknown(text)
            return found

        return _REFERENCE.sub(part, text).replace("\\$(", "$(")

    def _look_up(self, reference: re.Match[str], depth: int) -> Any:
        found: Any = self.names
        for name in reference[1].strip().split("."):
            if not isinstance(found, dict) or name not in found:
                raise Unknown(reference[0])
            found = found[name]
        return self.value(found, depth + 1)
