"""The planner by itself, on one job of many slices."""

import time
from collections.abc import Iterator

import msgspec
from msgspec import structs

from bench import rig
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial, figure
from slurm_tpu.config.load import parse_config
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.cloud import Fault, FaultKind, Location
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.core.model.snapshot import CloudSnapshot, SlurmSnapshot, Snapshot
from slurm_tpu.core.plan import plan
from slurm_tpu.errors import Error
from slurm_tpu.sandbox import rehearsal

_TIMES = (1, 2, 8)
_REPEATS = 5
# A slice of the largest job may cost this much more than one of the smallest, for the caches' sake.
_SLACK = 1.25
_NOW = 1000.0
_WANTED = frozenset(("allocated", "powering_up"))
_CASES = {"create": "", "give_up": ", as both zones refuse"}


def _waking_job(size: int) -> Snapshot:
    """Returns a snapshot in which a heterogeneous job has just got its slices."""
    document = rig.config(size)
    capacity_list = [{"kind": "spot", "zones": [rig.ZONE, "us-east5-a"], "max_slices": size}]
    document["nodesets"][0]["capacity"] = capacity_list
    config = parse_config(msgspec.json.encode(rehearsal.adapt(document)[0]))
    slices = all_slices(config)
    hosts = {name: Host(name, _WANTED, name) for each in slices.values() for name in each.hosts}
    jobs = tuple(
        Job(number, "CONFIGURING", "ada", "", each.hosts, _NOW, het_leader=1, het_size=size)
        for number, each in enumerate(slices.values(), start=1)
    )
    listed = frozenset(map(Location, config.projects))
    cloud = CloudSnapshot(listed=listed, rechecked=frozenset(slices))
    site, slurm = Site("lab", "ctl", "slurm", 1, (24, 11)), SlurmSnapshot(hosts, jobs, ())
    return Snapshot(_NOW, 0, config, slices, site, slurm, cloud, CacheState())


def _refused_twice(snapshot: Snapshot) -> Snapshot:
    """Returns the snapshot once every create has been refused in both zones."""
    for refusals_left in (True, False):
        cached, stockout = plan(snapshot).cache_state, Fault(FaultKind.STOCKOUT, "no capacity")
        records = {
            name: structs.replace(
                record, tpu=structs.replace(record.tpu, call=structs.replace(call, fault=stockout))
            )
            for name, record in cached.records.items()
            if (call := record.tpu.call)
        }
        snapshot = structs.replace(snapshot, cache_state=structs.replace(cached, records=records))
        if refusals_left:
            snapshot = structs.replace(snapshot, cache_state=plan(snapshot).cache_state)
    return snapshot


def _time_plan(snapshot: Snapshot) -> float:
    times = []
    for _ in range(_REPEATS):
        unindexed = structs.replace(snapshot, slurm=structs.replace(snapshot.slurm))
        began = time.process_time()
        result = plan(unindexed)
        times.append(time.process_time() - began)
    if sum(bool(step.actions) for step in result.steps.values()) < len(snapshot.slices):
        raise Error(f"the plan left some slices out: {result.problems}")
    return min(times)


def _measure(setting: Setting, runs: range) -> Iterator[Sample]:
    waking = {times: _waking_job(times * setting.scale.job_slices) for times in _TIMES}
    cases = {"create": waking, "give_up": {n: _refused_twice(s) for n, s in waking.items()}}
    for _ in runs:
        yield {f"{case}_{n}": _time_plan(cases[case][n]) for case in _CASES for n in _TIMES}


def _lines(scale: Scale, result: Result) -> Iterator[Line]:
    sizes = ", ".join(f"{times * scale.job_slices:,}" for times in _TIMES)
    for case, words in _CASES.items():
        seconds = [result.median(f"{case}_{times}") for times in _TIMES]
        growth = seconds[-1] / seconds[0]
        yield Line(
            f"Planning one job of {sizes} slices, with two zones and a limit{words}",
            f"{', '.join(figure(1000 * each) for each in seconds)} ms, or {growth:.1f} times",
            f"{_TIMES[-1]} times the slices",
            "grows no faster than the job",
            growth <= _SLACK * _TIMES[-1],
        )


PLAN = Row("plan", (Trial("plan", Pace.ALONE, _measure),), _lines)
