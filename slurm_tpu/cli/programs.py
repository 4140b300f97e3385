"""slurmctld's ResumeProgram, SuspendProgram and ResumeFailProgram.

The time until a request is posted delays every job, so whatever only the driver needs is imported
later, and only by the process that drives.
"""

import argparse
import logging
import os
import signal
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from slurm_tpu.cli.config_loading import FollowedConfig, summary
from slurm_tpu.cli.folders import follow_privacy, guess_folders, shared_folder
from slurm_tpu.config.document import ConfigError
from slurm_tpu.config.load import find_config
from slurm_tpu.config.model import Config
from slurm_tpu.core.model.cache_state import Program, Request
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.driver.standby import Standby
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm import hostlist, invocation
from slurm_tpu.slurm.site_conf import Rendered, find_slurm_conf, read_rendered
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.folder import StateError
from slurm_tpu.state.lease import DRIVER, STANDBY, Lease
from slurm_tpu.state.logs import start_logging

log = logging.getLogger(__name__)

_PURPOSES = {
    Program.RESUME: "Create or start the TPUs behind these nodes.",
    Program.SUSPEND: "Delete or stop the TPUs behind these nodes.",
    Program.RESUME_FAIL: "Give up on these nodes, which did not register in time.",
}


@dataclass(frozen=True)
class _Nodes:
    """The nodes that a program was called for."""

    slices: dict[str, list[str]]  # each slice's hosts that were named
    unconfigured: list[str]  # ours in slurm.conf, but not in the config
    foreign: list[str]


def resume() -> int:
    return _main(Program.RESUME)


def suspend() -> int:
    return _main(Program.SUSPEND)


def resume_fail() -> int:
    return _main(Program.RESUME_FAIL)


def _main(program: Program) -> int:
    called_at = time.time()
    _make_ordinary()
    resume_file = invocation.read_resume_file()
    args = _parser(program).parse_args()
    return _logging_errors(partial(_run, program, called_at, args, resume_file))


def _logging_errors(work: Callable[[], int]) -> int:
    """Returns the work's exit status. This is the top-level boundary of each of our processes."""
    try:
        return work()
    except Error as error:
        log.error("%s", error)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        log.error("unexpected %r", error)
        log.exception("its traceback")
        return 1


def _run(program: Program, called_at: float, args: argparse.Namespace, resume_file: bytes) -> int:
    path, rendered = find_config(args.config), read_rendered(find_slurm_conf())
    folders = guess_folders(path, rendered)
    handler = start_logging(shared_folder(folders.log_dir), program.value)
    _echo_warnings()
    followed, broken = _load(path, folders.state_dir)
    config = followed().config if followed else None
    if config:
        handler.move_to(shared_folder(config.log_dir))
        for error in follow_privacy(config):
            log.error("%s", error)
    log.info("called for %s", args.hostlist)
    nodes = _sort_nodes(program, hostlist.expand(args.hostlist), config, rendered)
    if broken:
        log.error("%s", broken)
    jobs = invocation.jobs_by_host(resume_file)
    requests = {n: Request(program, called_at, jobs.get(h[0], 0)) for n, h in nodes.slices.items()}
    status = UsageError.exit_status if broken else 0
    turn_away = partial(_turn_away, program, nodes.unconfigured, followed, broken, folders.bin_dir)
    standby = _post(followed, requests) if followed and requests else None
    if args.wait and followed and standby:
        standby.expect_driver()
        _in_background(partial(_stand_by, standby, followed))
    if not args.wait and not _detach():
        return status
    with invocation.handing_on(program, nodes.foreign, resume_file):
        if args.wait:
            failed = [turn_away(), _wait(followed, requests) if followed and requests else 0]
            return status or max(failed)
        if nodes.unconfigured:
            _in_background(turn_away)
        if followed and requests:
            return _stand_by(standby, followed) if standby else _drive(followed, requests)
    return status


def _load(path: Path, state_dir: str) -> tuple[FollowedConfig | None, str]:
    """Returns the config or the last valid one, if there is any, and what is wrong with it."""
    try:
        followed = FollowedConfig(path, state_dir)
    except ConfigError as error:
        return None, summary(error)
    return followed, followed().broken


def _sort_nodes(
    program: Program, names: list[str], config: Config | None, rendered: Rendered | None
) -> _Nodes:
    slices = all_slices(config).values() if config else ()
    slice_of = {host: slice_.name for slice_ in slices for host in slice_.hosts}
    # With nothing to go by, the nodes are ours unless the site has a program to take them.
    all_ours = not config and not rendered and not invocation.site_program(program)
    nodes = _Nodes({}, [], [])
    for name in dict.fromkeys(names):
        if name in slice_of:
            nodes.slices.setdefault(slice_of[name], []).append(name)
        elif all_ours or (rendered and name in rendered.nodes):
            nodes.unconfigured.append(name)
        else:
            nodes.foreign.append(name)
    return nodes


def _post(followed: FollowedConfig, requests: dict[str, Request]) -> Standby | None:
    """Records the requests, and returns their standby, or None if the cache cannot be written."""
    folder = shared_folder(followed().config.state_dir)
    standby = Standby(
        lambda: followed().config,
        Cache(folder),
        (Lease(folder, STANDBY, time.monotonic), Lease(folder, DRIVER, time.monotonic)),
        (time.time, time.monotonic),
        partial(_in_background, partial(_drive, followed, {})),
    )
    try:
        standby.post(requests)
    except StateError:
        return None
    return standby


def _stand_by(standby: Standby, followed: FollowedConfig) -> int:
    try:
        with closing(standby):
            while (pause := standby.tick()) is not None:
                time.sleep(pause)
    except StateError as error:
        log.error("%s", error)
        return _drive(followed, standby.requests)
    return 0


def _drive(followed: FollowedConfig, unposted: dict[str, Request]) -> int:
    from slurm_tpu.cli import wiring

    return _log_failures(wiring.drive_for_programs(followed, unposted))


def _wait(followed: FollowedConfig, requests: dict[str, Request]) -> int:
    from slurm_tpu.cli import wiring

    return _log_failures(wiring.wait_for(followed, requests))


def _turn_away(
    program: Program, names: list[str], followed: FollowedConfig | None, broken: str, bin_dir: str
) -> int:
    if not names:
        return 0
    from slurm_tpu.cli import wiring

    return _log_failures(wiring.turn_away(program, names, followed, broken, bin_dir))


def _log_failures(failures: list[str]) -> int:
    for failure in failures:
        log.error("%s", failure)
    return int(bool(failures))


def _parser(program: Program) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"slurm-tpu-{program.value}",
        description=f"{_PURPOSES[program]} It records its request, detaches and returns.",
    )
    parser.add_argument("hostlist", help="Slurm node names, such as 'lab-pod-[0-3]'")
    parser.add_argument("--config", metavar="FILE", help="default: as for slurm-tpu")
    parser.add_argument("--wait", action="store_true", help="stay to the end; exit 1 on a failure")
    return parser


def _echo_warnings() -> None:
    """Prints warnings for whoever runs a program by hand. sys.stderr is None if it was closed."""
    if sys.stderr:
        echo = logging.StreamHandler()
        echo.setLevel(logging.WARNING)
        echo.addFilter(lambda record: not record.exc_info)
        echo.setFormatter(logging.Formatter("slurm-tpu: %(message)s"))
        logging.getLogger("slurm_tpu").addHandler(echo)


def _make_ordinary() -> None:
    """Undoes how Slurm 22.05 starts a program: with signals blocked, and descriptors 0-2 closed."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.setdefault("PATH", os.defpath)


def _in_background(work: Callable[[], int]) -> None:
    if _detach():
        os._exit(_logging_errors(work))


def _detach() -> bool:
    """Forks, and returns True in a new process with a session of its own. No thread may run yet.

    Newer Slurm kills the program's process group when the program exits, so the parent stays
    until the child has left the group.
    """
    if child := os.fork():
        os.waitpid(child, 0)
        return False
    os.setsid()
    if os.fork():
        os._exit(0)
    nowhere = os.open(os.devnull, os.O_RDWR)
    for descriptor in (0, 1, 2):
        os.dup2(nowhere, descriptor)
    # slurmctld waits for the pipes that it handed us, and a copy of a lock would keep it locked.
    for name in os.listdir("/proc/self/fd"):
        os.closerange(max(3, int(name)), int(name) + 1)
    return True
