"""The waiting prolog, with stand-ins for Slurm's commands that answer from files."""

import os
import re
import signal
import subprocess

import pytest

from slurm_tpu.sandbox.namespace import wait_for, write_file
from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.install import render
from tests.slurm.sites import make_target, nodeset

# Each prolog has a session of its own, which is the sixth field of a process's stat.
ANSWER = (
    '#!/bin/sh\n/usr/bin/cut -d" " -f6 /proc/$$/stat >> "$0.calls"\n'
    'echo "$*" >> "$0.arguments"\nexec /bin/cat "$0.answer"\n'
)
HOSTNAMES = '#!/bin/sh\necho "$3" | /usr/bin/tr , "\\n"\n'


class Prologs:
    """Job N has the one node lab-one-N."""

    def __init__(self, folder):
        self.folder, self.processes = folder, []
        for name, text in {"squeue": ANSWER, "sinfo": ANSWER, "scontrol": HOSTNAMES}.items():
            write_file(folder / name, text, 0o755)

    def install(self, site="", state_dir=None):
        target = make_target(
            self.folder,
            f"MessageTimeout=60\n{site}",  # or a busy machine would make the script give up
            nodeset("one", "v6e-8", hosts=64),
            version=(22, 5),
            slurm={"controller": "ctl:6817", "bin_dir": str(self.folder)},
            state_dir=state_dir or str(self.folder / "state"),
        )
        install.write_files(self.folder, render(target))

    def answer(self, configuring, booting):
        nodes = ",".join(f"lab-one-{job}" for job in booting)
        answers = {
            "squeue": "".join(f"{job} lab-one-{job}\n" for job in configuring),
            "sinfo": f"{nodes}|allocated+cloud+powering_up\nlab-one-63|allocated+cloud\n",
        }
        for name, text in answers.items():
            write_file(self.folder / "next", text).replace(self.folder / f"{name}.answer")

    def start(self, job, nodes=None, context="prolog_slurmctld"):
        """As Slurm 22.05 does: no PATH, and the first three descriptors closed."""
        process = subprocess.Popen(
            ["/bin/sh", "-c", 'exec "$0" <&- >&- 2>&-', self.folder / "slurm-tpu-prolog.sh"],
            env={
                "SLURM_JOB_ID": str(job),
                "SLURM_JOB_NODELIST": nodes or f"lab-one-{job}",
                "SLURM_SCRIPT_CONTEXT": context,
            },
            start_new_session=True,
        )
        self.processes.append(process)
        return process

    def waiting(self):
        return {int(path.name.split(".")[1]) for path in self.folder.glob("state/waiting/job.*")}

    def questions(self):
        return sum(len(calls.read_text().split()) for calls in self.folder.glob("*.calls"))

    def askers(self):
        return set((self.folder / "squeue.calls").read_text().split())

    def await_questions(self, count):
        goal = self.questions() + count
        wait_for(lambda: self.questions() >= goal, "questions to Slurm")


@pytest.fixture
def prologs(tmp_path):
    made = Prologs(tmp_path)
    made.install()
    yield made
    for process in made.processes:
        if process.poll() is None:
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


@pytest.mark.parametrize("nodes", ["cpu1", "lab-one-login1", "xlab-one-1"])
def test_another_job_asks_slurm_nothing(prologs, nodes):
    assert prologs.start(1, nodes).wait(60) == 0
    assert prologs.questions() == 0


def test_one_job_asks_for_all_and_each_leaves_in_its_own_time(prologs):
    jobs = range(24)
    prologs.answer(configuring=jobs, booting=jobs)
    processes = [prologs.start(job) for job in jobs]
    wait_for(lambda: prologs.waiting() == set(jobs), "every ticket")
    for process in processes[1:]:
        assert process.poll() is None
    prologs.await_questions(6)
    assert len(prologs.askers()) == 1

    prologs.answer(configuring=jobs[2:], booting=[*jobs[:2], *jobs[20:]])
    assert [process.wait(60) for process in processes[:20]] == [0] * 20
    assert prologs.waiting() == set(jobs[20:])
    # For any other squeue, slurmctld would send its whole queue.
    asked = (prologs.folder / "squeue.arguments").read_text().splitlines()
    assert all(re.search(r"--jobs=\d+ ", arguments) for arguments in asked)

    prologs.answer(configuring=[], booting=[])
    assert [process.wait(60) for process in processes[20:]] == [0] * 4


def test_another_takes_over_from_a_leader_that_was_killed(prologs):
    prologs.answer(configuring=[1, 2], booting=[1, 2])
    leader = prologs.start(1)
    prologs.await_questions(1)
    follower = prologs.start(2)
    wait_for(lambda: prologs.waiting() == {1, 2}, "both tickets")
    os.killpg(leader.pid, signal.SIGKILL)
    prologs.answer(configuring=[], booting=[])
    assert follower.wait(60) == 0
    assert prologs.waiting() == set()


def test_a_job_that_has_moved_to_other_nodes_is_not_held_for_its_old_ones(prologs):
    prologs.answer(configuring=[1], booting=[1, 2])
    assert prologs.start(1, "lab-one-2").wait(60) == 0


def test_it_lets_the_job_go_when_slurm_does_not_answer(prologs):
    assert prologs.start(1).wait(60) == 0
    assert prologs.questions() == 1


def test_it_waits_for_an_answer_no_longer_than_the_sites_message_timeout(prologs, tmp_path):
    prologs.install("MessageTimeout=1")
    write_file(tmp_path / "sinfo", "#!/bin/sh\nexec /bin/sleep 600\n", 0o755)
    assert prologs.start(1).wait(60) == 0


@pytest.mark.parametrize(
    "trouble", [{"state_dir": "/dev/null/state"}, {"site": "PrologEpilogTimeout=21"}]
)
def test_it_gives_up_rather_than_fail_the_job(prologs, trouble):
    prologs.install(**trouble)
    prologs.answer(configuring=[1], booting=[1])
    assert prologs.start(1).wait(60) == 0


def test_the_sites_prolog_runs_first_and_its_failure_stands(prologs, tmp_path):
    own = write_file(tmp_path / "own", '#!/bin/sh\nexit "$SLURM_JOB_ID"\n', 0o755)
    prologs.install(f"PrologSlurmctld={own}")
    assert [prologs.start(job, "cpu1").wait(60) for job in (0, 7)] == [0, 7]


def test_it_asks_the_slurm_of_the_slurm_conf_beside_it(prologs, tmp_path):
    write_file(tmp_path / "sinfo", '#!/bin/sh\necho "$SLURM_CONF" > "$0.conf"\n', 0o755)
    assert prologs.start(1).wait(60) == 0
    assert (tmp_path / "sinfo.conf").read_text() == f"{tmp_path}/slurm.conf\n"


def test_the_script_passes_shellcheck(prologs, tmp_path):
    checked = subprocess.run(["shellcheck", tmp_path / "slurm-tpu-prolog.sh"], capture_output=True)
    assert (checked.stdout, checked.returncode) == (b"", 0)


def test_as_an_epilog_it_runs_the_sites_and_outlasts_a_requeued_jobs_last_node(prologs, tmp_path):
    site = write_file(tmp_path / "site-epilog", f"#!/bin/sh\n: >{tmp_path}/ran\nexit 3\n", 0o755)
    prologs.install(f"EpilogSlurmctld={site}")
    write_file(tmp_path / "squeue.answer", "17=1=lab-one-17\n7=10=lab-one-7\n")
    assert prologs.start(8, "cpu0", "epilog_slurmctld").wait(60) == 3
    assert ((tmp_path / "ran").exists(), prologs.questions()) == (True, 0)

    epilog = prologs.start(7, context="epilog_slurmctld")
    prologs.await_questions(3)
    assert epilog.poll() is None
    write_file(tmp_path / "next", "17=1=lab-one-17\n7=10=\n").replace(tmp_path / "squeue.answer")
    assert epilog.wait(60) == 3
