"""Undoing the odd ways in which slurmctld starts a program, and outliving it."""

import os
import signal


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
