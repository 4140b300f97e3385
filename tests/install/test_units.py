"""The units that `install` writes, as the real systemd reads them."""

import os
import pwd
import subprocess
from pathlib import Path

import pytest

from slurm_tpu import share
from slurm_tpu.install.slurm_user import SlurmUser
from slurm_tpu.install.units import Units


def units_for(folder):
    user = SlurmUser(pwd.getpwnam("daemon"), folder / "slurm-tpu", folder / "slurm.conf")
    return Units(user, folder / "slurm-tpu.yaml", uses_munge=True)


def test_the_admins_own_directives_are_kept_and_ours_are_renewed():
    units, shipped = units_for(Path("/opt/new")), share.UNIT.read_text()
    added = ["Environment=A=1", 'Environment="B=2 3"', "LimitNOFILE=\\\n  9000"]
    old = "\n".join(
        [
            "[Unit]",
            "Requires=a.mount",
            "[Service]",
            "User=old",
            "Environment=SLURM_CONF=/old",
            *added,
        ]
    )

    text = units.text(shipped, old)

    unit, _, service = text.partition("[Service]")
    assert "Requires=a.mount" in unit
    assert all(f"\n{line}\n" in service for line in added)
    assert "old" not in text
    assert units.text(shipped, text) == text


@pytest.mark.long
@pytest.mark.parametrize("shipped", [share.UNIT, share.KEY_UNIT], ids=lambda path: path.name)
@pytest.mark.parametrize("name", ["plain", "a b%n;é"])
def test_systemd_accepts_the_unit_and_reads_its_paths_unchanged(tmp_path, shipped, name):
    folder = tmp_path / name
    folder.mkdir()
    (folder / "slurm-tpu").touch(0o755)
    unit = tmp_path / shipped.name
    unit.write_text(units_for(folder).text(shipped.read_text()))

    def verify(level):
        command = ["systemd-analyze", "verify", "--man=no", "--generators=no", unit]
        environment = os.environ | {"SYSTEMD_LOG_LEVEL": level}
        return subprocess.run(command, env=environment, capture_output=True, text=True, check=True)

    assert shipped.name not in verify("info").stderr
    dump = verify("debug").stdout
    assert f"Environment: SLURM_CONF={folder}/slurm.conf\n" in dump
    assert f"{folder}/slurm-tpu.yaml" in dump
