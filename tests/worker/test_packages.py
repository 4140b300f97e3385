"""Turning the host's upgrades off. `systemctl` and `snap` are stand-ins, and apt-config is real."""

import subprocess

import pytest

from slurm_tpu.worker import system
from slurm_tpu.worker.system import stop_upgrades

# As unattended-upgrade does, it ends in its own time once it is asked to.
UPGRADE = "trap 'asked=yes' TERM; echo started; read -r _ || read -r _; echo ${asked-no}"


@pytest.fixture(autouse=True)
def apt_folder(program, tmp_path, monkeypatch):
    program("systemctl", "sys.exit('System has not been booted with systemd')")
    program("snap")
    folder = tmp_path / "apt.conf.d"
    folder.mkdir()
    monkeypatch.setattr(system, "APT_SETTINGS", folder / system.APT_SETTINGS.name)
    monkeypatch.setattr(system, "UPGRADE_PID", tmp_path / "pid")
    return folder


def test_apts_daily_job_is_off_whatever_the_image_says(apt_folder, tmp_path):
    (apt_folder / "99update-notifier").write_text('APT::Periodic::Enable "1";\n')
    (tmp_path / "apt.conf").write_text(f'Dir::Etc::parts "{apt_folder}";\n')
    stop_upgrades()
    ask = ["/usr/bin/apt-config", "shell", "enabled", "APT::Periodic::Enable"]
    said = subprocess.check_output(ask, env={"APT_CONFIG": f"{tmp_path}/apt.conf"}, text=True)
    assert said == "enabled='0'\n"


@pytest.mark.parametrize(("name", "asked"), [("unattended-upgrade", "yes"), ("another", "no")])
def test_a_running_upgrade_is_asked_to_stop_and_not_waited_for(name, asked):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["sh", "-c", UPGRADE, name], **pipes) as process:
        process.stdout.readline()
        system.UPGRADE_PID.write_text(f"{process.pid}\n")
        stop_upgrades()
        assert process.communicate("\n")[0] == f"{asked}\n"
