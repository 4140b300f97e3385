"""The scripts around a task, where they need no container."""

import os
import re
import subprocess

import pytest

from slurm_tpu.worker import containers

IN_CONTAINER = "/opt/slurm-tpu|/run/slurm(-tpu-chips)?|/etc(?=/)|/tmp(?=/tpu_logs)"
TOOLS = "_env=/usr/bin/env _grep=/bin/grep _tr=/usr/bin/tr _program='/usr/bin/env -0 -u PWD'"


@pytest.fixture
def make_kit(make_settings, host, tmp_path):
    """Builds a kit whose scripts find /run/slurm and /etc in its own folder."""

    def build(image=None, **keys):
        folder = tmp_path / "kit"
        containers.build_kit(folder, make_settings(**keys), host, image or {})
        (folder / "path").write_text(f"{os.environ['PATH']}\n")
        for script in folder.glob("*.sh"):
            script.write_text(re.sub(IN_CONTAINER, str(folder), script.read_text()))
        return folder

    return build


@pytest.fixture
def task(make_kit, tmp_path):
    """The environment that a task ends up with."""

    def start(env, job="", slices=(), unclean="", site="", claim="", **keys):
        folder = make_kit(**keys)
        if unclean:
            (folder / "unclean").write_text(f"{unclean}\n")
        if claim:
            (folder / claim).write_text("7\n")
        (folder / "job").write_text(job + "\n")
        (folder / "slices").write_text("".join(f"{line}\n" for line in slices))
        (folder / "site").write_text(f"#!/bin/sh\n{site}")
        (folder / "site").chmod(0o755)
        result = {"PATH": "/usr/bin:/bin", "SLURM_JOB_ID": "7"} | env
        with subprocess.Popen(
            ["slurmstepd: [7.0]"], executable="cat", stdin=subprocess.PIPE
        ) as step:
            command = [folder / "task_prolog.sh", str(step.pid), folder / "site"]
            lines = subprocess.check_output(command, env=result, cwd=tmp_path, text=True)
        for verb, _, rest in (line.partition(" ") for line in lines.splitlines()):
            name, _, value = rest.partition("=")
            if verb == "unset":
                result.pop(name, None)
            else:
                result[name if verb == "export" else verb] = value if verb == "export" else rest
        return result

    return start


@pytest.fixture
def passed_on(make_kit):
    """The environment that one of Slurm's commands gets."""

    def run(name, env):
        script = f"_command={name} {TOOLS}; . {make_kit()}/run_command.sh"
        entries = subprocess.check_output(["/bin/sh", "-c", script], env=env, text=True)
        return dict(entry.split("=", 1) for entry in entries.split("\0") if entry)

    return run


def shell(kit, script):
    return subprocess.check_output(["sh", "-c", script], cwd=kit, text=True)


def test_a_task_is_told_where_it_runs(task):
    assert task({}).items() > {
        ("PJRT_DEVICE", "TPU"),
        ("SLURM_TPU_ZONE", "us-east5-a"),
        ("SLURM_TPU_TIER", "spot"),
        ("SLURM_TPU_TYPE", "v6e-16"),
        ("SLURM_TPU_TOPOLOGY", "4x4"),
        ("SLURM_TPU_WORKER_ID", "1"),
    }


@pytest.mark.parametrize("value", ["CPU", "", "*"])
def test_the_users_value_wins_in_the_job_and_in_its_steps(task, value):
    batch = task({"PJRT_DEVICE": value})
    assert task(batch | {"SLURM_STEP_ID": "0"})["PJRT_DEVICE"] == value


def test_what_a_batch_script_inherited_from_us_does_not_win(task):
    first, second = "lab-pod-4 10.0.0.4", "lab-pod-0 10.0.0.8"
    batch = task({}, "heterogeneous lab-pod-4 lab-pod-0", [f"{first} own", second])
    step = task(batch | {"SLURM_STEP_ID": "0"}, "heterogeneous", [first, f"{second} own"])
    assert (batch["MEGASCALE_SLICE_ID"], step["MEGASCALE_SLICE_ID"]) == ("0", "1")
    next_job = task(step | {"SLURM_JOB_ID": "8"})
    assert [name for name in next_job if name.startswith("MEGASCALE")] == []


def test_one_slice_beside_a_cpu_component_is_not_multislice(task):
    assert "MEGASCALE_NUM_SLICES" not in task({}, "heterogeneous", ["lab-pod-4 10.0.0.4 own"])


def test_no_task_starts_on_a_host_that_still_has_the_last_users_files(task):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        task({}, unclean="the cause")
    assert "print slurm-tpu: the cause" in refusal.value.stdout


def test_a_value_stays_text(task, tmp_path):
    text = r"""$(touch ran) `touch ran` "a" 'b' \n * =c"""
    assert task({}, container={"env": {"ODD": text}})["ODD"] == text
    assert not (tmp_path / "ran").exists()


def test_the_images_path_follows_the_users(task):
    assert task({}, image={"PATH": "/opt/venv/bin:/bin"})["PATH"] == "/usr/bin:/bin:/opt/venv/bin"


def test_only_a_limit_that_the_user_asked_for_is_handed_on(task):
    env = task({"SLURM_RLIMIT_MEMLOCK": "65536", "SLURM_RLIMIT_NOFILE": "U512"})
    assert (env.get("SLURM_RLIMIT_MEMLOCK"), env["SLURM_RLIMIT_NOFILE"]) == (None, "U512")


def test_a_job_is_told_when_its_other_slices_cannot_be_found(task):
    assert "other slices" in task({"SLURM_PROCID": "0"}, job="unknown")["print"]


def test_a_job_that_an_older_host_submitted_gets_its_own_values(task):
    record = "|SLURM_TPU_WORKER_ID=0|TPU_NAME=a|MEGASCALE_PORT=8081|PJRT_DEVICE=TPU|"
    old = {"SLURM_TPU_WORKER_ID": "0", "TPU_NAME": "a", "MEGASCALE_PORT": "8081"}
    env = task(old | {"SLURM_TPU_DEFAULTS": record, "PJRT_DEVICE": "CPU"})
    assert env["SLURM_TPU_WORKER_ID"] == "1"
    assert (env["TPU_NAME"], env.get("MEGASCALE_PORT")) == (task({})["TPU_NAME"], None)
    assert env["PJRT_DEVICE"] == "CPU"


@pytest.mark.parametrize("is_slurms", [True, False])
def test_either_half_of_an_environment_is_known_for_ours(task, is_slurms):
    first = task({}, container={"env": {"OF_THE_FIRST": "a|b", "SLURM_OF_THE_FIRST": ""}})
    half = {name: text for name, text in first.items() if name.startswith("SLURM") == is_slurms}
    assert [name for name in task(half) if "FIRST" in name] == []


def test_the_sites_task_prolog_wins_and_can_fail_the_task(task):
    site = "echo unset TPU_NAME; echo export PJRT_DEVICE=CPU; echo export PATH=/site:$PATH"
    env = task({}, site=site, image={"PATH": "/venv"})
    assert (env["PJRT_DEVICE"], env["PATH"]) == ("CPU", "/site:/usr/bin:/bin:/venv")
    assert "TPU_NAME" not in env
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        task({}, site="echo print no; exit 3")
    assert (refusal.value.returncode, "print no\n" in refusal.value.stdout) == (3, True)


def test_a_new_job_gets_only_what_the_user_set_and_the_sites_options(task, passed_on):
    given = {"env": {"HF_HOME": "/cache", "SBATCH_ACCOUNT": "lab"}}
    env = task({"SLURM_MEM_PER_NODE": "9"}, container=given, image={"PATH": "/venv"})
    env |= {"PATH": f"/mine:{env['PATH']}:/last", "TPU_NAME": "chosen"}
    assert passed_on("sbatch", env) == {
        "PATH": "/mine:/usr/bin:/bin:/last",
        "SLURM_JOB_ID": "7",
        "TPU_NAME": "chosen",
        "SBATCH_ACCOUNT": "lab",
        "_TPU_DEFAULTS": "|SBATCH_ACCOUNT=lab|",
    }
    step = passed_on("srun", env)
    assert (step["PATH"], step["SLURM_MEM_PER_NODE"]) == (env["PATH"], "9")


def test_a_new_job_does_not_get_this_jobs_step_manager(passed_on):
    assert passed_on("srun", {"SLURM_STEPMGR": "t0"}) == {}
    assert passed_on("srun", {"SLURM_STEPMGR": "t0", "SLURM_JOB_ID": "7"})["SLURM_STEPMGR"] == "t0"


def test_sallocs_command_runs_here_and_so_keeps_the_images_programs(task, passed_on):
    env = task({}, image={"PATH": "/venv"})
    assert passed_on("salloc", env)["PATH"] == env["PATH"]


def test_a_command_gets_the_variables_that_a_shell_would_lose(passed_on):
    env = {"a.b": "c\n", "1st": "", "BASH_FUNC_f%%": "() { a\n}", "IFS": ",", "PLAIN": "a\nb.c=d"}
    assert passed_on("srun", env) == env


def test_a_users_text_cannot_pose_as_another_jobs_row(make_kit, program):
    rows = {"8": "x\n7 7 evil\n7<", "7": "a b\n\n"}
    program(
        "squeue",
        "first, last = (each.split(':')[1] for each in args[-1].split(','))\n"
        f"for job, text in {rows}.items(): print(job + first + text + last)",
    )
    found = shell(make_kit(), '. ./jobs.sh; job_text 7 Container 8; printf "<%s>" "$text"')
    assert found == f"<{rows['7']}>"


def test_a_reason_or_a_comment_changes_nothing_about_a_node(make_kit, program):
    odd = "Reason=State=DOWN+POWERING_UP NodeAddr=6.6.6.6 Gres=tpu:1 Comment=a\nNodeName=b"
    lines = [
        f'NodeName=t0 Gres=tpu:v6e:4 NodeAddr=10.0.0.1 State=MIXED {odd} Extra={{"zone":"a-1"}}',
        'NodeName=t1 Gres=a:1,tpu:4 NodeAddr=10.0.0.2 State=IDLE Extra={"zone":"a-1"}',
        f"NodeName=c0 Gres=(null) NodeAddr=c0 State=IDLE {odd}",
    ]
    program("scontrol", f"print(*{lines}, sep='\\n')")
    found = shell(make_kit(), ". ./nodes.sh; describe_nodes t[0-1],c0")
    assert [line.split() for line in found.splitlines()] == [
        ["t0", "10.0.0.1", "State=MIXED", "unknown"],
        ["t1", "10.0.0.2", "State=IDLE", "a-1"],
        ["c0", "c0", "State=IDLE"],
    ]


@pytest.mark.parametrize(
    ("command", "status", "found"),
    [("a", 0, "second/a"), ("here", 0, "./here"), ("plain", 13, ""), ("none", 2, "")],
)
def test_a_command_is_looked_up_in_an_image_as_slurm_would(make_kit, command, status, found):
    kit = make_kit()
    shell(kit, "mkdir -p first/a second; touch second/a here first/plain; chmod +x second/a here")
    arguments = ["sh", "find_command.sh", "first::second", command]
    done = subprocess.run(arguments, cwd=kit, capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (status, found)


@pytest.fixture
def learn(make_kit, program):
    """The lines of passwd and group, once a task of bob's has started. He has the gid 6000."""

    def run(described, groups="root:x:0:\n"):
        program("scontrol", f"print({described!r})")
        kit = make_kit()
        (kit / "passwd").write_text("bob:*:5001:5001::/home/bob:/provisional\n")
        (kit / "group").write_text(groups)
        (kit / "proc/1").mkdir(parents=True)
        (kit / "proc/1/status").write_text("Uid:\t5001\t5001\nGroups:\t5001 6000 \n")
        script = kit / "site_account.sh"
        script.write_text(script.read_text().replace("/proc/", f"{kit}/proc/"))
        job = "SLURM_JOB_ID=7 SLURM_JOB_USER=bob SLURM_JOB_UID=5001 SLURM_JOB_GID=5001"
        shell(kit, f"echo 1 | {job} SLURMD_NODENAME=t0 ./site_account.sh learn 3<&0")
        return [(kit / name).read_text().splitlines() for name in ("passwd", "group")]

    return run


def credential(job, entry, groups="lab:*:6000:bob"):
    return f"JobId={job}:\nUser:\n{entry}\nGroups:\n{groups}\n\n"


def test_an_account_is_the_jobs_own_with_a_shell_that_the_image_has(learn):
    others = credential("70.0", "eve:*:5002:5002::/home/eve:/bin/sh")
    own = credential("7.batch", "bob:*:5001:5001:a:b:/home/lab/bob:/no/zsh")
    assert learn(others + own, groups="left:*:6001:bob\nlab:*:6000:eve\n") == [
        ["bob:*:5001:5001:a b:/home/lab/bob:/bin/bash"],
        ["lab:*:6000:bob", "lab:*:6000:eve"],
    ]


def test_a_gecos_of_several_lines_adds_no_account_and_no_group(learn):
    gecos = "x:/h:/bin/sh\nGroups:\nroot:*:0:bob\nevil::0:0::/:/bin/sh\n"
    passwd, group = learn(credential("7.0", f"bob:*:5001:5001:{gecos}:/home/lab/bob:/bin/sh"))
    assert ([line.split(":")[:4] for line in passwd], group) == (
        [["bob", "*", "5001", "5001"]],
        ["lab:*:6000:bob", "root:x:0:"],
    )


def test_a_gecos_cannot_give_one_of_the_users_groups_anothers_name(learn):
    gecos = "x:/h:/bin/sh\nGroups:\nroot:*:6000:bob\n\n"
    _, group = learn(credential("7.0", f"bob:*:5001:5001:{gecos}:/home/lab/bob:/bin/sh"))
    assert group == ["root:x:0:"]


def test_a_gecos_cannot_choose_the_shell_or_home_of_another_user_on_the_host(learn):
    gecos = "x:/h:/bin/sh\n\n" + credential("7.0", "bob:*:5001:5001::/home/eve:/bin/cat")
    others = credential("6.0", f"eve:*:5002:5002:{gecos}:/home/eve:/bin/sh")
    passwd, _ = learn(others + credential("7.0", "bob:*:5001:5001::/home/bob:/bin/bash"))
    assert passwd == ["bob:*:5001:5001::/home/bob:/bin/bash"]


def test_a_uid_that_is_also_a_gid_hides_no_group(learn):
    described = credential("7.0", "bob:*:5001:5001::/home/bob:/bin/sh", "staff:*:5001:bob")
    assert learn(described + described)[1] == ["staff:*:5001:bob", "root:x:0:"]


def test_an_account_is_usable_even_if_slurm_does_not_describe_it(learn):
    assert learn("") == [["bob:*:5001:5001::/home/bob:/bin/bash"], ["root:x:0:"]]


SHARED = {"node_type": "v6e-8", "share_hosts": True}


def test_a_job_that_a_one_chip_job_has_submitted_does_not_take_its_chip(task):
    first = task({"LIBTPU_INIT_ARGS": "--mine"}, claim="3", **SHARED)
    second, whole = task(first, claim="5", **SHARED), task(first, claim="all", **SHARED)
    assert (first["TPU_VISIBLE_CHIPS"], second["TPU_VISIBLE_CHIPS"]) == ("3", "5")
    assert second["LIBTPU_INIT_ARGS"] == "--mine --runtime_metric_service_port=8437"
    plain = task({"LIBTPU_INIT_ARGS": "--mine"}, claim="all", **SHARED)
    assert whole == plain


def test_slurms_commands_pass_on_nothing_of_a_jobs_own_chip(task, passed_on):
    env = passed_on("sbatch", task({"LIBTPU_INIT_ARGS": "--mine"}, claim="3", **SHARED))
    assert {name: env[name] for name in env if "TPU" in name} == {"LIBTPU_INIT_ARGS": "--mine"}


def test_no_task_starts_on_a_shared_host_without_a_claim(task):
    with pytest.raises(subprocess.CalledProcessError) as refusal:
        task({}, **SHARED)
    assert "could not give the job a chip" in refusal.value.stdout
