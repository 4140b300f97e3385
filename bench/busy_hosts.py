"""Answers the controller for any number of hosts at once, with the agent's own end of the link."""

import socket
import tempfile
import time
from pathlib import Path

from slurm_tpu.hosts.link import MUNGE_KEY_COPY, derive
from slurm_tpu.worker import link
from slurm_tpu.worker.chip_history import ChipHistory
from slurm_tpu.worker.questions import SAMPLE_EVERY, Answer, Question, Sample
from slurm_tpu.worker.settings import Link

BUSY = Sample(busy=4, duty=3.4, hbm_used=20 << 30, hbm_total=32 << 30)


def main() -> None:
    began = int(time.time())
    history, trust = ChipHistory(began), derive(MUNGE_KEY_COPY.read_bytes()).trust
    for at in range(began + SAMPLE_EVERY, began + 3600, SAMPLE_EVERY):
        history.add(at, BUSY)

    def answer(question: Question) -> Answer:
        return Answer([history.summary(p.start, p.end, p.points) for p in question.periods])

    with tempfile.TemporaryDirectory() as folder:
        wanted = Link(trust.certificate, trust.ticket, False, [])
        port = link.listen()
        port.listen(socket.SOMAXCONN)  # every host is called at once
        link.Listener(wanted, Path(folder, "delivery"), answer).serve(port)


if __name__ == "__main__":
    main()
