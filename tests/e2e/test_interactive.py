"""The commands under "Interactive work" in docs/jobs.md, as they stand there."""

import re
from pathlib import Path

import pytest

from slurm_tpu.sandbox import images
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.namespace import write_file
from tests.support import scenes
from tests.support.scenes import nodeset

pytestmark = pytest.mark.one_suite

PAGE = (Path(__file__).resolve().parents[2] / "docs/jobs.md").read_text()
SECTION = PAGE.partition("## Interactive work")[2].partition("\n## ")[0]
SHELL, LOOP, VENV, JUPYTER = re.findall(r"```sh\n(.*?)```", SECTION, re.DOTALL)
PYTHON = Path("/usr/bin/python3").resolve()
TRAIN = "import os, sys; print('trained', os.uname().nodename, sys.prefix)"
# Only its output and its port matter to the commands.
JUPYTER_SERVER = """#!/bin/sh
echo "http://127.0.0.1:8888/lab?token=abc"
exec python3 -m http.server --bind "${2#*=}" "${3#*=}"
"""


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    image = {"docker_image": f"{images.REGISTRY}/python"}
    config = scenes.config(nodeset("pod", "v5p-16", **image), nodeset("solo", **image))
    with new_sandbox(config) as sandbox:
        folders = (Path("/usr/lib", PYTHON.name), Path("/usr/share/python-wheels"))
        trees = {str(folder): folder for folder in folders}
        trees["/usr/bin/jupyter"] = write_file(sandbox.folder / "jupyter", JUPYTER_SERVER, 0o755)
        sandbox.registry.add_image("python", programs=["python3"], trees=trees)
        write_file(sandbox.home / USER / "train.py", TRAIN, 0o644)
        sandbox.run("scontrol", "update", "nodename=lab-solo-0", "state=power_up")
        yield sandbox


def typed(sandbox, commands):
    """What a terminal shows."""
    terminal = ("script", "--quiet", "--return", "--command", f"set -e\n{commands}", "/dev/null")
    return sandbox.run(*terminal, user=USER, timeout=scenes.PATIENCE).stdout


def trained(shown):
    return sorted(re.findall(r"trained (\S+) (\S+)", shown))


def test_srun_reaches_every_host_from_a_shell_on_the_slice(sandbox):
    commands = "[ -t 0 ] && srun python3 train.py </dev/null; exit"
    write_file(sandbox.home / USER / ".bashrc", commands, 0o644)
    assert trained(typed(sandbox, SHELL)) == [("lab-pod-0", "/usr"), ("lab-pod-1", "/usr")]


def test_a_held_slice_runs_a_command_and_is_given_back(sandbox):
    assert trained(typed(sandbox, LOOP)) == [("lab-pod-0", "/usr"), ("lab-pod-1", "/usr")]
    scenes.until(lambda: not sandbox.run("squeue", "-h", "--name=dev").stdout, "the job to end")


def test_a_virtual_environment_serves_every_host(sandbox):
    venv = f"/home/{USER}/venv"
    assert trained(typed(sandbox, VENV)) == [("lab-pod-0", venv), ("lab-pod-1", venv)]


def test_jupyter_answers_at_the_address_that_is_printed(sandbox):
    *_, token, address = typed(sandbox, JUPYTER).split()
    fetch = ("curl", "--silent", "--noproxy", "*", f"http://{address}:8888/train.py")
    assert scenes.until(lambda: sandbox.run(*fetch, check=False).stdout, "the server") == TRAIN
    assert token.endswith("token=abc")
