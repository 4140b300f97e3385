"""The seeded stream of jobs and faults.

A seed fixes which moves come, and when. What each one strikes also depends on the cluster's timing.
"""

import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from operator import itemgetter
from random import Random

from tests.soak import faults, workload
from tests.soak.faults.strike import NoTarget, Strike

_JOB_GAP, _FAULT_GAP = 6, 8  # mean seconds between two moves
_FIRST_FAULT = 15  # seconds, by which the first jobs run


def play(cluster, jobs, seed, seconds):
    """Begin moves for `seconds`, and wait until each fault is undone. Returns a count of each."""
    moves = [
        *_schedule(workload.MOVES, Random(f"jobs {seed}"), 0, seconds, _JOB_GAP),
        *_schedule(faults.MOVES, Random(f"faults {seed}"), _FIRST_FAULT, seconds, _FAULT_GAP),
    ]
    began, strikes, aborted = time.monotonic(), [], threading.Event()
    with ThreadPoolExecutor(len(moves)) as threads, ExitStack() as on_exit:
        on_exit.callback(aborted.set)
        for at, move, rng in sorted(moves, key=itemgetter(0)):
            time.sleep(max(0, began + at - time.monotonic()))
            jobs.refresh()
            jobs.abandon_incomplete()
            if move in faults.MOVES:
                strike = Strike(move.__name__, cluster, jobs, rng, began + seconds, aborted)
                strikes.append(threads.submit(_strike, move, strike))
            elif move is workload.cancel or workload.has_room(jobs):
                move(jobs, rng)
        return Counter(filter(None, (strike.result() for strike in strikes)))


def _schedule(weights, rng, start, end, gap):
    """Yields (time, move, random source), in shuffled rounds so that no move is left out long."""
    at, moves = start, list(Counter(weights).elements())
    while True:
        for move in rng.sample(moves, len(moves)):
            if at > end:
                return
            yield at, move, Random(rng.random())
            at += rng.uniform(0, 2 * gap)


def _strike(fault, strike):
    """The fault's name, or None if it found nothing to strike."""
    try:
        fault(strike)
    except NoTarget:
        strike.cluster.note(f"{strike.name} found no target")
        return None
    return strike.name
