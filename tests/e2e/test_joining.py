"""How a worker joins a site that it knows little of, and what it says when it cannot."""

import subprocess

import pytest

from slurm_tpu.errors import UsageError
from slurm_tpu.sandbox import namespace, site
from tests.support import scenes
from tests.support.scenes import nodeset, srun

PASSWORD = "hunter2"
SECRET = "projects/sandbox/secrets/key"
INCLUDES = "Include /etc/slurm/queues.conf\nInclude more/%c.conf\nInclude /etc/slurm/far/a.conf\n"
SLURM_CONF = site.site_files("lab", INCLUDES)["slurm.conf"].replace(
    f"SlurmctldHost=ctl({namespace.CONTROLLER_ADDRESS})", "SlurmctldHost=ctl"
)
FILES = {
    "slurm.conf": SLURM_CONF,
    "queues.conf": "PartitionName=queue Nodes=cpu0\nInclude nested.conf\n",
    "nested.conf": f"KillWait=29 # {PASSWORD}\n",
    "more/lab.conf": f"JobCompPass={PASSWORD}\nMinJobAge=301\n",
    "far/a.conf": "# nothing yet\n",
    "topology.conf": "Include more/switches.conf\n",
    "more/switches.conf": "SwitchName=rack Nodes=cpu0\n",
    "gres.conf": "Include more/gres.conf\nInclude bare-gres.conf\n",
    "more/gres.conf": "",
    "bare-gres.conf": "",
}


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    """A mount hides one of the included files from the nodeset `lacking`."""
    config = scenes.config(
        nodeset("pair", "v5p-16"),
        nodeset("lacking", container={"mounts": ["/etc/slurm/far"]}),
        nodeset("keyless"),
        auth={"munge_key_secret": SECRET},
    )
    with new_sandbox(config, files=FILES) as sandbox:
        (sandbox.folder / "skeleton/etc/slurm/far").mkdir(parents=True)
        yield sandbox


def reason_for_failing(sandbox, name):
    assert srun(sandbox, f"-p{name}", "true", check=False).returncode
    (reason,) = scenes.node_field(sandbox, f"lab-{name}-0", "Reason")
    return reason


@pytest.mark.long
def test_srun_outlasts_a_boot_that_is_far_slower_than_the_sites_own(new_sandbox):
    """With these timeouts, the srun of Slurm 22.05 would give up after 10 s."""
    impatient = "ResumeTimeout=1\nSuspendTimeout=1\n"
    with new_sandbox(scenes.config(nodeset("solo")), slurm_conf=impatient) as sandbox:
        with scenes.stuck_creates(sandbox):
            waiting = scenes.start_srun(sandbox, "-psolo", "hostname")
            with pytest.raises(subprocess.TimeoutExpired):
                waiting.wait(15)
        assert waiting.communicate(timeout=scenes.PATIENCE)[0] == "lab-solo-0\n"
        sandbox.run("slurm-tpu", "check", user="slurm")


def test_auth_slurm_needs_no_munge_but_a_slurm_that_has_it(new_cluster, new_sandbox):
    with new_cluster() as cluster:
        version = cluster.version
    config = scenes.config(nodeset("solo"), nodeset("keyless"), auth={"slurm_key_secret": SECRET})
    if version < (23, 11):
        with pytest.raises(UsageError, match=r"needs Slurm 23\.11 or later"):
            new_sandbox(config)
        return
    with new_sandbox(config) as sandbox:
        script = "srun hostname; command -v munged; test -r /run/slurm-tpu/slurm.key || echo closed"
        job = scenes.sbatch(sandbox, script, "-psolo")
        scenes.await_job(sandbox, job)
        assert scenes.job_output(sandbox, job) == "lab-solo-0\nclosed\n"

        sandbox.cloud.add_secret(SECRET, b"wrong" * 20)
        assert "check the slurm key" in reason_for_failing(sandbox, "keyless")


@pytest.mark.one_suite
def test_jobs_run_with_included_files_and_a_controller_known_by_name_only(sandbox):
    job = scenes.sbatch(sandbox, "srun hostname | sort", "-ppair")
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job) == "lab-pair-0\nlab-pair-1\n"

    host = sandbox.host("lab-pair-0")
    assert host.run("getent", "hosts", "ctl", check=False).returncode
    copies = host.run("sh", "-c", "cat /var/lib/slurm-tpu/kit/includes/*").stdout
    assert "MinJobAge=301" in copies
    assert PASSWORD not in copies
    log = sandbox.log / "hosts/lab-pair-0.log"
    scenes.until(lambda: "the startup script exited 0" in log.read_text(), "the boot to be done")


@pytest.mark.one_suite
@pytest.mark.long
def test_a_missing_file_is_named_in_the_reason(sandbox):
    assert "/etc/slurm/far/a.conf" in reason_for_failing(sandbox, "lacking")


@pytest.mark.one_suite
def test_a_wrong_key_is_named_in_the_reason(sandbox):
    sandbox.cloud.add_secret(SECRET, b"wrong" * 20)
    try:
        assert "check the munge key" in reason_for_failing(sandbox, "keyless")
    finally:
        sandbox.cloud.add_secret(SECRET, sandbox.munge_key.read_bytes())
