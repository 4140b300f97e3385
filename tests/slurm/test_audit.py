import pytest

from slurm_tpu.checks.audit import audit, read_installation
from slurm_tpu.config.load import parse_config
from slurm_tpu.errors import Error
from slurm_tpu.slurm.client import Live, read_live
from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.install import render
from tests.slurm.sites import config_text, make_target, nodeset

INCLUDE = "Include slurm-tpu.conf\n"
DOFILE = 'dofile("/etc/slurm/slurm-tpu-submit.lua")\n'
TOPOLOGY = "Include slurm-tpu-topology.conf\n"


@pytest.fixture
def installed(tmp_path):
    """Renders for a site that has added our three lines, then audits."""

    def installed(site="", then=None, config=None, live=None, version=(24, 11)):
        files = {"topology.conf": TOPOLOGY, "job_submit.lua": DOFILE}
        target = make_target(tmp_path, f"{site}\n{INCLUDE}", files=files, version=version)
        install.write_files(tmp_path, render(target))
        for name, text in (then or {}).items():
            (tmp_path / name).unlink(missing_ok=True)
            if text is not None:
                (tmp_path / name).write_text(text)
        found = audit(config or target.config, read_installation(tmp_path / "slurm.conf"), live)
        return "\n".join(f"{each.level.value}: {each.message} -> {each.fix}" for each in found)

    return installed


def test_a_finished_installation_has_no_findings(installed):
    assert installed("NodeName=cpu1\nPartitionName=cpu Nodes=cpu1\nGresTypes=gpu") == ""


@pytest.mark.parametrize(
    ("name", "text", "finding"),
    [
        ("slurm-tpu.conf", None, "missing or damaged -> run `sudo slurm-tpu install`"),
        ("slurm-tpu.conf", "#: folder {", "missing or damaged"),
        ("slurm-tpu-submit.lua", None, ": slurm-tpu-submit.lua -> run `sudo slurm-tpu install`"),
        ("slurm-tpu-submit.lua", "-- emptied", "stale render"),
        ("slurm.conf", "", "add as the last line: Include slurm-tpu.conf"),
        ("slurm.conf", "Include /etc/slurm/slurm-tpu.conf", "replace line 1"),
        ("slurm.conf", INCLUDE + "TreeWidth=50", "undo our TreeWidth"),
        ("slurm.conf", "GresTypes=gpu\n" + INCLUDE, "stale render"),
        ("slurm.conf", "NodeName=new\n" + INCLUDE, "slurm-tpu-topology.conf"),
        ("slurm.conf", "PartitionName=pod\n" + INCLUDE, "has the name of a nodeset"),
        ("topology.conf", None, "slices have no switches"),
        ("topology.conf", TOPOLOGY + "SwitchName=up Switches=lab-pod-[0,4]", "joins slices"),
        ("job_submit.lua", None, "guard is not loaded"),
        ("job_submit.lua", "-- " + DOFILE, "guard is not loaded"),
        ("job_submit.lua", f"--[[\n{DOFILE}]]", "guard is not loaded"),
        ("job_submit.lua", DOFILE + "function slurm_job_submit() end", "misplaced"),
        ("job_submit.lua", "return 0\n" + DOFILE, "just before the `return` on line 1"),
    ],
)
def test_a_damaged_installation_is_an_error_with_its_fix(installed, name, text, finding):
    found = installed(then={name: text})
    assert found.startswith("error")
    assert finding in found


def test_a_program_that_has_moved_is_found(installed, tmp_path):
    installed()
    text = (tmp_path / "slurm-tpu.conf").read_text()
    moved = text.replace("SuspendProgram=/bin/true", "SuspendProgram=/gone")
    assert "slurmctld cannot run /gone" in installed(then={"slurm-tpu.conf": moved})


def test_a_changed_config_makes_the_render_stale(installed):
    assert "stale render" in installed(config=parse_config(config_text(nodeset(hosts=12))))


@pytest.mark.parametrize(
    ("site", "finding"),
    [
        ("SelectTypeParameters=CR_Core,cr_lln", "remove CR_LLN from SelectTypeParameters"),
        ("SchedulerParameters=bf_busy_nodes", "remove bf_busy_nodes"),
        ("JobSubmitPlugins=job_submit/all_partitions", "remove all_partitions"),
        ("PartitionName=p Nodes=lab-pod-[0-3] LLN=yes", "LLN=YES"),
        ("PartitionName=p Alternate=pod", "remove Alternate from the partition p"),
        ("NodeName=c1\nPartitionName=p Nodes=ALL", "set Nodes=c1 there"),
        ("NodeName=c1\nNodeSet=s Feature=tpu\nPartitionName=p Nodes=c1,s", "set Nodes=c1 there"),
        ("AuthType=auth/slurm", "munge"),
        ("LaunchParameters=disable_send_gids", "remove disable_send_gids"),
        ("MpiDefault=pmix_v4", "libpmix-dev"),
        ("TaskProlog=task.sh", "give TaskProlog an absolute path"),
        ("PrologSlurmctld=/site.sh", "end /site.sh with: exec "),
    ],
)
def test_a_setting_that_would_hurt_tpu_jobs_is_found(installed, site, finding):
    assert finding in installed(site)


@pytest.mark.parametrize(
    ("name", "harmless", "harmful", "finding"),
    [
        (
            "gres.conf",
            "# Name=gpu File=/dev/a\nName=gpu File=/dev/b nodename=g1\nName=scratch Count=4\n",
            "Name=gpu File=/dev/nvidia[0-3]\n",
            "expects /dev/nvidia[0-3] on every node",
        ),
        (
            "plugstack.conf",
            "# required a.so\ninclude none.d/*\n",
            "required /lib/pyxis.so debug=1\n",
            "requires /lib/pyxis.so,",
        ),
    ],
)
def test_a_file_that_would_stop_slurmd_on_a_tpu_is_found(
    installed, name, harmless, harmful, finding
):
    assert installed(then={name: harmless}) == ""
    assert finding in installed(then={name: harmless + harmful})


def test_a_controller_that_has_not_restarted_is_found(installed):
    config = "SLURM_VERSION = 24.11.5\nResumeProgram = (null)\nTopologyParam = TopoOptional\n"
    found = installed(live=Live(config, partitions="", topology=""))
    assert "ResumeProgram=, not /bin/true" in found
    assert "more -> restart slurmctld" in found
    assert "remove TopoOptional" in found


def test_an_upgrade_of_slurm_makes_the_render_stale(installed):
    assert "stale render" in installed(live=Live("SLURM_VERSION = 26.05.1", "", ""))


def test_a_missing_scontrol_is_one_clear_error(tmp_path):
    with pytest.raises(Error, match="cannot ask Slurm"):
        read_live(str(tmp_path), tmp_path / "slurm.conf")
