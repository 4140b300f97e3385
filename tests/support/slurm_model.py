"""A model of slurmctld's power saving and scheduling, on any clock.

tests/slurm/test_contract.py holds it to the behaviour of real Slurm.
"""

from dataclasses import dataclass, field
from math import inf

from slurm_tpu.core.model.actions import ChangeJob, JobChange, NodeChange, SetAddresses, SetZone
from slurm_tpu.core.model.cache_state import Program
from slurm_tpu.core.model.hosts import NO_REASON, Host, read_reason
from slurm_tpu.core.model.jobs import Job, PendingJob, QueuedJob
from slurm_tpu.core.model.scheduling import SlurmReservation
from slurm_tpu.slurm.answers import SlurmError, Startup
from slurm_tpu.slurm.client import batches
from tests.support.scheduler_model import ACTIVE, Scheduler

MIN_JOB_AGE = 300
REQUEUE_DELAY = 120
REBOOT_TIMEOUT = 40


@dataclass
class Partition:
    slices: list  # of tuples of host names
    static: frozenset = frozenset()
    suspend_time: float = 300
    resume_timeout: float = 1200
    suspend_timeout: float = 300
    licenses: dict = field(default_factory=dict)  # that the guard gives each job
    tier: int = 1
    cloud: bool = True  # if not, its nodes are always up
    chips: int = 0  # of a host that one user's jobs may share


@dataclass
class Node:
    name: str
    partition: str
    address: str
    down: bool = False
    flags: set = field(default_factory=lambda: {"cloud", "powered_down"})
    drained_for_power_down: bool = False  # by `power_down_asap`, and by nothing else
    reason: str = ""
    zone: str = ""  # from its Extra
    jobs: list = field(default_factory=list)
    changed_at: float = 0  # when it began to power up or down, or fell idle
    silent_since: float | None = None
    was_down: bool = False  # so backfill leaves it out, even once a power-down has made it idle
    passed_over: bool = False  # by a restarted slurmctld, though it shows as idle

    @property
    def job(self):
        return self.jobs[0] if self.jobs else None


@dataclass(eq=False)
class ModelJob:
    id: int
    partition: str  # or several, with commas
    seconds: float
    batch: bool = True
    het: tuple = ()  # the ids of all components
    array: int = 0  # the id of its first task
    required: tuple = ()  # --nodelist
    excluded: tuple = ()
    reservation: str = ""
    time_limit: float = inf
    licenses: dict = field(default_factory=dict)  # the site's own
    ran_in: str = ""  # the partition that Slurm chose
    slices: int = 1  # by -N, under block topology
    user: str = "ada"
    one_chip: bool = False  # as the guard admits it, to a partition of shared hosts
    state: str = "PENDING"
    launched: bool = False  # its prolog has ended
    hosts: tuple = ()
    started_at: float = 0
    ended_at: float = 0
    eligible_at: float = 0
    held: bool = False
    restarts: int = 0
    comment: str = ""
    unopened: tuple = ()
    exit: str = ""
    qos: str = ""
    notices: list = field(default_factory=list)

    @property
    def partitions(self):
        return tuple(self.partition.split(","))

    @property
    def name(self):
        if self.array:
            return f"{self.array}_{self.id - self.array}"
        return f"{self.het[0]}+{self.id - self.het[0]}" if self.het else ""


class SlurmModel:
    """`on_call(program, hosts)` stands for starting a power-save program.

    `keeps_reasons` is Slurm 24.11's way: a node that returns to service keeps its Reason, and
    one whose reboot times out keeps its drain.
    """

    def __init__(self, clock, partitions, on_call, keeps_reasons=False, slurmd_timeout=300):
        self.clock = clock
        self.on_call = on_call
        self.keeps_reasons = keeps_reasons
        self.slurmd_timeout = slurmd_timeout
        self.nodes = {}
        self.configure(partitions)
        self.all_jobs = {}
        self.licenses = {}
        self.scheduler = Scheduler(self)
        self.schedules = True
        self.started_at = 0
        self.standby = False  # whether another controller than this machine's is in control

        self.prolog = lambda slurm, components: True  # whether it has ended
        self.failing_hook = lambda job: ""  # Prolog or Epilog, if the site's fails for that job
        self.exit_status = lambda job: 0  # of its script
        self.has_idle_timer = True  # False as under SuspendExcParts
        self.keeps_drains = False  # through a power-down, as 26.11 does
        self.saves_power = True  # if not, it refuses to power a node down, as 22.05 does
        self.min_job_age = MIN_JOB_AGE
        self._changed = False  # since backfill last ran

    def configure(self, partitions):
        """As after an edit of slurm.conf. Nodes that it no longer has must be free of jobs."""
        self.partitions = partitions
        known, self.nodes = self.nodes, {}
        for name, partition in partitions.items():
            for host in (host for hosts in partition.slices for host in hosts):
                self.nodes.setdefault(host, known.get(host) or _new_node(host, name, partition))

    # What the driver uses.

    def hosts(self, names=None):
        chosen = self.nodes if not names else [name for name in names if name in self.nodes]
        return {name: self._host(self.nodes[name]) for name in chosen}

    def jobs(self, ids=None):
        oldest = self.clock() - self.min_job_age
        return tuple(
            _job(job, self.scheduler.licenses_of(job))
            for job in self.all_jobs.values()
            if job.hosts
            and (ids is None or not {job.id, job.array, *job.het[:1]}.isdisjoint(ids))
            and any(
                p.state in (*ACTIVE, "PENDING") or p.ended_at > oldest
                for p in self._components(job)
            )
        )

    def queue(self, hosts=None):
        return self.jobs(), self.pending()

    def pending(self):
        jobs = (job for job in self.all_jobs.values() if job.state in ("PENDING", "COMPLETING"))
        used = self.scheduler.licenses_in_use()
        return tuple(self._pending(job, used) for job in jobs)

    def find_job(self, name):
        known = {job.id for job in (*self.jobs(), *self.pending())}
        found = (j for j in self.all_jobs.values() if name in (str(j.id), str(j.array), j.name))
        return [
            QueuedJob(
                job.id,
                job.state,
                job.partitions,
                "Resources" if job.state == "PENDING" else "None",
                job.name or str(job.id),
                job.user,
            )
            for job in found
            if job.id in known
        ]

    def reservations(self):
        found = self.scheduler.reservations
        return tuple(SlurmReservation(r.name, r.hosts, r.starts_at, r.ends_at) for r in found)

    def free_licenses(self):
        used = self.scheduler.licenses_in_use()
        return {name: count - used[name] for name, count in self.licenses.items()}

    def startup(self):
        return Startup(self.started_at, launch_grace=21)

    def is_standby(self):
        return self.standby

    def batch_hosts(self, started_by):
        running = (job for job in self.all_jobs.values() if job.batch and job.state == "RUNNING")
        return {job.id: job.hosts[0] for job in running if job.started_at <= started_by}

    def last_busy(self, names):
        return {name: self.nodes[name].changed_at for name in names}

    def apply(self, actions, before_each=lambda: None):
        refusals = []
        for action in batches(actions):
            before_each()
            try:
                self.do(action)
            except SlurmError as error:
                refusals.append(str(error))
        return refusals

    def do(self, action):
        self._changed = True
        if isinstance(action, ChangeJob):
            self._change_job(action)
        elif isinstance(action, SetAddresses):
            for name, address in zip(action.hosts, action.addresses, strict=True):
                self.nodes[name].address = address
                self._forget_reason(self.nodes[name])
        elif isinstance(action, SetZone):
            for node in map(self.nodes.get, action.hosts):
                node.zone = action.zone
                self._forget_reason(node)
        else:
            done = [self._change(self.nodes[n], action.change, action.reason) for n in action.hosts]
            if not all(done):
                raise SlurmError("scontrol failed: Invalid node state specified")

    # What users and workers do.

    def submit(self, partition, seconds, batch=True, components=1, slices=1, **request):
        ids = tuple(range(len(self.all_jobs) + 1, len(self.all_jobs) + 1 + components))
        for number in ids:
            het = ids if components > 1 else ()
            job = ModelJob(
                number, partition, seconds, batch, het, eligible_at=self.clock(), **request
            )
            job.slices = slices
            self.all_jobs[number] = job
        self._changed = True
        return self.all_jobs[ids[0]]

    def submit_array(self, partition, seconds, tasks, **request):
        jobs = [self.submit(partition, seconds, **request) for _ in range(tasks)]
        for job in jobs:
            job.array = jobs[0].id
        return jobs

    def cancel_component(self, number):
        if self.all_jobs[number].state == "RUNNING":
            self._end(self.all_jobs[number], "CANCELLED")

    def fail_tasks(self, job):
        self._end(job, "FAILED")

    def jobs_tied_to(self, name):
        """A node's own jobs, and the rest of each heterogeneous job whose component ended there."""
        jobs = [
            part
            for left in self.all_jobs.values()
            if left.het and name in left.hosts and left.state in ("CANCELLED", "COMPLETED")
            for part in self._components(left)
            if part.state in ("CONFIGURING", "RUNNING") and part not in self.nodes[name].jobs
        ]
        return [*jobs, *self.nodes[name].jobs]

    def lacks_a_component(self, job):
        """Such a job never starts again, once it has been requeued."""
        return any(part.state in ("CANCELLED", "COMPLETED") for part in self._components(job))

    def release(self, number):
        self._changed = True
        for job in self._components(self.all_jobs[number]):
            job.held = False

    def restart(self):
        """slurmctld comes back, and takes no node for available that is not responding."""
        self._changed = True
        for node in self.nodes.values():
            node.was_down = False
            node.passed_over = {"not_responding", "powered_down"} <= node.flags

    def reboot(self, name, asap=False, reason=None):
        """`scontrol reboot`. A host that is off, or going off, is left out."""
        node = self.nodes[name]
        off = ("power_down", "powering_down", "powered_down", "reboot_requested", "reboot_issued")
        if node.flags.isdisjoint(off):
            node.flags |= {"reboot_requested", "drain"} if asap else {"reboot_requested"}
            node.reason = reason or node.reason or ("Reboot ASAP" if asap else "reboot requested")

    def cancel(self, number):
        for job in self._components(self.all_jobs[number]):
            if job.state in (*ACTIVE, "PENDING"):
                self._end(job, "CANCELLED")

    def register(self, name, address, booted_at):
        """A slurmd calls. Returns whether Slurm took any notice."""
        node = self.nodes[name]
        too_old = "powering_up" in node.flags and booted_at < node.changed_at
        if too_old or "powering_down" in node.flags:
            return False
        if "powering_up" not in node.flags and "powered_down" not in node.flags:
            for job in list(node.jobs):
                self._fail(job)  # it has rebooted under the job
        if "reboot_issued" in node.flags:
            node.flags -= {"reboot_issued", "drain"}
        node.flags -= {"powering_up", "powered_down", "power_up", "not_responding"}
        node.passed_over, node.was_down, self._changed = False, False, True
        node.address, node.silent_since, node.changed_at = address, None, self.clock()
        if node.down:
            node.down = False
            self._forget_reason(node)
        return True

    def fall_silent(self, name):
        if self.nodes[name].silent_since is None:
            self.nodes[name].silent_since = self.clock()

    def set_down(self, name, verdict):
        """Slurm's own doing. It adds its words to any Reason that is there."""
        node = self.nodes[name]
        node.reason = f"{node.reason} : {verdict}" if node.reason else verdict
        node.down = True
        self._kill_jobs(node)

    def tick(self):
        self._run_jobs()
        backfill, self._changed = self._changed, False  # it runs only after some change
        if self.schedules:
            self.scheduler.run(backfill)
        self._run_jobs()
        calls = {program: [] for program in Program}
        for node in self.nodes.values():
            self._reboot(node)
            if program := self._save_power(node):
                calls[program].append(node.name)
        for program, hosts in calls.items():
            if hosts:
                self.on_call(program, hosts)

    def _host(self, node):
        base = "down" if node.down else "allocated" if node.job else "idle"
        flags = frozenset((base, *node.flags))
        flags |= {"reserved"} if self.scheduler.is_reserved(node.name) else set()
        if not node.reason:
            return Host(node.name, flags, node.address, zone=node.zone)
        return Host(node.name, flags, node.address, *read_reason(node.reason), node.zone)

    def _change(self, node, change, reason):
        flags = node.flags
        if change in (NodeChange.POWER_DOWN, NodeChange.POWER_DOWN_ASAP) and not self.saves_power:
            return False
        if reason is not None:
            node.reason = reason
        if change is NodeChange.CLEAR_REASON:
            node.reason = NO_REASON
        elif change in (NodeChange.IDLE, NodeChange.UNDRAIN, NodeChange.RESUME):
            return self._return_to_service(node, change)
        elif change is NodeChange.DRAIN:
            flags.add("drain")
            node.drained_for_power_down = False
            if node.job and not flags.isdisjoint(("powered_down", "powering_up")):
                self._kill_jobs(node)
        elif change is NodeChange.DOWN:
            node.down = True
            self._kill_jobs(node)
        elif change is NodeChange.POWER_UP:
            if not flags.isdisjoint(("powered_down", "powering_up")):
                flags |= {"powered_down", "power_up"}
        elif "powering_down" not in flags:
            self._ask_power_down(node, asap=change is NodeChange.POWER_DOWN_ASAP)
        self._forget_reason(node)
        return True

    def _kill_jobs(self, node):
        for job in self.jobs_tied_to(node.name):
            self._fail(job)

    def _reboot(self, node):
        flags = node.flags
        ready = node.down or not (node.job or flags & {"not_responding", "powering_up"})
        if "reboot_requested" in flags and ready:
            flags ^= {"reboot_requested", "reboot_issued"}
            node.down, node.changed_at = True, self.clock()
            node.reason += " : reboot issued"
        elif "reboot_issued" in flags and self.clock() > node.changed_at + REBOOT_TIMEOUT:
            flags -= {"reboot_issued"} if self.keeps_reasons else {"reboot_issued", "drain"}
            node.reason += " : reboot timed out"

    def _ask_power_down(self, node, asap):
        if node.flags & {"reboot_requested", "reboot_issued"}:
            node.down, node.reason = node.down and "reboot_issued" not in node.flags, ""
            node.flags -= {"reboot_requested", "reboot_issued"}
        node.flags.add("power_down")
        if asap:
            node.drained_for_power_down |= "drain" not in node.flags
            node.flags.add("drain")
            node.reason = node.reason or "POWER_DOWN_ASAP"
        if node.down:
            node.flags -= {"powering_up", "power_up"}

    def _return_to_service(self, node, change):
        was_out = node.down or "drain" in node.flags
        if change is NodeChange.IDLE and node.job:
            return False
        if change is NodeChange.RESUME:
            if not was_out and "powering_down" not in node.flags:
                return False
            if "powering_down" in node.flags:
                self._powered_down(node)
            node.flags -= {"reboot_requested", "reboot_issued"}
        node.down = node.down and change is NodeChange.UNDRAIN
        node.passed_over = node.was_down = False
        node.flags.discard("drain")
        if change is NodeChange.IDLE and node.flags.isdisjoint(("powering_up", "powering_down")):
            node.changed_at = self.clock()
        off = not node.flags.isdisjoint(("powered_down", "powering_down"))
        if off and was_out and change is not NodeChange.IDLE:
            node.flags.add("not_responding")
        self._forget_reason(node)
        return True

    def _forget_reason(self, node):
        if not (self.keeps_reasons or node.down or node.flags & {"drain", "reboot_requested"}):
            node.reason = ""

    def _save_power(self, node):
        flags, partition = node.flags, self.partitions[node.partition]
        age = self.clock() - node.changed_at
        if "powering_down" in flags:
            if age >= partition.suspend_timeout:
                self._powered_down(node)
        elif "powering_up" in flags and "powered_down" not in flags:
            if age >= partition.resume_timeout:
                flags -= {"powering_up", "power_down"}
                self._end_drain(node)
                flags.add("powered_down")
                self.set_down(node.name, "ResumeTimeout reached")
                return Program.RESUME_FAIL
        elif "powered_down" in flags and (node.job or "power_up" in flags):
            flags -= {"powered_down", "power_up"}
            flags |= {"powering_up", "not_responding"}
            node.changed_at, node.silent_since = self.clock(), None
            return Program.RESUME
        elif not node.job and ("power_down" in flags or self._idle_too_long(node, age)):
            node.passed_over, node.was_down = False, node.down or node.was_down
            flags -= {"power_down", "powered_down", "not_responding"}
            self._end_drain(node)
            flags.add("powering_down")
            node.down, node.changed_at, node.silent_since = False, self.clock(), None
            return Program.SUSPEND
        elif node.silent_since is not None and "powered_down" not in flags:
            self._miss_pings(node)
        return None

    def _end_drain(self, node):
        """A node is powered down."""
        if node.drained_for_power_down or not self.keeps_drains:
            node.flags.discard("drain")
        node.drained_for_power_down = False

    def _idle_too_long(self, node, age):
        partition = self.partitions[node.partition]
        exempt = node.flags & {"powered_down", "reboot_requested", "reboot_issued"}
        timed = self.has_idle_timer and not exempt and node.name not in partition.static
        return timed and age >= partition.suspend_time

    def _miss_pings(self, node):
        silence = self.clock() - node.silent_since
        if silence >= self.slurmd_timeout / 3:
            node.flags.add("not_responding")
        if silence >= self.slurmd_timeout and not node.down:
            self.set_down(node.name, "Not responding")

    def _powered_down(self, node):
        node.flags.discard("powering_down")
        node.flags.add("powered_down")
        node.address, self._changed = node.name, True

    def _run_jobs(self):
        now = self.clock()
        for job in self.all_jobs.values():
            if job.state == "CONFIGURING" and all(map(self._booted, self._components(job))):
                job.state, job.started_at, job.launched = "RUNNING", now, False
            elif job.state == "RUNNING" and job.launched and now >= job.started_at + job.seconds:
                self._complete(job)
        for job in self.all_jobs.values():
            if job.state == "RUNNING" and not job.launched:
                self._launch([part for part in self._components(job) if part.state == "RUNNING"])

    def _launch(self, parts):
        if self.failing_hook(parts[0]) == "Prolog":
            self._drain(parts[0].hosts[0], "Prolog error")
            self._fail(parts[0])  # as with SchedulerParameters=nohold_on_prolog_fail
        elif self.prolog(self, parts):
            for part in parts:
                part.launched = True

    def _drain(self, name, verdict):
        node = self.nodes[name]
        node.flags.add("drain")
        node.reason = verdict if node.reason in ("", NO_REASON) else node.reason

    def _complete(self, job):
        if all(self.nodes[host].silent_since is None for host in job.hosts):
            job.exit = f"{self.exit_status(job)}:0"
            self._end(job, "FAILED" if job.unopened or job.exit != "0:0" else "COMPLETED")
            if self.failing_hook(job) == "Epilog":
                self._drain(job.hosts[0], "Epilog error")

    def _booted(self, job):
        off = ("powering_up", "powered_down")
        if job.state in ("CANCELLED", "COMPLETED"):
            return True
        return job.state in ACTIVE and all(self.nodes[h].flags.isdisjoint(off) for h in job.hosts)

    def start(self, job, partition, hosts):
        job.state, job.hosts, job.started_at = "CONFIGURING", hosts, self.clock()
        job.ran_in = partition
        for host in hosts:
            self.nodes[host].jobs.append(job)

    def _change_job(self, action):
        if action.change is JobChange.NOTIFY:
            if self.all_jobs[action.job].state not in ("CONFIGURING", "RUNNING"):
                raise SlurmError("scontrol failed: job notify failure")
            self.all_jobs[action.job].notices.append(action.text)
            return
        for job in self.addressed(action):
            if action.change is JobChange.COMMENT:
                job.comment = action.text
            elif action.change is JobChange.HOLD:
                job.held = True
            elif action.change is JobChange.CANCEL:
                self.cancel(job.id)
            elif action.change is JobChange.REQUEUE:
                self._requeue(job)
            elif action.change is JobChange.PREEMPT and job.state == "RUNNING":
                self._fail(job)
            elif action.change is JobChange.BEGIN:
                self._begin(job, int(action.text))

    def addressed(self, action):
        """An array's own id stands for all its tasks, and a leader's for all components."""
        jobs = self.all_jobs.values()
        if action.name:
            return [job for job in jobs if job.name == action.name]
        return [job for job in jobs if action.job in (job.id, job.array, *job.het[:1])]

    def _begin(self, job, seconds):
        if job.state != "PENDING":
            raise SlurmError("scontrol failed: Job is no longer pending execution")
        job.eligible_at = self.clock() + seconds

    def _requeue(self, job):
        """This brings back the components that have ended, too."""
        if job.state == "RUNNING" and any(self.nodes[h].silent_since for h in job.hosts):
            job.state = "COMPLETING"  # until its hosts are DOWN
        elif job.state in ("CONFIGURING", "RUNNING"):
            self._fail(job)
        elif job.batch and job.state in ("CANCELLED", "COMPLETED"):
            job.state, job.hosts, job.eligible_at = "PENDING", (), self.clock() + REQUEUE_DELAY

    def _pending(self, job, used):
        later = job.eligible_at > self.clock()
        short_of = "Licenses" if self.scheduler.awaits_licenses(job, used) else "Resources"
        return PendingJob(
            id=job.id,
            partitions=job.partitions,
            priority=0 if job.held else 1_000_000 - job.id,
            eligible_at=job.eligible_at,
            reason="JobHeldAdmin" if job.held else "BeginTime" if later else short_of,
            name=job.name,
            completing=job.state == "COMPLETING",
            het_leader=job.het[0] if job.het else 0,
            requeueable=job.batch,
            required=job.required,
            excluded=job.excluded,
            reservation=job.reservation,
            time_limit=job.time_limit,
            licenses=tuple(self.scheduler.licenses_of(job).items()),
            comment=job.comment,
            size=job.slices * len(self.partitions[job.partitions[0]].slices[0]),
            user=job.user,
            one_chip=job.one_chip,
        )

    def _components(self, job):
        return [self.all_jobs[number] for number in job.het] or [job]

    def _fail(self, job):
        self._end(job, "NODE_FAIL")
        if job.batch:
            job.state, job.hosts, job.eligible_at = "PENDING", (), self.clock() + REQUEUE_DELAY
            job.restarts += 1

    def _end(self, job, state):
        job.state, job.ended_at, self._changed = state, self.clock(), True
        for node in map(self.nodes.get, job.hosts):
            node.jobs = [other for other in node.jobs if other is not job]
            if "powering_up" not in node.flags:
                node.changed_at = self.clock()


def _new_node(host, name, partition):
    return Node(host, name, host) if partition.cloud else Node(host, name, host, flags=set())


def _job(job, licenses):
    return Job(
        id=job.id,
        state=job.state,
        user=job.user,
        account="research",
        hosts=job.hosts,
        started_at=job.started_at,
        ended_at=job.ended_at,
        het_leader=job.het[0] if job.het else 0,
        het_size=len(job.het),
        requeueable=job.batch,
        comment=job.comment,
        name=job.name,
        unopened=job.unopened if job.state == "FAILED" else (),
        partition=job.ran_in,
        qos=job.qos,
        exit=job.exit,
        one_chip=job.one_chip,
        licenses=tuple(licenses.items()),
    )
