"""The production path, on hosts with systemd, AppArmor, cgroup v2 and Docker's containerd store.

The worker image is our Dockerfile's. At most two hosts are up at once, as QEMU emulates them.
"""

import re
import shutil
import tarfile
from contextlib import contextmanager

import pytest

from slurm_tpu.sandbox.cluster import UIDS, USER
from slurm_tpu.sandbox.images import REGISTRY
from slurm_tpu.sandbox.namespace import wait_for
from tests.support import scenes
from tests.support.real_slurm import CHECKOUT
from tests.support.scenes import job_field, job_output, sbatch, tpus
from tests.virtual_machines import site
from tests.virtual_machines.sandbox import VirtualMachineSandbox

pytestmark = [pytest.mark.long, pytest.mark.qemu]

PATIENCE = 900  # seconds
SOLO, PAIR = "lab-solo-0", ("lab-pair-0", "lab-pair-1")
OWN_IMAGE, LARGE_IMAGE = f"{REGISTRY}/team/own", f"{REGISTRY}/team/large"
# Takes as long to save as a small model would, by which time its host is well into the shutdown.
TRAIN = """trap 'sleep 10; echo weights >saved-$SLURM_PROCID; exit 75' USR1
echo training; sleep 999 & wait"""
LOCK = """\
if [ $SLURM_PROCID = 0 ]; then
    flock $1/lock sh -c "touch $1/held; until ls $1 | grep -q tried; do sleep 1; done"
else
    until ls $1 | grep -q held; do sleep 1; done
    flock --nonblock $1/lock echo not excluded
    touch $1/tried
    flock --wait 120 $1/lock echo taken in turn
fi"""


@pytest.fixture(scope="module")
def sandbox(slurm_suite):
    with VirtualMachineSandbox(site.CONFIG, slurm_suite, files=site.FILES) as sandbox:
        sandbox.registry.add_image("team/own", slurm=False, env={"FROM_THE_IMAGE": "own"})
        yield sandbox


def until(probe, what):
    return wait_for(probe, what, PATIENCE)


def srun(sandbox, name, script, *options, user=USER, check=True):
    command = ("srun", f"-p{name}", *options, "sh", "-c", script)
    return sandbox.run(*command, user=user, check=check, timeout=PATIENCE)


def console(sandbox, node):
    log = sandbox.log / f"hosts/{node}.log"
    return log.read_text(errors="replace") if log.exists() else ""


def set_state(sandbox, name, state):
    nodes = sandbox.run("sinfo", "-h", f"-p{name}", "-o%N").stdout.strip()
    sandbox.run("scontrol", "update", f"nodename={nodes}", f"state={state}")


def power_down(sandbox, name):
    set_state(sandbox, name, "power_down_force")
    until(lambda: set(tpus(sandbox, name).values()) <= {"STOPPED"}, f"{name} to be released")


@contextmanager
def awake(sandbox, name):
    set_state(sandbox, name, "power_up")
    yield name
    sandbox.run("scancel", f"--partition={name}")
    power_down(sandbox, name)


class EitherContainer:
    """What holds for a job whether or not its container is privileged."""

    def test_a_job_has_the_chips_and_their_limits_and_no_privilege(self, sandbox, name):
        script = """id -un; echo >/dev/vfio/3 && ulimit -l; [ -r /dev/vda ] || echo no disk
            grep -E 'CapEff|NoNewPrivs' /proc/self/status | cut -f2
            [ "$(cat /var/log/last-job)" = $SLURM_JOB_ID ] && echo the prolog ran"""
        said = srun(sandbox, name, script).stdout.splitlines()
        assert said == [USER, "unlimited", "no disk", "0" * 16, "1", "the prolog ran"]

    def test_tasks_are_held_to_their_cpus_and_memory(self, sandbox, name):
        sandbox.shell(f"lab-{name}-0", "systemctl daemon-reload")  # which rewrites cgroups
        allowed = "grep Cpus_allowed_list /proc/self/status | cut -f2"
        assert sorted(srun(sandbox, name, allowed, "-n2", "-c1").stdout.split()) == ["0", "1"]
        take = "python3 -c 'b\"x\" * (300 << 20)'"
        srun(sandbox, name, take)
        assert "Out Of Memory" in srun(sandbox, name, take, "--mem=100", check=False).stderr

    def test_the_next_user_finds_no_file_or_process(self, sandbox, name):
        places = "/tmp /var/tmp /dev/shm /dev/mqueue /run/lock"
        leave = f"for place in {places}; do touch $place/left; done; ipcmk -M 1024"
        srun(sandbox, name, f"{leave}; env -i setsid sleep 999 </dev/null >/dev/null 2>&1 &")
        look = f"""find {places} -name left; find /proc -maxdepth 1 -uid {UIDS[USER]}
            tail -n+2 /proc/sysvipc/shm"""
        assert srun(sandbox, name, look, user=site.OTHER_USER).stdout == ""

    def test_a_job_runs_in_its_own_image_where_slurm_can(self, sandbox, name):
        script = "echo >/dev/vfio/0 && echo $FROM_THE_IMAGE $(id -un) $(command -v python3)"
        done = srun(sandbox, name, script, f"--container={OWN_IMAGE}", check=False)
        assert done.stdout == (f"own {USER}\n" if sandbox.version >= (24, 11) else ""), done.stderr


class TestTheDefaultContainer(EitherContainer):
    @pytest.fixture(scope="class")
    def name(self, sandbox):
        with awake(sandbox, "solo") as name:
            srun(sandbox, name, "true")
            yield name

    def test_the_host_is_as_in_production_and_is_prepared(self, sandbox, name):
        script = """docker inspect --format '{{.HostConfig.Privileged}}' slurmd
            docker info --format '{{.CgroupDriver}} {{.CgroupVersion}} {{.Driver}}'
            cat /sys/module/apparmor/parameters/enabled /sys/kernel/mm/transparent_hugepage/enabled
            systemctl is-active apt-daily.timer apt-daily-upgrade.timer || :"""
        assert sandbox.shell(SOLO, script).splitlines() == [
            *("true", "systemd 2 overlayfs", "Y", "[always] madvise never", "inactive", "inactive")
        ]

    def test_an_image_that_is_small_only_when_compressed_fills_no_disk(self, sandbox, name):
        zeros, layer = sandbox.folder / "zeros", sandbox.folder / "layer.tar"
        zeros.write_bytes(bytes(300 << 20))
        with tarfile.open(layer, "w") as tar:
            tar.add(zeros, "zeros")
        sandbox.push(f"tarball:{layer}", LARGE_IMAGE)
        fill = "fallocate -l $(($(df -m --output=avail / | tail -1) - 400))M /filler"
        sandbox.shell(SOLO, fill)
        done = srun(sandbox, name, "true", f"--container={LARGE_IMAGE}", check=False)
        sandbox.shell(SOLO, "rm /filler")
        if sandbox.version >= (24, 11):
            assert re.search(r"\b30\d MiB", done.stdout), done.stdout
        assert done.returncode

    @pytest.mark.parametrize("how", ["reboot", "reset"])
    def test_a_host_that_restarts_gets_the_key_and_its_job_again(self, sandbox, name, how):
        script = (
            "echo run ${SLURM_RESTART_COUNT:=0}; sync; [ $SLURM_RESTART_COUNT = 1 ] || sleep 999"
        )
        job, boot = sbatch(sandbox, script, "-psolo"), "cat /proc/sys/kernel/random/boot_id"
        until(lambda: job_output(sandbox, job), "the job to start")
        before = sandbox.shell(SOLO, boot)
        if how == "reboot":
            sandbox.shell(SOLO, "systemd-run --on-active=1 systemctl reboot")
        else:
            sandbox.press("system_reset", SOLO)
        until(lambda: job_field(sandbox, job, "State") == "COMPLETED", "the job to run again")
        assert re.findall("run .", job_output(sandbox, job)) == ["run 0", "run 1"]
        assert sandbox.shell(SOLO, boot) != before
        assert "DELETING" not in scenes.history(sandbox, SOLO)
        assert sandbox.munge_key.read_bytes() not in sandbox.boot_disk(SOLO).read_bytes()

    def test_a_data_disk_is_formatted_once_and_outlasts_a_stop(self, sandbox, name):
        srun(sandbox, name, "echo kept >/scratch/file; sync")
        power_down(sandbox, name)
        until(lambda: scenes.asleep(sandbox, SOLO), "its node to sleep")
        said = srun(sandbox, name, "cat /scratch/file; findmnt -no FSTYPE /scratch").stdout
        assert (said, scenes.history(sandbox, SOLO).count("CREATING")) == ("kept\next4\n", 1)


class TestAnUnprivilegedContainer(EitherContainer):
    @pytest.fixture(scope="class")
    def name(self, sandbox):
        with awake(sandbox, "unprivileged") as name:
            srun(sandbox, name, "true")
            yield name


class TestTwoHostsOnComputeEngine:
    @pytest.fixture(scope="class")
    def name(self, sandbox):
        """The mirror is down until each host has failed to install Docker once."""
        with awake(sandbox, "pair") as name:
            until(lambda: all("apt failed" in console(sandbox, node) for node in PAIR), "apt")
            sandbox.serve_packages()
            yield name

    def test_they_install_docker_and_run_a_job(self, sandbox, name):
        assert sorted(srun(sandbox, name, "hostname").stdout.split()) == list(PAIR)
        assert scenes.history(sandbox, PAIR[0]).count("CREATING") == 1

    @pytest.mark.parametrize(("share", "version"), [("/home", "4.1"), ("/nfs3", "3")])
    def test_a_lock_on_a_share_holds_across_them(self, sandbox, name, share, version):
        folder = f"{share}/{USER}/locks-{version}"
        sandbox.run("mkdir", f"locks-{version}", user=USER)
        assert srun(sandbox, name, f"set -- {folder}\n{LOCK}").stdout == "taken in turn\n"
        assert f"vers={version}," in srun(sandbox, name, f"findmnt -no OPTIONS {share}").stdout

    def test_a_job_saves_its_work_while_they_shut_down(self, sandbox, name):
        home = sandbox.home / USER
        (home / "train").write_text(TRAIN)
        example = shutil.copy(CHECKOUT / "etc/examples/checkpoint.sbatch", home)
        submit = ("sbatch", "--parsable", "-ppair", example, "sh", "train")
        job = sandbox.run(*submit, user=USER).stdout.strip()
        until(lambda: job_output(sandbox, job).count("training") == 2, "the job to train")

        sandbox.cloud.preempt(PAIR[0], notice=30)
        for node in PAIR:
            sandbox.press("system_powerdown", node)

        until(lambda: job_field(sandbox, job, "RestartCnt") == "1", "the job to be requeued")
        assert [path.read_text() for path in home.glob("saved-?")] == ["weights\n"] * 2


def test_a_missing_export_fails_the_boot_with_the_servers_answer(sandbox):
    said = srun(sandbox, "misspelt", "true", check=False).stderr
    assert ("/dta" in said, "mirrors" in said) == (True, False), said
    assert "apt failed" not in console(sandbox, "lab-misspelt-0")


def test_a_host_that_finds_no_controller_powers_itself_off(sandbox):
    """Its time is up while it installs Docker, when apt inhibits a shutdown."""
    with scenes.stuck_creates(sandbox):
        set_state(sandbox, "late", "power_up")
        until(lambda: tpus(sandbox, "late"), "its create")
        sandbox.stop_slurmctld()
    until(lambda: tpus(sandbox, "late") == {"lab-late-0": "TERMINATED"}, "it to power off")
    assert "Power down" in console(sandbox, "lab-late-0")
    sandbox.start_slurmctld()
    until(lambda: not tpus(sandbox, "late"), "it to be deleted")
