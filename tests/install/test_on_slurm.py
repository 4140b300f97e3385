"""`install` and `uninstall` on a real slurmctld, with a stand-in for systemctl."""

import os
import pty
import subprocess
from contextlib import closing, contextmanager
from pathlib import Path

import pytest

from slurm_tpu import share
from slurm_tpu.sandbox import namespace
from tests.install.controller import Uninstalled, add_systemd
from tests.support import scenes

pytestmark = pytest.mark.long

CONFIG = scenes.config(scenes.nodeset("pod", "v5p-16"))
BOTH = ["slurmctld", "slurm-tpu-reconcile"]
RECONCILER_UNIT = "/etc/systemd/system/slurm-tpu-reconcile.service"
UNTIL_GO = "until [ -e go ]; do sleep 0.2; done"
# slurmctld runs with this script as it is, but not once it ends with a dofile.
NO_DOFILE = """\
dofile = nil
function slurm_job_submit() return slurm.SUCCESS end
function slurm_job_modify() return slurm.SUCCESS end
"""
HANGS_ON_OUR_FILES = """\
#!/bin/sh
if grep -q slurm-tpu /etc/slurm/slurm.conf && [ ! -e /run/go ]; then exec sleep 999; fi
exec /usr/sbin/slurmctld -D
"""


@pytest.fixture
def new_site(slurm_suite):
    @contextmanager
    def make(config=CONFIG, **options):
        with Uninstalled(config, slurm_suite, **options) as site:
            site.starts()
            yield site

    return make


@pytest.fixture
def cluster(new_site):
    with new_site() as site:
        yield site


def succeeds(site, *words):
    done = site.slurm_tpu(*words)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def refusal(site, *words):
    """Returns the error of a command that must fail, and change nothing."""
    before, _ = site.site_files(), site.starts()
    done = site.slurm_tpu(*words)
    assert done.returncode, done.stdout
    assert (site.site_files(), site.starts()) == (before, [])
    return done.stderr


def append(path, text):
    with path.open("a", newline="") as file:
        file.write(text)


def partitions(site):
    return sorted(set(site.run("sinfo", "-ah", "-o%R").stdout.split()))


def is_active(site, unit):
    return "ActiveState=active" in site.run("systemctl", "show", f"{unit}.service").stdout


@contextmanager
def at_a_terminal(site, *words):
    """Yields the command once it has asked its question, with a function that types an answer."""
    ours, theirs = pty.openpty()
    command = site.argv("slurm-tpu", *words)
    with subprocess.Popen(
        command, stdin=theirs, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
    ) as asking:
        try:
            said = b""
            while not said.endswith(b"[y/N] "):
                said += (more := os.read(asking.stderr.fileno(), 1000))
                assert more, said
            yield asking, lambda answer: os.write(ours, f"{answer}\n".encode())
        finally:
            os.close(ours)
            os.close(theirs)


def test_a_site_installs_runs_a_tpu_job_and_uninstalls_with_its_own_jobs_kept(cluster):
    site, slurm_conf = cluster, cluster.etc / "slurm.conf"
    slurm_conf.write_bytes(slurm_conf.read_bytes().rstrip().replace(b"\n", b"\r\n"))
    (site.etc / "job_submit.lua").rename(site.etc / "real.lua")
    (site.etc / "job_submit.lua").symlink_to("real.lua")
    site.run("chown", "slurm:", "/etc/slurm", "/etc/slurm/topology.conf")
    (site.etc / "topology.conf").chmod(0o444)
    before = site.site_files()
    own = [scenes.sbatch(site, UNTIL_GO, "--exclusive") for _ in range(2)]
    scenes.await_job(site, own[0], "RUNNING")

    assert "--yes" in refusal(site, "install")
    assert (
        "+Include slurm-tpu.conf"
        in site.run("slurm-tpu", "install", "--dry-run", user="ada").stdout
    )
    said = succeeds(site, "install", "--yes")
    assert site.starts() == BOTH
    assert succeeds(site, "print", "cloud-script") in said
    installed = site.site_files()
    succeeds(site, "install")
    assert (site.site_files(), site.starts()) == (installed, [])
    assert sorted(scenes.srun(site, "-ppod", "hostname").stdout.split()) == [
        "lab-pod-0",
        "lab-pod-1",
    ]

    assert "slurm-tpu destroy" in refusal(site, "uninstall", "--yes", "--force")
    succeeds(site, "destroy", "--yes")
    queued = scenes.sbatch(site, "true", "-ppod")
    assert f"job {queued}" in refusal(site, "uninstall", "--yes")
    site.run("scancel", queued)
    site.cloud.inject("denied", "ListNodes", times=None)
    assert "cloud" in refusal(site, "uninstall", "--yes")
    site.cloud.clear_faults()
    succeeds(site, "uninstall", "--yes")

    assert (site.site_files(), site.starts()) == (before, ["slurmctld"])
    assert partitions(site) == ["cpu"]
    assert not is_active(site, "slurm-tpu-reconcile")
    left = site.run("sh", "-c", "ls -d /etc/slurm-tpu /etc/systemd/system/slurm-tpu*", check=False)
    assert left.stdout == ""
    assert [scenes.job_field(site, job, "State") for job in own] == ["RUNNING", "PENDING"]
    site.run("touch", "go", user="ada")
    scenes.await_job(site, own[1])
    succeeds(site, "uninstall")
    succeeds(site, "install", "--yes")
    assert scenes.srun(site, "-ppod", "hostname").stdout


def test_the_files_are_put_back_if_slurmctld_does_not_return(new_site):
    with new_site(files={"job_submit.lua": NO_DOFILE}) as site:
        before, job = site.site_files(), scenes.sbatch(site, UNTIL_GO)
        scenes.await_job(site, job, "RUNNING")

        done = site.slurm_tpu("install", "--yes")

        assert done.returncode == 1
        assert (site.site_files(), site.starts()) == (before, ["slurmctld", "slurmctld"])
        assert site.run("test", "-e", RECONCILER_UNIT, check=False).returncode
        assert scenes.job_field(site, job, "State") == "RUNNING"
        copy = site.run("sh", "-c", "cat /etc/slurm-tpu-install/*/etc/slurm/job_submit.lua").stdout
        assert copy == NO_DOFILE


@pytest.mark.parametrize("signal", ["INT", "TERM", "KILL"])
def test_an_install_that_is_stopped_half_way_is_undone(new_site, signal):
    with new_site(files={"job_submit.lua": NO_DOFILE}) as site:
        site.write("start", HANGS_ON_OUR_FILES, 0o755)
        unit = "/etc/systemd/system/slurmctld.service"
        site.run("sed", "-i", "s|^ExecStart=.*|ExecStart=/etc/slurm/start|", unit)
        site.run("systemctl", "daemon-reload")
        before = site.site_files()
        command = site.argv("sh", "-c", "echo $$ >/run/install.pid; exec slurm-tpu install --yes")
        with subprocess.Popen(command, stdout=subprocess.DEVNULL) as installing:
            scenes.until(site.starts, "slurmctld to be restarted")
            assert "another install" in refusal(site, "install", "--yes")
            site.run("sh", "-c", f'kill -s {signal} "$(cat /run/install.pid)"')
        if signal == "KILL":
            site.run("touch", "/run/go")
            assert site.slurm_tpu("install", "--yes").returncode == 1
        else:
            assert installing.returncode == 130

        assert site.site_files() == before
        assert partitions(site) == ["cpu"]


def test_a_failed_upgrade_does_not_undo_a_killed_install_that_had_worked(cluster):
    site = cluster
    left_behind = Path(__file__).with_name("unfinished.json").read_text()
    site.write("made", "old")
    succeeds(site, "install", "--yes")
    site.run("tee", "/etc/slurm-tpu-install/unfinished.json", stdin=left_behind)
    site.start_slurmctld()
    append(site.etc / "job_submit.lua", "function slurm_job_submit( -- a typo\n")
    before = site.site_files()

    assert site.slurm_tpu("install", "--yes").returncode == 1

    assert site.site_files() == before


def test_a_set_up_by_hand_is_upgraded_and_undone(cluster):
    site, before = cluster, cluster.site_files()
    site.run("install", "-d", "-oslurm", "/var/spool/slurm-tpu", "/var/log/slurm-tpu")
    site.render()
    append(site.etc / "slurm.conf", "ResumeRate=10\n")
    old = share.UNIT.read_text().replace(
        "/opt/slurm-tpu/bin/slurm-tpu reconcile --watch", "/bin/sleep 999"
    )
    old = old.replace("[Service]\n", "[Service]\nEnvironment=MINE=1\n")
    site.run("tee", RECONCILER_UNIT, stdin=old)
    site.run("systemctl", "daemon-reload")
    site.run("systemctl", "restart", "slurmctld.service", "slurm-tpu-reconcile.service")
    scenes.until(site.answers, "slurmctld to answer")
    site.starts()

    succeeds(site, "install", "--yes")
    assert site.starts() == BOTH
    assert "Environment=MINE=1\n" in site.run("cat", RECONCILER_UNIT).stdout
    newer = 'cp "$1" /run/upgraded.py; mount --bind /run/upgraded.py "$1"'
    site.run("sh", "-ec", newer, "sh", share.__file__)
    succeeds(site, "install", "--yes")
    assert site.starts() == ["slurm-tpu-reconcile"]
    succeeds(site, "uninstall", "--yes")

    content, *rest = before["slurm.conf"]
    assert site.site_files() == before | {"slurm.conf": (content + b"ResumeRate=10\n", *rest)}


def test_what_happens_while_the_question_waits_is_seen(cluster):
    site = cluster
    with at_a_terminal(site, "install") as (asking, answer):
        append(site.etc / "slurm.conf", "# meanwhile\n")
        edited = site.site_files()
        answer("y")
        assert asking.wait() == 1
    assert (site.site_files(), site.starts()) == (edited, [])

    with at_a_terminal(site, "install") as (asking, answer):
        answer("y")
        assert asking.wait() == 0
    installed = site.site_files()

    with at_a_terminal(site, "uninstall") as (asking, answer):
        job = scenes.sbatch(site, UNTIL_GO, "-ppod")
        scenes.await_job(site, job, "RUNNING")
        answer("y")
        assert asking.wait() == 1
    assert site.site_files() == installed
    site.run("touch", "go", user="ada")
    assert scenes.srun(site, "-ppod", "hostname").stdout


def test_no_tpu_is_created_after_uninstall_has_looked(cluster):
    """With no systemd, `uninstall` stops after its look, while slurmctld still has our nodes."""
    site = cluster
    succeeds(site, "install", "--yes")
    site.run("mv", "/run/systemd/system", "/run/systemd/away")
    assert site.slurm_tpu("uninstall", "--yes").returncode == 1

    site.run("scontrol", "update", "nodename=lab-pod-[0-1]", "state=power_up")
    log = site.log / "slurm-tpu/slurm-tpu.log"
    scenes.until(lambda: "called for lab-pod" in log.read_text(), "slurmctld to call resume")
    for _ in range(2):
        site.run("slurm-tpu", "reconcile", user="slurm")

    assert scenes.history(site, "lab-pod-0") == []


def test_a_job_that_is_kept_off_the_tpu_nodes_is_not_lost(new_site):
    config = scenes.config(scenes.nodeset("pod", "v5p-16", slices=2))
    with new_site(config, slurm_conf="PartitionName=all Nodes=ALL DefMemPerCPU=100\n") as site:
        succeeds(site, "install", "--yes")
        jobs = [scenes.sbatch(site, UNTIL_GO, "-pall", "--exclusive") for _ in range(2)]
        scenes.await_job(site, jobs[0], "RUNNING")
        path = site.etc / "slurm-tpu.yaml"
        path.write_text(path.read_text().replace("dynamic_max: 4", "dynamic_max: 2"))

        succeeds(site, "install", "--yes")
        succeeds(site, "uninstall", "--yes")

        assert [scenes.job_field(site, job, "State") for job in jobs] == ["RUNNING", "PENDING"]
        site.run("touch", "go", user="ada")
        scenes.await_job(site, jobs[1])


def test_a_stopped_slurmctld_is_started_unless_that_could_cost_jobs(cluster):
    site, path = cluster, cluster.etc / "slurm-tpu.yaml"
    site.stop_slurmctld()
    succeeds(site, "install", "--yes")
    assert partitions(site) == ["cpu", "pod"]

    site.stop_slurmctld()
    path.write_text(path.read_text().replace("nodeset_name: pod", "nodeset_name: other"))
    assert "--force" in refusal(site, "install", "--yes")


@pytest.mark.parametrize("command", ["install", "uninstall"])
def test_a_slurmctld_that_would_not_return_from_a_restart_is_left_running(cluster, command):
    site, slurm_conf = cluster, cluster.etc / "slurm.conf"
    succeeds(site, "install", "--yes")
    sound = slurm_conf.read_text()
    slurm_conf.write_text(f"MaxJobCuont=5\n{sound}")

    assert "MaxJobCuont" in refusal(site, command, "--yes")

    slurm_conf.write_text(sound)
    assert site.answers()


def test_a_slurmctld_is_not_restarted_while_munge_is_down(cluster):
    cluster.run("sh", "-c", 'kill "$(cat /run/munge/pid)"')
    scenes.until(lambda: not cluster.answers(), "munged to exit")
    assert "does not answer" in refusal(cluster, "install", "--yes")


def test_a_slurmctld_that_systemd_does_not_run_is_left_to_the_admin(cluster):
    site, before = cluster, cluster.site_files()
    site.run("rm", "-r", "/run/systemd/system")

    succeeds(site, "install", "--yes")
    assert (site.starts(), partitions(site)) == ([], ["cpu"])
    site.start_slurmctld()
    succeeds(site, "install")

    assert site.slurm_tpu("uninstall", "--yes").returncode == 1
    assert scenes.srun(site, "hostname").stdout == "cpu0\n"
    site.start_slurmctld()
    succeeds(site, "uninstall", "--yes")
    assert site.site_files() == before


def test_what_slurm_user_could_not_use_is_refused(cluster):
    site, config = cluster, cluster.etc / "slurm-tpu.yaml"
    config.chmod(0o600)
    assert "slurm-tpu.yaml" in refusal(site, "install", "--yes")
    config.chmod(0o644)
    (site.spool / "slurm-tpu").mkdir()
    assert "chown slurm: /var/spool/slurm-tpu" in refusal(site, "install", "--yes")
    (site.spool / "slurm-tpu").rmdir()
    programs = os.path.dirname(site.run("sh", "-c", "command -v slurm-tpu").stdout)
    site.run(
        "sh",
        "-ec",
        'cp -a "$1" /run/bin; chmod 700 /run/bin; mount --bind /run/bin "$1"',
        "sh",
        programs,
    )
    assert f"{programs}/slurm-tpu" in refusal(site, "install", "--yes")


def test_a_backup_in_standby_that_shares_the_files_is_restarted_on_them(new_site):
    with (
        new_site(slurm_conf="SlurmctldHost=backup(10.0.0.4)\n") as site,
        closing(namespace.Namespace(site.controller, "backup")) as backup,
    ):
        namespace.plug_in(site.controller, backup, "10.0.0.4")
        backup.run("install", "--owner=slurm", "/dev/null", "/run/backup.pid")
        backup.bind("/run/backup.pid", "/var/spool/slurmctld/pid")
        add_systemd(backup)
        backup.run("systemctl", "restart", "slurmctld.service")
        scenes.until(lambda: "DOWN" not in site.run("scontrol", "ping").stdout, "the backup")
        before = site.site_files()

        def starts_on_backup(*words):
            backup.run("rm", "-f", "/run/systemd/starts")
            backup.run("slurm-tpu", *words)
            said = backup.run("cat", "/run/systemd/starts", check=False).stdout
            return said.replace(".service", "").split()

        assert "controller backup" in succeeds(site, "install", "--yes")
        assert starts_on_backup("install", "--yes") == BOTH
        assert starts_on_backup("install") == []
        assert scenes.srun(site, "-ppod", "hostname").stdout
        succeeds(site, "destroy", "--yes")
        succeeds(site, "uninstall", "--yes")
        assert starts_on_backup("uninstall", "--yes") == ["slurmctld"]
        assert site.site_files() == before
        assert backup.run("test", "-e", RECONCILER_UNIT, check=False).returncode


def test_the_sites_own_uses_of_our_nodes_and_prolog_must_go_first(cluster):
    site = cluster
    succeeds(site, "install", "--yes")
    site.run(
        "scontrol",
        "create",
        "reservation=mine",
        "nodes=cpu0,lab-pod-0",
        "users=ada",
        "starttime=tomorrow",
        "duration=9",
    )
    site.write("prolog", "#!/bin/sh\nexec /etc/slurm/slurm-tpu-prolog.sh\n", 0o755)
    append(
        site.etc / "slurm.conf",
        "PartitionName=b Nodes=lab-pod-[0-1]\nPrologSlurmctld=/etc/slurm/prolog\n",
    )

    said = refusal(site, "uninstall", "--yes", "--force")

    assert all(part in said for part in ("reservation mine", "lab-pod-[0-1]", "PrologSlurmctld"))


def test_force_uninstalls_with_neither_the_cloud_nor_slurmctld(cluster):
    site, before = cluster, cluster.site_files()
    site.cloud.inject("denied", "ListNodes", times=None)
    assert site.slurm_tpu("install", "--yes").returncode == 1
    site.run("systemctl", "disable", "--now", "slurmctld.service")
    assert "--force" in refusal(site, "uninstall", "--yes")

    succeeds(site, "uninstall", "--yes", "--force")

    assert (site.site_files(), site.starts()) == (before, [])


@pytest.mark.suites("sid")
def test_a_sites_own_topology_yaml_takes_our_entries_and_gives_them_back(new_site):
    own = "---\n  - topology: own\n    cluster_default: true\n    flat: true\n# the end"
    with new_site(files={"topology.yaml": own}) as site:
        before = site.site_files()

        succeeds(site, "install", "--yes")
        assert len(scenes.srun(site, "-ppod", "hostname").stdout.split()) == 2
        succeeds(site, "destroy", "--yes")
        succeeds(site, "uninstall", "--yes")

        assert site.site_files() == before
