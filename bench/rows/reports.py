"""What admins read: a day's usage from a long event log, and a pass in a crowded project."""

import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from msgspec import structs

from bench import rig
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial
from slurm_tpu.core.model.cache_state import SliceRecord, TpuRecord
from slurm_tpu.core.model.cloud import Ref
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.sandbox import rehearsal
from slurm_tpu.state.cache import Cache, Contents
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.folder import Folder

_LONGER = 10
_SLICES = 40
_DAY = 24 * 3600
_WAKE = "requested create creating ready registered job_started job_ended releasing delete"
_END = "gone released"
_TARGET = 1.5
_CASES = {"plain": "", "worst": ", with one slice up since its first day"}
_PEAK = """
import re, sys
from slurm_tpu.cli.main import main
status = main(sys.argv[1:])
print(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1], file=sys.stderr)
sys.exit(status)
"""
_PLANT = """
import sys
from slurm_tpu.sandbox.emulator.controls import Control
url, project, count = sys.argv[1:]
for number in range(int(count)):
    Control(url).plant(project, "us-east5-" + "abc"[number % 3], f"theirs-{number}", "v6e-8")
"""


def _write_event_log(folder: Folder, days: int, now: float) -> None:
    """Writes a log in which each slice runs a job an hour, and one idles from the first day."""
    event_log, kinds = EventLog(folder), [EventKind(kind) for kind in f"{_WAKE} {_END}".split()]
    first = Event(now - days * _DAY, rig.node(_SLICES * rig.HOSTS), EventKind.READY, "", "", 1)
    first = structs.replace(
        first, nodeset="pod", zone=rig.ZONE, tier="spot", type="v6e-16", hosts=4, price=1.4
    )
    event_log.append([first, structs.replace(first, event=EventKind.REGISTERED)])
    for hour in range(days * 24):
        start, names = (
            first.time + hour * 3600,
            map(rig.node, range(0, _SLICES * rig.HOSTS, rig.HOSTS)),
        )
        hourly = [structs.replace(first, slice=name, user="ada", account="lab") for name in names]
        event_log.append(
            [
                structs.replace(event, time=start + 300 * step, event=kind, job=hour + 1)
                for step, kind in enumerate(kinds)
                for event in hourly
            ]
        )
        event_log.compress_one()


def _size_unpacked(folder: Folder) -> int:
    segments = EventLog(folder).segments()
    return sum(each.index.size if each.index else len(each.read()) for each in segments)


def _note_oldest(config: Path, still_up: bool) -> None:
    """Records the first day's slice as still up, so that `usage` must search the whole log."""
    name = rig.node(_SLICES * rig.HOSTS)
    up = {name: SliceRecord(tpu=TpuRecord(Ref("sandbox", rig.ZONE, name)))} if still_up else {}
    cache = Cache(Folder(config.with_suffix("")))
    cache.update(1, lambda found: Contents(structs.replace(found.memory, records=up)))


def _measure_usage(setting: Setting, runs: range) -> Iterator[Sample]:
    with tempfile.TemporaryDirectory() as scratch:
        configs = {}
        for name, times in (("short", 1), ("long", _LONGER)):
            state, configs[name] = Path(scratch, name), Path(scratch, f"{name}.yaml")
            _write_event_log(Folder(state), times * setting.scale.event_log_days, time.time())
            document = rehearsal.adapt(rig.config(_SLICES + 1))[0] | {"state_dir": str(state)}
            configs[name].write_text(json.dumps(document))
        for _ in runs:
            yield {
                f"{case}_{name}_{key}": value
                for case in _CASES
                for name, config in configs.items()
                for key, value in _time_usage(config, still_up=case == "worst").items()
            }


def _time_usage(config: Path, still_up: bool) -> Sample:
    _note_oldest(config, still_up)
    command = [sys.executable, "-c", _PEAK, "--config", str(config), "usage", "--since=1d"]
    began = time.perf_counter()
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    return {
        "seconds": time.perf_counter() - began,
        "megabytes": int(done.stderr.split()[-1]) * 1024 / 1e6,
        "event_log": _size_unpacked(Folder(config.with_suffix(""))) / 1e6,
    }


def _measure_foreign(setting: Setting, runs: range) -> Iterator[Sample]:
    with rig.Rig(setting.suite, 1) as cluster:
        arguments = (rehearsal.REST_URL, "sandbox", str(setting.scale.foreign_tpus))
        cluster.run(sys.executable, "-c", _PLANT, *arguments, timeout=600)
        for _ in runs:
            lines = cluster.run("slurm-tpu", "reconcile", user="slurm").stdout.splitlines()
            yield {"notes": sum(line.startswith("note:") for line in lines)}


def _usage_lines(_: Scale, result: Result) -> Iterator[Line]:
    def figure(name: str) -> str:
        return (
            f"{result.seconds(f'{name}_seconds')} and {result.median(f'{name}_megabytes'):.0f} MB"
        )

    for case, words in _CASES.items():
        long, short = f"{case}_long", f"{case}_short"
        yield Line(
            f"`usage --since 1d` on an event log of {result.median(f'{long}_event_log'):.0f} MB"
            + words,
            figure(long),
            f"on one of {result.median(f'{short}_event_log'):.0f} MB, {figure(short)}",
            f"within {_TARGET} times",
            all(
                result.median(f"{long}_{key}") <= _TARGET * result.median(f"{short}_{key}")
                for key in ("seconds", "megabytes")
            ),
        )


def _foreign_lines(scale: Scale, result: Result) -> Iterator[Line]:
    yield Line(
        f"Lines of notes from reconcile beside {scale.foreign_tpus:,} TPUs of other people",
        f"{result.median('notes'):.0f}",
        "they are in three zones",
        "one line",
        result.median("notes") == 1,
    )


USAGE = Row("usage", (Trial("usage", Pace.ALONE, _measure_usage),), _usage_lines)
FOREIGN = Row("foreign", (Trial("foreign", Pace.IN_TURN, _measure_foreign),), _foreign_lines)
