"""What the users do. Each move takes the jobs and a random source of its own."""

from tests.soak import config, site

LEADER_ONLY = "leader"

_BACKLOG = 8  # submissions; users wait beyond it, so that the queue can drain in minutes
_TWO_SLICES = ["-p", config.SPOT, "--time=10", ":", "-p", config.SPOT, "--time=10"]


def has_room(jobs):
    return len({job.name for job in jobs.listed() if not job.ended}) < _BACKLOG


def batch(jobs, rng):
    jobs.sbatch("batch", _partition(rng), rng.randint(5, 30), ["srun"])


def no_requeue(jobs, rng):
    jobs.sbatch("once", [*_partition(rng), "--no-requeue"], rng.randint(5, 30), ["srun"])


def array(jobs, rng):
    jobs.sbatch("array", [*_partition(rng), "--array=0-2"], rng.randint(3, 12))


def sweep(jobs, rng):
    options = ["-p", config.SMALL, "--gres=tpu:1", "--array=0-5", *rng.choice([[], ["--time=10"]])]
    jobs.sbatch("sweep", options, rng.randint(3, 20), ["srun"])


def long_array(jobs, rng):
    """It keeps a slice on the later of two tiers busy, whose work must then go back."""
    jobs.sbatch("tiers", ["-p", config.PRESERVED, "--array=0-4"], rng.randint(5, 25))


def heterogeneous(jobs, rng):
    jobs.sbatch("het", _TWO_SLICES, rng.randint(10, 30), ["srun", "--het-group=0,1"])


def two_slices(jobs, rng):
    """By -N, where Slurm is new enough for that."""
    if not jobs.may_take_blocks:
        return heterogeneous(jobs, rng)
    return jobs.sbatch(
        "two", ["-p", config.SPOT, "--time=10", "-N4"], rng.randint(10, 30), ["srun"]
    )


def heterogeneous_on_leader(jobs, rng):
    """Its second component runs nothing, so it can be cancelled while the first goes on."""
    jobs.sbatch(LEADER_ONLY, _TWO_SLICES, 45, ["srun", "--het-group=0"])


def srun(jobs, rng):
    jobs.srun(_partition(rng), rng.randint(3, 20))


def unlimited(jobs, rng):
    jobs.sbatch(
        "pooled", ["-p", rng.choice(list(config.POOLED_CHIPS))], rng.randint(5, 20), ["srun"]
    )


def urgent(jobs, rng):
    options = ["-p", site.URGENT, "--time=10", f"-N{rng.randint(1, 2)}"]
    jobs.sbatch("urgent", options, rng.randint(5, 15), ["srun"])


def either_partition(jobs, rng):
    options = ["-p", f"{config.SMALL},{config.PRESERVED}", "--time=10"]
    jobs.sbatch("either", options, rng.randint(5, 20), ["srun"])


def licensed(jobs, rng):
    options = ["-p", rng.choice([config.LARGE, config.SMALL]), "--time=10", f"-L{site.LICENSE}"]
    jobs.sbatch("licensed", options, rng.randint(5, 20), ["srun"])


def on_cpus(jobs, rng):
    jobs.sbatch(site.CPU, ["-p", site.CPU], rng.randint(1, 5))


def cancel(jobs, rng):
    if waiting_or_running := [job.name for job in jobs.listed() if not job.ended]:
        jobs.cancel(rng.choice(waiting_or_running))


def _partition(rng):
    return ["-p", rng.choice([config.SPOT, *config.NODESETS]), "--time=10"]


# How often each comes in one round.
MOVES = {
    batch: 5,
    no_requeue: 1,
    array: 2,
    sweep: 3,
    long_array: 2,
    heterogeneous: 1,
    two_slices: 2,
    heterogeneous_on_leader: 2,
    srun: 2,
    unlimited: 4,
    urgent: 2,
    either_partition: 2,
    licensed: 2,
    on_cpus: 2,
    cancel: 1,
}
