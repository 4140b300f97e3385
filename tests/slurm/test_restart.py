"""Edits that would cost jobs when slurmctld restarts, on a real controller."""

import json
import time

import pytest

from slurm_tpu.checks.render import check_jobs, jobs_at_risk
from slurm_tpu.cli.main import main
from slurm_tpu.config.load import load_config
from slurm_tpu.sandbox import rehearsal
from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.slurm.client import SlurmClient
from tests.slurm.sites import SMALL, LiveSite, config_text, nodeset

pytestmark = pytest.mark.one_suite

# The site's own node looks like one of ours, and the partition `all` has ours in it.
SITE = """
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
NodeName=lab-old-0 NodeAddr=192.0.2.1 Features=tpu
PartitionName=old Nodes=lab-old-0
PartitionName=all Nodes=ALL
"""
NODESETS = {
    "pod": nodeset("pod", "v5p-16", hosts=8, node_conf=SMALL | {"CPUs": 2}),
    "solo": nodeset("solo", "v5p-8", hosts=3),
    "spare": nodeset("spare", "v5p-8", hosts=1),
    "idle": nodeset("idle", "v5p-8", hosts=1),
}
JOBS = {
    "running": ("-p", "pod", "-w", "lab-pod-[2-3]"),
    "booting": ("-p", "solo", "-w", "lab-solo-1"),
    "pending": ("-p", "pod", "--hold"),
    "naming": ("-p", "pod", "--hold", "-w", "lab-pod-[4-5]"),
    "queued": ("-p", "spare", "--hold"),
    "sites": ("-p", "old", "--hold"),
}


class BusySite(LiveSite):
    def __init__(self, cluster):
        super().__init__(cluster, SITE, *NODESETS.values())
        self.start()
        self.jobs = {name: self.submit(*JOBS[name], script="sleep 900") for name in JOBS}
        self.await_state("lab-pod-[2-3],lab-solo-1", "powering_up")

    def edit(self, cluster_name="lab", bin_dir=None, **edits):
        """Changes each named nodeset, or removes it for None."""
        changes = {name: edits.get(name, {}) for name in NODESETS}
        kept = [NODESETS[name] | change for name, change in changes.items() if change is not None]
        slurm = {"controller": "ctl:6817", "bin_dir": bin_dir or str(self.cluster.bin_dir)}
        text = config_text(
            *kept, cluster_name=cluster_name, slurm=slurm, state_dir=str(self.state_dir)
        )
        return self.cluster.write("slurm-tpu.yaml", text)

    def named_in(self, lines):
        lists = (line.partition(": job")[2].removeprefix("s") for line in lines)
        numbers = {number.strip() for text in lists for number in text.split(",")}
        return {name for name, number in self.jobs.items() if number in numbers}


@pytest.fixture(scope="module")
def busy(new_cluster):
    with new_cluster() as cluster:
        site = BusySite(cluster)
        time.sleep(2)  # Slurm ignores a host that booted in the second of the request
        site.boot("lab-pod-[2-3]")
        wait_for(lambda: site.job(site.jobs["running"], "State") == "RUNNING", "a running job")
        yield site


@pytest.fixture
def site(busy, monkeypatch):
    """The same controller for each test, with the files that it started on."""
    monkeypatch.setenv("SLURM_CONF", str(busy.cluster.etc / "slurm.conf"))
    monkeypatch.delenv("SLURM_TPU_CONFIG", raising=False)
    before = contents(busy)
    yield busy
    for path, content in before.items():
        path.write_bytes(content)


def contents(site):
    return {path: path.read_bytes() for path in site.cluster.etc.glob("slurm*")}


def count(nodes):
    return {"node_count_dynamic_max": nodes}


@pytest.mark.parametrize(
    ("edits", "jobs"),
    [
        ({"pod": None}, {"running", "pending", "naming"}),
        ({"spare": None}, {"queued"}),
        ({"spare": count(0)}, {"queued"}),
        ({"solo": {"nodeset_name": "single"}}, {"booting"}),
        ({"pod": count(4)}, {"naming"}),
        ({"pod": count(2), "solo": count(1)}, {"running", "naming", "booting"}),
        ({"cluster_name": "other"}, {"running", "naming", "booting"}),
        ({"pod": {"node_type": "v5p-32"}}, {"running", "pending", "naming"}),
        ({"pod": {"node_type": "v5p-8"}}, {"running", "pending", "naming"}),
        ({"spare": {"node_type": "v5p-16"} | count(2)}, {"queued"}),
        ({"pod": {"node_conf": SMALL}}, {"running"}),
        ({"pod": {"node_conf": SMALL | {"CPUs": 2, "ThreadsPerCore": 2}}}, {"running"}),
    ],
)
def test_render_refuses_and_check_fails_naming_the_jobs(site, capsys, edits, jobs):
    config = load_config(site.edit(**edits))
    before = contents(site)
    assert main(["render"]) == 1
    assert site.named_in(capsys.readouterr().err.splitlines()) == jobs
    assert contents(site) == before
    assert site.named_in(f.message for f in check_jobs(config) if f.level == "error") == jobs


@pytest.mark.parametrize(
    "edits",
    [
        {},
        {"idle": None},
        {"pod": count(6), "solo": count(2)},
        {"pod": count(16)},
        {"pod": {"docker_image": "example.test/worker:2"}},
        {"pod": {"node_conf": {"CPUs": 2, "RealMemory": 50}}},
    ],
)
def test_an_edit_that_costs_no_job_is_rendered(site, capsys, edits):
    config = load_config(site.edit(**edits))
    assert main(["render"]) == 0
    assert "restarting" not in capsys.readouterr().err
    assert check_jobs(config) == []


def test_no_layout_of_cores_is_taken_for_a_change(cluster):
    layouts = [
        {"CPUs": 180, "CoresPerSocket": 8},
        {"CPUs": 8, "ThreadsPerCore": 2},
        {"CPUs": 96, "Sockets": 2, "CoresPerSocket": 48, "ThreadsPerCore": 2},
        {"Boards": 2, "SocketsPerBoard": 2, "CoresPerSocket": 4},
        {"CPUs": 2048},
    ]
    nodesets = [nodeset(f"n{n}", "v5p-8", 1, node_conf=conf) for n, conf in enumerate(layouts)]
    site = LiveSite(cluster, "PartitionName=DEFAULT MinNodes=2", *nodesets).start()
    for each in nodesets:
        site.await_nodes(site.submit("-p", each["nodeset_name"]))
    assert jobs_at_risk(site.target, SlurmClient(str(cluster.bin_dir))) == []


def test_a_trial_render_only_warns(site, tmp_path, capsys):
    site.edit(spare=None)
    assert main(["render", "--json", "--out", str(tmp_path)]) == 0
    warnings = json.loads(capsys.readouterr().out)["warnings"]
    assert site.named_in(each["message"] for each in warnings) == {"queued"}


def test_an_admins_squeue_defaults_hide_no_job(site, monkeypatch):
    monkeypatch.setenv("SQUEUE_USERS", "root")
    site.edit(spare=None)
    assert main(["render"]) == 1


def test_the_controller_asked_is_that_of_slurm_conf(site):
    config = site.edit(spare=None, bin_dir="/usr/bin").name
    options = ("--slurm-conf=/etc/slurm/slurm.conf", f"--config=/etc/slurm/{config}")
    elsewhere = {"SLURM_CONF": "/dev/null"}
    done = site.cluster.run("slurm-tpu", "render", *options, env=elsewhere, check=False)
    assert site.named_in(done.stderr.splitlines()) == {"queued"}


def test_the_jobs_named_are_those_that_a_forced_render_ends(cluster):
    site = BusySite(cluster)
    site.edit(pod=count(4), solo=count(1), spare=None, bin_dir="/usr/bin")
    cluster.run("slurm-tpu", "render", "--force")
    again = cluster.run("slurm-tpu", "render", "--json")
    named = site.named_in(each["message"] for each in json.loads(again.stdout)["warnings"])
    cluster.stop_slurmctld()
    cluster.start_slurmctld()

    def failed():
        return {name for name, job in site.jobs.items() if site.job(job, "State") == "NODE_FAIL"}

    assert wait_for(failed, "failed jobs") == named == {"booting", "naming", "queued"}


def test_render_works_while_slurmctld_is_stopped_and_says_what_it_removes(
    cluster, monkeypatch, capsys
):
    site = BusySite(cluster)
    cluster.stop_slurmctld()
    monkeypatch.setenv("SLURM_CONF", str(cluster.etc / "slurm.conf"))
    assert main(["render", "--config", str(site.edit(pod=count(2)))]) == 0
    assert "this removes lab-pod-[2-7], and Slurm did not say" in capsys.readouterr().err
    assert "NodeName=lab-pod-[0-1] " in (cluster.etc / "slurm-tpu.conf").read_text()


def test_a_backup_controller_that_is_down_hides_no_job(site):
    conf = site.cluster.etc / "slurm.conf"
    conf.write_text(conf.read_text().replace("SlurmUser", "SlurmctldHost=b(127.0.0.1)\nSlurmUser"))
    assert main(["render", "--config", str(site.edit(spare=None))]) == 1


def test_check_reports_the_job_before_and_after_a_forced_render(new_sandbox):
    with new_sandbox(rehearsal.DEFAULT) as sandbox:

        def errors():
            report = json.loads(sandbox.run("slurm-tpu", "check", "--json", check=False).stdout)
            found = (each for each in report["findings"] if each["subject"] == "jobs")
            return [each["message"] for each in found if each["level"] == "error"]

        sandbox.run("sbatch", "-p", "solo", "--hold", "-o/dev/null", "--wrap", "true")
        assert errors() == []
        config = sandbox.etc / "slurm-tpu.yaml"
        config.write_text(config.read_text().replace("nodeset_name: solo", "nodeset_name: single"))
        expected = ["removing the partition solo ends its jobs as NODE_FAIL: job 1"]
        assert errors() == expected
        sandbox.run("slurm-tpu", "render", "--force")
        assert errors() == expected
