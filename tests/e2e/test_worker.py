"""What happens on a slice, seen from real jobs in real containers."""

import json

import pytest

from slurm_tpu.sandbox import images, machines, namespace
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.worker import system
from slurm_tpu.worker.protocol import KIT
from tests.support import scenes
from tests.support.scenes import nodeset, srun, until

pytestmark = pytest.mark.one_suite

KEY_FILE = "/home/keys/munge.key"  # on a share that every container sees
TOOLS = f"{images.REGISTRY}/tools"
SITE_HOOK = """\
#!/bin/sh
/bin/true
case $SLURM_SCRIPT_CONTEXT in
    prolog_task) echo export FROM_THE_SITE=yes ;;
    *) echo "$SLURM_SCRIPT_CONTEXT" >>"/tmp/site-hooks-$SLURM_JOB_ID" ;;
esac
"""
# Fails once, and is ready only some time after its restart.
SERVER = "[ -e /tried ] || { touch /tried; exit 1; }; sleep 1; touch /ready; exec sleep 9999"
SERVICES = [
    {
        "name": "server",
        "image": TOOLS,
        "command": ["sh", "-c", SERVER],
        "tpu": True,
        "readiness": {"command": ["test", "-e", "/ready"]},
    },
    {"name": "logs", "image": TOOLS, "command": ["sleep", "9999"]},
]
BAD_SHARE = {"remote_mount": "none", "local_mount": "/data", "fs_type": "nosuchfs"}


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    """The site has its own Prolog and TaskProlog. It has no Epilog, which is thus /bin/true."""
    config = scenes.config(
        nodeset("pod", "v5p-16", slices=2, spot=True),
        nodeset("solo", slices=2, container={"env": {"FROM_THE_CONFIG": "$(a) b"}}),
        nodeset("serve", "v6e-4", services=SERVICES),
        nodeset("typo", docker_image=f"{images.REGISTRY}/missing"),
        nodeset("nomount", network_storage=[BAD_SHARE]),
        auth={"munge_key_file": KEY_FILE},
    )
    hooks = "Prolog=/etc/slurm/site-hook\nTaskProlog=/etc/slurm/site-hook\n"
    with new_sandbox(config, slurm_conf=hooks, files={"site-hook": SITE_HOOK}) as sandbox:
        sandbox.registry.add_image("tools", slurm=False)
        awake = "lab-pod-[0-3],lab-solo-[0-1],lab-serve-0"
        sandbox.run("scontrol", "update", f"nodename={awake}", "state=power_up")
        until(lambda: set(scenes.node_field(sandbox, awake, "StateCompact")) == {"idle"}, "boots")
        yield sandbox


def shell(sandbox, options, script):
    """Each task's output, by rank."""
    lines = srun(sandbox, "--label", *options.split(), "sh", "-c", script).stdout.splitlines()
    return [line.partition(": ")[2] for line in sorted(lines, key=lambda line: line[0])]


def inside(sandbox, node, script, container="slurmd"):
    return sandbox.host(node).run("docker", "exec", container, "sh", "-c", script).stdout


def test_a_batch_job_that_exports_nothing_gets_a_login_environment(sandbox):
    job = scenes.sbatch(sandbox, "echo $HOME $PJRT_DEVICE", "-psolo", "--export=NONE")
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job) == f"/home/{USER} TPU\n"


def test_ranks_follow_worker_order_and_know_their_slice(sandbox):
    facts = "$SLURM_TPU_ZONE $SLURM_TPU_TIER $SLURM_TPU_TYPE $SLURM_TPU_TOPOLOGY $PJRT_DEVICE"
    assert shell(
        sandbox, "-ppod -wlab-pod-[2-3]", f"echo $(hostname) $SLURM_TPU_WORKER_ID {facts}"
    ) == [
        "lab-pod-2 0 us-east5-b spot v5p-16 2x2x2 TPU",
        "lab-pod-3 1 us-east5-b spot v5p-16 2x2x2 TPU",
    ]


def test_the_users_values_win_and_cpu_jobs_get_none(sandbox):
    script = 'echo "$PJRT_DEVICE,$FROM_THE_CONFIG"'
    assert shell(sandbox, "-psolo --export=ALL,PJRT_DEVICE=CPU", script) == ["CPU,$(a) b"]
    assert shell(sandbox, "-pcpu", script) == [","]


def test_names_resolve_across_single_host_slices(sandbox):
    found = shell(sandbox, "-psolo -N2", "getent hosts lab-solo-0 lab-solo-1")
    addresses = scenes.node_field(sandbox, "lab-solo-[0-1]", "NodeAddr")
    expected = [[address, f"lab-solo-{n}"] for n, address in enumerate(addresses)]
    assert [line.split() for line in found] == expected * 2


def test_a_heterogeneous_job_is_a_multislice(sandbox):
    """Its first component has the later names, so Slurm's own node list misleads."""
    script = """echo $MEGASCALE_SLICE_ID/$MEGASCALE_NUM_SLICES $MEGASCALE_COORDINATOR_ADDRESS \
        $(getent hosts ${JAX_COORDINATOR_ADDRESS%:*})"""
    (first,) = scenes.node_field(sandbox, "lab-pod-2", "NodeAddr")
    assert shell(sandbox, "-ppod -wlab-pod-[2-3] : -ppod", script) == [
        f"{slice_id}/2 {first} {first} lab-pod-2" for slice_id in (0, 0, 1, 1)
    ]


def test_accounts_match_the_controllers_whatever_the_image_says(sandbox):
    expected = [sandbox.run("id", "-u", name).stdout.strip() for name in ("slurm", USER)]
    assert expected[0] != str(images.IMAGE_SLURM_UID)
    assert shell(sandbox, "-psolo", f"id -u slurm; id -u {USER}; id -un") == [*expected, USER]


def test_the_sites_hooks_still_run_and_true_is_still_true(sandbox):
    script = "/bin/true && echo $FROM_THE_SITE $SLURM_JOB_ID"
    (output,) = shell(sandbox, "-psolo -wlab-solo-0", script)
    from_the_site, job = output.split()
    assert from_the_site == "yes"
    assert inside(sandbox, "lab-solo-0", f"cat /tmp/site-hooks-{job}") == "prolog_slurmd\n"


def test_a_job_can_reach_neither_the_key_nor_docker(sandbox):
    host = sandbox.host("lab-solo-0")
    secrets = [KEY_FILE, "/run/slurm-tpu/munge.key", "/var/run/docker.sock"]
    host.run("test", "-s", f"/var/lib/slurm-tpu{KEY_FILE}", "-a", "-S", secrets[2])
    script = f"for f in /etc/hosts {' '.join(secrets)}; do [ ! -r $f ] || echo $f; done"
    assert shell(sandbox, "-psolo -wlab-solo-0", script) == ["/etc/hosts"]
    as_root = f"wc -c <{KEY_FILE}; [ -e {secrets[2]} ] || echo no socket"
    assert inside(sandbox, "lab-solo-0", as_root) == "0\nno socket\n"


def test_jobs_see_the_sites_homes_and_the_host_keeps_its_own(sandbox):
    assert USER in shell(sandbox, "-psolo -wlab-solo-0", "ls /home")
    assert sandbox.host("lab-solo-0").run("ls", "/home").stdout == ""


def test_a_slice_whose_addresses_are_unknown_learns_them_from_slurm(sandbox):
    host = sandbox.host("lab-serve-0")
    host.run("sh", "-c", "cat /etc/hosts >/run/slurm-tpu/private/hosts")
    host.run("sh", "-c", "echo lab-serve-0 >/var/lib/slurm-tpu/kit/unresolved")
    (found,) = shell(sandbox, "-pserve", "getent hosts lab-serve-0")
    assert found.split() == [*scenes.node_field(sandbox, "lab-serve-0", "NodeAddr"), "lab-serve-0"]


def test_cgroups_that_cannot_be_laid_out_do_not_stop_the_start(sandbox):
    """This kernel has cgroup v1, so a read-only folder plays a v2 tree. munged ends the run."""
    script = f"""
        mkdir -p /trial && cd /trial && echo cpu >cgroup.controllers
        printf '#!/bin/sh\\necho munged was started\\nexit 1\\n' >munged && chmod +x munged
        docker inspect --format='{{{{join .Config.Env "\\n"}}}}' slurmd >env
        docker run --rm --network=none --env-file=env --entrypoint=/bin/sh \\
            -v /trial/munged:/usr/local/sbin/munged -v /trial:/sys/fs/cgroup:ro \\
            -v /var/lib/slurm-tpu/kit:{KIT}:ro \\
            "$(docker inspect --format='{{{{.Image}}}}' slurmd)" {KIT}/entrypoint.sh 2>&1"""
    said = sandbox.host("lab-serve-0").run("sh", "-c", script, check=False).stdout
    assert "munged was started" in said, said


def test_only_the_tpus_owner_has_its_devices(sandbox):
    listing = "ls /dev/vfio 2>/dev/null || :"
    devices = ["0", "1", "2", "3", "vfio"]
    assert shell(sandbox, "-ppod -wlab-pod-[0-1]", f"cat /dev/vfio/0 && {listing}") == devices * 2
    assert shell(sandbox, "-pserve", listing) == []
    assert {
        name: inside(sandbox, "lab-serve-0", listing, name).split()
        for name in ("slurm-tpu-server", "slurm-tpu-logs", "slurmd")
    } == {"slurm-tpu-server": devices, "slurm-tpu-logs": [], "slurmd": []}
    log = (sandbox.log / "hosts/lab-serve-0.log").read_text()
    assert "removed from the slurmd container, for service server" in log


def test_slurmd_waited_for_a_service_that_was_restarted(sandbox):
    ready = inside(sandbox, "lab-serve-0", "stat -c %.3Y /ready", "slurm-tpu-server")
    started = inside(sandbox, "lab-serve-0", "stat -c %.3Y /run/slurm/path")
    assert float(ready) < float(started)


def test_the_next_job_finds_nothing_of_the_last(sandbox):
    litter = "/tmp/libtpu_lockfile /dev/shm/left"
    leave = f"""touch {litter}; setsid sleep 999 </dev/vfio/0 >/dev/null 2>&1 &
        sleep 0.2; [ -d /proc/$! ] && echo $!"""
    (pid,) = shell(sandbox, "-psolo -wlab-solo-0", leave)
    look = f"for f in /tmp {litter} /proc/{pid}; do [ ! -e $f ] || echo $f; done"
    assert shell(sandbox, "-psolo -wlab-solo-0", look) == ["/tmp"]


def test_a_job_outlives_a_second_startup_and_a_slurmd_crash(sandbox):
    script = "echo begun; until [ -e go ]; do sleep 0.1; done; echo ended"
    job = scenes.sbatch(sandbox, script, "-psolo", "-wlab-solo-0")
    until(lambda: scenes.job_output(sandbox, job), "the job to begin")
    host = sandbox.host("lab-solo-0")

    def slurmd():
        lines = host.run("docker", "top", "slurmd", "-opid,args").stdout.splitlines()
        return next((line.split() for line in lines if "--conf-server" in line), None)

    first = slurmd()
    metadata = {"GCE_METADATA_HOST": f"{namespace.CONTROLLER_ADDRESS}:{machines.METADATA_PORT}"}
    host.run("/var/startup-script", env=metadata)
    assert slurmd() == first

    host.run("sh", "-c", f"kill -KILL {first[0]}")
    second = until(lambda: (now := slurmd()) != first and now, "slurmd to start again")
    assert ("-b" in first, "-b" in second) == (True, False)

    (sandbox.home / USER / "go").touch()
    scenes.await_job(sandbox, job)
    assert scenes.job_output(sandbox, job) == "begun\nended\n"
    assert scenes.job_field(sandbox, job, "RestartCnt") == "0"


def test_slurmd_comes_back_after_a_restart_of_docker(sandbox):
    host = sandbox.host("lab-solo-0")

    def started():
        form = "--format={{if .State.Running}}{{.State.StartedAt}}{{end}}"
        return host.run("docker", "inspect", form, "slurmd", check=False).stdout.strip()

    def slurmd_started():
        node = sandbox.run("scontrol", "show", "node", "lab-solo-0").stdout
        return node.partition("SlurmdStartTime=")[2].split()[0]

    before, registered = started(), slurmd_started()
    host.run("sh", "-c", 'kill "$(cat /run/docker.pid)"')
    until(lambda: started() not in ("", before), "the container to start again")
    until(lambda: slurmd_started() != registered, "slurmd to register again")
    assert shell(sandbox, "-psolo -wlab-solo-0", "hostname") == ["lab-solo-0"]
    assert "DELETING" not in scenes.history(sandbox, "lab-solo-0")


def test_huge_pages_are_turned_on_but_not_in_this_machines_kernel(sandbox):
    host = sandbox.host("lab-solo-0")
    assert (
        host.run("stat", "--file-system", "--format=%T", system.HUGE_PAGES_SWITCH).stdout
        == "tmpfs\n"
    )
    assert host.run("cat", system.HUGE_PAGES_SWITCH).stdout == "always\n"


def test_a_failed_boot_gives_its_host_stage_and_cause(sandbox):
    causes = {"typo": ("pull", "manifest unknown"), "nomount": ("mounts", "mount: /data: ")}
    jobs = {name: scenes.start_srun(sandbox, f"-p{name}", "true") for name in causes}
    for name, (stage, cause) in causes.items():
        jobs[name].communicate(timeout=scenes.PATIENCE)  # less than ResumeTimeout
        assert jobs[name].returncode
        (reason,) = scenes.node_field(sandbox, f"lab-{name}-0", "Reason")
        assert [word for word in (f"lab-{name}-0", stage, cause) if word not in reason] == []


def test_a_slice_whose_device_stays_busy_is_replaced(sandbox):
    hold = ("sh", "-c", "exec sleep 999 </dev/vfio/1")
    sandbox.host("lab-solo-1").run("docker", "exec", "--detach", "slurmd", *hold)
    srun(sandbox, "-psolo", "-wlab-solo-1", "true")
    until(lambda: "DELETING" in scenes.history(sandbox, "lab-solo-1"), "the slice to go")
    assert "/dev/vfio/1 is still busy" in (sandbox.log / "hosts/lab-solo-1.log").read_text()


def test_explain_names_the_file_that_stopped_a_launch(sandbox):
    job = scenes.sbatch(sandbox, "true", "-ppod", "--chdir=/home/nowhere")
    scenes.await_job(sandbox, job, "FAILED")
    told = json.loads(sandbox.run("slurm-tpu", "explain", job, "--json", user=USER).stdout)
    (cause,) = told["story"]["launch_failures"]
    assert f"/home/nowhere/slurm-{job}.out" in cause
