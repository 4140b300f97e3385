"""Which of several controllers is in control, from Slurm's heartbeat file and `scontrol ping`."""

import re
import socket
import struct

import pytest

from slurm_tpu.slurm.client import SlurmClient

HERE = socket.gethostname().partition(".")[0]


def client(folder, hosts, in_control, up=()):
    """Returns a client whose scontrol shows the controllers in `up` as UP, and notes its runs."""
    lines = [f"SlurmctldHost={host}(10.0.0.{n})" for n, host in enumerate(hosts, start=1)]
    (folder / "slurm.conf").write_text("\n".join([*lines, f"StateSaveLocation={folder}"]))
    if in_control is not None:
        (folder / "heartbeat").write_bytes(struct.pack("!QQ", 1_700_000_000, in_control))
    pings = (f"echo 'Slurmctld(x) at {h} is {'UP' if h in up else 'DOWN'}'" for h in hosts)
    (folder / "scontrol").write_text("\n".join(["#!/bin/sh", f"touch {folder}/ran", *pings]))
    (folder / "scontrol").chmod(0o755)
    return SlurmClient(str(folder), folder / "slurm.conf")


@pytest.mark.parametrize(
    ("hosts", "in_control", "up", "standby"),
    [
        (["other", HERE], 0, ["other", HERE], True),
        ([HERE, "other"], 1, ["other"], True),
        (["other", HERE], 1, ["other", HERE], False),
        (["other", HERE], 0, [HERE], False),
        (["other", HERE], None, ["other", HERE], False),
        (["other", HERE], 2, ["other", HERE], False),
        (["other", "third"], 0, ["other", "third"], False),
    ],
)
def test_a_controller_is_on_standby_only_while_another_is_in_control(
    tmp_path, hosts, in_control, up, standby
):
    assert client(tmp_path, hosts, in_control, up).is_standby() is standby


def test_a_single_controller_runs_no_command_to_learn_that(tmp_path):
    assert not client(tmp_path, [HERE], 0, [HERE]).is_standby()
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("in_control", "tried"), [(0, ["10.0.0.1", "10.0.0.2"]), (1, ["10.0.0.2"])]
)
def test_after_a_takeover_no_command_waits_for_the_primary(tmp_path, in_control, tried):
    slurm = client(tmp_path, ["other", HERE], in_control)
    (tmp_path / "squeue").write_text(f'#!/bin/sh\ncat "$SLURM_CONF" >{tmp_path}/read')
    (tmp_path / "squeue").chmod(0o755)
    slurm.jobs()
    assert re.findall(r"\((.*)\)", (tmp_path / "read").read_text()) == tried
