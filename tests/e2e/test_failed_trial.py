"""`check` and `check --live` on a cluster whose set-up is wrong."""

import json

import pytest

from slurm_tpu.sandbox.images import WORKER_IMAGE
from tests.support import scenes
from tests.support.scenes import nodeset

pytestmark = pytest.mark.long


def errors(sandbox, name):
    command = "slurm-tpu", "check", "--json", "--live", name, "--yes"
    report = json.loads(sandbox.run(*command, check=False, timeout=400).stdout)
    return [f"{e['message']}; {e['fix']}" for e in report["findings"] if e["level"] == "error"]


def test_each_fault_is_named_with_its_own_fix(new_sandbox):
    nodesets = nodeset("bare", docker_image=f"{WORKER_IMAGE}-bare"), nodeset("full")
    with new_sandbox(scenes.config(*nodesets, timeouts={"suspend_timeout": 10})) as sandbox:
        assert errors(sandbox, "bare")[0].startswith(f"there is no image {WORKER_IMAGE}-bare")
        assert sandbox.cloud.transitions() == []

        sandbox.registry.add_image("worker-bare", slurm=False)
        (failed_boot,) = errors(sandbox, "bare")
        assert "the image has no slurmd" in failed_boot
        assert "explain lab-bare-0 --logs" in failed_boot

        sandbox.cloud.inject("stockout", "CreateNode", times=None)
        (stockout,) = errors(sandbox, "full")
        assert "add a zone or a tier" in stockout
