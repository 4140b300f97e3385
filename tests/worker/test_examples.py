import signal
import subprocess
import sys
from pathlib import Path

CHECKPOINT = Path(__file__).resolve().parents[2] / "etc/examples/checkpoint.py"


def test_the_checkpoint_example_saves_on_the_signal_and_resumes(tmp_path):
    command = [sys.executable, CHECKPOINT, tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as first:
        assert first.stdout.readline() == "starting at step 0\n"
        first.send_signal(signal.SIGUSR1)
        step = first.stdout.readline().removeprefix("saved step ").strip()
    assert first.returncode == 75
    second = subprocess.check_output([*command, step], text=True)
    assert second == f"starting at step {step}\nfinished\n"
