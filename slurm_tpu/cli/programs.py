"""Undoing the odd ways in which slurmctld starts a program, and outliving it."""

import argparse
import logging
import os
import signal
import sys
import time

from slurm_tpu.cli.config_loading import following_edits, load_or_recall
from slurm_tpu.cli.folders import follow_privacy, guess_folders, shared_folder
from slurm_tpu.cli.program_call import ProgramCall, record_intent, replace_waiter, serve, sort_names
from slurm_tpu.cli.standby import Duty, stand_by
from slurm_tpu.config.load import find_config
from slurm_tpu.core.model.cache_state import Program
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm import hostlist, invocation
from slurm_tpu.slurm.site_conf import find_slurm_conf, read_rendered
from slurm_tpu.state.logs import start_logging


def make_ordinary() -> None:
    """Slurm 22.05 blocks signals and closes descriptors 0 to 2, which our files would then take."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        os.set_inheritable(descriptor, True)
    os.close(descriptor)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.environ.setdefault("PATH", os.defpath)


def detach() -> bool:
    """True in a new process that is in no session of slurmctld's. Call it before any thread starts.

    Newer Slurm kills the program's process group when it exits, so the parent stays until the
    child has left the group.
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
    # slurmctld waits for the pipes that it handed us.
    for name in os.listdir("/proc/self/fd"):
        os.closerange(max(3, int(name)), int(name) + 1)
    return True


# MERGED: slurmctld's ResumeProgram, SuspendProgram and ResumeFailProgram.

log = logging.getLogger(__name__)

_PURPOSES = {
    Program.RESUME: "Create or start the TPUs behind these nodes.",
    Program.SUSPEND: "Delete or stop the TPUs behind these nodes.",
    Program.RESUME_FAIL: "Give up on these nodes, which did not register in time.",
}


def resume() -> int:
    return _main(Program.RESUME)


def suspend() -> int:
    return _main(Program.SUSPEND)


def resume_fail() -> int:
    return _main(Program.RESUME_FAIL)


def _main(program: Program) -> int:
    called_at = time.time()
    make_ordinary()
    resume_file = invocation.read_resume_file()
    args = _parser(program).parse_args()
    try:
        return _run(program, called_at, args, resume_file)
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
    loaded = load_or_recall(path, folders.state_dir)
    if loaded.config:
        handler.move_to(shared_folder(loaded.config.log_dir))
        for error in follow_privacy(loaded.config):
            log.error("%s", error)
    log.info("called for %s", args.hostlist)
    names = hostlist.expand(args.hostlist)
    if loaded.broken:
        log.error("%s", loaded.broken)
    sorted_names = sort_names(program, names, loaded.config, rendered)
    call = ProgramCall(program, path, loaded, sorted_names, folders.bin_dir, args.wait)
    intent = record_intent(call, called_at, invocation.jobs_by_host(resume_file))
    status = UsageError.exit_status if loaded.broken else 0

    if not args.wait and not detach():
        return status
    if loaded.config and sorted_names.slices and not args.wait:
        duty = stand_by(following_edits(path, loaded.config))
        if duty is Duty.WAIT:
            replace_waiter(path, loaded.config)
        if duty is not Duty.FIRST_CALLS:
            return status
    with invocation.handing_on(program, sorted_names.foreign, resume_file):
        failed = serve(call, intent)
    return status or int(failed)


def _parser(program: Program) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog=f"slurm-tpu-{program.value}",
        description=f"{_PURPOSES[program]} It records its intent, detaches and returns.",
    )
    parser.add_argument("hostlist", help="Slurm node names, such as 'lab-pod-[0-3]'")
    parser.add_argument("--config", metavar="FILE", help="default: as for slurm-tpu")
    parser.add_argument("--wait", action="store_true", help="stay to the end; exit 1 on a failure")
    return parser


def _echo_warnings() -> None:
    """For whoever runs us by hand. sys.stderr is None if we were started with it closed."""
    if sys.stderr:
        echo = logging.StreamHandler()
        echo.setLevel(logging.WARNING)
        echo.addFilter(lambda record: not record.exc_info)
        echo.setFormatter(logging.Formatter("slurm-tpu: %(message)s"))
        logging.getLogger("slurm_tpu").addHandler(echo)
