"""The admin's commands against real Slurm, as an ordinary user and as root."""

import json

import pytest

from slurm_tpu.core.slice.destroy import REASON
from slurm_tpu.sandbox.cluster import USER
from tests.support import scenes
from tests.support.scenes import node_field, nodeset, sbatch, until

pytestmark = [pytest.mark.long, pytest.mark.one_suite]

NODES = "lab-fixed-0,lab-solo-0"


def private_data_closes_our_files(sandbox, job):
    def readable():
        folders = (sandbox.config.state_dir, sandbox.config.log_dir)
        found = sandbox.run("find", *folders, "-type", "f", "-readable", user=USER, check=False)
        return {path.rpartition("/")[2] for path in found.stdout.split()}

    assert readable() > {"cache.json", "events.jsonl", "slurm-tpu.log"}
    original = (sandbox.etc / "slurm.conf").read_text()
    sandbox.write("slurm.conf", f"PrivateData=jobs,usage\n{original}")
    until(lambda: readable() == {"heartbeat", "slurm-tpu.prom"}, "the reconciler to hide the rest")
    for command in (["status"], ["explain", job], ["usage"]):
        assert USER in sandbox.run("slurm-tpu", *command, user=USER).stdout
    by_itself = ("slurm-tpu", "usage", "--config", "/etc/slurm/slurm-tpu.yaml")
    refused = sandbox.run(*by_itself, user=USER, check=False)
    assert (refused.returncode, refused.stdout, "PrivateData" in refused.stderr) == (1, "", True)
    sandbox.write("slurm.conf", original)
    until(lambda: readable() > {"cache.json", "events.jsonl"}, "the reconciler to show them again")


def test_look_destroy_and_return(new_sandbox):
    config = scenes.config(nodeset("solo"), nodeset("fixed", slices=0, node_count_static=1))
    with new_sandbox(config) as sandbox:

        def ask(*words):
            return json.loads(sandbox.run("slurm-tpu", *words, "--json", user=USER).stdout)

        def states():
            return {row["slice"]: row["state"] for row in ask("status")["slices"]}

        def await_nodes(*wanted):
            """Polls Slurm, as polling `status` would take the processors from the boots."""
            until(lambda: node_field(sandbox, NODES, "StateCompact") == list(wanted), "the nodes")

        def events(job):
            return {entry["event"] for entry in ask("explain", job)["story"]["timeline"]}

        job = sbatch(sandbox, "sleep 600", "-psolo", "--no-requeue")
        waiting = sbatch(sandbox, "true", "-psolo", "--array=1-2")
        await_nodes("idle", "alloc")
        until(lambda: states() == {"lab-solo-0": "running", "lab-fixed-0": "idle"}, "both slices")
        until(lambda: {"ready", "job_started"} <= events(job), "the event log, which follows Slurm")
        for tasks, ahead in {"2": [job, f"{waiting}_[1]"], "[1-2]": [job]}.items():
            told = ask("explain", f"{waiting}_{tasks}")
            assert [each["state"] for each in told["jobs"]] == ["PENDING"]
            assert [each["name"] for each in told["ahead"]] == ahead
        parts = sbatch(sandbox, "true", "-psolo", "--hold", ":", "-pfixed")
        assert [each["name"] for each in ask("explain", parts)["jobs"]] == [
            f"{parts}+0",
            f"{parts}+1",
        ]
        second = sandbox.run("slurm-tpu", "explain", f"{parts}+1").stdout
        assert second.startswith(f"job {parts}+1 (id {int(parts) + 1}) is PENDING in fixed")
        assert "backfill" in second
        for unknown in ("999", f"{parts}+2", f"{waiting}_[3-4]"):
            assert sandbox.run("slurm-tpu", "explain", unknown, check=False).returncode == 2
        until(lambda: {line["name"] for line in ask("usage")["lines"]} == {USER, ""}, "both bills")
        private_data_closes_our_files(sandbox, job)

        denied = sandbox.run("slurm-tpu", "destroy", "fixed", "--yes", user=USER, check=False)
        assert "cannot drain the nodes" in denied.stderr
        assert sandbox.run("slurm-tpu", "destroy", "--yes", check=False).returncode == 1
        assert len(sandbox.cloud.tpus()) == 2

        way_back = sandbox.run("slurm-tpu", "destroy", "--yes", "--force").stdout.splitlines()[-1]
        sandbox.run("slurm-tpu", "reconcile")
        assert sandbox.cloud.tpus() == []
        assert node_field(sandbox, NODES, "Reason") == [REASON] * 2
        assert all("drain" in state for state in node_field(sandbox, NODES, "StateComplete"))

        sandbox.run("sh", "-c", way_back)
        sandbox.run("slurm-tpu", "reconcile")
        await_nodes("idle", "idle")
        until(lambda: set(states().values()) == {"idle"}, "both slices to return")
