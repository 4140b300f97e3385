"""Which --container the guard admits, on a real slurmctld."""

import pytest

from tests.slurm.sites import LiveSite, nodeset

SITE = """
SelectType=select/cons_tres
NodeName=cpu1 NodeAddr=10.0.0.91 State=CLOUD
PartitionName=cpu Nodes=cpu1 Default=YES
"""
ALLOWED = ["r.test/team/", "r.test:5000/tool", "python:3.12"]


@pytest.fixture(scope="module")
def site(new_cluster):
    with new_cluster() as cluster:
        nodesets = nodeset("pod", job_images=ALLOWED), nodeset("plain"), nodeset("one", "v6e-8", 1)
        yield LiveSite(cluster, SITE, *nodesets).start()


def is_admitted(site, *options):
    answers = {site.trial(command, *options) for command in ("sbatch", "srun")}
    assert all(answer.startswith(("lab-", "cpu")) or "slurm-tpu" in answer for answer in answers)
    (admitted,) = {"slurm-tpu" not in answer for answer in answers}
    return admitted


@pytest.mark.parametrize(
    "image",
    ["r.test/team/a", "r.test/team/a/b:1", "r.test:5000/tool", "r.test:5000/tool:2", "python:3.12"],
)
def test_a_listed_image_is_admitted_where_slurm_can_run_it(site, image):
    assert is_admitted(site, "-ppod", f"--container={image}") == (site.cluster.version >= (24, 11))


@pytest.mark.parametrize(
    "image",
    [
        *("r.test/team", "r.test/team/", "r.test/teams/a", "r.test/team/../b", "r.test/team//a"),
        *("r.test:5000/tools", "r.test:5000/tool/a", "r.test:5000/tool:1/a", "python:3.12-slim"),
        *("python", "/a/bundle", "r.test/team/a b", "r.test/team/$(a)", "r.test/team/" + "a" * 400),
    ],
)
def test_any_other_is_refused(site, image):
    assert not is_admitted(site, "-ppod", f"--container={image}")


@pytest.mark.parametrize("partitions", ["-pplain", "-ppod,plain", "-pcpu : -pplain"])
def test_it_is_refused_wherever_it_could_be_ignored(site, partitions):
    assert "slurm-tpu" in site.trial("sbatch", *partitions.split(), "--container=python:3.12")


def test_the_sites_own_jobs_keep_the_flag_but_cannot_take_it_to_a_tpu(site):
    job = site.submit("--hold", "--container=/a/bundle")
    site.user("scontrol", "update", f"jobid={job}", "partition=one")
    assert site.job(job, "Partition") == "cpu"
