"""Follows "Upgrade Slurm" in docs/operating.md, from 24.11 to 26.05, under a running job."""

import json

import pytest

from slurm_tpu.checks.images import VERSION_LABEL
from slurm_tpu.sandbox import suites
from slurm_tpu.sandbox.cluster import ACCOUNTING_CONF
from slurm_tpu.sandbox.images import REGISTRY, WORKER_IMAGE
from tests.e2e import guides
from tests.install.controller import Uninstalled
from tests.support import scenes
from tests.support.scenes import history, nodeset, srun, until

pytestmark = [pytest.mark.long, pytest.mark.suites("trixie")]

NEW_SUITE, NEW_IMAGE = "sid", f"{WORKER_IMAGE}:2"
MANIFEST = "application/vnd.oci.image.manifest.v1+json"


class WithAccounting(Uninstalled):
    def _render(self, programs):
        super()._render(programs)
        self.start_slurmdbd()


def label(sandbox, tag):
    """Gives the worker's image the label that our Dockerfile sets."""

    def get(path):
        url = f"http://{REGISTRY}/v2/worker/{path}"
        return json.loads(sandbox.run("curl", "-sfH", f"Accept: {MANIFEST}", url).stdout)

    registry, manifest = sandbox.registry, get(f"manifests/{tag}")
    config = get(f"blobs/{manifest['config']['digest']}")
    config["config"]["Labels"] = {VERSION_LABEL: sandbox.run("slurmd", "-V").stdout.split()[1]}
    manifest["config"] = registry._upload("worker", json.dumps(config).encode(), "config.v1+json")
    url = f"{registry._url}/worker/manifests/{tag}"
    registry._send("PUT", url, json.dumps(manifest).encode(), MANIFEST)


def upgrade_packages(sandbox):
    """Replaces Slurm's files. As under apt, running programs keep the old ones."""
    suites.fetch(NEW_SUITE)
    systemctl = "/run/systemd/systemctl", "/usr/bin/systemctl"
    sandbox.run("umount", "--lazy", "/usr/bin", "/usr/sbin", f"/{suites.LIBRARIES}")
    suites.mount(NEW_SUITE, sandbox.controller)
    sandbox.run("mount", "--bind", *systemctl)


def restart_slurmdbd(sandbox):
    sandbox.run("sh", "-c", 'kill "$(cat /var/spool/slurmctld/slurmdbd.pid)"')
    until(lambda: not sandbox.listens(6819), "slurmdbd to stop")
    sandbox.controller.spawn("slurmdbd", "-D", user="slurm", log=sandbox.log / "slurmdbd.log")
    until(lambda: sandbox.listens(6819), "slurmdbd to start")


def slurm_on(sandbox, partition):
    return srun(sandbox, f"-p{partition}", "sh", "-c", "PATH=$PATH:/usr/sbin slurmd -V").stdout


def put_to_sleep(sandbox, node):
    sandbox.run("scontrol", "update", f"nodename={node}", "state=power_down")
    until(lambda: scenes.asleep(sandbox, node), f"{node} to sleep")
    assert history(sandbox, node)[-1] == "STOPPED"


def use_new_image(document):
    for each in document["nodesets"]:
        each["docker_image"] = NEW_IMAGE


def test_a_job_runs_through_the_upgrade_and_every_tpu_gets_the_new_image(slurm_suite):
    config = scenes.config(nodeset("busy"), nodeset("solo"), timeouts={"suspend_timeout": 10})
    with WithAccounting(config, slurm_suite, slurm_conf=ACCOUNTING_CONF) as sandbox:
        label(sandbox, "latest")
        guides.first_install(sandbox)
        job = guides.start_long_job(sandbox, "busy")
        assert " 24.11" in slurm_on(sandbox, "solo")
        put_to_sleep(sandbox, "lab-solo-0")

        sandbox.stop_slurmctld()
        upgrade_packages(sandbox)
        sandbox.registry.add_image("worker:2")
        label(sandbox, "2")
        restart_slurmdbd(sandbox)
        assert "its image has Slurm 24.11, which is older" in guides.install(sandbox)

        assert " 24.11" in slurm_on(sandbox, "solo")
        put_to_sleep(sandbox, "lab-solo-0")
        guides.edit_config(sandbox, use_new_image)
        assert " 26.05" in slurm_on(sandbox, "solo")

        guides.finish_long_job(sandbox, job)
        assert " 26.05" in slurm_on(sandbox, "busy")
        assert [history(sandbox, f"lab-{n}-0").count("CREATING") for n in ("busy", "solo")] == [
            2,
            2,
        ]
        assert not [each for each in guides.findings(sandbox, "busy") if "Slurm" in each]
        assert sandbox.run("sacct", "-XnP", f"-j{job}", "-ostate").stdout == "COMPLETED\n"
