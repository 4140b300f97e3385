"""Two users who take turns on one real host, whose image has folders that anyone can write to."""

import os

import pytest

from slurm_tpu.sandbox.cluster import UIDS, USER
from slurm_tpu.sandbox.images import REGISTRY
from tests.support import scenes
from tests.support.scenes import nodeset, until

pytestmark = pytest.mark.one_suite

NODE, OTHER_USER = "lab-solo-0", "slurm"
PLACES = "/tmp /var/tmp /dev/shm /dev/mqueue /tmp/tpu_logs /opt/open /scratch"
PLACES += " /run/slurm-tpu-notices/relayed"
LEAVE = f"""
    for place in {PLACES}; do touch $place/.left; done
    touch /homes/$USER/.left /scratch/share/work
    mkdir -p /tmp/left/deep /scratch/left/deep
    ln -s /home/{USER} /tmp/left-link; ln -s /home/{USER} /scratch/left-link
    echo changed >/opt/open/script; rm -r /opt/open/lib; ln -s /home/{USER} /opt/open/lib
    ipcmk -M 1024 -S 1 -Q
"""
LOOK = f"""
    ls -A {PLACES} /homes/{USER} 2>/dev/null | grep -c left
    cat /proc/sysvipc/* | grep -cw {UIDS[USER]}
    cat /opt/open/script /opt/open/lib/module 2>/dev/null || :
"""
UNTOUCHED = ["0", "0", "script", "module"]
# The site gives each user a folder on the host.
PROLOG = """\
#!/bin/sh
PATH=/usr/bin
mkdir -p /homes/$SLURM_JOB_USER && chown $SLURM_JOB_UID /homes/$SLURM_JOB_USER
"""


@pytest.fixture(scope="module")
def sandbox(new_sandbox):
    shares = [
        {"server_ip": "10.0.0.9", "remote_mount": remote, "local_mount": local}
        for remote, local in (("/home", "/home"), ("/team", "/scratch/share"))
    ]
    keys = {"container": {"mounts": ["/scratch"]}, "network_storage": shares, "preserve_tpu": True}
    config = scenes.config(nodeset("solo", docker_image=f"{REGISTRY}/open", **keys))
    site = {"slurm_conf": "Prolog=/etc/slurm/prolog\n", "files": {"prolog": PROLOG}}
    with new_sandbox(config, **site) as sandbox:
        tree, baked = sandbox.folder / "open", sandbox.folder / "skeleton/scratch"
        for path in (tree / "script", tree / "lib/module", baked / "from-the-boot-image"):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"{path.name}\n")
        (sandbox.folder / "exports/team").mkdir()
        for path in (tree, *tree.rglob("*"), baked, sandbox.folder / "exports/team"):
            path.chmod(0o777)
        env = {"PATH": "/opt/open:/usr/bin"}
        sandbox.registry.add_image("open", programs=["ipcmk"], trees={"/opt/open": tree}, env=env)
        yield sandbox


def shell(sandbox, user, script):
    command = ("srun", "-psolo", "sh", "-c", script)
    return sandbox.run(*command, user=user, timeout=scenes.PATIENCE).stdout.split()


def test_a_users_files_stay_until_another_user_comes_and_shares_are_untouched(sandbox):
    shell(sandbox, USER, LEAVE)
    before = sorted(os.listdir(sandbox.home / USER))
    (sandbox.home / USER / "kept").touch()
    assert shell(sandbox, USER, LOOK) == ["13", "3", "changed"]
    assert shell(sandbox, OTHER_USER, LOOK) == UNTOUCHED
    assert sorted(os.listdir(sandbox.home / USER)) == sorted([*before, "kept"])
    kept = ["/scratch/from-the-boot-image", "/scratch/share/work"]
    assert shell(sandbox, OTHER_USER, f"ls {' '.join(kept)}") == kept


def test_a_job_gains_no_privilege_and_roots_hooks_run_none_of_its_programs(sandbox):
    plant = "for name in rm sleep; do echo 'echo >/var/log/ran' >/opt/open/$name; done"
    shell(sandbox, USER, f"{plant}; chmod +x /opt/open/rm /opt/open/sleep")
    look = "grep NoNewPrivs /proc/self/status; [ ! -e /var/log/ran ] || echo ran"
    assert shell(sandbox, USER, look) == ["NoNewPrivs:", "1"]


def test_nothing_outlasts_a_restart_of_the_container(sandbox):
    def slurmd_started():
        node = sandbox.run("scontrol", "show", "node", NODE).stdout
        return node.partition("SlurmdStartTime=")[2].split()[0]

    shell(sandbox, USER, LEAVE)
    until(lambda: scenes.node_field(sandbox, NODE, "StateCompact") == ["idle"], "the epilog")
    before = slurmd_started()
    sandbox.host(NODE).run("docker", "restart", "slurmd")
    until(lambda: slurmd_started() != before, "slurmd to register again")
    assert shell(sandbox, OTHER_USER, LOOK) == UNTOUCHED


def test_nothing_outlasts_a_stop_and_start(sandbox):
    shell(sandbox, USER, LEAVE)
    sandbox.run("scontrol", "update", f"nodename={NODE}", "state=power_down")
    until(lambda: scenes.asleep(sandbox, NODE), "the TPU to stop")
    assert shell(sandbox, OTHER_USER, LOOK) == UNTOUCHED
    assert "DELETING" not in scenes.history(sandbox, NODE)


def test_a_job_moves_to_a_new_host_when_the_clean_up_fails(sandbox):
    shell(sandbox, OTHER_USER, "touch /tmp/.left")
    sandbox.host(NODE).run("mount", "--bind", "/usr/bin/false", "/usr/bin/nsenter")
    job = scenes.sbatch(sandbox, LOOK, "-psolo", "--open-mode=append")
    scenes.await_job(sandbox, job)
    lines = scenes.job_output(sandbox, job).splitlines()
    assert [line for line in lines if "prolog" not in line] == UNTOUCHED  # Slurm notes the failure
    assert "DELETING" in scenes.history(sandbox, NODE)
    assert "cannot remove its last user's files" in (sandbox.log / f"hosts/{NODE}.log").read_text()
