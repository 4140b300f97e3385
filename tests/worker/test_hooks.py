"""Placing the site's hooks, and the TaskProlog, which needs no container to run."""

import re
import subprocess
from pathlib import Path

import pytest

from slurm_tpu.core.model.site import Hook
from slurm_tpu.worker import containers
from slurm_tpu.worker.settings import Bind
from slurm_tpu.worker.system import BootError


@pytest.fixture
def place(make_settings, tmp_path):
    def read(path):
        if path != "/opt/in-image":
            raise BootError("no such file")
        return b"the image's"

    def placed(*hooks):
        binds = containers.place_hooks(
            tmp_path, make_settings(hooks=hooks).hooks, read, [Bind("/a", "/shared")]
        )
        return {bind.target: str(Path(bind.source).relative_to(tmp_path)) for bind in binds}

    return placed


def test_our_part_runs_once_however_many_scripts_the_site_has(place, tmp_path):
    hooks = [Hook("Epilog", "/e.d/a", b"\xff first"), Hook("Epilog", "/e.d/b", b"second")]
    assert place(*hooks) == {"/e.d/a": "wrappers/e.d/a", "/e.d/b": "site/e.d/b"}
    assert (tmp_path / "site/e.d/a").read_bytes() == b"\xff first"


def test_true_and_bare_names_need_no_mount(place):
    assert place(Hook("Prolog", "/bin/true", None), Hook("Epilog", "epilog.sh", b"x")) == {}
    assert place(Hook("Prolog", "/usr/bin/true", b"ELF")) == {}


def test_a_script_that_only_the_image_has_still_runs(place, tmp_path):
    assert place(Hook("Prolog", "/opt/in-image", None)) == {
        "/opt/in-image": "wrappers/opt/in-image"
    }
    assert (tmp_path / "site/opt/in-image").read_bytes() == b"the image's"


def test_our_part_runs_where_the_sites_pattern_matches_nothing(place):
    assert place(Hook("Epilog", "/e.d/*.sh", None)) == {"/e.d/00-slurm-tpu.sh": "hook.sh"}


def test_no_file_is_added_to_a_shared_folder_of_hooks(place):
    with pytest.raises(BootError, match="Epilog=/shared/"):
        place(Hook("Epilog", "/shared/e.d/*", None))


def test_a_hook_that_we_add_nothing_to_is_copied_if_there_is_one(place):
    hooks = Hook("SrunEpilog", "/here", b"x"), Hook("SrunProlog", "/gone", None)
    assert place(*hooks) == {"/here": "site/here"}


def test_a_task_epilog_that_is_nowhere_fails_no_boot(place):
    assert place(Hook("TaskEpilog", "/gone", None)) == {"/gone": "wrappers/gone"}


def test_a_script_that_is_nowhere_fails_the_boot(place):
    with pytest.raises(BootError, match="Prolog=/gone is neither on the controller nor in the"):
        place(Hook("Prolog", "/gone", None))


@pytest.fixture
def task(make_settings, host, tmp_path):
    """The environment that a task ends up with."""

    def start(env, job="", slices=(), image=None, unclean="", **keys):
        folder = tmp_path / "kit"
        containers.build_kit(folder, make_settings(**keys), host, image or {})
        if unclean:
            (folder / "unclean").write_text(f"{unclean}\n")
        (folder / "job").write_text(job + "\n")
        (folder / "slices").write_text("".join(f"{line}\n" for line in slices))
        (folder / "path").write_text("/usr/bin:/bin\n")
        for script in folder.glob("task_*.sh"):
            script.write_text(re.sub("/opt/slurm-tpu|/run/slurm", str(folder), script.read_text()))
        result = {"PATH": "/usr/bin:/bin", "SLURM_JOB_ID": "7"} | env
        command = [folder / "task_prolog.sh", "self"]
        lines = subprocess.check_output(command, env=result, cwd=tmp_path, text=True)
        for verb, _, rest in (line.partition(" ") for line in lines.splitlines()):
            name, _, value = rest.partition("=")
            if verb == "unset":
                result.pop(name, None)
            else:
                result[name if verb == "export" else verb] = value if verb == "export" else rest
        return result

    return start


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
    assert "scontrol" in task({"SLURM_PROCID": "0"}, job="unknown")["print"]
