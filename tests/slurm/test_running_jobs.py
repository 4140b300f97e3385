"""Jobs on real slurmd processes, held by the real waiting prolog."""

import time

import pytest

from slurm_tpu.sandbox.namespace import wait_for
from slurm_tpu.slurm.client import SlurmClient
from tests.slurm.sites import SMALL, LiveSite, nodeset

SITE = """
SelectType=select/cons_tres
MessageTimeout=60
KillWait=600
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0
PrologSlurmctld=/etc/slurm/site-prolog
NodeName=cpu1 NodeAddr={address}
PartitionName=cpu Nodes=cpu1 Default=YES
"""
# Where Slurm would run two prologs side by side, render asks the site for that last line.
SITE_PROLOG = """#!/bin/sh
[ "$SLURM_JOB_NAME" != unwelcome ] || exit 1
echo "$SLURM_JOB_ID" >> /var/spool/slurmctld/site-prolog.log
{last_line}
"""


@pytest.fixture(scope="module")
def site(new_cluster):
    with new_cluster() as cluster:
        last_line = "exec /etc/slurm/slurm-tpu-prolog.sh" if cluster.version >= (24, 5) else ""
        site = LiveSite(
            cluster,
            SITE.format(address=cluster.address("cpu1")),
            nodeset("pod", "v5p-16", hosts=6, node_conf={**SMALL, "CPUs": 2}),
            nodeset("doomed", "v5p-16", hosts=6),
            files={"site-prolog": SITE_PROLOG.format(last_line=last_line)},
        ).start()
        cluster.start_slurmd("cpu1")
        yield site


def tickets(site, job):
    return list(site.state_dir.glob(f"waiting/job.{job}.*"))


def await_a_whole_round(site):
    """The prolog stamps the time as each round begins, so the second new stamp follows a round."""
    heartbeat = site.state_dir / "waiting/heartbeat"
    for _ in range(2):
        last = heartbeat.stat().st_mtime_ns
        wait_for(lambda last=last: heartbeat.stat().st_mtime_ns != last, "a round of the prolog")


def output(site, job):
    wait_for(lambda: site.job(job, "State") in ("COMPLETED", "FAILED"), f"the end of job {job}")
    return sorted((site.cluster.home / f"ada/slurm-{job}.out").read_text().split())


@pytest.fixture(scope="module")
def first_job(site):
    """Wakes the second slice of `pod`."""
    job = site.submit("-p", "pod", "-w", "lab-pod-[2-3]", script="srun hostname")
    site.await_state("lab-pod-[2-3]", "powering_up")
    time.sleep(2)  # Slurm ignores a host that booted in the second of the request
    site.boot("lab-pod-2")
    wait_for(lambda: "powering_up" not in site.states("lab-pod-2")[0], "the first host")
    await_a_whole_round(site)
    assert tickets(site, job)
    site.boot("lab-pod-3")
    assert output(site, job) == ["lab-pod-2", "lab-pod-3"]
    return job


@pytest.fixture
def warm_slice(site, first_job):
    def free():
        states = site.states("lab-pod-[2-3]")
        return all("idle" in state and "completing" not in state for state in states)

    wait_for(free, "the last job to leave")


def test_the_prolog_starts_a_batch_job_when_its_last_host_is_up(site, first_job):
    log = (site.cluster.log / "slurmctld.log").read_text()
    by_prolog = f"prolog_running_decr: Configuration for JobId={first_job} is complete"
    assert by_prolog in log
    assert first_job in (site.cluster.spool / "slurmctld/site-prolog.log").read_text().split()


def test_srun_gets_the_warm_slice_and_one_task_a_host(site, warm_slice):
    done = site.user("srun", "-p", "pod", "hostname")
    assert sorted(done.stdout.split()) == ["lab-pod-2", "lab-pod-3"]


def test_a_batch_job_counts_tasks_on_every_host_and_has_all_their_memory(site, warm_slice):
    script = "srun hostname; echo $SLURM_MEM_PER_NODE"
    job = site.submit("-p", "pod", "--ntasks-per-node=2", script=script)
    assert output(site, job) == ["100", "lab-pod-2", "lab-pod-2", "lab-pod-3", "lab-pod-3"]


def test_a_reconfigure_as_a_job_is_leaving_costs_no_slice(site, warm_slice):
    script = "trap '' TERM; echo up; until [ -e leave ]; do sleep 0.1; done"
    job = site.submit("-p", "pod", script=script)
    log = site.cluster.home / f"ada/slurm-{job}.out"
    wait_for(lambda: log.exists() and log.read_text(), "the job to start")
    site.user("scancel", job)
    wait_for(lambda: site.job(job, "NodeList") == "lab-pod-2", "all but the script's host to end")
    assert site.job(job, "State") == "COMPLETING"
    site.cluster.run("scontrol", "reconfigure")
    site.user("touch", "leave")
    wait_for(lambda: site.job(job, "State") == "CANCELLED", "the job to leave")
    for _ in range(2):
        job = site.submit("-p", "pod", "-w", "lab-pod-[2-3]", script="hostname")
        assert output(site, job) == ["lab-pod-2"]


def test_the_sites_node_and_prolog_work_as_before(site):
    assert site.user("srun", "hostname").stdout == "cpu1\n"
    refused = site.user("srun", "-J", "unwelcome", "hostname")
    assert (refused.stdout, bool(refused.returncode)) == ("", True)


def test_the_prolog_ends_with_the_jobs_hold_on_its_nodes(site):
    jobs = cancelled, requeued, failed = [site.submit("-p", "doomed") for _ in range(3)]
    wait_for(lambda: all(tickets(site, job) for job in jobs), "three waiting prologs")
    process_ids = [ticket.suffix[1:] for job in jobs for ticket in tickets(site, job)]

    site.update(site.job(failed, "NodeList"), "state=down", "reason=test")
    site.cluster.run("scontrol", "requeuehold", requeued)
    site.user("scancel", cancelled)

    def ended(process_id):
        return site.cluster.run("test", "-e", f"/proc/{process_id}", check=False).returncode

    wait_for(lambda: all(map(ended, process_ids)), "the end of the prologs")
    assert "prolog exit status" not in "".join(
        line
        for line in (site.cluster.log / "slurmctld.log").read_text().splitlines()
        if any(f"JobId={job} " in line for job in jobs)
    )


def test_the_prolog_waits_where_slurm_conf_is_not_in_etc_slurm(cluster):
    site = LiveSite(
        cluster, "SchedulerParameters=batch_sched_delay=0\nMessageTimeout=60", nodeset()
    )
    cluster.run("mount", "-t", "tmpfs", "tmpfs", "/etc/slurm")
    cluster.controller.env["SLURM_CONF"] = str(cluster.etc / "slurm.conf")
    job = site.start().submit("-p", "pod")
    wait_for(lambda: tickets(site, job), "the job's ticket")


def test_a_job_whose_output_cannot_be_opened_is_told_from_one_that_fails(site):
    jobs = site.submit("-o", "/dev/null/out"), site.submit(script="exit 1")
    wait_for(lambda: all(site.job(job, "State") == "FAILED" for job in jobs), "both to fail")
    client = SlurmClient(str(site.cluster.bin_dir))
    client.site()
    assert [job.unopened for job in client.jobs(list(map(int, jobs)))] == [("/dev/null/out",), ()]
