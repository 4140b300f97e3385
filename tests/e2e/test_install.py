"""Installed away from the checkout, in a folder that only root may enter, under a strict umask."""

import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from slurm_tpu import share
from tests.support.real_slurm import CHECKOUT

pytestmark = pytest.mark.one_suite

OFFLINE = ("--quiet", "--no-index", "--no-deps", "--no-build-isolation")
SHIPPED = {"dockerfile": share.DOCKERFILE, "alerts": share.ALERTS, "dashboard": share.DASHBOARD}


def run(*command, cwd="/"):
    result = subprocess.run(command, cwd=cwd, umask=0o077, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def as_wheel(source):
    run(sys.executable, "-m", "build", "--no-isolation", "--outdir", source.parent, source)
    (wheel,) = source.parent.glob("*.whl")
    return wheel


def as_git_url(source):
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", "-c", "user.name=test", "-c", "user.email=test@invalid", "commit", "-mx", cwd=source)
    return f"git+{source.as_uri()}"


def make_venv(folder):
    """It borrows the dependencies of the one that runs the tests, but not its slurm-tpu."""
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    (packages,) = folder.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    return folder / "bin"


@pytest.mark.slurm
@pytest.mark.parametrize("package", [as_wheel, as_git_url])
def test_the_installed_programs_run_a_job_in_the_installed_sandbox(tmp_path, package):
    tmp_path.chmod(0o700)
    source = tmp_path / "source"
    shutil.copytree(CHECKOUT / "slurm_tpu", source / "slurm_tpu")
    for name in ("pyproject.toml", "README.md", ".gitignore"):
        shutil.copy(CHECKOUT / name, source)
    programs = make_venv(tmp_path / "venv")
    run(
        programs / "python", "-m", "pip", "install", *OFFLINE, "--ignore-installed", package(source)
    )
    shutil.rmtree(source)
    imported = run(programs / "python", "-c", "import slurm_tpu; print(slurm_tpu.__file__)")
    assert Path(imported).is_relative_to(tmp_path)
    for name, file in SHIPPED.items():
        assert run(programs / "slurm-tpu", "print", name) == file.read_text()

    script = "srun -p solo hostname && scontrol show config | grep ^ResumeProgram"
    script = f"slurm-tpu install --dry-run >/dev/null && {script}"
    said = run(programs / "slurm-tpu", "sandbox", "--", "sh", "-c", script)

    assert said.split() == ["lab-solo-0", "ResumeProgram", "=", f"{programs}/slurm-tpu-resume"]
