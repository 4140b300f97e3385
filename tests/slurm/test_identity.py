"""What is read of the site's hooks, included files and names."""

import os
import tempfile
from pathlib import Path

import pytest
from msgspec import structs

from slurm_tpu.core.model import labels
from slurm_tpu.core.model.site import Controller, Hook, Include, Site
from slurm_tpu.slurm.identity import site_from
from tests.support.world import make_config, nodeset


@pytest.fixture
def etc():
    """A folder that every user can reach, which pytest's own are not."""
    with tempfile.TemporaryDirectory(dir="/tmp") as name:
        os.chmod(name, 0o755)
        yield Path(name)


def write(path, mode, text="#!/bin/sh\n"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(mode)


def site(etc, conf="", **settings):
    write(etc / "slurm.conf", 0o644, conf)
    given = {
        "slurmuser": "slurm(64030)",
        "slurm_version": "24.11.5",
        "clustername": "lab",
        "slurmctldhost": "ctl(10.0.0.1)",
        "slurmdspooldir": "/var/spool/slurmd",
        "slurm_conf": etc / "slurm.conf",
    }
    return site_from({key: [str(value)] for key, value in (given | settings).items()})


@pytest.mark.parametrize(
    ("key", "folder_mode", "mode", "on_hosts"),
    [
        ("prolog", 0o755, 0o755, None),
        ("prolog", 0o711, 0o644, None),
        ("prolog", 0o755, 0o700, 0o700),
        ("prolog", 0o755, 0o600, 0o700),
        ("taskprolog", 0o755, 0o750, 0o750),
        ("epilog", 0o750, 0o755, 0o700),
        ("taskprolog", 0o750, 0o755, 0o755),
    ],
)
@pytest.mark.parametrize("through", ["its path", "a link"])
def test_a_hook_is_private_unless_every_user_can_read_it(
    etc, key, folder_mode, mode, on_hosts, through
):
    write(etc / "d/hook", mode)
    (etc / "d").chmod(folder_mode)
    (etc / "link").symlink_to("d/hook")
    (hook,) = site(etc, **{key: etc / ("link" if through == "a link" else "d/hook")}).hooks
    assert (hook.private and hook.private.mode) == on_hosts


def test_an_included_file_is_private_too(etc):
    write(etc / "d/open.conf", 0o644)
    write(etc / "d/closed.conf", 0o640)
    found = site(etc, "Include d/open.conf\nInclude d/closed.conf\n").includes
    assert [each.private and each.private.mode for each in found] == [None, 0o640]


def test_what_cannot_be_read_is_told_from_what_is_not_there(etc):
    (etc / "empty").mkdir()
    assert site(etc, prolog=etc / "empty/*").unread == ()
    found = site(etc, "Include d/gone\n", prolog=etc / "d/*", epilog="/gone", slurmctldhost="c(..)")
    assert found.unread == (f"{etc}/d/*", "/gone", "d/gone", "..")


def test_the_other_programs_and_folders_are_read(etc):
    write(etc / "check", 0o750)
    write(etc / "filter.lua", 0o644)
    found = site(
        etc,
        "PluginDir=/a:/b",
        healthcheckprogram=etc / "check",
        clifilterparameters=f"cli_filter_lua_path={etc}/filter.lua",
        tmpfs="/scratch",
        bcastparameters="send_libs,DestDir=/bcast",
    )
    hooks = [(Path(hook.path).name, hook.private and hook.private.mode) for hook in found.hooks]
    assert hooks == [("check", 0o750), ("filter.lua", None)]
    assert (found.plugin_dirs, found.scratch_dirs) == (("/a", "/b"), ("/scratch", "/bcast"))
    assert site(etc, plugindir="/the/controllers/own").plugin_dirs == ()


@pytest.mark.parametrize("check", ["check", "gone"])
def test_a_tpu_that_was_given_no_health_check_is_not_replaced_for_that(etc, check):
    write(etc / "check", 0o755)
    released = {"slurm_tpu_site": "bfb5397f7565f30a", "slurm_tpu_settings": "2afdb713cb0c4618"}
    found = site(etc, healthcheckprogram=etc / check, tmpfs="/scratch")

    def with_prolog(content):
        hooks = (Hook("Prolog", "/p", content), *found.hooks)
        settings = (("Prolog", "/p"), *found.hook_settings)
        return structs.replace(
            found, slurm_uid=1, controllers=(), hooks=hooks, hook_settings=settings
        )

    assert labels.fits_site(released, with_prolog(b"1"))
    assert not labels.fits_site(released, with_prolog(b"edited"))


def test_a_stopped_tpu_is_outdated_by_a_new_check_or_folder(etc):
    write(etc / "check", 0o755)
    settings = {"healthcheckprogram": etc / "check"}
    made = labels_for(site(etc, **settings))
    assert labels.fits_site(made, site(etc, **settings))
    assert not labels.fits_site(made, site(etc, **settings, tmpfs="/scratch"))
    assert not labels.fits_site(labels_for(site(etc)), site(etc, **settings))
    write(etc / "check", 0o755, "edited")
    assert not labels.fits_site(made, site(etc, **settings))


def labels_for(found):
    config = make_config(nodeset())
    (pod,) = config.nodesets
    return labels.for_tpu(config, pod, pod.capacity[0], found)


def test_a_tpu_with_the_last_releases_labels_fits_the_site_that_made_it():
    hooks, includes = (Hook("Prolog", "/p", b"1"),), (Include("/i", b"A=1"),)
    made = Site(
        "lab",
        "ctl",
        "slurm",
        1,
        (24, 11),
        hooks,
        includes=includes,
        controllers=(Controller("ctl", "10.0.0.1"),),
    )
    released = {"slurm_tpu_site": "bfb5397f7565f30a", "slurm_tpu_conf": "2c6469bdfb3e01af"}
    assert labels.fits_site(released, made)
    assert not labels.fits_site(released, Site("lab", "ctl", "slurm", 1, (24, 11), hooks))
