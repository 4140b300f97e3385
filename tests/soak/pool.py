"""What must hold of the pool all through the soak, judged by Slurm and the emulator."""

import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from slurm_tpu.slurm import hostlist
from tests.soak import config

_EVERY = 2
# A job may start between a process's last read of Slurm and its next command.
_RACE = 5
# For a killed reconciler to be restarted, and to make its first pass.
_PATIENCE = 35
_CHIPS = {tpu: chips for name, chips in config.POOLED_CHIPS.items() for tpu in config.slices(name)}


@dataclass(frozen=True)
class Sample:
    """Each field but the time goes by the name of a slice in the pool."""

    at: float
    tpus: set
    jobs: dict  # the id and start of the job that is on it
    waiting: set  # its job has been told that it waits for the pool
    idle: set  # up, and open to jobs
    making_way: set  # its Reason says so


@contextmanager
def sampling(cluster):
    """Gives a list that grows by a sample every few seconds."""
    samples, done = [], threading.Event()

    def keep_sampling():
        while not done.wait(_EVERY):
            samples.extend(filter(None, [_sample(cluster)]))

    thread = threading.Thread(target=keep_sampling)
    thread.start()
    try:
        yield samples
    finally:
        done.set()
        thread.join()


def breaches(samples, transitions):
    return [*exceeded(transitions), *busy_slices_evicted(samples), *waits_for_idle_chips(samples)]


def exceeded(transitions):
    """A TPU counts from its first state until it is gone."""
    held, found = set(), []
    for each in (each for each in transitions if each["name"] in _CHIPS):
        (held.discard if each["state"] == "GONE" else held.add)(each["name"])
        if (chips := sum(map(_CHIPS.get, held))) > config.POOL_CHIPS:
            found.append(f"the pool had {chips} chips in use at {_clock(each['at'])}")
    return found


def busy_slices_evicted(samples):
    first_seen, found = {}, {}
    for sample in samples:
        for tpu, job in sample.jobs.items():
            since, marked = first_seen.setdefault((tpu, job), (sample.at, False))
            if tpu in sample.making_way and not marked:
                first_seen[tpu, job] = since, True
                if sample.at > since + _RACE:
                    found[tpu, job] = f"{tpu} made way under job {job} at {_clock(sample.at)}"
    return list(found.values())


def waits_for_idle_chips(samples):
    since, found = {}, {}
    for sample in samples:
        free = config.POOL_CHIPS - sum(map(_CHIPS.get, sample.tpus - sample.making_way))
        short = sum(map(_CHIPS.get, sample.waiting - sample.tpus)) > max(free, 0)
        since = {tpu: since.get(tpu, sample.at) for tpu in sample.idle if short}
        for tpu, began in since.items():
            if sample.at > began + _PATIENCE:
                found[tpu, began] = f"a job waited beside the idle {tpu} from {_clock(began)}"
    return list(found.values())


def _sample(cluster):
    partitions = f"--partition={','.join(config.POOLED_CHIPS)}"
    nodes = cluster.run(
        "sinfo", "-hN", partitions, "-ONodeList:|,StateComplete:|,Reason:", check=False
    )
    fields = "-OJobID:=,StartTime:|,State:|,NodeList:|,Admin_Comment:"
    queue = cluster.run("squeue", "-h", partitions, "-tCF,R", fields, check=False)
    if nodes.returncode or queue.returncode:
        return None
    hosts = {row[0]: row[1:] for row in _rows(nodes, 3)}
    jobs = {
        hostlist.expand(names)[0]: (job, state, said) for job, state, names, said in _rows(queue, 4)
    }
    return Sample(
        at=time.time(),
        tpus={tpu["name"] for tpu in cluster.cloud.tpus() if tpu["name"] in _CHIPS},
        jobs={tpu: job for tpu, (job, state, _) in jobs.items() if state == "RUNNING"},
        waiting={
            tpu for tpu, (_, _, said) in jobs.items() if "waiting for" in said and "pool" in said
        },
        idle={
            tpu
            for tpu in _CHIPS
            if all(hosts[n][0] == "idle+cloud" for n in config.all_slices()[tpu])
        },
        making_way={tpu for tpu in _CHIPS if "chips of pool shared go to" in hosts[tpu][1]},
    )


def _rows(result, width):
    return (line.split("|", width - 1) for line in result.stdout.splitlines())


def _clock(at):
    return f"{datetime.fromtimestamp(at):%T}"
