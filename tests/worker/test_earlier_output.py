"""The copy of a requeued job's output. tests/e2e has whole requeues."""

import subprocess

import pytest

from slurm_tpu.worker.containers import script

SCRIPT = script("earlier_output.sh")


def copy(path, run):
    subprocess.run(["sh", "-c", SCRIPT, "sh", "copy", path, f".job7-run{run}", "any"], check=True)


@pytest.mark.parametrize("left", ["earlier\n", "", None])
def test_a_run_that_never_started_passes_its_copy_on(tmp_path, left):
    output = tmp_path / "a *.out"
    output.write_text("earlier\n")
    copy(output, 1)
    output.unlink()
    if left is not None:
        output.write_text(left)
    copy(output, 2)
    copies = {path.name: path.read_text() for path in tmp_path.glob("*.job7-*")}
    assert copies == {"a *.out.job7-run2": "earlier\n"}
