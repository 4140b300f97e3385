"""One page of a listing, of one zone or of all."""

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.compute import queries
from slurm_tpu.sandbox.emulator.compute.resources import POLICIES, TEMPLATES
from slurm_tpu.sandbox.emulator.specs import Json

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
    matches, after = queries.parse_filter(query.get("filter", "")), query.get("pageToken", "")
    paths = sorted(
        path
        for path, item in everything.items()
        if path.startswith(prefix) and path > after and matches(item)
    )
    token = {"nextPageToken": paths[size - 1]} if len(paths) > size else {}
    return {path: everything[path] for path in paths[:size]}, token


def _scope(path: str) -> str:
    return "/".join(path.split("/")[2:4])
