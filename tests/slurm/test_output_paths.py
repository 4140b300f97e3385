"""Where the guard lets a batch job write its output, on a real slurmctld."""

import pytest

from slurm_tpu.config.load import parse_config
from slurm_tpu.slurm.render.guard import container_mounts
from tests.slurm.sites import LiveSite, config_text, nodeset, share

SITE = """
SelectType=select/cons_tres
ScronParameters=enable
NodeName=cpu1 NodeAddr=10.0.0.91 State=CLOUD
PartitionName=cpu Nodes=cpu1
PartitionName=all Nodes=ALL
PartitionName=urgent Nodes=lab-one-[0-1]
"""
SHARES = [
    share("/home"),
    share("/home/ada/frozen", mount_options="hard,ro"),
    share("/scratch/ada"),
]
MOUNTS = ["/home/ada/runs:/runs", "/var/cache:/home/ada/cache", "/home:/view:ro"]


@pytest.fixture(scope="module")
def site(new_cluster):
    with new_cluster() as cluster:
        keys = {"network_storage": SHARES, "container": {"mounts": MOUNTS}}
        one = nodeset("one", "v6e-8", 2, partition_conf={"Default": "YES"}, **keys)
        bare = nodeset("bare", "v6e-8", 1, network_storage=[])
        yield LiveSite(cluster, SITE, one, bare).start()


def is_admitted(done):
    assert bool(done.returncode) == ("would be lost" in done.stderr), done.stderr
    return not done.returncode


def sbatch(site, options):
    return site.user("sbatch", "--hold", *options.split(), "--wrap=true")


@pytest.mark.parametrize(
    "options",
    [
        *("", "-o out/%j", "-o ../ben/x", "-o /tmp/../home//ada/./x", "-D /tmp -o /home/ada/x"),
        *("-o /scratch/%u/%x", "-o /runs/x", "-D /tmp -o none", "-e /dev/null", "-a 1-3"),
        *("-p cpu -o /tmp/x", "-p all -D /tmp", "-p bare -o /dev/null", "-p one : -p bare"),
        "-p cpu -o /tmp/x : -p one -o /tmp/x",
    ],
)
def test_output_that_is_kept_is_admitted(site, options):
    assert is_admitted(sbatch(site, options))


@pytest.mark.parametrize(
    "options",
    [
        *("-o /tmp/x", "-e /tmp/x", "-D /tmp", "-D /tmp -o x", "-D /tmp -o /home/ada/x -e y"),
        *("-o ../../tmp/x", "-o /home/../tmp/x", "-o /homework/x", "-J ../../tmp/x -o %x.out"),
        *(r"-o /scratch/%u/\x", r"-o /home/.\./tmp/x", "-o /scratch/%%u/x", "-o /dev/shm/x"),
        *("-o frozen/x", "-o cache/x", "-o /view/ada/x", "-p bare", "-p cpu,one -o /tmp/x"),
        *("-p one,bare", "-p urgent -o /tmp/x", "-a 1-3 -D /tmp", "-p one -o /tmp/x : -p cpu"),
    ],
)
def test_output_that_would_be_lost_is_refused(site, options):
    assert not is_admitted(sbatch(site, options))


def test_the_refusal_names_the_file_and_the_shared_folders(site):
    said = sbatch(site, "-D /tmp -o 100%s").stderr
    assert "/tmp/100%s" in said
    assert " /home, /runs, /scratch/ada." in said


def test_a_folder_counts_under_the_name_that_the_job_is_given(site):
    """sbatch resolves a link in its own working folder, and no host knows the login node's."""
    site.cluster.run("ln", "-s", "/run", "/home/ada/away")
    script = "cd away && sbatch --hold --wrap=true"
    assert not is_admitted(site.user("sh", "-c", script))
    assert is_admitted(site.user("sh", "-c", f"{script} -D /home/ada"))


def test_interactive_jobs_need_no_share(site):
    assert site.trial("srun", "-pbare", "-D/tmp", "-o/tmp/x") == "lab-bare-0"
    waited = site.user("salloc", "--hold", "--immediate=1", "-pbare", "-D/tmp", "true")
    assert "slurm-tpu" not in waited.stderr


@pytest.mark.parametrize(
    ("options", "update", "admitted"),
    [
        ("-p one", "StdOut=/tmp/x", False),
        ("-p one", "WorkDir=/tmp", False),
        ("-p one -o %x", "Name=../../tmp/x", False),
        ("-p one", "Partition=bare", False),
        ("-p cpu -e /tmp/x", "Partition=one", False),
        ("-p cpu -o /tmp/x", "Partition=one StdOut=/scratch/%u/x", True),
        ("-p one", "Partition=cpu StdOut=/tmp/x", True),
        ("-p one", "Name=other", True),
    ],
)
def test_an_update_cannot_move_the_output_onto_a_host(site, options, update, admitted):
    job = site.submit("--hold", *options.split())
    done = site.user("scontrol", "update", f"jobid={job}", *update.split())
    # With no slurmdbd, Slurm itself can fail a change of partition on a stale errno.
    assert ("permission denied" not in done.stderr) == admitted, done.stderr


@pytest.mark.suites("trixie", "sid")  # Debian 12 leaves scrontab out
@pytest.mark.parametrize(("path", "admitted"), [("/tmp/x", False), ("x", True)])
def test_scrontab_is_guarded_too(site, path, admitted):
    table = site.cluster.write("table", f"#SCRON -o {path}\n@yearly true\n")
    assert (site.user("scrontab", str(table)).returncode == 0) == admitted


def test_disks_and_mounts_keep_what_their_sources_keep():
    keys = {
        "network_storage": [share("/mnt/team")],
        "data_disks": [{"name": "work"}, {"name": "data", "read_only": True}],
        "container": {"mounts": ["/mnt:/host"]},
    }
    (made,) = parse_config(config_text(nodeset("one", "v6e-8", 1, **keys))).nodesets
    kept = {folder for folder, is_kept in container_mounts(made).items() if is_kept}
    assert kept == {"/mnt/team", "/mnt/disks/work", "/host/team", "/host/disks/work"}
