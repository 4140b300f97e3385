"""What the tests of the guides in docs/operating.md share."""

import json
import re
import textwrap

import yaml

from slurm_tpu.sandbox import site
from slurm_tpu.sandbox.cluster import USER
from tests.support import scenes
from tests.support.real_slurm import CHECKOUT

# It starts a step when it is told to, which needs slurmctld and the job's hosts to agree.
LONG_JOB = """
echo started
until [ -e enough ]; do sleep 1; done
srun echo ended
"""


def example(heading, language):
    """The one block in that language which the guide has."""
    page = (CHECKOUT / "docs/operating.md").read_text()
    guide = page.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    (block,) = re.findall(rf"```{language}\n(.*?)```", guide, re.DOTALL)
    return textwrap.dedent(block)


def install(machine):
    """Runs `slurm-tpu install`, which fails if `check` does, and returns what it has said."""
    return machine.run("slurm-tpu", "install", "--yes", timeout=300).stdout


def first_install(sandbox):
    install(sandbox)
    sandbox.start_slurmd(site.CPU_NODE, address=site.CPU_ADDRESS)


def findings(sandbox, *subjects):
    said = sandbox.run("slurm-tpu", "check", "--json", user="slurm", check=False).stdout
    found = json.loads(said)["findings"]
    return [f"{each['level']}: {each['message']}" for each in found if each["subject"] in subjects]


def edit_config(sandbox, change):
    path = sandbox.etc / "slurm-tpu.yaml"
    document = yaml.safe_load(path.read_text())
    change(document)
    draft = sandbox.write("slurm-tpu.draft", yaml.safe_dump(document))
    draft.replace(path)


def add_to_slurm_conf(sandbox, lines):
    """Adds the lines ahead of our Include, which must stay last."""
    path = sandbox.etc / "slurm.conf"
    own, include, rest = path.read_text().partition("Include slurm-tpu.conf")
    assert include
    path.write_text(own + lines + include + rest)


def start_long_job(sandbox, partition):
    job = scenes.sbatch(sandbox, LONG_JOB, f"-p{partition}")
    scenes.until(lambda: "started" in scenes.job_output(sandbox, job), "the job to start")
    scenes.settled_history(sandbox, f"lab-{partition}-0")
    return job


def finish_long_job(sandbox, job):
    """Lets the job end, and sees that it has run just once."""
    (sandbox.home / USER / "enough").touch()
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job).split() == ["started", "ended"]
    assert scenes.job_field(sandbox, job, "RestartCnt") == "0"
