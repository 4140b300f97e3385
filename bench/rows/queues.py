"""What a long queue of pending jobs costs a pass, `explain`, `pause` and slurmctld."""

import time
from collections.abc import Iterator
from functools import partial

from bench import clocks, footprint, steps
from bench.rig import LONG_QUEUE, Rig, config
from bench.rows import jobs
from bench.table import Line, Pace, Result, Row, Sample, Scale, Setting, Trial, figure
from slurm_tpu.errors import Error
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.namespace import wait_for

_LATER = "--begin=now+1day"
_ALL_NODES = "PartitionName=mixed Nodes=ALL\n"
_ALL_NODES_SUITE = "trixie"  # whichever the other rows use, as 22.05 does not list ExcNodes
_NO_SCHEDULING = "SchedulerParameters=defer,sched_interval=-1,bf_interval=-1\n"
_SLICES_A_NODESET = 20
_SAME = 1.15  # two runs of the same work differ by less than this factor
_PASS_SECONDS, _EXPLAIN_SECONDS = 3, 1
_SLURMCTLD_SHARE, _START_SECONDS = 0.02, 2
_DELAY_SECONDS = 0.5


def _passes(rig: Rig, runs: range) -> Iterator[Sample]:
    """Yields what a running reconciler uses from the end of one pass to the end of the next."""
    steps.start_reconciler(rig, "--interval=2")
    for _ in runs:
        steps.await_pass(rig)
        before = footprint.of_reconciler(rig)
        steps.await_pass(rig)
        after = footprint.of_reconciler(rig)
        used = {key: after[key] - before[key] for key in ("cpu_seconds", "commands_cpu_seconds")}
        yield used | {"seconds": sum(used.values()), "megabytes": after["megabytes"]}


def _measure_cpu_jobs(setting: Setting, runs: range, partition: str) -> Iterator[Sample]:
    scale = setting.scale
    with Rig(_ALL_NODES_SUITE, 4 * scale.slices, slurm_conf=LONG_QUEUE + _ALL_NODES) as rig:
        rig.fill_queue([partition], scale.pending_jobs // 10, _LATER)
        excluded = rig.run("squeue", "--noheader", "--format=%x").stdout.split()
        if bool(excluded) != (partition == "mixed"):
            raise Error("the submit guard does not exclude TPU nodes from just the mixed partition")
        yield from _passes(rig, runs)


def _measure_large_site(setting: Setting, runs: range) -> Iterator[Sample]:
    names = [f"set{number}" for number in range(setting.scale.nodesets)]
    document = config(_SLICES_A_NODESET, "v6e-8", hosts=1)
    document["nodesets"] = [document["nodesets"][0] | {"nodeset_name": name} for name in names]
    with Rig(setting.suite, 0, slurm_conf=LONG_QUEUE + _NO_SCHEDULING, document=document) as rig:
        rig.run("scontrol", "setdebug", "info")
        rig.fill_queue(names, setting.scale.pending_jobs * 5 // 2)
        job = rig.sbatch(names[-1], "true")
        explained = [steps.time_command(rig, "slurm-tpu", "explain", job) for _ in runs]
        floor = steps.time_command(rig, "squeue", f"--partition={names[-1]}")
        for sample, seconds in zip(_passes(rig, runs), explained, strict=True):
            yield sample | {"explain": seconds, "squeue": floor}


def _measure_boot(setting: Setting, runs: range) -> Iterator[Sample]:
    boot = 4 * setting.scale.create
    for _ in runs:
        with Rig(setting.suite, 1, reachable=True, slurm_conf=LONG_QUEUE) as rig:
            rig.run("scontrol", "setdebug", "info")
            rig.fill_queue(["cpu"], setting.scale.pending_jobs, _LATER)
            rig.cloud.set_latency(create=boot + 2)
            time.sleep(boot / 8)  # slurmctld saves the new jobs
            idle = _slurmctld_share(rig, boot / 4)
            job = rig.sbatch("pod", jobs.SAY_WHEN)
            booting = _slurmctld_share(rig, boot)
            clocks.log_updates(rig)
            registered = steps.boot(rig)
            yield {"idle": idle, "booting": booting, "seconds": jobs.started(rig, job) - registered}


def _slurmctld_share(rig: Rig, seconds: float) -> float:
    before = footprint.slurmctld_seconds(rig)
    time.sleep(seconds)
    return (footprint.slurmctld_seconds(rig) - before) / seconds


def _measure_pause(setting: Setting, runs: range) -> Iterator[Sample]:
    document, pending = config(2), setting.scale.pending_jobs
    document["nodesets"].append(document["nodesets"][0] | {"nodeset_name": "paused"})
    for _ in runs:
        with Rig(setting.suite, 2, slurm_conf=LONG_QUEUE, document=document) as rig:
            rig.fill_queue(["paused"], pending, _LATER)
            steps.start_reconciler(rig)
            alone = steps.time_first_create(rig, rig.slices[:1])
            began, log = time.time(), rig.log / "pause.out"
            pause = rig.controller.spawn("slurm-tpu", "pause", "paused", user="slurm", log=log)
            wait_for(partial(_has_updated_a_job, rig, began), "the first comment")
            if pause.wait(steps.PATIENCE):
                raise Error(f"pause failed: {log.read_text()[:300]}")
            beside = steps.time_first_create(rig, rig.slices[1:])
            if not _has_updated_a_job(rig, time.time() - 2):
                raise Error("the comments had ended before the create was asked for")
            wait_for(partial(_all_have_comments, rig, pending), "every comment", steps.PATIENCE)
            seconds = rig.slurm_log.catch_up().last_job_update - began
            yield {"seconds": seconds, "alone": alone, "beside": beside}


def _has_updated_a_job(rig: Rig, since: float) -> bool:
    return rig.slurm_log.catch_up().last_job_update > since


def _all_have_comments(rig: Rig, pending: int) -> bool:
    """Asks Slurm only once the updates have stopped, so as not to slow them."""
    if _has_updated_a_job(rig, time.time() - 1):
        return False
    comments = rig.run("squeue", "--noheader", "--Format=admin_comment:", user=USER).stdout
    return comments.count("an admin has paused") == pending


def _cpu_jobs_lines(scale: Scale, mixed: Result, plain: Result) -> Iterator[Line]:
    def cost(result: Result) -> str:
        return f"{result.seconds()} of CPU and {result.median('megabytes'):.0f} MB"

    yield Line(
        f"A pass over {16 * scale.slices:,} hosts, with {scale.pending_jobs // 10:,} CPU jobs "
        "pending in a `Nodes=ALL` partition",
        cost(mixed),
        f"in a plain partition, {cost(plain)}",
        f"the same, within {_SAME} times",
        all(mixed.median(key) <= _SAME * plain.median(key) for key in ("seconds", "megabytes")),
    )


def _large_site_lines(scale: Scale, result: Result) -> Iterator[Line]:
    yield Line(
        f"A pass with {scale.nodesets} nodesets, {scale.nodesets * _SLICES_A_NODESET:,} slices "
        f"and {scale.pending_jobs * 5 // 2:,} pending jobs",
        f"{result.seconds()} of CPU",
        f"Slurm's commands take {figure(result.median('commands_cpu_seconds'))} s of that",
        f"at most {_PASS_SECONDS} s",
        result.median("seconds") <= _PASS_SECONDS,
    )
    yield Line(
        "`explain JOB` there",
        result.seconds("explain"),
        f"one `squeue` {figure(result.median('squeue'))} s",
        f"at most {_EXPLAIN_SECONDS} s",
        result.median("explain") <= _EXPLAIN_SECONDS,
    )


def _boot_lines(scale: Scale, result: Result) -> Iterator[Line]:
    share = result.median("booting")
    yield Line(
        f"slurmctld's share of a core, as one slice boots beside {scale.pending_jobs:,} jobs",
        f"{share:.1%}; the job starts after {result.seconds()}",
        f"with no slice booting {result.median('idle'):.1%}",
        f"under {_SLURMCTLD_SHARE:.0%}, and {_START_SECONDS} s",
        share < _SLURMCTLD_SHARE and result.median("seconds") < _START_SECONDS,
    )


def _pause_lines(scale: Scale, result: Result) -> Iterator[Line]:
    yield Line(
        f"Resume called until its create arrives, as `pause` tells {scale.pending_jobs:,} jobs",
        f"{result.seconds('beside')}; all jobs are told in {result.seconds()}",
        f"before the pause {result.seconds('alone')}",
        f"within {_DELAY_SECONDS} s of that",
        result.median("beside") <= result.median("alone") + _DELAY_SECONDS,
    )


CPU_JOBS = Row(
    "cpu-jobs",
    [
        Trial(f"cpu-jobs, {name}", Pace.ALONE, partial(_measure_cpu_jobs, partition=name))
        for name in ("mixed", "cpu")
    ],
    _cpu_jobs_lines,
)
LARGE_SITE = Row(
    "large-site", (Trial("large-site", Pace.ALONE, _measure_large_site),), _large_site_lines
)
BOOT = Row("queue-boot", (Trial("queue-boot", Pace.ALONE, _measure_boot),), _boot_lines)
PAUSE = Row("pause", (Trial("pause", Pace.ALONE, _measure_pause),), _pause_lines)
