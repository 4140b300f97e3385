"""When each alert fires, by `promtool test rules` on series that the real metrics file has."""

import json
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

ALERTS = Path(__file__).parents[2] / "slurm_tpu/share/slurm-tpu-alerts.yaml"
MINUTES = 120
POD = {"nodeset": "pod"}
ADA = POD | {"user": "ada"}


@dataclass
class Story:
    """`series` replace those of a healthy cluster. Only `alert` fires, and only in `minutes`."""

    series: dict[str, list]
    alert: str = ""
    minutes: range = range(0)


def series(name, labels):
    pairs = sorted({"cluster": "lab", **labels}.items())
    return name + "{" + ",".join(f'{key}="{value}"' for key, value in pairs) + "}"


def steps(name, labels, changes):
    """A sample a minute. `changes` maps a minute to the value from then on, which starts as 0."""
    values = [changes.get(0, 0)]
    for minute in range(1, MINUTES):
        values.append(changes.get(minute, values[-1]))
    return {series(f"slurm_tpu_{name}", labels): values}


def raised(name, labels, start, end):
    return steps(name, labels, {start: 1, end: 0})


def counted(name, labels, *minutes):
    return steps(name, labels, {minute: count for count, minute in enumerate(minutes, 1)})


def failures(class_, *minutes):
    return counted("failures_total", POD | {"class": class_}, *minutes)


def heartbeat(start, end, meanwhile):
    beats = {
        minute: meanwhile if start < minute < end else 60 * minute for minute in range(MINUTES)
    }
    return steps("heartbeat_timestamp_seconds", {}, beats)


def unknown_chips(start, end, of_eight=8):
    unknown = steps("job_chips", ADA | {"state": "unknown"}, {start: of_eight, end: 0})
    return unknown | steps(
        "job_chips", ADA | {"state": "busy"}, {0: 8, start: 8 - of_eight, end: 8}
    )


STORIES = {
    "a healthy cluster": Story({}),
    "no pass for five minutes": Story(heartbeat(10, 16, 600)),
    "no pass for longer": Story(heartbeat(10, 30, 600), "ReconcilerStopped", range(16, 30)),
    "a short gap in the metrics": Story(heartbeat(9, 20, "stale")),
    "a long gap in the metrics": Story(heartbeat(9, 30, "stale"), "MetricsMissing", range(20, 30)),
    "errors that pass": Story(raised("reconcile_errors", {}, 10, 20)),
    "errors that last": Story(
        raised("reconcile_errors", {}, 10, 30), "ReconcileFailing", range(20, 30)
    ),
    "a leak that is removed in time": Story(raised("leaked_tpus", POD, 10, 25)),
    "a leak that lasts": Story(raised("leaked_tpus", POD, 10, 40), "Leak", range(25, 40)),
    "an unmanaged TPU": Story(raised("unmanaged_tpus", {}, 10, 20), "Unmanaged", range(10, 20)),
    "a stalled job": Story(raised("job_stalled", POD, 10, 20), "JobStalled", range(10, 20)),
    "an open breaker": Story(raised("breaker_open", POD, 10, 20), "BreakerOpen", range(10, 20)),
    "a pause": Story(raised("paused", POD, 10, 100)),
    "a failed boot": Story(failures("boot", 10)),
    **{
        f"a rejection for {class_}": Story(failures(class_, 10), "RequestsRejected", range(10, 40))
        for class_ in ("permission", "invalid", "config", "conflict", "not_found")
    },
    "a short stockout": Story(failures("capacity", 10, 20, 30)),
    "a long stockout": Story(failures("capacity", 10, 30, 50, 70), "NoCapacity", range(70, 100)),
    "an idle job": Story(raised("idle_jobs", ADA, 10, 20), "IdleJob", range(10, 20)),
    "every chip unknown for an hour": Story(unknown_chips(10, 70)),
    "every chip unknown for longer": Story(unknown_chips(10, 90), "ChipUseUnknown", range(70, 90)),
    "some chips unknown for longer": Story(unknown_chips(10, 90, of_eight=4)),
    "a chip error": Story(counted("chip_errors_total", POD, 10), "ChipError", range(10, 40)),
    "counters that restart": Story(steps("chip_errors_total", POD, {0: 3, 10: 0})),
}


@pytest.fixture
def healthy(admin, world):
    """What a pass really writes while ada's job is busy on one nodeset, and the others sleep."""
    world.start_job("pod", user="ada")
    world.chips.set("busy", *world.slurm.nodes)
    for _ in range(2):
        world.advance(15)
        assert admin("reconcile").status == 0
    families = text_string_to_metric_families((admin.folder / "log/slurm-tpu.prom").read_text())
    samples = (sample for family in families for sample in family.samples)
    steady = {series(each.name, each.labels): [each.value] * MINUTES for each in samples}
    return steady | heartbeat(0, 0, None)


def expectation(story, minute):
    alerts = [f'{{alertname="SlurmTpu{story.alert}"}}'] if minute in story.minutes else []
    return {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": f"{minute}m",
        "exp_samples": [{"labels": labels, "value": 1} for labels in alerts],
    }


def promtool_test(name, story, healthy):
    assert set(story.series) <= set(healthy), f"{name} needs a series that no pass writes"
    inputs = (healthy | story.series).items()
    # Prometheus 3 leaves a range's first instant out, so increase() ends a minute sooner there.
    minutes = set(range(MINUTES)) - {story.minutes.stop - 1}
    return {
        "name": name,
        "interval": "1m",
        "input_series": [{"series": s, "values": " ".join(map(str, v))} for s, v in inputs],
        "promql_expr_test": [expectation(story, minute) for minute in sorted(minutes)],
    }


def test_each_alert_fires_in_its_minutes_and_in_no_others(healthy, tmp_path):
    tests = [promtool_test(name, story, healthy) for name, story in STORIES.items()]
    path = tmp_path / "tests.yaml"
    path.write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": tests}))
    done = subprocess.run(["promtool", "test", "rules", path], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_every_alert_has_a_story():
    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    told = {f"SlurmTpu{story.alert}" for story in STORIES.values() if story.alert}
    assert told == {rule["alert"] for rule in group["rules"]}
