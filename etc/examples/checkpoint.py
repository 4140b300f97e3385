"""A stand-in for a training loop that saves on SIGUSR1 and resumes from what it saved.

usage: checkpoint.py FOLDER [STEPS]    FOLDER must outlive the TPU: use network_storage.
"""

import os
import signal
import sys
import threading
import time
from pathlib import Path

folder = Path(sys.argv[1])
steps = int(sys.argv[2]) if len(sys.argv) > 2 else 6000
checkpoint = folder / f"rank-{os.environ.get('SLURM_PROCID', 0)}"

preempted = threading.Event()
signal.signal(signal.SIGUSR1, lambda *_: preempted.set())

folder.mkdir(parents=True, exist_ok=True)
first = int(checkpoint.read_text()) if checkpoint.exists() else 0
print(f"starting at step {first}", flush=True)

for step in range(first, steps):
    time.sleep(0.1)  # one training step
    if preempted.is_set():
        # The host may vanish at any moment, so the old checkpoint stays until the new one is whole.
        draft = checkpoint.with_suffix(".draft")
        draft.write_text(str(step + 1))
        draft.replace(checkpoint)
        print(f"saved step {step + 1}")
        sys.exit(os.EX_TEMPFAIL)  # not 0: the work is not finished

print("finished")
