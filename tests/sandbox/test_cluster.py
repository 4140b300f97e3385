import subprocess

import pytest

from slurm_tpu.sandbox.cluster import BASE_CONF, USER
from slurm_tpu.sandbox.namespace import SandboxError, wait_for


def test_a_job_runs_on_bare_nodes_and_survives_a_controller_restart(cluster):
    nodes = "".join(f"NodeName={name} NodeAddr={cluster.address(name)}\n" for name in ("a1", "a2"))
    cluster.write("slurm.conf", f"{BASE_CONF}{nodes}PartitionName=p Nodes=a[1-2] Default=YES\n")
    cluster.start_slurmctld()
    cluster.start_slurmd("a1")
    cluster.start_slurmd("a2")
    wait_for(lambda: cluster.run("sinfo", "-ho%D %t").stdout == "2 idle\n", "both nodes")

    job = cluster.run("srun", "-N2", "sh", "-c", "echo $(id -un)@$(hostname)", user=USER)
    assert sorted(job.stdout.split()) == ["ada@a1", "ada@a2"]

    cluster.run("scontrol", "reconfigure")
    cluster.run("sbatch", "--hold", "--job-name=kept", "--wrap=true", user=USER)
    cluster.stop_slurmctld()
    cluster.start_slurmctld()
    from_outside = [cluster.bin_dir / "squeue", "-ho%j", "-tPD"]
    assert subprocess.check_output(from_outside, env={}, text=True) == "kept\n"


def test_a_controller_that_dies_says_why(cluster):
    cluster.write("slurm.conf", BASE_CONF + "NoSuchKey=1\n")
    with pytest.raises(SandboxError, match="NoSuchKey"):
        cluster.start_slurmctld()


def test_the_slurm_user_can_run_our_python(cluster):
    version = cluster.run("slurm-tpu", "--version", user="slurm")
    assert version.stdout.startswith("slurm-tpu ")


def test_there_is_no_route_out(cluster):
    routes = cluster.run("ip", "route").stdout.splitlines()
    assert [route.split()[0] for route in routes] == ["10.0.0.0/8"]


def test_a_suite_brings_all_of_its_slurm(cluster, slurm_suite):
    if slurm_suite != "system":  # as on a machine with no Slurm of its own
        cluster.run("mount", "-t", "tmpfs", "tmpfs", "/etc/alternatives")
    cluster.write("slurm.conf", BASE_CONF)
    (version,) = {cluster.run(name, "-V").stdout for name in ("slurmctld", "slurmd", "srun")}
    assert {"bookworm": " 22.05.", "trixie": " 24.11."}.get(slurm_suite, "slurm") in version
