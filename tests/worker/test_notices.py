"""What a host makes of a job's --signal, of a relayed notice, and of its TPU's deadline."""

import json
import os
import subprocess
import time

import pytest

from slurm_tpu.worker import containers, deadline, preemption
from slurm_tpu.worker.preemption import OwnSignal, Relayed
from slurm_tpu.worker.protocol import RELAYED_NOTICE
from slurm_tpu.worker.system import Process

UID = 4242
MARCH = 1_806_508_800  # 2027-03-31T16:00:00Z


@pytest.fixture
def signal_option(tmp_path):
    """The --signal of job 7 or of a component, with stand-ins for what the script asks."""

    def find(line="sbatch job.sh", script="", offset=None, shown_by="scontrol", variable=""):
        stand_ins = """
            job_fields() { echo "$het 1 4242 4242"; }
            setpriv() { [ -z "$variable" ] || printf 'SBATCH_SIGNAL=%s\\0' "$variable"; }
            timeout() { [ "$shown_by" != sacct ] || printf '%s\\n' "$line"; }
            scontrol() {
                [ "$1" = show ] || { printf '#!/bin/sh\\n%s\\n' "$script" && return; }
                [ "$shown_by" != scontrol ] || printf 'JobId=7\\n   SubmitLine=%s\\n' "$line"
            }
        """
        text = b"".join(map(containers.script, ("sharing.sh", "signal_option.sh"))).decode()
        text += stand_ins + "signal_option 7"
        het = "N/A N/A" if offset is None else f"7 {offset}"
        env = {"het": het, "line": line, "script": script}
        env |= {"shown_by": shown_by, "variable": variable, "PATH": "/usr/bin:/bin"}
        (tmp_path / "--signal=HUP").touch()  # for a pattern to match
        done = subprocess.run(["sh", "-uc", text], env=env, cwd=tmp_path, capture_output=True)
        assert done.stderr == b""
        return done.stdout.decode()

    return find


@pytest.mark.parametrize("shown_by", ["scontrol", "sacct"])
@pytest.mark.parametrize(
    ("line", "found"),
    [
        ("sbatch -p pod --signal=B:USR1 job.sh", "B:USR1"),
        ("sbatch --signal TERM --signal 12@90 job.sh", "12@90"),
        ("sbatch --wrap sleep 9\necho --signal=USR2@90", "USR2@90"),
        ("sbatch --wrap timeout --signal=INT 9 train", ""),
        ("sbatch -N4 job.sh --signal=noise", ""),
        ("sbatch --signal=$(reboot) job.sh", ""),
        ("sbatch -J * job.sh", ""),
    ],
)
def test_the_signal_is_found_on_the_command_line(signal_option, shown_by, line, found):
    assert signal_option(line, shown_by=shown_by) == found


@pytest.mark.parametrize(
    ("script", "found"),
    [
        ("\n# Parameters\n#SBATCH --nodes=2\n#SBATCH --signal=USR2@90\nsrun train", "USR2@90"),
        ("#SBATCH -t 5 --signal 'B:SIGTERM' # not --signal=HUP", "B:SIGTERM"),
        ("#SBATCH --mail-type BEGIN\n#SBATCH --signal=USR1", "USR1"),
        ("##SBATCH --signal=USR1\n# SBATCH --signal=USR1", ""),
        ("cat <<END\n#SBATCH --signal=USR1\nEND", ""),
    ],
)
def test_the_signal_is_found_where_sbatch_finds_it_in_a_script(signal_option, script, found):
    assert signal_option(script=script, shown_by="nothing") == found


def test_the_command_line_overrides_the_environment_and_that_the_script(signal_option):
    given = {"script": "#SBATCH --signal=1", "variable": "2", "line": "sbatch --signal=3"}
    for found in "321":
        assert signal_option(**given) == found
        given.popitem()


def test_a_component_has_its_own_signal_or_an_earlier_components(signal_option):
    parts = ("-pcpu", "--signal=USR1", "-ppod", "--signal=USR2")
    script = "\n#SBATCH hetjob\n".join(f"#SBATCH {each}" for each in parts)
    for given in ({"script": script}, {"line": f"sbatch {' : '.join(parts)}"}):
        found = [signal_option(offset=offset, **given) for offset in range(4)]
        assert found == ["", "USR1", "USR1", "USR2"]


@pytest.fixture
def relayed(tmp_path):
    path = tmp_path / containers.NOTICES / RELAYED_NOTICE
    path.parent.mkdir(parents=True)
    return path


@pytest.mark.parametrize(
    ("option", "number", "to_script"),
    [
        ("USR2@90", 12, False),
        ("B:sigusr1", 10, True),
        ("R:15@5", 15, False),
        ("RB:HUP", 1, True),
        ("BUS", 7, False),
        ("", 0, False),
        ("NOISE", 0, False),
        ("999", 0, False),
    ],
)
def test_a_relayed_notice_has_the_signal_in_any_form(relayed, tmp_path, option, number, to_script):
    relayed.write_text(f"preempted\nlab-pod-0 {MARCH} 7 {option}\n")
    own = OwnSignal(7, os.getuid(), number, to_script) if number else None
    assert preemption.read_relayed(tmp_path) == Relayed(MARCH, own)


def test_a_notice_holds_until_it_expires_and_one_of_an_earlier_release_for_good(relayed, tmp_path):
    for second_line, due in ((f"a {int(time.time()) + 999} 7 \n", True), ("a 1 7 \n", False)):
        relayed.write_text(f"preempted\n{second_line}")
        assert preemption.signal_is_due(tmp_path) == due
    relayed.write_text("preempted\n")
    assert preemption.signal_is_due(tmp_path)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("../other")])
def test_only_a_plain_file_asks_for_a_signal(relayed, tmp_path, make):
    (relayed.parent.parent / "other").write_text(f"preempted\na {MARCH} 7 KILL\n")
    make(relayed)
    assert preemption.read_relayed(tmp_path) in (None, Relayed())


@pytest.mark.parametrize(("to_script", "pids"), [(True, [21]), (False, [31, 32])])
def test_a_jobs_own_signal_goes_to_its_script_or_its_steps_alone(to_script, pids):
    steps = {20: "7.batch", 30: "7.0", 40: "7.extern", 50: "77.0"}
    table = {pid: Process("slurmstepd", 1, 0) for pid in steps}
    table |= {pid + 1: Process("sh", pid, 0, UID) for pid in steps}
    table |= {22: Process("srun", 21, 0, UID), 32: Process("loader", 31, 0, UID)}
    table |= {33: Process("hook", 30, 0)}  # root's
    assert preemption.recipients(table, steps, OwnSignal(7, UID, 10, to_script)) == pids


@pytest.mark.parametrize(
    ("answer", "start"),
    [
        (json.dumps({"window_start_time": "2027-03-31T16:00:00+00:00"}, indent=1), MARCH),
        (
            json.dumps({"latestWindowStartTime": "", "windowStartTime": "2027-03-31T16:00:00Z"}),
            MARCH,
        ),
        ('{ "error": "no notifications have been received yet, try again later" }', 0),
        ("NONE", 0),
    ],
)
def test_maintenance_is_read_in_each_form_that_google_documents(server, answer, start):
    server.replies["upcoming-maintenance"] = [(200, answer)]
    assert deadline.next_maintenance() == start


def test_a_reservation_ends_when_the_config_says(make_settings):
    entry = {"kind": "reservation", "ends_at": "2027-03-31T18:00:00+02:00"}
    assert deadline.end_of_term(make_settings(capacity=[entry]).tpu) == MARCH
    assert deadline.end_of_term(make_settings().tpu) == 0


def test_flex_start_is_timed_from_the_first_boot(make_settings):
    tpu = make_settings(capacity=[{"kind": "flex_start", "max_run_duration": "1d"}]).tpu
    deadline.end_of_term(tpu)
    os.utime(deadline.FIRST_BOOT, (MARCH, MARCH))
    assert MARCH + 86_000 < deadline.end_of_term(tpu) < MARCH + 86_400
