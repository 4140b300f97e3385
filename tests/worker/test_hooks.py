"""Placing the site's hooks."""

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


@pytest.mark.parametrize(("key", "mode"), [("Prolog", 0o700), ("TaskProlog", 0o755)])
def test_jobs_can_read_a_script_of_the_images_only_if_they_run_it(place, tmp_path, key, mode):
    place(Hook(key, "/opt/in-image", None))
    assert (tmp_path / "site/opt/in-image").stat().st_mode & 0o777 == mode


def test_the_images_own_health_check_is_preferred(place, tmp_path):
    place(Hook("HealthCheckProgram", "/opt/in-image", b"the controller's"))
    assert (tmp_path / "site/opt/in-image").read_bytes() == b"the image's"


@pytest.mark.parametrize("key", ["HealthCheckProgram", "UnkillableStepProgram"])
def test_a_host_boots_without_a_program_that_no_job_needs(place, key):
    assert place(Hook(key, "/gone", None)) == {}
