"""Follows "Rotate the key" in docs/operating.md, under a running job."""

import base64
import configparser
import json
import os
import secrets
import shlex

import pytest

from slurm_tpu import share
from slurm_tpu.hosts.link import MUNGE_KEY_COPY
from slurm_tpu.sandbox import site
from slurm_tpu.sandbox.cluster import UIDS, USER
from tests.e2e.guides import findings
from tests.support import scenes
from tests.support.scenes import history, nodeset, srun, until

pytestmark = pytest.mark.long

# One step lasts through the rotations, and another starts after each.
JOB = """
srun --overlap sh -c 'until [ -e enough ]; do sleep 1; done; echo lasted' &
for round in 1 2; do
    echo "waiting for $round"
    until [ -e rotated-$round ]; do sleep 1; done
    srun --overlap echo "step $round"
done
touch enough
wait
"""
OUTPUT = ["waiting for 1", *["step 1"] * 2, "waiting for 2", *["step 2"] * 2, *["lasted"] * 2]
TPU, HOSTS = "lab-pod-0", "lab-pod-[0-1]"


def start_key_unit(sandbox):
    """Does what systemd does whenever munge starts."""
    unit = configparser.ConfigParser()
    unit.read(share.KEY_UNIT)
    assert unit["Install"]["WantedBy"] == "munge.service"
    sandbox.run("slurm-tpu", *shlex.split(unit["Service"]["ExecStart"])[1:])


def rotate_munge_key(sandbox):
    sandbox.munge_key.write_bytes(secrets.token_bytes(128))
    sandbox.restart_munged()
    assert f"{MUNGE_KEY_COPY} is not the key" in findings(sandbox, "key")[0]
    start_key_unit(sandbox)
    if secret := sandbox.config.auth.key_secret:
        sandbox.cloud.add_secret(secret.partition("/versions/")[0], sandbox.munge_key.read_bytes())


def rotate_slurm_key(sandbox):
    (sandbox.etc / "slurm.key").write_bytes(secrets.token_bytes(128))
    restart_slurm(sandbox)


def move_to_a_key_set(sandbox):
    def entry(name, key):
        return {"alg": "HS256", "kty": "oct", "kid": name, "k": base64.b64encode(key).decode()}

    old = entry("old", (sandbox.etc / "slurm.key").read_bytes())
    new = entry("new", secrets.token_bytes(64)) | {"use": "default"}
    path = sandbox.write("slurm.jwks", json.dumps({"keys": [old, new]}), 0o600)
    os.chown(path, UIDS["slurm"], UIDS["slurm"])
    restart_slurm(sandbox)


def restart_slurm(sandbox):
    # Until slurmctld is restarted, the hosts must keep the old key.
    assert not [each for each in findings(sandbox, "key", TPU) if not each.startswith("ok")]
    assert hosts_answer(sandbox)
    sandbox.stop_slurmctld()
    sandbox.stop_slurmd(site.CPU_NODE)
    sandbox.start_slurmctld()


def hosts_answer(sandbox):
    """Whether slurmctld accepts a command from each host."""
    ask = "docker", "exec", "-eSLURM_CONF=/run/slurm/conf/slurm.conf", "slurmd", "squeue"
    hosts = (sandbox.host(f"lab-pod-{index}") for index in range(2))
    return not any(host.run(*ask, check=False).returncode for host in hosts)


def survive_two_rotations(sandbox, *rotations):
    job = scenes.sbatch(sandbox, JOB, "-ppod")
    for number, rotate in enumerate(rotations, start=1):
        until(lambda: f"waiting for {number}" in scenes.job_output(sandbox, job), "the job")  # noqa: B023
        scenes.settled_history(sandbox, TPU)
        until(lambda: sandbox.run("ls", "/etc/slurm-tpu/current.key", check=False).stdout, "a call")
        rotate(sandbox)
        until(lambda: hosts_answer(sandbox), "the hosts to have the new key")
        assert f"ok: {TPU} took the new key" in findings(sandbox, "key", TPU)[-1]
        (sandbox.home / USER / f"rotated-{number}").touch()
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job).splitlines() == OUTPUT
    assert scenes.job_field(sandbox, job, "RestartCnt") == "0"

    assert len(srun(sandbox, "-ppod", "hostname").stdout.split()) == 2
    assert history(sandbox, TPU).count("CREATING") == 2


def pod_config(**keys):
    return scenes.config(nodeset("pod", "v5p-16"), timeouts={"suspend_timeout": 10}, **keys)


@pytest.mark.parametrize("keys", [{}, {"auth": {"munge_key_secret": "k"}}], ids=["link", "secret"])
def test_a_job_survives_new_munge_keys(new_sandbox, keys):
    with new_sandbox(pod_config(**keys)) as sandbox:
        survive_two_rotations(sandbox, rotate_munge_key, rotate_munge_key)


@pytest.mark.suites("trixie", "sid")
def test_a_job_survives_new_slurm_keys(new_sandbox):
    with new_sandbox(pod_config(), slurm_conf=site.SLURM_AUTH) as sandbox:
        survive_two_rotations(sandbox, rotate_slurm_key, move_to_a_key_set)
