import os
import signal
import subprocess
import sysconfig
from pathlib import Path

import pytest

from slurm_tpu.cli.main import main
from slurm_tpu.sandbox.namespace import wait_for

SANDBOX = [Path(sysconfig.get_path("scripts"), "slurm-tpu"), "sandbox"]

PRODUCTION_CONFIG = """\
cluster_name: prod
project_id: real-project
tpu: true
slurm: {controller: ctl.example.internal}
auth: {munge_key_file: /mnt/keys/munge.key}
network_storage:
  - {server_ip: filer.example.internal, remote_mount: /keys, local_mount: /mnt/keys, fs_type: nfs}
nodesets:
  old:
    zone: us-central2-b
    node_type: v4-8
    node_count_dynamic_max: 1
    docker_image: us-docker.pkg.dev/real-project/slurm/worker:1
    capacity: [{kind: reservation, reservation: projects/owner/reservations/big}]
    data_disks: [corpus]
    container: {mounts: ['/mnt/disks/corpus/tmp:/scratch']}
    services: [{name: serve, image: vllm/vllm-tpu}]
"""

UNSHARED_CONFIG = """\
cluster_name: prod
project_id: real-project
tpu: true
slurm: {controller: ctl.example.internal}
auth: {munge_key_file: /keys/munge.key}
nodesets:
  keyless: &one
    {zone: us-east5-b, node_type: v6e-8, node_count_dynamic_max: 1, docker_image: worker}
  keyed: &keyed
    <<: *one
    network_storage: [{server_ip: filer, remote_mount: /keys, local_mount: /keys}]
  scratch: {<<: *keyed, container: {mounts: [/scratch]}}
"""


def in_sandbox(script, *options):
    command = [*SANDBOX, *options, "--", "sh", "-c", script]
    return subprocess.run(command, capture_output=True, text=True, timeout=300)


@pytest.mark.slurm
def test_a_production_config_is_rehearsed_and_what_is_left_out_is_said(tmp_path):
    (tmp_path / "prod.yaml").write_text(PRODUCTION_CONFIG)
    job = "srun -p old sh -c 'id -un; hostname; ls -d /dev/accel3 /scratch'; exit 7"

    result = in_sandbox(job, "--config", tmp_path / "prod.yaml")

    assert result.stdout.split() == ["ada", "prod-old-0", "/dev/accel3", "/scratch"], result.stderr
    assert result.returncode == 7
    for left_out in ("slurm/worker:1", "serve", "data disks"):
        assert left_out in result.stderr


@pytest.mark.slurm
@pytest.mark.long
def test_a_rehearsal_fails_where_production_would(tmp_path):
    (tmp_path / "prod.yaml").write_text(UNSHARED_CONFIG)
    script = """
    sbatch -p keyed --wrap true 2>/dev/null; echo "no share for its output: $?"
    for name in keyed keyless scratch; do srun -p $name true; echo "$name: $?"; done
    """
    result = in_sandbox(script, "--config", tmp_path / "prod.yaml")
    assert result.stdout.splitlines() == [
        *("no share for its output: 1", "keyed: 0", "keyless: 1", "scratch: 1")
    ], result.stderr
    assert "/keys/munge.key" in result.stderr
    assert "/scratch" in result.stderr


@pytest.mark.slurm
@pytest.mark.long
def test_faults_are_injected_from_inside():
    script = """
    slurm-tpu sandbox --outage; slurm-tpu reconcile 2>/dev/null; echo "reconcile: $?"
    slurm-tpu sandbox --restore; slurm-tpu reconcile; echo "reconcile: $?"
    slurm-tpu sandbox --stockout us-east5-b
    srun -p solo true 2>&1 | grep -o 'no v6e-8 on_demand in us-east5-b'
    tpu=$(srun -p pod hostname | sort | head -1)
    echo listed: $(slurm-tpu sandbox --tpus | grep "^$tpu ")
    slurm-tpu sandbox --preempt $tpu
    timeout 120 sh -c 'until grep -qw preempted /var/*/slurm-tpu/events.jsonl; do
        slurm-tpu reconcile; sleep 1; done'; echo "preempted: $?"
    slurm-tpu sandbox --stockout us-east5-z; echo "unknown zone: $?"
    slurm-tpu sandbox --preempt nobody; echo "unknown TPU: $?"
    """
    result = in_sandbox(script, "--no-reconciler")
    said = result.stdout.splitlines()
    assert [line for line in said if line.startswith(("reconcile:", "unknown"))] == [
        "reconcile: 1",
        "reconcile: 0",
        "unknown zone: 2",
        "unknown TPU: 1",
    ], result.stderr
    assert "no v6e-8 on_demand in us-east5-b" in said
    (listed,) = (line.split()[2:] for line in said if line.startswith("listed:"))
    assert listed == ["us-east5-a", "v6e-16", "spot", "READY"]
    assert "preempted: 0" in said


@pytest.mark.slurm
def test_salloc_runs_steps_and_slurmctld_restarts_even_after_a_bad_edit():
    script = """
    salloc -Q srun id -un
    echo Nonsense=1 >>/etc/slurm/slurm.conf
    slurm-tpu sandbox --restart-slurmctld; echo "bad edit: $?"
    sed -i 's/^Nonsense=1/PartitionName=added Nodes=cpu0/' /etc/slurm/slurm.conf
    slurm-tpu sandbox --restart-slurmctld >/dev/null && srun -p added hostname
    """
    result = in_sandbox(script, "--no-reconciler")
    assert result.stdout.splitlines() == ["ada", "bad edit: 1", "cpu0"], result.stderr
    assert "Nonsense" in result.stderr


def descendants(root):
    """Pairs of process id and start time, as an id alone may be used again."""
    listing = subprocess.check_output(["ps", "-eo", "pid=,ppid=,lstart="], text=True)
    rows = [line.split(maxsplit=2) for line in listing.splitlines()]
    family = {str(root)}
    while more := {pid for pid, parent, _ in rows if parent in family} - family:
        family |= more
    return {(pid, started) for pid, _, started in rows if pid in family}


@pytest.mark.slurm
@pytest.mark.parametrize("end", [signal.SIGINT, signal.SIGKILL], ids=["ctrl-c", "kill-9"])
def test_nothing_is_left_behind(end):
    script = "srun -p solo true; command -v srun; sleep 600"
    with subprocess.Popen(
        ["env", "--default-signal", *SANDBOX, "--", "sh", "-c", script],
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as sandbox:
        folder = Path(sandbox.stdout.readline()).parents[1]
        processes = descendants(sandbox.pid)

        def traces():
            cgroups = Path("/sys/fs/cgroup")
            places = (folder.parent, cgroups, *cgroups.glob("*/"))
            return [place for place in places if (place / folder.name).exists()]

        assert len(traces()) > 1
        assert folder.name not in Path("/proc/mounts").read_text()
        (os.killpg if end == signal.SIGINT else os.kill)(sandbox.pid, end)

    wait_for(lambda: not traces(), "the folder and the cgroups to go")
    wait_for(lambda: processes.isdisjoint(descendants(0)), "every process to end")


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["--outage"], "only inside a sandbox"),
        (["--restart-slurmctld"], "only inside a sandbox"),
        (["--slurm", "../etc"], "not a Debian suite"),
        (["--config", "/no/such.yaml"], "/no/such.yaml"),
    ],
)
def test_bad_usage_is_refused(arguments, complaint, capsys):
    assert main(["sandbox", *arguments]) == 2
    assert complaint in capsys.readouterr().err
