"""The cache's stored formats. Each folder format-N holds files as that format has them."""

import json
from collections import Counter
from pathlib import Path

import msgspec
import pytest
from msgspec import Struct, structs

from slurm_tpu.core.model.cache_state import CacheState, FailureRecord, Run
from slurm_tpu.core.model.slices import Failure
from slurm_tpu.driver.memory import rewind
from slurm_tpu.state.migrations import upgrade

HERE = Path(__file__).parent
NEWEST = json.loads((HERE / "format-3/cache.json").read_text())["memory"]
FULL = msgspec.json.decode(json.dumps(NEWEST), type=CacheState)


def upgraded(sample):
    stored = json.loads((HERE / sample).read_text())
    return upgrade(stored["version"], json.dumps(stored["memory"]).encode())


def as_json(cached):
    return json.loads(msgspec.json.encode(cached))


def leaves(value):
    if not isinstance(value, dict | list):
        return [value]
    items = value.values() if isinstance(value, dict) else value
    return [leaf for item in items for leaf in leaves(item)]


def unset_fields(value):
    if isinstance(value, Struct):
        for field in structs.fields(value):
            item = getattr(value, field.name)
            yield from unset_fields(item) if item and item != field.default else [field.name]
    elif isinstance(value, dict | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            yield from unset_fields(item)


def test_the_newest_sample_sets_every_field_and_is_written_back_as_it_is():
    assert list(unset_fields(FULL)) == []
    assert as_json(FULL) == NEWEST


def test_each_field_of_format_2_arrives_in_its_place():
    closures = {name: structs.replace(each, spared=()) for name, each in FULL.precedence.items()}
    record = FULL.records["lab-pod-0"]
    last_job = structs.replace(record.last_job, logged_then=(), name="", requeued=())
    record = structs.replace(
        record,
        tpu=structs.replace(record.tpu, to_replace=False, earlier_free_since=0, usual_run=0),
        last_job=last_job,
        runs=(Run(9, user="ada", account="research"),),
        requeue=structs.replace(record.requeue, others=()),
    )
    names = "preemptors idle_warnings bad_hosts closed_slices last_refusals failbacks"
    later = {name: {} for name in names.split()}
    in_format_2 = structs.replace(FULL, records={"lab-pod-0": record}, precedence=closures, **later)
    assert upgraded("format-2/cache-with-every-field.json") == in_format_2


@pytest.mark.parametrize(
    "sample", sorted(str(path.relative_to(HERE)) for path in HERE.glob("format-[12]/cache*.json"))
)
def test_no_value_of_an_old_cache_is_lost(sample):
    stored = json.loads((HERE / sample).read_text())["memory"]
    for name, record in stored.get("records", {}).items():
        assert record.pop("job_running", False) == bool(upgraded(sample).records[name].runs)
    assert not Counter(leaves(stored)) - Counter(leaves(as_json(upgraded(sample))))


def test_a_failure_that_was_stored_in_words_alone_is_still_a_failure():
    records = upgraded("format-1/cache-with-requeues.json").records
    cause = "TPU lab-pod-0 in us-east5-b was preempted; a batch job will run again"
    assert records["lab-pod-0"].failure == FailureRecord(Failure.UNKNOWN, cause, retry=True)
    assert records["lab-pod-4"].failure is None


@pytest.mark.parametrize(
    "memory",
    [b"", b"[]", b'{"records": []}', b'{"records": {"a": 1}}', b'{"records": {"a": {"rung": 1}}}'],
)
def test_a_damaged_old_cache_is_a_decode_error(memory):
    with pytest.raises(msgspec.DecodeError):
        upgrade(2, memory)


def test_every_time_moves_with_a_clock_that_is_put_back():
    pairs = zip(leaves(NEWEST), leaves(as_json(rewind(FULL, 1_700_000_000))), strict=True)
    (shift,) = {before - after for before, after in pairs if isinstance(before, float)}
    assert shift > 100_000_000
