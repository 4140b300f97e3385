"""Reading the caches that older releases wrote."""

from typing import Any

import msgspec

from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.slices import Failure

_Json = dict[str, Any]

_RENAMED_IN_CACHE = {"benches": "exhausted", "waits": "first_in_line"}
_RENAMED_IN_RECORD = {
    "heard": "last_request_at",
    "accounted": "no_other_tpu",
    "suspect_since": "orphaned_since",
}
# Formats 1 and 2 have flat records. For each nested part: its fields, by their old names.
_PARTS = {
    "wait": {"waiting_on": "on", "stage": "text", "parked": "blocked"},
    "failure": {"failed_by": "kind", "failure": "cause", "retry": "retry"},
    "tpu": {
        "ref": "ref",
        "rung": "entry",
        "queued": "queued",
        "seen": "seen",
        "layout": "layout",
        "addresses": "addresses",
        "call": "call",
        "doubt_until": "may_appear_until",
        "repairing_since": "repairing_since",
        "removing_since": "removing_since",
    },
    "wake": {
        "asked_at": "asked_at",
        "woken_for": "job",
        "refusals": "refusals",
        "registered": "registered",
        "judged": "outcome_counted",
        "drained": "drained_by_admin",
        "rearmed_at": "timeout_restarted_at",
    },
    "boot": {"booted": "for_this_wake", "ready_at": "ready_at", "reporting": "reporting"},
    "last_job": {
        "job": "id",
        "user": "user",
        "account": "account",
        "jobs_until": "logged_until",
    },
}


def upgrade(version: int, memory: bytes) -> CacheState:
    """Returns the cache that a file of format 1 or 2 holds. Format 2 only added fields to 1.

    Raises msgspec.DecodeError if it is damaged.
    """
    if version not in (1, 2):
        raise msgspec.DecodeError(f"no release has written format {version}")
    cache = _renamed(msgspec.json.decode(memory, type=_Json), _RENAMED_IN_CACHE)
    records = msgspec.convert(cache.get("records", {}), dict[str, _Json])
    cache["records"] = {name: _nested(record) for name, record in records.items()}
    return msgspec.json.decode(msgspec.json.encode(cache), type=CacheState)


def _nested(flat: _Json) -> _Json:
    record = _renamed(flat, _RENAMED_IN_RECORD)
    for part, names in _PARTS.items():
        record[part] = {new: record.pop(old) for old, new in names.items() if old in record}
    if record.pop("job_running", False):
        last = record["last_job"]
        record["runs"] = [{key: last[key] for key in ("user", "account") if key in last}]
        record["runs"][0]["id"] = last.get("id", 0)
    failure = record.pop("failure")
    if failure.get("cause"):
        # The first releases stored a failure's words, and not its kind.
        record["failure"] = failure | {"kind": failure.get("kind") or Failure.UNKNOWN}
    return record


def _renamed(fields: _Json, names: dict[str, str]) -> _Json:
    return {names.get(name, name): value for name, value in fields.items()}
