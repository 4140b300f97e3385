"""The recipe in docs/spend.md, as written there, on a real slurmdbd and MariaDB."""

import re
import time

import pytest

from slurm_tpu.sandbox.namespace import wait_for
from tests.slurm.configured_site import ConfiguredSite
from tests.slurm.sites import SMALL, nodeset
from tests.support.real_slurm import CHECKOUT

PAGE = (CHECKOUT / "docs/spend.md").read_text()
_, SETTINGS, CAP, SHOW, RAISE, RESET, REPORT = re.findall(r"```\w*\n(.*?)```", PAGE, re.DOTALL)
SITE = f"""{SETTINGS}
SelectType=select/cons_tres
SchedulerParameters=batch_sched_delay=0,sched_min_interval=0,sched_interval=1,bf_interval=1
SlurmdParameters=config_overrides
PriorityFlags=MAX_TRES
GresTypes=bandwidth
AccountingStorageTRES=gres/bandwidth
"""
SERVICE = {"name": "model", "image": "example.test/model:1", "tpu": True}
NODESETS = (
    nodeset("one", "v6e-8", 2, node_conf=SMALL, capacity=["on_demand"]),
    nodeset("served", "v6e-8", 1, node_conf=SMALL, capacity=["on_demand"], services=[SERVICE]),
)
CENTS_AN_HOUR = 8 * 270
# sreport leaves out the present hour until half of it has passed.
BACKDATE = """mariadb --no-defaults --socket=/run/mariadb/socket slurm_acct_db -e '
    update lab_job_table set time_submit = time_submit - 7200, time_eligible = time_eligible - 7200,
    time_start = time_start - 7200, time_end = time_end - 7200 where time_end;
    update lab_event_table set time_start = time_start - 7200;
    delete from lab_assoc_usage_hour_table; delete from lab_assoc_usage_day_table'"""


@pytest.fixture(scope="module")
def site(new_cluster):
    with new_cluster() as cluster:
        site = ConfiguredSite(cluster, SITE, *NODESETS, billing=True)
        cluster.start_slurmdbd()
        shell(site.start(), CAP)
        wait_for(lambda: site.trial("sbatch", "-p", "one", "-t1").startswith("lab-"), "the account")
        yield site


def shell(site, script):
    return site.cluster.run("sh", "-ec", script).stdout


def used_minutes(site):
    return int(re.fullmatch(r"billing=\d+\((\d+)\)\n", shell(site, SHOW))[1])


def accounted(site, job, field):
    return shell(site, f"sacct -nPX -j {job} -o {field}").strip()


def allocated(site, job):
    shown = wait_for(lambda: accounted(site, job, "AllocTRES"), f"the record of job {job}")
    return dict(item.split("=") for item in shown.split(","))


def test_a_job_within_the_cap_is_billed_its_price(site):
    job = site.submit("-p", "one", "-w", "lab-one-0", "-t", "23:00:00", script="sleep 4")
    site.await_state("lab-one-0", "powering_up")
    time.sleep(2)  # Slurm ignores a host that booted in the second of the request
    site.boot("lab-one-0")
    wait_for(lambda: accounted(site, job, "State") == "COMPLETED", "the job's end")

    tres, seconds = allocated(site, job), int(accounted(site, job, "ElapsedRaw"))
    assert (tres["billing"], tres["gres/tpu"]) == (str(CENTS_AN_HOUR), "8")
    billed = pytest.approx(CENTS_AN_HOUR * seconds, rel=0.01)
    assert int(shell(site, "sshare -nP -A vision -o RawUsage").split()[0]) == billed
    assert used_minutes(site) * 60 == billed

    shell(site, BACKDATE)
    shell(site, "sacctmgr -i rollup now-4hours now")
    report = shell(
        site, REPORT.replace("sreport", "sreport -nP").replace("date ", "date -d-3hours ")
    )
    (cents,) = re.findall(r"\|vision\|ada\|.*\|billing\|(\d+)", report)
    assert int(cents) == pytest.approx(CENTS_AN_HOUR * seconds / 3600, abs=1)

    shell(site, RESET)
    wait_for(lambda: used_minutes(site) == 0, "the reset")


def test_jobs_beyond_the_cap_wake_no_tpu_until_it_is_raised(site):
    jobs = [site.submit("-p", name, "-t", "24:00:00") for name in ("served", "one")]
    for job in jobs:
        wait_for(lambda job=job: site.job(job, "Reason") == "QOSGrpBillingMinutes", "the cap")
        assert site.job(job, "NodeList") == ""
    assert "Invalid qos" in site.trial("sbatch", "-p", "one", "-t1", "--qos=normal")

    site.user("scancel", jobs.pop())
    shell(site, RAISE)

    site.await_nodes(jobs[0])
    assert allocated(site, jobs[0])["billing"] == str(CENTS_AN_HOUR)
    site.user("scancel", jobs[0])


def test_check_fails_until_a_new_price_is_in_force(site):
    assert site.errors() == []
    site.edit(*NODESETS, billing=True, prices={"v6e": {"on_demand": 1.225}})
    assert site.errors()
    site.render()
    assert "GRES/tpu=122.5" in site.errors()[0]
    site.restart()
    assert site.errors() == []
