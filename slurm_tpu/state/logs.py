"""The log that all our processes share."""

import logging
import os
import syslog

from slurm_tpu.core.values.text import printable
from slurm_tpu.state.folder import Folder
from slurm_tpu.state.rotating import RotatingFile

FILE = "slurm-tpu.log"
_MAX_BYTES = 10 << 20
_KEEP = 5


class SharedLog(logging.Handler):
    """One line a message, whatever is in it. Falls back on syslog, so nothing goes unsaid."""

    def __init__(self, folder: Folder, program: str) -> None:
        super().__init__(logging.INFO)
        self.setFormatter(logging.Formatter("%(message)s"))
        self._program = program
        self.move_to(folder)

    def move_to(self, folder: Folder) -> None:
        self._file = RotatingFile(folder, FILE, _MAX_BYTES, _KEEP)

    def emit(self, record: logging.LogRecord) -> None:
        assert self.formatter
        when = self.formatter.formatTime(record)
        message = printable(self.format(record), limit=8000)
        line = f"{when} {self._program}[{os.getpid()}] {record.levelname} {message}\n"
        try:
            self._file.append(line.encode())
        except OSError as error:
            syslog.syslog(f"slurm-tpu {self._program}: {message} (the log is unwritable: {error})")


def start_logging(folder: Folder, program: str) -> SharedLog:
    handler = SharedLog(folder, program)
    logger = logging.getLogger("slurm_tpu")
    logger.setLevel(logging.INFO)
    logger.handlers = [handler]
    logger.propagate = False
    return handler
