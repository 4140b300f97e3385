"""One page of a listing, of one zone or of all."""

import re
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.compute.errors import invalid
from slurm_tpu.sandbox.emulator.compute.resources import POLICIES, TEMPLATES
from slurm_tpu.sandbox.emulator.specs import Json

# MERGED: The `fields` and `filter` parameters.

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


_MAX_PAGE = 500


def scoped(everything: dict[str, Json], prefix: str, query: dict[str, str], limit: int) -> Json:
    """Of the resources whose path begins so."""
    items, token = _page(everything, prefix, query, limit)
    return ({"items": list(items.values())} if items else {}) | token


def aggregated(
    everything: dict[str, Json],
    project: str,
    collection: str,
    query: dict[str, str],
    limit: int,
    unreachable: tuple[str, ...],
    versioned: bool,
) -> Json:
    """A call that names no API version fails as a whole when one zone does not answer."""
    silent = [] if collection in (TEMPLATES, POLICIES) else [f"zones/{z}" for z in unreachable]
    if silent and not versioned and query.get("returnPartialSuccess") != "true":
        raise status.unavailable()
    answering = {path: item for path, item in everything.items() if _scope(path) not in silent}
    items, token = _page(answering, f"projects/{project}/", query, limit)
    scopes: Json = {scope: {"warning": {"code": "UNREACHABLE"}} for scope in silent}
    for path, item in items.items():
        scopes.setdefault(_scope(path), {collection: []})[collection].append(item)
    scopes = scopes or {"regions/us-central1": {"warning": {"code": "NO_RESULTS_ON_PAGE"}}}
    return {"items": scopes} | token | ({"unreachables": silent} if silent else {})


def _page(
    everything: dict[str, Json], prefix: str, query: dict[str, str], limit: int
) -> tuple[dict[str, Json], Json]:
    """Its token is the last path, so a deletion between pages hides nothing else."""
    asked = query.get("maxResults", "")
    size = min(int(asked) if asked.isdecimal() and int(asked) else _MAX_PAGE, _MAX_PAGE, limit)
    matches, after = parse_filter(query.get("filter", "")), query.get("pageToken", "")
    paths = sorted(
        path
        for path, item in everything.items()
        if path.startswith(prefix) and path > after and matches(item)
    )
    token = {"nextPageToken": paths[size - 1]} if len(paths) > size else {}
    return {path: everything[path] for path in paths[:size]}, token


def _scope(path: str) -> str:
    return "/".join(path.split("/")[2:4])
