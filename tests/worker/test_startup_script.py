import ast
import random
import subprocess
import sys
from pathlib import Path

import pytest

from slurm_tpu import worker
from slurm_tpu.core.model.site import Hook, Include
from slurm_tpu.errors import Error
from slurm_tpu.hosts.metadata import startup_script
from slurm_tpu.worker import containers

HOSTILE = "$(reboot) `reboot` '\"; END"


def test_no_setting_reaches_the_script(make_metadata, make_settings):
    keys = {"services": [{"name": "a", "image": "a", "command": [HOSTILE], "env": {"A": HOSTILE}}]}
    assert make_metadata(**keys)["startup-script"] == make_metadata()["startup-script"]
    (service,) = make_settings(**keys).services
    assert (service.command, service.env) == ([HOSTILE], {"A": HOSTILE})


def test_metadata_names_the_image_and_stays_small(make_metadata):
    metadata = make_metadata()
    assert metadata["slurm_docker_image"] == "example.test/worker:1"
    assert sum(map(len, metadata.values())) < 128 * 1024


def test_hooks_too_big_for_metadata_are_named(make_metadata):
    hook = Hook("Epilog", "/etc/slurm/epilog", random.Random(0).randbytes(300_000))
    with pytest.raises(Error, match=r"/etc/slurm/epilog.*TPU metadata holds 262144"):
        make_metadata(hooks=[hook])


def test_hooks_must_fit_beside_the_script_and_the_nodesets_own_metadata(make_metadata):
    hook = Hook("Epilog", "/etc/slurm/epilog", random.Random(0).randbytes(150_000))
    assert make_metadata(hooks=[hook])
    with pytest.raises(Error, match="/etc/slurm/epilog"):
        make_metadata(hooks=[hook], metadata={"own": "x" * 250_000})


def test_the_script_unpacks_an_agent_that_needs_only_the_standard_library(tmp_path, program):
    started = program("python3")
    script = startup_script().replace("/run/slurm-tpu-agent", str(tmp_path / "agent"))
    subprocess.run(["sh"], input=script, text=True, check=True)

    ((*_, agent),) = started()
    load = "import sys; sys.path.insert(0, sys.argv[1]); import slurm_tpu.worker.agent as a; "
    show = "print(a.__cached__); print(a.containers.script('hook.sh').decode(), end='')"
    found = subprocess.check_output([sys.executable, "-IS", "-c", load + show, agent], text=True)
    compiled, hook = found.split("\n", 1)
    assert Path(compiled).is_relative_to(agent)
    assert Path(compiled).exists()  # so the agent's other processes compile nothing
    assert hook == containers.script("hook.sh").decode()


def test_the_agents_syntax_is_python_3_8():
    paths = list(Path(worker.__file__).parent.glob("*.py"))
    assert paths
    for path in paths:
        ast.parse(path.read_text(), path.name, feature_version=(3, 8))


def test_an_included_file_on_a_mount_is_not_copied(make_settings):
    paths = ("/opt/slurm/etc/a.conf", "/opt/slurm-old/b.conf", "more/c.conf")
    share = {"server_ip": "10.0.0.9", "remote_mount": "/x", "local_mount": "/opt/slurm"}
    site = {"includes": tuple(Include(path, b"") for path in paths)}
    assert tuple(make_settings(site=site, network_storage=[share]).includes) == paths[1:]
