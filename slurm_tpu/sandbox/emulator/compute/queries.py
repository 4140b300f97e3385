"""The `fields` and `filter` parameters."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from slurm_tpu.sandbox.emulator.compute.errors import invalid
from slurm_tpu.sandbox.emulator.specs import Json

Mask = dict[str, "Mask"]  # empty: everything


@lru_cache(maxsize=64)
def parse_fields(text: str) -> Mask:
    """Read a selection such as `items/*(name,status),nextPageToken`."""
    if text.count("(") != text.count(")"):
        raise invalid("fields", "unbalanced parentheses")
    return _selection(iter(re.findall(r"[^,()]+|[,()]", text)))


def masked(value: Any, mask: Mask) -> Any:
    if not mask:
        return value
    if isinstance(value, list):
        return [masked(item, mask) for item in value]
    if "*" in mask:
        return {key: masked(item, mask["*"]) for key, item in value.items()}
    return {key: masked(value[key], branch) for key, branch in mask.items() if key in value}


def parse_filter(text: str) -> Callable[[Json], bool]:
    if not text:
        return lambda _: True
    if label := re.fullmatch(r"labels\.([\w-]+):\*", text):
        return lambda item: label[1] in item.get("labels", {})
    if name := re.fullmatch(r'name eq "?(.+?)"?', text):
        return lambda item: re.fullmatch(name[1], item["name"]) is not None
    raise invalid("filter", "only `labels.KEY:*` and `name eq PATTERN` are emulated")


def _selection(tokens: Iterator[str]) -> Mask:
    mask: Mask = {}
    branch = mask
    for token in tokens:
        if token == ")":
            break
        if token == "(":
            branch.update(_selection(tokens))
        elif token == ",":
            branch = mask
        else:
            for name in token.strip().split("/"):
                branch = branch.setdefault(name, {})
    return mask
