"""Installing packages, and turning upgrades off. Of the host's programs, apt-config is real."""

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


@pytest.fixture
def apt_with_locked_lists(program):
    """Another process holds the lock on the lists for so many updates. They start empty."""
    body = """
updates = sum("update" in call for call in calls)
if updates <= {locked}:
    sys.exit("E: Could not get lock" if "update" in args else "E: Unable to locate package")
"""
    return lambda locked: program("apt-get", body.format(locked=locked))


def test_an_install_outlasts_another_update_of_the_lists(apt_with_locked_lists, pauses):
    calls = apt_with_locked_lists(2)
    system.install_package("nfs-common")
    assert (calls()[-1][-1], len(pauses)) == ("nfs-common", 2)


def test_an_install_that_keeps_failing_gives_apts_words(apt_with_locked_lists, pauses):
    apt_with_locked_lists(99)
    with pytest.raises(system.BootError, match="Unable to locate"):
        system.install_package("nfs-common")
    assert 60 < sum(pauses) < 180


def test_a_try_that_took_long_is_not_repeated(apt_with_locked_lists, pauses, monkeypatch):
    calls = apt_with_locked_lists(99)
    monkeypatch.setattr(system.time, "monotonic", lambda: 120 * len(calls()))
    with pytest.raises(system.BootError):
        system.install_package("nfs-common")
    assert pauses == []
