"""Processes that die or restart on the controller."""

from tests.soak.faults.strike import NoTarget
from tests.support import scenes


def program_kill(strike):
    _kill(strike, strike.choose(lambda: scenes.programs(strike.cluster)))


def reconciler_kill(strike):
    _kill(strike, strike.choose(strike.cluster.reconciler_pids))


def slurmctld_restart(strike):
    downtime = strike.rng.randint(0, 8)
    strike.note(f"down for {downtime} s")
    strike.cluster.restart_slurmctld(downtime)


def _kill(strike, pid):
    if strike.cluster.run("sh", "-c", 'kill -9 "$1"', "sh", pid, check=False).returncode:
        raise NoTarget
    strike.note(f"kill -9 {pid}")
