import json
import multiprocessing
import os
import signal
from pathlib import Path

import pytest
from msgspec import structs

from slurm_tpu.config.model import Api
from slurm_tpu.core.model.cache_state import Phase, Program, Request
from slurm_tpu.core.model.cloud import FaultKind, Ref
from slurm_tpu.state.cache import Cache, NewerFormatError
from slurm_tpu.state.claims import Claims
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.folder import Folder, StateError

FORMAT_1 = Path(__file__).parent / "format-1"
spawn = multiprocessing.get_context("fork").Process


def ask(name):
    request = {name: Request(Program.RESUME, 1)}
    return lambda memory: structs.replace(memory, requests=memory.requests | request)


def side_by_side(work, count):
    processes = [spawn(target=work, args=(number,)) for number in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * count


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "state")


def test_no_update_is_lost_between_processes(folder):
    def work(number):
        for turn in range(10):
            Cache(folder, patience=120).update(0, ask(f"s-{number}-{turn}"))

    side_by_side(work, 8)
    assert len(Cache(folder).read(0).requests) == 80


def test_a_newer_format_is_refused_and_not_overwritten(folder):
    folder.replace("cache.json", b'{"version": 4, "slices": []}')
    with pytest.raises(NewerFormatError, match=r"cache\.json has format 4"):
        Cache(folder).update(0, ask("s-0"))
    assert (folder.path / "cache.json").read_bytes() == b'{"version": 4, "slices": []}'


def test_a_stuck_lock_is_named(folder):
    with folder.lock("cache.lock"), pytest.raises(StateError, match=r"cache\.lock has been locked"):
        Cache(folder, patience=0.05).update(0, ask("s-0"))


def test_a_failed_write_loses_nothing_and_leaves_no_litter(folder, mocker):
    before = Cache(folder).update(0, ask("s-0"))
    mocker.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    with pytest.raises(StateError, match=r"cache\.json: No space left on device"):
        Cache(folder).update(0, ask("s-1"))
    assert Cache(folder).read(0) == before
    assert sorted(os.listdir(folder.path)) == ["cache.json", "cache.lock"]


def test_a_state_folder_that_cannot_be_made_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StateError, match="SlurmUser needs a writable folder"):
        Cache(Folder(tmp_path / "file/state")).update(0, ask("s-0"))


def test_a_claim_keeps_others_out_and_lapses_when_its_process_is_killed(folder):
    taken = multiprocessing.Event()

    def hold():
        Claims(folder).take(["s-0"])
        taken.set()
        signal.pause()

    holder, ours = spawn(target=hold), Claims(folder)
    holder.start()
    taken.wait()
    try:
        assert ours.take(["s-0", "s-4"]) == {"s-4"}
    finally:
        holder.kill()
        holder.join()
    assert ours.take(["s-0"]) == {"s-0"}
    ours.close()


def test_a_stopped_process_is_known_by_its_claims(folder):
    taken = multiprocessing.Event()

    def hold():
        Claims(folder).take(["s-0"])
        taken.set()
        signal.pause()

    holder, ours = spawn(target=hold), Claims(folder)
    holder.start()
    taken.wait()
    try:
        ours.take(["s-4"])
        assert ours.holders(["s-0", "s-4", "s-8"]) == {"s-0": holder.pid}
        assert ours.stopped_holders(["s-0"]) == {}
        os.kill(holder.pid, signal.SIGSTOP)
        os.waitid(os.P_PID, holder.pid, os.WSTOPPED)
        assert ours.stopped_holders(["s-0", "s-8"]) == {"s-0": holder.pid}
    finally:
        holder.kill()
        holder.join()
        ours.close()


def test_claims_are_taken_again_when_their_file_is_deleted(folder):
    first, second = Claims(folder), Claims(folder)
    first.take(["s-0"])
    (folder.path / "claims.lock").unlink()
    assert second.take(["s-0"]) == {"s-0"}
    assert first.take(["s-0"]) == set()
    first.close()
    second.close()


def test_what_format_1_stored_opens_whole():
    memory = Cache(Folder(FORMAT_1)).read(0)
    record = memory.records["lab-pod-0"]
    assert (record.phase, record.tpu.entry) == (Phase.WAKING, "spot")
    assert record.tpu.ref == Ref("lab-project", "us-east5-b", "lab-pod-0")
    assert record.wake.refusals[0].fault.kind is FaultKind.STOCKOUT
    assert memory.requests["lab-pod-4"].program is Program.SUSPEND
    assert memory.breakers["pod"].failures == 1

    lines = (FORMAT_1 / "events.jsonl").read_text().splitlines()
    assert len(list(EventLog(Folder(FORMAT_1)).read())) == len(lines)


def test_a_cache_of_format_1_takes_a_tpu_on_compute_engine(folder):
    folder.replace("cache.json", (FORMAT_1 / "cache.json").read_bytes())
    before = Cache(folder).read(0)
    iron = Cache(Folder(FORMAT_1.with_name("format-2"))).read(0).records["lab-iron-0"]
    assert (iron.tpu.ref.api, len(iron.tpu.addresses)) == (Api.COMPUTE, 4)

    records = before.records | {"lab-iron-0": iron}
    Cache(folder).update(0, lambda memory: structs.replace(memory, records=records))
    assert json.loads((folder.path / "cache.json").read_text())["version"] == 3
    assert Cache(folder).read(0) == structs.replace(before, records=records)
    assert before.records["lab-pod-0"].tpu.ref.api is Api.TPU
