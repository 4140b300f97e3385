import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from slurm_tpu.checks.audit import audit, read_installation
from slurm_tpu.checks.finding import error
from slurm_tpu.cli.main import main
from slurm_tpu.config.load import load_config
from tests.slurm.sites import config_text, nodeset

SITE = "ClusterName=lab\nGresTypes=gpu\nNodeName=cpu1\n"


@pytest.fixture
def etc(tmp_path, monkeypatch):
    folder = tmp_path / "etc"
    folder.mkdir()
    (folder / "slurm.conf").write_text(SITE)
    (folder / "slurm-tpu.yaml").write_text(config_text())
    monkeypatch.setenv("SLURM_CONF", str(folder / "slurm.conf"))
    monkeypatch.delenv("SLURM_TPU_CONFIG", raising=False)
    return folder


@pytest.fixture
def report(capsys):
    def report(*options, version=("--slurm-version", "24.11")):
        assert main(["render", "--json", *version, *map(str, options)]) == 0
        return json.loads(capsys.readouterr().out)

    return report


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def executable(path, text="#!/bin/sh\n"):
    path.parent.mkdir(exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


def test_once_its_steps_are_taken_a_second_render_changes_nothing(etc, report):
    first = report()
    assert (etc / "slurm.conf").read_text() == SITE
    assert (len(first["written"]), len(first["steps"]), first["warnings"]) == (4, 3, [])
    for step in first["steps"]:
        with open(step["file"], "a") as file:
            print(step["line"], file=file)
    before = contents(etc)

    second = report()

    assert (second["written"], second["steps"], second["changes"]) == ([], [], first["changes"])
    assert contents(etc) == before


def test_it_tells_a_person_the_changes_and_the_lines(etc, capsys):
    assert main(["render", "--slurm-version", "22.05.8"]) == 0
    said = capsys.readouterr().out
    assert "GresTypes=gpu,tpu (was gpu)" in said
    assert "TreeWidth=65533 (was Slurm's default, 50)" in said
    assert f"In {etc}/slurm.conf, add as the last line:\n  Include slurm-tpu.conf\n" in said
    assert f'dofile("{etc}/slurm-tpu-submit.lua")' in said


def test_a_file_of_the_sites_stops_every_write(etc, capsys):
    (etc / "slurm-tpu-topology.conf").write_text("SwitchName=mine Nodes=cpu1\n")
    before = contents(etc)
    assert main(["render", "--slurm-version", "24.11"]) == 2
    assert "slurm-tpu-topology.conf was not written by slurm-tpu" in capsys.readouterr().err
    assert contents(etc) == before


@pytest.mark.parametrize(
    "line",
    [
        "SuspendExcParts=pod",
        "SuspendExcNodes=ALL",
        "SelectTypeParameters=CR_CPU,CR_LLN",
        "SchedulerParameters=bf_busy_nodes",
        "JobSubmitPlugins=all_partitions",
        "PartitionName=urgent Nodes=lab-pod-[0-7] LLN=YES",
        "PartitionName=cpu Nodes=cpu1 Alternate=pod",
        "AuthType=auth/slurm",
    ],
)
def test_what_check_calls_an_error_is_written_only_by_force(etc, report, capsys, line):
    (etc / "slurm.conf").write_text(SITE + line)
    before = contents(etc)
    assert main(["render", "--slurm-version", "24.11"]) == 2
    refusal = capsys.readouterr().err
    assert contents(etc) == before

    forced = report("--force")
    (named,) = (each["message"] for each in forced["warnings"] if each["severity"] == "error")
    checked = audit(
        load_config(etc / "slurm-tpu.yaml"), read_installation(etc / "slurm.conf"), None
    )
    assert forced["written"]
    assert named in refusal
    assert named in [each.message for each in checked if each.level == "error"]


def test_one_refusal_lists_every_error_and_force_overrides_none_that_stops_slurmctld(
    etc, capsys, monkeypatch
):
    monkeypatch.setattr(
        "slurm_tpu.checks.config.check_warm", lambda _: [error("pod", "its own fault", "mend it")]
    )
    (etc / "slurm.conf").write_text(f"{SITE}SuspendExcParts=pod\nNodeName=lab-pod-0\n")
    assert main(["render", "--slurm-version", "24.11"]) == 2
    refusal = capsys.readouterr().err
    assert all(each in refusal for each in ("slurm.conf:4:", "slurm.conf:5:", "its own fault"))
    assert main(["render", "--slurm-version", "24.11", "--force"]) == 2
    assert not (etc / "slurm-tpu.conf").exists()


def test_a_full_disk_leaves_the_last_render_whole(etc, report, mocker, capsys):
    report()
    (etc / "slurm-tpu.yaml").write_text(config_text(cluster_name="other"))
    before = contents(etc)
    mocker.patch("os.fsync", side_effect=[None, OSError(28, "No space left on device")])
    assert main(["render", "--slurm-version", "24.11"]) == 1
    assert "No space left" in capsys.readouterr().err
    assert contents(etc) == before


def test_everyone_can_read_the_files_whatever_the_umask(etc, report):
    previous = os.umask(0o077)
    try:
        report("--out", etc / "new/deeper")
    finally:
        os.umask(previous)
    modes = {path.name: path.stat().st_mode & 0o777 for path in (etc / "new/deeper").iterdir()}
    assert (modes["slurm-tpu.conf"], modes["slurm-tpu-prolog.sh"]) == (0o644, 0o755)


def test_it_needs_no_slurm_and_says_what_it_assumed(etc, tmp_path, report, mocker):
    (etc / "slurm.conf").unlink()
    config = (etc / "slurm-tpu.yaml").rename(tmp_path / "elsewhere.yaml")
    mocker.patch.object(shutil, "which", return_value=None)
    made = report("--config", config, "--out", tmp_path / "out", version=())
    fixes = " ".join(warning["fix"] for warning in made["warnings"])
    assert made["slurm_version"] == "22.05"
    for fix in ("--slurm-version", "--slurm-conf", f"--out {etc}", f"{etc}/slurm-tpu.yaml"):
        assert fix in fixes


def test_the_version_comes_from_the_slurmctld_beside_bin_dir(etc, tmp_path, report):
    executable(tmp_path / "sbin/slurmctld", '#!/bin/sh\n[ "$1" = -V ] && echo slurm 25.11.3\n')
    slurm = {"controller": "ctl:6817", "bin_dir": str(tmp_path / "bin")}
    (etc / "slurm-tpu.yaml").write_text(config_text(slurm=slurm))
    assert report(version=())["slurm_version"] == "25.11"


def test_the_programs_are_the_installed_ones_or_those_named(etc, tmp_path, report):
    def resume_program():
        return (etc / "slurm-tpu.conf").read_text().split("\nResumeProgram=")[1].split("\n")[0]

    report()
    assert Path(resume_program()).name == "slurm-tpu-resume"
    assert os.access(resume_program(), os.X_OK)
    for name in ("resume.py", "suspend.py", "resume_fail.py"):
        executable(tmp_path / "my scripts" / name)
    report("--programs", tmp_path / "my scripts")
    assert resume_program() == f'"{tmp_path}/my scripts/resume.py"'


def test_a_folder_that_the_slurm_user_cannot_enter_is_named(etc, report):
    (etc / "slurm.conf").write_text("SlurmUser=nobody\n")
    etc.chmod(0o700)
    messages = [warning["message"] for warning in report()["warnings"]]
    assert any(text.endswith(f"SlurmUser nobody, who needs {etc}") for text in messages)


def test_staged_files_name_their_final_folder(etc, tmp_path, report):
    assert report("--out", tmp_path / "stage", "--install-dir", etc)["warnings"] == []
    assert f"={etc}/slurm-tpu-prolog.sh\n" in (tmp_path / "stage/slurm-tpu.conf").read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--slurm-version", "latest"], "not a Slurm version"),
        (["--slurm-version", "21.08"], "too old"),
        (["--slurm-conf", "/no/such/slurm.conf"], "no file /no/such/slurm.conf"),
        (["--programs", "/no/such"], "/no/such lacks the executable programs"),
    ],
)
def test_bad_usage(etc, capsys, options, message):
    assert main(["render", *options]) == 2
    assert message in capsys.readouterr().err


def test_the_dofile_goes_before_a_final_return(etc, report):
    lines = ["function slurm_job_submit()", "  return 0", "end", "return 0 -- the end"]
    (etc / "job_submit.lua").write_text("\n".join(lines))
    step = report()["steps"][-1]
    assert step["action"] == "add just before the `return` on line 4"
    (etc / "job_submit.lua").write_text("\n".join([*lines[:3], step["line"], lines[3]]))
    assert "job_submit.lua" not in report()["steps"][-1]["file"]


def test_odd_names_stay_text_in_both_scripts(etc, tmp_path, report):
    odd = "x]]\\\\'$(touch${IFS}pwned)`id`%s\u00e9"
    site = f"NodeName=n1\nPartitionName={odd} Nodes=ALL\nPrologSlurmctld=/{odd}\n"
    (etc / "slurm.conf").write_text(site)
    report(version=("--slurm-version", "22.05"))
    name = odd.replace("\\\\", "\\")
    probe = """slurm = {SUCCESS = 0}; dofile("slurm-tpu-submit.lua")
        local job = {partition = os.getenv("NAME")}
        slurm_job_submit(job, {}); print(job.exc_nodes)"""
    run = {"cwd": etc, "capture_output": True, "text": True, "env": {**os.environ, "NAME": name}}

    assert subprocess.run(["lua5.1", "-e", probe], **run).stdout == "lab-pod-[0-7]\n"
    assert "No such file" in subprocess.run([etc / "slurm-tpu-prolog.sh"], **run).stderr
    assert not (etc / "pwned").exists()


def test_queued_jobs_are_warned_of_when_the_topology_turns_optional(etc, report):
    report()
    (etc / "slurm.conf").write_text(f"{SITE}MaxNodeCount=20\n")
    (warning,) = report()["warnings"]
    assert "switches=1" in warning["fix"]
    assert report()["warnings"] == []


NEWEST = ("--slurm-version", "26.05")
POD_PARTITION = "PartitionName=urgent Nodes=lab-pod-[0-7]"


def set_topology(etc, topology):
    slurm = {"controller": "ctl:6817", "topology": topology}
    (etc / "slurm-tpu.yaml").write_text(config_text(slurm=slurm))


def has_blocks(etc):
    return "Topology=slurm-tpu-4" in (etc / "slurm-tpu.conf").read_text()


@pytest.mark.parametrize(
    ("version", "line", "files", "blocks"),
    [
        ("25.11.3", "", {}, True),
        ("25.05", "", {}, False),
        ("26.05", "MaxNodeCount=20", {}, True),
        ("26.05", f"{POD_PARTITION} Topology=slurm-tpu-4", {}, True),
        ("26.05", POD_PARTITION, {}, False),
        ("26.05", "", {"topology.yaml": "- {topology: own, flat: true}\n"}, False),
        ("26.05", "TopologyPlugin=topology/tree", {"topology.conf": "SwitchName=s New=1"}, False),
    ],
)
def test_auto_takes_blocks_where_they_need_nothing_of_the_site(
    etc, report, version, line, files, blocks
):
    for name, text in {"slurm.conf": SITE + line, **files}.items():
        (etc / name).write_text(text)
    report(version=("--slurm-version", version))
    assert has_blocks(etc) == blocks
    assert all((etc / name).read_text() == text for name, text in files.items())


def test_an_upgrade_of_slurm_keeps_the_topology_that_old_images_can_read(etc, report):
    report()
    (note,) = report(version=NEWEST)["notes"]
    assert not has_blocks(etc)
    assert "slurm.topology: block" in note["fix"]


def test_going_back_to_switches_removes_our_topology_yaml(etc, report):
    report(version=NEWEST)
    assert (etc / "topology.yaml").exists()
    set_topology(etc, "tree")
    report(version=NEWEST)
    assert not (etc / "topology.yaml").exists()


def test_a_site_that_began_its_own_list_with_our_entries_keeps_it(etc, report):
    (etc / "topology.yaml").write_text("")
    set_topology(etc, "block")
    report(version=NEWEST)
    own = (etc / "slurm-tpu-topology.yaml").read_text() + "- {topology: own, flat: true}\n"
    (etc / "topology.yaml").write_text(own)
    report(version=NEWEST)
    assert (etc / "topology.yaml").read_text() == own


@pytest.mark.parametrize(
    ("version", "line", "cause"),
    [
        ("24.11", "", "25.11.3"),
        ("26.05", POD_PARTITION, "slurm.conf:4: .* Topology=slurm-tpu-4"),
        ("26.05", "TopologyPlugin=topology/ring", "slurm.conf:4: .* topology.yaml"),
    ],
)
def test_blocks_are_refused_where_they_would_not_work(etc, capsys, version, line, cause):
    (etc / "slurm.conf").write_text(SITE + line)
    set_topology(etc, "block")
    before = contents(etc)
    assert main(["render", "--slurm-version", version]) == 2
    assert re.search(cause, capsys.readouterr().err)
    assert contents(etc) == before


def test_turning_job_images_on_warns_once_of_the_tpus_that_lack_them(etc, report):
    report()
    (etc / "slurm-tpu.yaml").write_text(config_text(nodeset(job_images=["r.test/team/"])))
    assert [len(report()["warnings"]) for _ in range(2)] == [1, 0]
