import json
import os
import re
import stat
from pathlib import Path

import yaml
from prometheus_client.parser import text_string_to_metric_families

from slurm_tpu.core.model import labels
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.driver.standby import Priority
from slurm_tpu.state import event_log
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.lease import DRIVER
from tests.support.world import PROJECT, SITE, ZONE, nodeset

ALERTS = Path(__file__).parents[2] / "slurm_tpu/share/slurm-tpu-alerts.yaml"
FAILURE = Event(0, "lab-pod-0", EventKind.FAILED, failure="boot", nodeset="pod")


def samples(admin):
    text = (admin.folder / "log/slurm-tpu.prom").read_text()
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def value(admin, name, *wanted):
    """`wanted`: the values of its labels, but for the cluster's."""
    (found,) = [
        sample.value
        for sample in samples(admin)
        if sample.name == f"slurm_tpu_{name}" and set(sample.labels.values()) == {"lab", *wanted}
    ]
    return found


def test_a_pass_reports_slices_failures_waits_and_leaks(admin, world):
    world.start_job("pod")
    world.control.set_capacity(ZONE, 0)
    world.slurm.submit("v4big", 10)
    world.advance(10)
    ours = {labels.CLUSTER: "lab", labels.OWNER: SITE.owner, labels.NODESET: "old"}
    world.control.plant(PROJECT, ZONE, "lab-old-0", "v4-8", ours)
    assert admin("reconcile").status == 0
    assert value(admin, "heartbeat_timestamp_seconds") == world.clock()
    assert [value(admin, "slices", "pod", s) for s in ("running", "asleep", "idle")] == [1, 1, 0]
    assert value(admin, "dollars_per_hour", "pod") == 43.2
    assert value(admin, "failures_total", "v4big", "capacity") == 1
    assert value(admin, "failures_total", "pod", "capacity") == 0
    assert value(admin, "refusals_total", "v4big", "stockout") == 1
    assert value(admin, "time_to_ready_seconds_bucket", "pod", "15.0") == 1
    assert round(value(admin, "time_to_ready_seconds_sum", "pod")) == 7
    assert (value(admin, "leaked_tpus", "old"), value(admin, "orphans_total", "old")) == (1, 1)


def test_each_event_counts_once_across_passes_and_rotations(admin, world):
    event_log = EventLog(world.folder, max_bytes=500)
    for passes in range(1, 8):
        for _ in range(4):
            event_log.append([FAILURE])
        admin("reconcile")
        assert value(admin, "failures_total", "pod", "boot") == 4 * passes
    assert (world.folder.path / "events-000003.jsonl.gz").exists()


def test_only_whole_new_lines_are_read(world):
    EventLog(world.folder).append([FAILURE] * 3)
    path = world.folder.path / "events.jsonl"
    line = path.read_bytes().splitlines(keepends=True)[0]
    with path.open("ab", buffering=0) as file:
        file.write(b"damaged\n" + line[:20])
        first, mark = event_log.read_on(world.folder.path, event_log.Bookmark())
        file.write(line[20:])
    second, mark = event_log.read_on(world.folder.path, mark)
    assert (first, second) == ([FAILURE] * 3, [FAILURE])
    assert event_log.read_on(world.folder.path, mark) == ([], mark)


def test_a_tally_of_the_last_release_counts_nothing_twice(admin, world):
    EventLog(world.folder).append([FAILURE] * 3)
    path = world.folder.path / "events.jsonl"
    bookmark = {"inode": path.stat().st_ino, "offset": path.stat().st_size}
    tally = {"troubles": {"failed": {"pod": {"boot": 30}}}}
    world.folder.replace("tally.json", json.dumps({"bookmark": bookmark, "tally": tally}).encode())
    EventLog(world.folder).append([FAILURE])
    path.rename(path.with_name("events.jsonl.1"))
    EventLog(world.folder).append([FAILURE])
    for _ in range(2):
        admin("reconcile")
        assert value(admin, "failures_total", "pod", "boot") == 32


def test_counting_goes_on_if_the_event_log_is_deleted(admin, world):
    for number, total in ((3, 3), (1, 4)):
        EventLog(world.folder).append([FAILURE] * number)
        admin("reconcile")
        assert value(admin, "failures_total", "pod", "boot") == total
        (world.folder.path / "events.jsonl").unlink()


def test_a_slice_with_no_price_is_counted_apart(new_admin):
    admin = new_admin(nodeset(spot=True))
    admin.world.start_job()
    admin("reconcile")
    assert [value(admin, name, "pod") for name in ("dollars_per_hour", "unpriced_slices")] == [0, 1]


def test_a_damaged_tally_is_counted_afresh(admin, world):
    EventLog(world.folder).append([FAILURE] * 2)
    (world.folder.path / "tally.json").write_bytes(b"\xff{")
    assert admin("reconcile").status == 0
    assert value(admin, "failures_total", "pod", "boot") == 2


def test_the_file_is_readable_and_belongs_to_its_folders_owner(admin):
    folder = admin.folder / "textfiles"
    folder.mkdir()
    owner = os.geteuid() or 12345
    os.chown(folder, owner, -1)
    admin.edit(metrics_file=str(folder / "tpu.prom"))
    umask = os.umask(0o077)
    try:
        admin("reconcile")
    finally:
        os.umask(umask)
    (written,) = folder.iterdir()
    found = written.stat()
    assert (written.name, stat.S_IMODE(found.st_mode), found.st_uid) == ("tpu.prom", 0o644, owner)


def test_an_unwritable_file_is_reported_and_the_pass_is_still_made(admin, world):
    admin.edit(metrics_file=str(admin.path / "tpu.prom"))
    done = admin("reconcile")
    assert done.status == 1
    assert f"cannot write {admin.path}/tpu.prom" in done.err
    assert (world.folder.path / "heartbeat").exists()


def test_only_a_finished_pass_moves_the_heartbeat(admin, world):
    world.control.set_outage(True)
    admin("reconcile")
    beat = world.clock()
    assert value(admin, "reconcile_errors") == 1
    world.advance(100)
    admin("reconcile", "--dry-run")
    admin.slurm_down = True
    admin("reconcile")
    assert value(admin, "heartbeat_timestamp_seconds") == beat


def test_the_alerts_use_only_series_that_exist_before_any_trouble(admin):
    admin("reconcile")
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    text = " ".join(rule["expr"] for rule in group["rules"])
    names = set(re.findall(r"slurm_tpu_\w+", text))
    classes = set("|".join(re.findall(r'class=~?"(.*?)"', text)).split("|"))
    assert "slurm_tpu_heartbeat_timestamp_seconds" in names
    assert names <= {sample.name for sample in samples(admin)}
    assert classes <= {s.labels["class"] for s in samples(admin) if "failures" in s.name}


def test_watch_follows_the_config_and_stays_the_driver(admin, world):
    holders = []

    def between_passes():
        holders.append(world.lease(DRIVER).holder_priority())
        if len(holders) == 2:
            raise KeyboardInterrupt
        admin.edit(nodeset("new"))

    admin.on_sleep = between_passes
    admin("reconcile", "--watch", "--interval=0.1")
    assert holders == [Priority.SERVICE] * 2
    assert value(admin, "breaker_open", "new") == 0
