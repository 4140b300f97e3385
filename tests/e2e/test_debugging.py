"""Leaving a TPU up to look at it, as an admin would, with real hosts."""

import json

import pytest

from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.images import REGISTRY
from tests.support import scenes
from tests.support.scenes import node_field, nodeset, sbatch, srun, until

pytestmark = pytest.mark.one_suite


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    config = scenes.config(
        nodeset("pair", "v5p-16"),
        nodeset("typo", docker_image=f"{REGISTRY}/no-such-image", keep_failed="1h", spot=True),
        timeouts={"suspend_time": 5, "suspend_timeout": 15},
    )
    with new_sandbox(config) as sandbox:
        yield sandbox


def ask(sandbox, *words):
    return json.loads(sandbox.run("slurm-tpu", *words, "--json").stdout)


def state(sandbox, name):
    return next(row["state"] for row in ask(sandbox, "status")["slices"] if row["slice"] == name)


def lose_cache(sandbox):
    sandbox.run("rm", "/var/spool/slurm-tpu/cache.json")


@pytest.mark.parametrize("end", [pytest.param("time", marks=pytest.mark.long), "release"])
def test_a_kept_slice_outlasts_slurms_power_down_and_then_takes_jobs(sandbox, end):
    job = sbatch(sandbox, f"echo up; until test -e {end}; do sleep 1; done", "-ppair")
    until(lambda: scenes.job_output(sandbox, job), "the job to start")
    kept = ask(sandbox, "keep", "lab-pair-1", "--for", "2h")
    assert "--worker=1" in kept["ssh"]
    (sandbox.home / USER / end).touch()
    scenes.await_job(sandbox, job)
    until(lambda: "power" in "".join(node_field(sandbox, "lab-pair-0", "StateComplete")), "Slurm")
    lose_cache(sandbox)
    sandbox.run("slurm-tpu", "reconcile")
    assert state(sandbox, "lab-pair-0") == "kept"
    assert scenes.tpus(sandbox, "pair") == {"lab-pair-0": "READY"}

    sandbox.run("slurm-tpu", "keep", "lab-pair-0", "--for=5s" if end == "time" else "--release")
    until(lambda: not scenes.tpus(sandbox, "pair"), "the keep to end")
    until(lambda: scenes.asleep(sandbox, "lab-pair-[0-1]"), "its hosts to return")
    assert len(srun(sandbox, "-ppair", "hostname").stdout.split()) == 2


@pytest.mark.long
def test_a_failed_boot_stays_up_for_keep_failed(sandbox):
    assert srun(sandbox, "-ptypo", "true", check=False).returncode != 0
    until(lambda: state(sandbox, "lab-typo-0") == "kept", "the keep")
    lose_cache(sandbox)
    sandbox.run("slurm-tpu", "reconcile")
    assert "lab-typo-0" in ask(sandbox, "explain", "lab-typo-0")["ssh"]
    assert list(scenes.tpus(sandbox, "typo")) == ["lab-typo-0"]
    sandbox.run("slurm-tpu", "keep", "lab-typo-0", "--for=5s")
    until(lambda: not scenes.tpus(sandbox, "typo"), "the keep to end")
    until(lambda: scenes.asleep(sandbox, "lab-typo-0"), "its host to return")
    assert ask(sandbox, "usage")["total"]["chip_hours"]["leaked"] == 0
