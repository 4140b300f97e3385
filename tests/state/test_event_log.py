"""No event is lost, repeated or put out of order, whatever happens to the files meanwhile."""

import gzip
import multiprocessing
import os
import shutil
from pathlib import Path

import msgspec
import pytest

from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.folder import Folder, StateError

SAMPLE = Path(__file__).parent / "numbered-events"
spawn = multiprocessing.get_context("fork").Process


@pytest.fixture
def folder(tmp_path):
    return Folder(tmp_path / "state")


def event(time, name="s-0"):
    return Event(time, name, EventKind.READY)


def times(folder):
    forwards = list(EventLog(folder).read())
    blocks = [block.events() for block in EventLog(folder).read_backwards()]
    assert [each for events in reversed(blocks) for each in events] == forwards
    return [each.time for each in forwards]


def compress_all(folder):
    while EventLog(folder).compress_one():
        pass


def as_the_last_release_left_it(folder, files):
    for time, age in enumerate(range(files - 1, -1, -1)):
        name = f"events.jsonl.{age}" if age else "events.jsonl"
        folder.replace(name, msgspec.json.encode(event(time)) + b"\n")


def before_first_call(monkeypatch, owner, name, act):
    real = getattr(owner, name)

    def interrupted(*args, **options):
        monkeypatch.setattr(owner, name, real)
        act()
        return real(*args, **options)

    monkeypatch.setattr(owner, name, interrupted)


def test_writers_rotate_and_compress_under_a_reader(folder):
    def write(name):
        event_log = EventLog(folder, max_bytes=300)
        for turn in range(80):
            event_log.append([event(turn, name)])
            event_log.compress_one()

    def counts():
        events = list(EventLog(folder).read())
        turns = [[each.time for each in events if each.slice == name] for name in names]
        assert turns == [list(range(len(each))) for each in turns]
        return [len(each) for each in turns]

    names = [f"s-{number}" for number in range(4)]
    writers = [spawn(target=write, args=(name,)) for name in names]
    for writer in writers:
        writer.start()
    try:
        while any(writer.is_alive() for writer in writers):
            counts()
    finally:
        for writer in writers:
            writer.join()
    compress_all(folder)
    assert counts() == [80] * 4
    assert list(folder.path.glob("events-*.jsonl.gz"))
    assert not list(folder.path.glob("events-*.jsonl"))


def test_the_last_releases_files_are_read_in_order_and_all_kept(folder):
    as_the_last_release_left_it(folder, 32)
    assert times(folder) == list(range(32))
    for time in range(32, 70):
        EventLog(folder, max_bytes=1).append([event(time)])
    compress_all(folder)
    assert times(folder) == list(range(70))
    unpacked = b"".join(gzip.decompress(p.read_bytes()) for p in sorted(folder.path.glob("*.gz")))
    assert [each.time for each in msgspec.json.Decoder(Event).decode_lines(unpacked)] == times(
        folder
    )


@pytest.mark.parametrize("steps", range(14))
def test_a_process_may_be_killed_at_any_step(folder, steps):
    as_the_last_release_left_it(folder, 3)

    def work():
        left = [steps]

        def counted(real):
            def step(*args):
                left[0] -= 1
                return real(*args) if left[0] >= 0 else os._exit(9)

            return step

        os.rename, os.replace, os.unlink = map(counted, (os.rename, os.replace, os.unlink))
        EventLog(folder, max_bytes=1).compress_one()
        compress_all(folder)

    process = spawn(target=work)
    process.start()
    process.join()
    assert (process.exitcode, times(folder)) == (9, [0, 1, 2])
    EventLog(folder, max_bytes=1).append([event(3)])
    compress_all(folder)
    assert times(folder) == [0, 1, 2, 3]
    assert not [*folder.path.glob("events-*.jsonl"), *folder.path.glob(".events-*")]


def test_a_writer_that_is_held_up_with_the_file_open_loses_nothing(folder, monkeypatch):
    def rotate_and_compress():
        EventLog(folder, max_bytes=1).append([event(2)])
        compress_all(folder)

    EventLog(folder).append([event(1)])
    before_first_call(monkeypatch, os, "pread", rotate_and_compress)
    EventLog(folder).append([event(3)])
    compress_all(folder)
    assert times(folder) == [1, 2, 3]


def test_a_reader_follows_files_that_are_renamed_after_it_has_listed_them(folder):
    as_the_last_release_left_it(folder, 3)
    events = EventLog(folder).read()
    first = next(events)
    EventLog(folder, max_bytes=1).append([event(3)])
    EventLog(folder).append([event(4)])
    compress_all(folder)
    assert [each.time for each in (first, *events)] == [0, 1, 2, 3]


def test_a_torn_line_costs_only_itself(folder):
    folder.replace("events.jsonl", b'{"time": 1, "slice": "s-0", "event": "ready"}\n{"time": 2, "s')
    EventLog(folder).append([event(3)])
    assert times(folder) == [1, 3]


def test_a_full_disk_leaves_the_plain_file(folder, mocker):
    EventLog(folder, max_bytes=1).append([event(1)])
    mocker.patch("os.fsync", side_effect=OSError(28, "No space left on device"))
    with pytest.raises(StateError, match="No space left on device"):
        EventLog(folder).compress_one()
    assert times(folder) == [1]


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: b"x" + data, lambda _: b""]
)
def test_a_damaged_file_is_named_rather_than_left_out(folder, damage):
    EventLog(folder, max_bytes=1).append([event(1)])
    compress_all(folder)
    path = folder.path / "events-000001.jsonl.gz"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(StateError, match=r"events-000001\.jsonl\.gz is damaged"):
        times(folder)


@pytest.mark.parametrize("index", ["kept", "lost", "damaged"])
def test_the_stored_sample_opens_whole(folder, index):
    shutil.copytree(SAMPLE, folder.path)
    if index == "lost":
        (folder.path / "events-000001.index.json").unlink()
    elif index == "damaged":
        (folder.path / "events-000001.index.json").write_text("{")
    assert times(folder) == [1, 2, 3, 4]
    oldest = EventLog(folder).segments()[0]
    assert oldest.slices() == {"lab-pod-0": 4, "lab-solo-0": 1}
    assert [(e.slice, e.price) for e in oldest.events_of_jobs({17})] == [("lab-pod-0", 2.7)]
    assert [(e.job, e.price) for e in oldest.events({"lab-solo-0"})] == [(170, None)]
