import base64
import json
import os
import time

import pytest

from slurm_tpu.worker import containers, metadata, preemption
from slurm_tpu.worker.metadata import Reporter
from slurm_tpu.worker.protocol import OWN_NOTICE, REPORT_ERROR_LIMIT, Stage
from slurm_tpu.worker.system import BootError, Process

USR1 = 10
HANDLED = 1 << (USR1 - 1)


def test_a_secret_is_fetched_with_the_vms_token(server, pauses):
    key = bytes(range(256))
    payload = json.dumps({"payload": {"data": base64.b64encode(key).decode()}})
    server.replies["latest:access"] = [(503, "busy"), (200, payload)]
    assert metadata.secret(f"http://{server.address}/v1/latest:access") == key
    assert server.requests[-1][1]["Authorization"] == "Bearer t0ken"


def test_a_denied_secret_fails_at_once_with_googles_words(server, pauses):
    server.replies["latest:access"] = [(403, "Permission 'secretmanager.versions.access' denied")]
    with pytest.raises(BootError, match=r"HTTP 403 .*secretmanager\.versions\.access"):
        metadata.secret(f"http://{server.address}/v1/latest:access")
    assert pauses == []


def test_an_error_outlasts_the_rate_limit(server, pauses):
    server.replies["boot"] = [(429, "")] * 6 + [(200, "")]
    Reporter(3).finish(Stage.PULL, "denied")
    (report,) = server.reports
    assert (report["worker"], report["stage"], report["error"]) == (3, "pull", "denied")
    assert sum(pauses) > 60


def test_quick_stages_are_merged_and_the_error_comes_last(server):
    reporter = Reporter(0)
    for number in range(100):
        reporter.progress(list(Stage)[number % len(Stage)])
    reporter.finish(Stage.SLURMD, "first words " + "x" * 10_000 + " last words")
    assert len(server.requests) < 10
    error = server.reports[-1]["error"]
    assert error.startswith("first words")
    assert error.endswith("last words")
    assert len(error) <= REPORT_ERROR_LIMIT


def test_a_refused_progress_report_is_dropped(server, pauses):
    server.replies["boot"] = [(429, "")]
    Reporter(0).finish(Stage.DONE)
    assert (len(server.requests), pauses) == (1, [])


def test_the_watcher_waits_until_the_notice(server, pauses):
    server.replies["preempted"] = [(200, "FALSE"), (503, ""), (200, "FALSE"), (200, "TRUE")]
    preemption.await_notice()
    assert len(server.requests) == 4


@pytest.mark.parametrize("earlier_replies", [0, 1, 2])
def test_a_notice_that_comes_between_two_requests_is_heard_at_once(server, earlier_replies):
    server.replies["preempted"] = [(200, "FALSE")] * earlier_replies + [(200, "TRUE")]
    preemption.await_notice()
    assert server.delayed == ["FALSE"] * (earlier_replies - 1)


def test_the_notice_goes_to_the_jobs_processes_that_handle_it():
    table = {
        1: Process("systemd", 0, HANDLED),
        2: Process("slurmstepd", 1, HANDLED),  # not in our container
        3: Process("python", 2, HANDLED),
        10: Process("sh", 1, HANDLED),
        11: Process("slurmd", 10, HANDLED),
        20: Process("slurmstepd", 10, HANDLED),
        21: Process("slurm_script", 20, HANDLED),
        22: Process("srun", 21, HANDLED),
        30: Process("slurmstepd", 10, HANDLED),
        31: Process("bash", 30, 0),
        32: Process("python", 31, HANDLED),
        33: Process("loader", 32, HANDLED << 1),
    }
    assert preemption.listeners(table, lambda pid: pid >= 10, USR1) == [21, 32]


def test_the_signal_waits_a_moment_for_the_notice_to_reach_the_jobs_other_hosts(tmp_path):
    assert not preemption.signal_is_due(tmp_path)
    preemption.record_notice(tmp_path, relays=True)  # with no container to relay it
    own = tmp_path / containers.NOTICES / OWN_NOTICE
    for age, due in ((-60, False), (preemption.RELAY_WAIT + 1, True)):
        os.utime(own, (time.time() - age,) * 2)
        assert preemption.signal_is_due(tmp_path) == due
