"""Jobs that bring their own image, in real containers."""

import json
import shlex

import pytest

from slurm_tpu.sandbox.cluster import UIDS, USER
from slurm_tpu.sandbox.images import REGISTRY
from slurm_tpu.worker.containers import IMAGES
from tests.support import scenes
from tests.support.scenes import job_field, nodeset, sbatch, srun, until

# 22.05 refuses them all, which tests/slurm/test_image_requests.py shows.
pytestmark = pytest.mark.suites("trixie", "sid")

OWN, OTHER = f"{REGISTRY}/team/own:1", f"{REGISTRY}/team/other:1"
IN_OWN = f"--container={OWN}"
SLOW_PULL = "is being pulled and unpacked"
KEY_FILE = "/home/keys/munge.key"


def publish(sandbox, image, text):
    """Its `sed` prints `text`, and is root's alone and setuid."""
    tree = sandbox.folder / f"tree-{text}"
    (tree / "bin").mkdir(parents=True)
    (tree / "bin/sed").write_text(f"#!/bin/sh\necho {text}\n")
    (tree / "bin/sed").chmod(0o4700)
    env = {"PATH": "/opt/own/bin:/usr/bin", "FROM_THE_IMAGE": text}
    name = image.removeprefix(f"{REGISTRY}/")
    sandbox.registry.add_image(name, slurm=False, trees={"/opt/own": tree}, env=env)


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    socket = {"mounts": ["/run/docker.sock"]}
    pod = nodeset("pod", "v5p-16", job_images=[f"{REGISTRY}/team/"], container=socket)
    solo = nodeset("solo", job_images=[f"{REGISTRY}/team/"])
    config = scenes.config(pod, solo, auth={"munge_key_file": KEY_FILE})
    with new_sandbox(config) as sandbox:
        publish(sandbox, OWN, "own")
        publish(sandbox, OTHER, "other")
        yield sandbox


def job_output(sandbox, job):
    """What the job printed, without the notice that it gets if a busy machine makes a pull slow."""
    lines = scenes.job_output(sandbox, job).splitlines(keepends=True)
    return "".join(line for line in lines if SLOW_PULL not in line)


def run_script(sandbox, script, *options):
    job = sbatch(sandbox, script, "-ppod", *options)
    until(lambda: job_field(sandbox, job, "State") in ("COMPLETED", "FAILED"), "the job's end")
    return job


def configuration(sandbox, node):
    """When the node's slurmd started, as it does at a reconfigure. None while oci.conf is gone."""
    described = sandbox.run("scontrol", "show", "node", node).stdout
    has_link = ("docker", "exec", "slurmd", "test", "-e", "/run/slurm/conf/oci.conf")
    if sandbox.host(node).run(*has_link, check=False).returncode:
        return None
    return described.partition("SlurmdStartTime=")[2].split()[0]


def test_a_task_runs_in_it_as_the_user_with_the_tpu_shares_and_environment(sandbox):
    (sandbox.home / USER / "work").mkdir()
    script = "echo $(sed) $(id -un) $PWD $FROM_THE_IMAGE $MINE $PJRT_DEVICE >/dev/vfio/0 1>&2"
    options = ("-ppod", "-Dwork", "--export=ALL,MINE=a=b", IN_OWN)
    said = srun(sandbox, *options, "sh", "-c", script).stderr
    assert said.count(f"own {USER} /home/{USER}/work own a=b TPU\n") == 2
    assert srun(sandbox, "-ppod", IN_OWN, "sed").stdout == "own\nown\n"


def test_arguments_and_exit_codes_pass_unchanged(sandbox):
    words = ["it's", "'", "''", "' '", "'\"'\"''", "", "a\nb'; touch ran; '", "$(x) #%j \\", "é "]
    program = sandbox.home / USER / "lr=0.1"
    program.write_text('#!/bin/sh\n[ $SLURM_PROCID = 1 ] || printf "<%s>" "$@"; exit 7\n')
    program.chmod(0o755)
    done = srun(sandbox, "-ppod", IN_OWN, "./lr=0.1", *words, check=False)
    assert (done.returncode, done.stdout) == (7, "".join(f"<{word}>" for word in words))
    assert srun(sandbox, "-ppod", IN_OWN, "no-such-program", check=False).returncode


def test_steps_stay_in_the_jobs_image_through_a_reconfigure(sandbox):
    script = f"""sed; srun sed; echo waiting; until [ -e go ]; do sleep 0.1; done
        srun --export=NONE sed; srun --container={OTHER} sed || echo refused"""
    job = sbatch(sandbox, script, "-ppod", IN_OWN)
    until(lambda: "waiting" in job_output(sandbox, job), "the first step")
    outside = srun(sandbox, f"--jobid={job}", "--overlap", "echo", "ran", check=False)
    terminal = shlex.join(["srun", f"--jobid={job}", IN_OWN, "-N1", "-n1", "--pty", "sh", "-c"])
    on_a_terminal = f"{terminal} 'test -t 0 && sed'"
    shown = sandbox.run("script", "-qec", on_a_terminal, "/dev/null", user=USER).stdout
    before = {node: configuration(sandbox, node) for node in ("lab-pod-0", "lab-pod-1")}
    sandbox.run("scontrol", "reconfigure")
    until(
        lambda: all(
            configuration(sandbox, node) not in (None, old) for node, old in before.items()
        ),
        "both hosts to take the new configuration",
    )
    sandbox.run("touch", "go", user=USER)
    scenes.await_job(sandbox, job)
    lines = job_output(sandbox, job).splitlines()
    assert (lines.count("own"), lines.count("other"), lines[-1]) == (5, 0, "refused")
    assert (outside.returncode, "ran\n" in outside.stdout, "own" in shown) == (1, False, True)


def test_a_signal_reaches_the_script_and_its_steps(sandbox):
    task = "trap 'echo saved; exit' USR1; echo training; sleep 99 & wait"
    script = f"trap 'exit 3' USR2; srun sh -c {shlex.quote(task)}; sleep 99 & wait"
    job = sbatch(sandbox, script, "-ppod", IN_OWN)
    until(lambda: job_output(sandbox, job).count("training") == 2, "the step")
    sandbox.run("scancel", "--signal=USR1", job, user=USER)
    until(lambda: job_output(sandbox, job).count("saved") == 2, "the step's handler")
    sandbox.run("scancel", "--batch", "--signal=USR2", job, user=USER)
    scenes.await_job(sandbox, job, "FAILED")
    assert "ExitCode=3:0" in sandbox.run("scontrol", "show", "job", job).stdout


def test_it_has_no_privilege_and_sees_neither_the_key_nor_docker(sandbox):
    script = f"""grep -E '^(Uid|CapEff|CapPrm)' /proc/self/status; cat /proc/self/uid_map
        cat {KEY_FILE} /run/slurm-tpu/munge.key /proc/1/root/run/slurm-tpu/munge.key 2>/dev/null
        ls -d /run/slurm-tpu /run/docker.sock 2>/dev/null
        touch /opt/own/x 2>/dev/null || echo end"""
    uid, none = str(UIDS[USER]), "0" * 16
    words = job_output(sandbox, run_script(sandbox, script, IN_OWN)).split()
    assert words == ["Uid:", *[uid] * 4, "CapPrm:", none, "CapEff:", none, uid, "0", "1", "end"]
    host = sandbox.host("lab-pod-0")
    assert host.run("find", IMAGES, "-perm", "/6000", "-o", "-type", "b,c").stdout == ""
    assert sandbox.run("srun", "-ppod", IN_OWN, "true", check=False).returncode


def test_what_it_leaves_is_gone_for_the_next_user(sandbox):
    srun(sandbox, "-ppod", IN_OWN, "touch", "/tmp/left", "/var/tmp/left", "/dev/shm/.left")
    look = ("srun", "-ppod", IN_OWN, "ls", "-A", "/tmp", "/var/tmp", "/dev/shm")
    assert sandbox.run(*look, user=USER).stdout.count("left") == 6
    assert "left" not in sandbox.run(*look, user="slurm").stdout


def test_a_wrong_name_fails_that_job_alone(sandbox):
    for _ in range(4):  # one more than opens a breaker
        job = run_script(sandbox, "echo ran", f"--container={REGISTRY}/team/typo")
    explained = sandbox.run("slurm-tpu", "explain", job).stdout
    for said in (job_output(sandbox, job), job_field(sandbox, job, "admin_comment"), explained):
        assert "manifest unknown" in said
    assert (job_field(sandbox, job, "State"), "ran\n" in job_output(sandbox, job)) == (
        "FAILED",
        False,
    )
    assert (
        srun(sandbox, "-ppod", "sh", "-c", "echo ${FROM_THE_IMAGE-plain}").stdout == "plain\n" * 2
    )
    assert scenes.settled_history(sandbox, "lab-pod-0") == ["CREATING", "READY"]


def test_a_step_cannot_bring_an_image_to_a_job_that_has_none(sandbox):
    job = run_script(sandbox, f"srun {IN_OWN} echo ran")
    assert (job_field(sandbox, job, "State"), "ran\n" in job_output(sandbox, job)) == (
        "FAILED",
        False,
    )


def test_another_runtime_runs_no_task_outside_the_image(sandbox):
    """Slurm before 26.11 refuses the option itself."""
    own_job = srun(sandbox, "-ppod", IN_OWN, "--runtime=none", "echo", "ran", check=False)
    assert (bool(own_job.returncode), own_job.stdout.count("ran\n")) == (True, 0)
    job = run_script(sandbox, "srun --runtime=none echo ran", IN_OWN)
    assert job_field(sandbox, job, "State") == "FAILED"
    assert "ran\n" not in job_output(sandbox, job)


@pytest.mark.long
def test_each_component_gets_its_own_image_or_the_job_fails(sandbox):
    second = (":", "-psolo", f"--container={OTHER}")
    job = sbatch(sandbox, "srun --het-group=0,1 sed", "-ppod", IN_OWN, *second)
    scenes.await_job(sandbox, job, "COMPLETED\nCOMPLETED")
    assert sorted(job_output(sandbox, job).split()) == ["other", "own", "own"]
    task = ("sh", "-c", "echo $(sed) on $SLURMD_NODENAME")
    mixed_up = srun(sandbox, "-ppod", IN_OWN, *task, *second, *task, check=False)
    assert (mixed_up.returncode, "other on lab-pod" in mixed_up.stdout) == (1, False)


def test_a_job_that_is_submitted_from_it_runs_as_any_other(sandbox):
    run_script(sandbox, "sbatch -ppod -ochild --wrap 'echo a | srun sed s/a/plain/'", IN_OWN)
    child = sandbox.home / USER / "child"
    until(lambda: child.exists() and child.read_text() == "plain\n" * 2, "the child job")


def test_a_pull_shows_while_it_lasts_and_a_moved_tag_takes_effect(sandbox):
    publish(sandbox, OTHER, "moved")
    registry = sandbox.run("pgrep", "-x", "docker-registry").stdout.strip()
    sandbox.run("kill", "-STOP", registry)
    job = sbatch(sandbox, "sed", "-ppod", f"--container={OTHER}")
    until(lambda: "being pulled" in job_field(sandbox, job, "admin_comment"), "the comment")
    story = json.loads(sandbox.run("slurm-tpu", "explain", job, "--json").stdout)["story"]
    until(lambda: SLOW_PULL in scenes.job_output(sandbox, job), "the notice in its output")
    sandbox.run("kill", "-CONT", registry)
    scenes.await_job(sandbox, job)
    assert (len(story["images"]), job_output(sandbox, job)) == (1, "moved\n")
    assert job_field(sandbox, job, "admin_comment").endswith("is ready")


def test_a_host_that_could_not_learn_the_jobs_image_runs_no_other(sandbox):
    def in_container(*command):
        sandbox.host("lab-pod-1").run("docker", "exec", "slurmd", *command)

    in_container("mv", "/usr/bin/squeue", "/tmp")
    job = run_script(sandbox, "srun sh -c 'echo ran in $(echo another | sed \"\")'", IN_OWN)
    in_container("mv", "/tmp/squeue", "/usr/bin")
    ran = [line for line in job_output(sandbox, job).splitlines() if line.startswith("ran in")]
    assert (job_field(sandbox, job, "State"), ran) == ("FAILED", ["ran in own"])


def test_an_inherited_variable_fails_no_plain_job(sandbox):
    command = ("sbatch", "--parsable", "-ppod", "--wrap=srun echo ran")
    job = sandbox.run(*command, user=USER, env={"SLURM_CONTAINER": "/a/bundle"}).stdout.strip()
    scenes.await_job(sandbox, job)
    assert job_output(sandbox, job) == "ran\nran\n"


def test_a_working_folder_that_the_host_lacks_is_named(sandbox):
    job = run_script(sandbox, "pwd", IN_OWN, "-D/on my/$laptop", f"-o/home/{USER}/elsewhere.out")
    assert job_field(sandbox, job, "State") == "FAILED"
    assert "/on my/$laptop" in sandbox.run("slurm-tpu", "explain", job).stdout
    assert srun(sandbox, "-ppod", IN_OWN, "sed").stdout == "own\nown\n"


@pytest.mark.suites("bookworm", "system")
def test_ordinary_jobs_run_even_if_slurm_is_too_old_for_the_key(new_sandbox):
    with new_sandbox(scenes.config(nodeset("solo", job_images=[OWN]))) as sandbox:
        assert srun(sandbox, "-psolo", "hostname").stdout == "lab-solo-0\n"
