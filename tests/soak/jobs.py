"""The jobs that were submitted, what Slurm last said of each, and their own records of each run."""

import itertools
import re
import threading
import time
from dataclasses import dataclass, field, replace
from pathlib import Path

from slurm_tpu.sandbox.cluster import USER, home_of
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.version import SEGMENTS_FROM_LUA

_UNLISTED = "UNLISTED"  # not a state of Slurm's: squeue dropped the job without showing its end
_ENDED = {
    _UNLISTED,
    "COMPLETED",
    "CANCELLED",
    "FAILED",
    "NODE_FAIL",
    "PREEMPTED",
    "TIMEOUT",
    "BOOT_FAIL",
    "OUT_OF_MEMORY",
}
_SQUEUE_FORMAT = "JobArrayID:|,Name:|,State:|,Reason:|,Admin_Comment:"
_SCRIPT = Path(__file__).resolve().with_name("job.sh")


@dataclass
class Submission:
    """One sbatch or srun. `cancelled` has the time by component; None stands for the whole job."""

    requeues: bool
    cancelled: dict[int | None, float] = field(default_factory=dict)
    abandoned: bool = False  # cancelled while it waited, which excuses no earlier end of a run
    at: float = field(default_factory=time.time)


@dataclass(frozen=True)
class Job:
    """One line of squeue: a plain job, an array's task or a heterogeneous job's component."""

    id: str  # such as 7, 7_2 or 7+1
    name: str
    state: str
    reason: str = ""
    admin_comment: str = ""

    @property
    def ended(self):
        return self.state in _ENDED

    @property
    def leader(self):
        """The id that stands for the whole array or heterogeneous job."""
        return re.match(r"\d+", self.id)[0]

    @property
    def component(self):
        return int(self.id.partition("+")[2] or 0)


@dataclass(frozen=True)
class Run:
    """One start of a job's script, as job.sh recorded it."""

    name: str
    task: str
    nodes: list[list[str]]  # of each component
    start: float
    last_alive: float
    finished: bool


class Jobs:
    def __init__(self, cluster):
        self.submissions = {}
        self.released = set()
        self._cluster = cluster
        self._serials = itertools.count(1)
        self._seen = {}
        self._refreshing = threading.Lock()
        self._records = cluster.make_folder(cluster.home / USER / "runs", USER)

    @property
    def may_take_blocks(self):
        return self._cluster.version >= SEGMENTS_FROM_LUA

    def sbatch(self, kind, options, seconds, launcher=()):
        """The job's name, which is in `submissions` unless Slurm refused it."""
        name = self._name(kind, options, seconds)
        command = ("sbatch", f"--job-name={name}", *options, _SCRIPT, seconds, *launcher)
        if self._cluster.slurm(*command, user=USER):
            self.submissions[name] = Submission(requeues="--no-requeue" not in options)
        return name

    def srun(self, options, seconds):
        name = self._name("srun", options, seconds)
        self.submissions[name] = Submission(requeues=False)
        self._cluster.controller.spawn(
            *("srun", f"--job-name={name}", *options, _SCRIPT, seconds),
            user=USER,
            env={"HOME": home_of(USER)},
            log=self._cluster.home / USER / f"{name}.out",
        )

    def cancel(self, name, component=None):
        """Cancel all that was submitted under this name, or one component of it."""
        self.refresh()
        leader = next(job.leader for job in self.listed() if job.name == name)
        target = leader if component is None else f"{leader}+{component}"
        self._cluster.note(f"scancel {target} ({name})")
        self.submissions[name].cancelled.setdefault(component, time.time())
        self._cluster.slurm("scancel", target, user=USER)

    def abandon_incomplete(self):
        """Cancel each heterogeneous job that was requeued after one component was cancelled.

        Slurm never starts such a job again, even on nodes that are up and idle.
        """
        incomplete = {
            job.name for job in self.listed() if job.component and job.state == "CANCELLED"
        }
        for job in self.listed():
            if job.name in incomplete and job.state == "PENDING":
                self._cluster.note(f"scancel {job.leader} ({job.name}), which cannot start again")
                self.submissions[job.name].abandoned = True
                self._cluster.slurm("scancel", job.leader, user=USER)

    def release_held(self):
        """Release each job that slurm-tpu held for quota. Any other hold is left, as a stall."""
        short_of_quota = {job.name for job in self.listed() if "quota" in job.admin_comment.lower()}
        for job in self.listed():
            if job.reason == "JobHeldAdmin" and job.name in short_of_quota and not job.ended:
                self._cluster.note(f"release {job.id} ({job.name}): {job.admin_comment}")
                self.released.add(job.name)
                self._cluster.slurm("scontrol", "release", job.id)

    def refresh(self):
        """Read squeue. What it said is kept, as Slurm forgets a job five minutes after its end."""
        with self._refreshing:
            listing = self._cluster.slurm("squeue", "-h", "-r", "-tall", f"-O{_SQUEUE_FORMAT}")
            if listing is None:
                return
            jobs = [Job(*line.split("|", 4)) for line in listing.splitlines()]
            earlier = [job if job.ended else replace(job, state=_UNLISTED) for job in self.listed()]
            self._seen = {job.id: job for job in earlier + jobs if job.name in self.submissions}

    def listed(self):
        return list(self._seen.values())

    def runs(self):
        texts = {path.name: path.read_text() for path in self._records.iterdir()}
        return [_parse_run(name, text) for name, text in texts.items() if text]

    def running(self):
        """The runs whose scripts are alive now, of the jobs that squeue has listed."""
        names, now = {job.name for job in self.listed()}, time.time()
        alive = (run for run in self.runs() if not run.finished and now - run.last_alive < 2)
        return [run for run in alive if run.name in names]

    def _name(self, kind, options, seconds):
        name = f"{kind}-{next(self._serials)}"
        self._cluster.note(f"submit {name}, of {seconds} s: {' '.join(options)}")
        return name


def _parse_run(file_name, text):
    name, task, _ = file_name.split(".", 2)
    lines = [line.split() for line in text.splitlines()]
    _, start, *nodelists = lines[0]
    return Run(
        name=name,
        task=task,
        nodes=[hostlist.expand(nodelist) for nodelist in nodelists],
        start=float(start),
        last_alive=float(lines[-1][1]),
        finished=any(line[0] == "end" for line in lines),
    )
