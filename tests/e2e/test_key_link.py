"""The key's way from the controller to real hosts, with no `auth` in the config."""

import base64
import re
import secrets

import pytest
import yaml

from slurm_tpu.hosts.link import MUNGE_KEY_COPY
from slurm_tpu.sandbox import machines, namespace
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.worker.link import PORT
from tests.support import scenes
from tests.support.real_slurm import CHECKOUT
from tests.support.scenes import history, nodeset, srun, until

pytestmark = pytest.mark.one_suite

PASSWORD = "hunter2"
PROLOG = f"#!/bin/sh\n# {PASSWORD}\necho ran >/run/site-prolog\n"
METADATA = f"http://{namespace.CONTROLLER_ADDRESS}:{machines.METADATA_PORT}/computeMetadata/v1"


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    """The docs' short config and two more nodesets. Only SlurmUser may read the site's Prolog."""
    page = (CHECKOUT / "docs/setup.md").read_text()
    config = yaml.safe_load(re.search(r"```yaml\n(.*?)```", page, re.DOTALL)[1])
    config["nodesets"] += [nodeset("solo"), nodeset("iron", "v5p-16", api="compute")]
    options = {"slurm_conf": "Prolog=/etc/slurm/prolog\n", "files": {"prolog": PROLOG}}
    with new_sandbox(config, reconciler=False, **options) as sandbox:
        sandbox.run("sh", "-c", "chown slurm /etc/slurm/prolog && chmod 700 /etc/slurm/prolog")
        sandbox.start_reconciler()
        yield sandbox


def put_to_sleep(sandbox, nodes):
    sandbox.run("scontrol", "update", f"nodename={nodes}", "state=power_down")
    until(lambda: scenes.asleep(sandbox, nodes), f"{nodes} to sleep")


def test_the_docs_short_config_runs_a_job_with_no_secret(sandbox):
    assert len(set(srun(sandbox, "-p", "pod", "hostname").stdout.split())) == 4
    put_to_sleep(sandbox, "lab-pod-[0-7]")
    assert not sandbox.config.auth.key_secret


def test_a_job_finds_neither_the_key_nor_a_private_hook(sandbox):
    script = """cat /run/site-prolog; stat -c %a /etc/slurm/prolog /opt/slurm-tpu/site/etc/slurm/*
        cat /run/slurm-tpu/* /opt/slurm-tpu/site/etc/slurm/* 2>/dev/null | wc -c"""
    assert srun(sandbox, "-psolo", "sh", "-c", script).stdout.split() == ["ran", "700", "700", "0"]

    host, key = sandbox.host("lab-solo-0"), sandbox.munge_key.read_bytes()
    ask = ("curl", "-sfH", "Metadata-Flavor: Google")
    settings = host.run(*ask, f"{METADATA}/instance/attributes/slurm_tpu_settings").stdout
    assert '"path":"/etc/slurm/prolog","file":null' in settings
    assert base64.b64encode(key).decode()[:20] not in settings
    assert sandbox.run("cat", MUNGE_KEY_COPY, user=USER, check=False).returncode
    bind = f"import socket; socket.create_server(('', {PORT}))"
    posing = host.run("setpriv", "--reuid=4242", "python3", "-c", bind, check=False)
    assert "PermissionError" in posing.stderr


def test_a_stopped_tpu_gets_the_key_again_though_a_hook_was_unreadable_meanwhile(sandbox):
    srun(sandbox, "-psolo", "true")
    put_to_sleep(sandbox, "lab-solo-0")
    sandbox.run("chmod", "0", "/etc/slurm/prolog")
    job = scenes.sbatch(sandbox, "cat /run/site-prolog", "-psolo")
    until(lambda: history(sandbox, "lab-solo-0")[-1] != "STOPPED", "the wake")
    sandbox.run("chmod", "700", "/etc/slurm/prolog")
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job) == "ran\n"
    assert history(sandbox, "lab-solo-0").count("CREATING") == 1


def test_vms_get_the_key_again_after_a_reboot_and_a_lost_cache(sandbox):
    assert sorted(srun(sandbox, "-piron", "hostname").stdout.split()) == [
        "lab-iron-0",
        "lab-iron-1",
    ]
    scenes.settled_history(sandbox, "lab-iron-0")
    until(
        lambda: set(scenes.node_field(sandbox, "lab-iron-[0-1]", "StateLong")) == {"idle"}, "idle"
    )
    log = sandbox.log / "hosts/lab-iron-1.log"
    until(lambda: "slurmd is up" in log.read_text(), "the first boot")
    (sandbox.spool / "slurm-tpu/cache.json").unlink()
    sandbox.cloud.repair("lab-iron-0", 1)
    until(lambda: log.read_text().count("slurmd is up") == 2, "the second boot")
    assert len(srun(sandbox, "-piron", "hostname").stdout.split()) == 2


@pytest.mark.long
def test_a_firewall_is_named_in_the_reason_and_holds_up_no_other_slice(sandbox):
    srun(sandbox, "-piron", "true")
    rule = ("ipproto", "tcp", "dport", str(PORT), "prohibit")
    sandbox.run("ip", "rule", "add", *rule)
    try:
        cut_off = scenes.start_srun(sandbox, "-psolo", "true")
        srun(sandbox, "-piron", "true")
        cut_off.communicate(timeout=scenes.PATIENCE)
    finally:
        sandbox.run("ip", "rule", "del", *rule)
    (reason,) = scenes.node_field(sandbox, "lab-solo-0", "Reason")
    assert cut_off.returncode
    assert f"firewall from the controller to TCP port {PORT}" in reason


@pytest.mark.long
def test_a_rotated_key_reaches_new_hosts_after_a_render(new_sandbox):
    with new_sandbox(scenes.config(nodeset("solo"))) as sandbox:
        srun(sandbox, "-psolo", "true")
        put_to_sleep(sandbox, "lab-solo-0")
        sandbox.munge_key.write_bytes(secrets.token_bytes(128))
        sandbox.restart_munged()
        assert str(MUNGE_KEY_COPY) in sandbox.run("slurm-tpu", "check", check=False).stdout

        assert sandbox.render()["written"] == [str(MUNGE_KEY_COPY)]
        assert srun(sandbox, "-psolo", "hostname").stdout == "lab-solo-0\n"
        assert history(sandbox, "lab-solo-0").count("CREATING") == 2
