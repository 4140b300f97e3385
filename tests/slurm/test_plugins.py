"""What `render` makes of the plugins and files that came with Slurm 26.11."""

from functools import partial

import pytest

from slurm_tpu.checks.slurm_conf import file_hazards
from slurm_tpu.slurm.render import install
from tests.slurm.sites import make_target, nodeset

GRES_FILE = "slurm-tpu-gres.conf"
CLOUD_GPU = "NodeName=gpu1 State=CLOUD"


@pytest.fixture
def target(tmp_path):
    return partial(make_target, tmp_path, version=(26, 11))


def levels(target):
    return [finding.level.value for finding in file_hazards(target)]


@pytest.mark.parametrize(
    ("plugins", "found"),
    [("tpu", []), ("tpu,lua", []), ("lua,tpu", ["error"]), ("lua,job_submit/tpu", ["error"])],
)
def test_a_layout_must_be_sized_before_the_guard_checks_it(target, plugins, found):
    assert levels(target(f"JobSubmitPlugins={plugins}")) == found


@pytest.mark.parametrize(
    ("runtime", "images", "found"),
    [
        ("runtime/oci", ["example.test/team/"], []),
        ("runtime/none", [], []),
        ("none", ["example.test/team/"], ["warning"]),
        ("runtime/apptainer", [], ["warning"]),
    ],
)
def test_a_runtime_that_workers_lack_or_that_starts_no_image_is_named(
    target, runtime, images, found
):
    assert levels(target(f"DefRuntimePlugin={runtime}", nodeset(job_images=images))) == found


@pytest.mark.parametrize(("version", "written"), [((26, 5), False), ((26, 11), True)])
def test_slurm_does_not_look_for_the_chips_that_tpu_yaml_describes(target, version, written):
    made = target("", files={"tpu.yaml": "[]\n"}, version=version)
    assert ("AutoDetect=off" in install.render(made).get(GRES_FILE, "")) == written
    assert any(step.file.endswith("/gres.conf") for step in install.manual_steps(made)) == written


@pytest.mark.parametrize(
    ("version", "gres", "found"),
    [
        ((26, 5), "NodeName=gpu1 AutoDetect=nvml", ["error"]),
        ((26, 11), "NodeName=gpu1 AutoDetect=nvml", []),
        ((26, 11), "AutoDetect=nvml", ["error"]),
    ],
)
def test_the_sites_cloud_nodes_may_detect_their_own_devices(target, version, gres, found):
    made = target(CLOUD_GPU, files={"gres.conf": f"{gres}\n"}, version=version)
    assert (levels(made), GRES_FILE in install.render(made)) == (found, False)
