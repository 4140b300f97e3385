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
from slurm_tpu.state.cache import Cache, Contents, NewerFormatError
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.folder import Folder, StateError
from slurm_tpu.state.lease import EXPIRES_AFTER, Lease
from tests.support.direct_backend import FakeClock

FORMAT_1 = Path(__file__).parent / "format-1"
spawn = multiprocessing.get_context("fork").Process


def ask(name):
    request = {name: Request(Program.RESUME, 1)}
    return lambda found: structs.replace(found, requests=found.requests | request)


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
    assert len(Cache(folder).contents(0).requests) == 80


def test_a_newer_format_is_refused_and_not_overwritten(folder):
    folder.replace("cache.json", b'{"version": 4, "slices": []}')
    with pytest.raises(NewerFormatError, match=r"cache\.json has format 4"):
        Cache(folder).update(0, ask("s-0"))
    assert (folder.path / "cache.json").read_bytes() == b'{"version": 4, "slices": []}'


def test_a_writer_that_is_stopped_loses_the_lock_and_overwrites_nothing(folder):
    def stopped_once(found):
        if not found.requests:
            Cache(folder, patience=0.05).update(0, ask("meanwhile"))
        return ask("stopped")(found)

    Cache(folder).update(0, stopped_once)
    assert Cache(folder).contents(0).requests.keys() == {"meanwhile", "stopped"}


def test_a_failed_write_loses_nothing_and_leaves_no_litter(folder, mocker):
    before = Cache(folder).update(0, ask("s-0"))
    mocker.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    with pytest.raises(StateError, match=r"cache\.json: No space left on device"):
        Cache(folder).update(0, ask("s-1"))
    assert Cache(folder).contents(0) == before
    assert sorted(os.listdir(folder.path)) == ["cache.json", "cache.lock"]


def test_a_state_folder_that_cannot_be_made_is_a_clear_error(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(StateError, match="SlurmUser needs a writable folder"):
        Cache(Folder(tmp_path / "file/state")).update(0, ask("s-0"))


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP])
def test_a_lease_passes_on_at_once_from_a_killed_holder_and_later_from_a_stopped_one(folder, fate):
    taken, clock = multiprocessing.Event(), FakeClock()

    def hold():
        lease = Lease(folder, "driver", clock)
        lease.take(1)
        taken.set()
        signal.pause()

    holder, ours = spawn(target=hold), Lease(folder, "driver", clock)
    holder.start()
    taken.wait()
    try:
        assert (ours.take(1), ours.holder_priority()) == (False, 1)
        os.kill(holder.pid, fate)
        os.waitid(os.P_PID, holder.pid, os.WSTOPPED | os.WEXITED | os.WNOWAIT)
        assert ours.take(1) == (fate == signal.SIGKILL)
        clock.advance(EXPIRES_AFTER)
        assert ours.take(1)
    finally:
        holder.kill()
        holder.join()
        ours.release()


def test_a_holder_that_renews_keeps_its_lease_and_only_a_higher_priority_asks_for_it(folder):
    clock = FakeClock()
    holder, other = Lease(folder, "driver", clock), Lease(folder, "driver", clock)
    holder.take(2)
    for _ in range(4):
        assert (other.take(2), holder.is_wanted()) == (False, False)
        clock.advance(EXPIRES_AFTER - 1)
        holder.renew()
    assert (other.take(3), holder.is_wanted()) == (False, True)
    holder.release()
    assert (other.take(3), other.is_wanted()) == (True, False)
    other.release()


def test_a_holder_sees_that_its_lock_file_was_deleted(folder):
    first, second = (Lease(folder, "driver", FakeClock()) for _ in range(2))
    first.take(1)
    (folder.path / "driver.lock").unlink()
    assert (second.take(1), first.is_held(), first.take(1)) == (True, False, False)
    second.release()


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
    Cache(folder).update(0, lambda found: Contents(structs.replace(found.memory, records=records)))
    assert json.loads((folder.path / "cache.json").read_text())["version"] == 3
    assert Cache(folder).read(0) == structs.replace(before, records=records)
    assert before.records["lab-pod-0"].tpu.ref.api is Api.TPU


def test_the_requests_and_commands_of_format_3_open_whole(folder):
    stored = (FORMAT_1.with_name("format-3") / "cache-with-commands.json").read_bytes()
    folder.replace("cache.json", stored)
    Cache(folder).post(0, {}, {})
    assert json.loads((folder.path / "cache.json").read_bytes()) == json.loads(stored)
