"""The contents of the cache. Slurm and the cloud's labels can rebuild whatever of it is lost.

These types are the cache's format. A field with a default may be added; any other change needs a
new format and a step in state/migrations.py. Every float is a time, and 0 means never, so that all
times can be moved together when the clock is put back.
"""

from enum import Enum

from msgspec import Struct

from slurm_tpu.config.model import Api
from slurm_tpu.core.model.cloud import Fault, Ref, TpuState
from slurm_tpu.core.model.slices import Failure, WaitingOn


class Stored(Struct, frozen=True, omit_defaults=True):
    pass


class Program(str, Enum):
    RESUME = "resume"
    SUSPEND = "suspend"
    RESUME_FAIL = "resume-fail"


class Request(Stored, frozen=True):
    """One call of resume, suspend or resume-fail, kept until the planner has acted on it."""

    program: Program
    at: float  # when it was called: of two overlapping calls, the later one wins
    job: int = 0


class Verb(str, Enum):
    CREATE = "create"
    START = "start"
    STOP = "stop"
    DELETE = "delete"
    WITHDRAW = "withdraw"  # the delete of a TPU that was asked for as a queued request

    @property
    def acquires(self) -> bool:
        return self in (Verb.CREATE, Verb.START)

    @property
    def deletes(self) -> bool:
        return self in (Verb.DELETE, Verb.WITHDRAW)

    @property
    def word(self) -> str:
        """The verb that messages use."""
        return Verb.DELETE.value if self.deletes else self.value


class Call(Stored, frozen=True):
    """A change asked of the cloud, written down before it is sent.

    With neither operation nor fault, the sender died and the call may or may not have arrived.
    """

    verb: Verb
    at: float
    tries: int = 1
    operation: str = ""
    fault: Fault | None = None
    answered_at: float = 0


class Phase(str, Enum):
    ASLEEP = "asleep"
    WAKING = "waking"
    RUNNING = "running"
    RELEASING = "releasing"


class Refusal(Stored, frozen=True):
    """A place had no capacity, or rejected a request, and is not asked again before `until`."""

    place: str
    fault: Fault
    until: float
    job: int = 0  # the group of the job that was refused
    preempted: bool = False  # the place had chips, and kept taking them back


class Requeue(Stored, frozen=True):
    """A job that a failure threw off, whose begin time we set once its slice is released."""

    job: int  # the job's group
    at: float
    delay: int = 0  # seconds
    others: tuple[int, ...] = ()  # the jobs that shared the host with it


class Wait(Stored, frozen=True):
    """What must happen before a slice's next step."""

    on: WaitingOn | None = None
    text: str = ""  # the same in words, for display
    blocked: bool = False  # a release waits on something too slow for a process to stay for

    @property
    def is_stuck(self) -> bool:
        """Returns whether a release is blocked by a fault that will not pass by itself."""
        return self.blocked and self.on in (WaitingOn.ADMIN, WaitingOn.API)


class FailureRecord(Stored, frozen=True):
    """Why a slice's last wake or run ended badly. It lasts until the slice wakes or runs again."""

    kind: Failure
    cause: str
    retry: bool = False  # another TPU may well work, so the next try need not wait


class TpuRecord(Stored, frozen=True):
    """A slice's TPU, or the place where one may yet appear. It lasts until the TPU is gone."""

    ref: Ref | None = None
    entry: str = ""  # the label of its capacity entry
    queued: bool = False
    seen: TpuState | None = None  # its last state in which it had hosts
    layout: str = ""  # as `CloudSlice.layout` was when `addresses` were read
    addresses: tuple[str, ...] = ()
    call: Call | None = None
    may_appear_until: float = 0  # an earlier, unanswered call may take effect until then
    repairing_since: float = 0
    removing_since: float = 0
    to_replace: bool = False  # an admin has asked for a new TPU in its place
    earlier_free_since: float = 0  # an earlier capacity entry has had room for it since then
    usual_run: int = 0  # the seconds that its one-chip jobs have lately taken


class Wake(Stored, frozen=True):
    """One request of Slurm's to power a slice up. It lasts until the next request."""

    asked_at: float = 0
    job: int = 0  # the group of the job that the slice is woken for
    refusals: tuple[Refusal, ...] = ()
    registered: bool = False  # every host's slurmd has registered
    outcome_counted: bool = False  # the breaker has counted how the TPU did after its boot
    drained_by_admin: tuple[str, ...] = ()  # hosts that an admin had drained before any reboot
    timeout_restarted_at: float = 0  # of ResumeTimeout, for hosts that must stay POWERING_UP


class Boot(Stored, frozen=True):
    """One boot of a slice's hosts. It lasts until the next wake, create or start."""

    for_this_wake: bool = False  # Slurm ignores a slurmd that booted before its request
    ready_at: float = 0  # when the TPU was first seen READY
    reporting: bool = False  # some host has sent a boot report


class LastJob(Stored, frozen=True):
    """The job that the event log charges for a slice. It lasts until the next job or wake."""

    id: int = 0
    user: str = ""
    account: str = ""
    logged_until: float = 0  # jobs that ended by then are in the event log
    logged_then: tuple[int, ...] = ()  # if given, only these of the jobs that ended just then are
    name: str = ""  # as in Job
    requeued: tuple[int, ...] = ()  # the jobs that have left with no end, since the last start


class Run(Stored, frozen=True):
    """A job whose start on the slice is in the event log, and whose end is not."""

    id: int
    name: str = ""  # as in Job
    user: str = ""
    account: str = ""
    started_at: float = 0  # on this TPU
    one_chip: bool = False  # of a shared host


class SliceRecord(Stored, frozen=True):
    """One slice's progress. Each nested part has its own lifetime, and is reset as a whole."""

    phase: Phase = Phase.ASLEEP
    since: float = 0  # when the phase began
    wait: Wait = Wait()
    tpu: TpuRecord = TpuRecord()
    wake: Wake = Wake()
    boot: Boot = Boot()
    last_job: LastJob = LastJob()
    runs: tuple[Run, ...] = ()
    failure: FailureRecord | None = None
    requeue: Requeue | None = None

    last_request_at: float = 0  # of the last call of a program that was acted on
    no_other_tpu: bool = False  # than the one at `tpu.ref`, even in zones that cannot be read
    orphaned_since: float = 0
    freed_at: float = 0  # when we ended its hosts' POWERING_DOWN before suspend had been called
    kept_until: float = 0  # as its hosts' Reason last said
    warm: bool = False  # woken, or held awake, for keep_warm
    warmed_at: float = 0  # when Slurm's idle timer was last restarted, as far as we know

    @property
    def failed_by(self) -> Failure | None:
        return self.failure.kind if self.failure else None

    def warm_due(self, suspend_time: int) -> float:
        """Returns when to restart a warm slice's idle timer, early enough for a second try."""
        return self.warmed_at + suspend_time / 3


class Streak(Stored, frozen=True):
    """A count of new TPUs that booted and then failed, each asked for after the last had."""

    count: int
    last_at: float


class Breaker(Stored, frozen=True):
    """Counts a nodeset's failures in a row, so that a broken config stops costing TPUs."""

    failures: int  # boots in a row
    config: str  # the nodeset's fingerprint: a change starts the count afresh
    cause: str
    after_boot: dict[str, Streak] = {}  # by the user whose job the TPU had
    refused_users: dict[str, str] = {}  # those who get no new TPU, with the last cause


class Throttle(Stored, frozen=True):
    """The pace of calls after a rate limit: bursts that double until they no longer bind."""

    next_at: float
    burst: int = 1


class Preemptions(Stored, frozen=True):
    """A count of TPUs in one place that were preempted soon after they had come up."""

    count: int
    last_at: float


# A job that has lost this many rounds is slowed or held.
ROUNDS_PAID_FOR = 3


class Shortfall(Stored, frozen=True):
    """The rounds in which TPUs were made for a job that could not get all of its slices."""

    rounds: int
    started_at: float  # of the last round


class Regrouping(Stored, frozen=True):
    """A job was taken off slices in different zones, and its next try is to be in this one."""

    zone: str
    started_at: float  # of the try that failed
    until: float
    moved: tuple[str, ...] = ()  # slices that were released, to come back in the zone
    set_aside: tuple[str, ...] = ()  # static slices that are drained, so that the job gets others
    set_aside_until: float = 0

    def cause(self, job: int) -> str:
        return f"job {job} needs all of its slices in {self.zone}"


class RolloutProgress(Stored, frozen=True):
    """How far a nodeset has come towards the config that `target` is the hash of."""

    target: str
    proven: bool = False  # a TPU of that config has come up; otherwise the first is being tried


# Three runs of Slurm's main scheduler and six of backfill, at their default intervals.
STALL_DEADLINE = 180


class FirstInLine(Stored, frozen=True):
    """The job that is first in line for a nodeset or a pool."""

    job: int = 0  # its group; 0: each pending job has a reason to wait
    since: float = 0  # when it was first seen beside enough free slices, or jobs to preempt
    nudged_at: float = 0

    def is_late(self, now: float) -> bool:
        return bool(self.job) and now >= self.since + STALL_DEADLINE


class Precedence(Stored, frozen=True):
    """A nodeset's slices are closed to new jobs, because the chips of its pool are for others."""

    job: int  # the group that is first in line; with 0, only the sleeping slices are closed
    pool: str
    seen_at: float
    spared: tuple[str, ...] = ()  # the slices that stay open

    @property
    def cause(self) -> str:
        if self.job:
            return f"job {self.job} is first in line for the chips of pool {self.pool}"
        return f"other jobs have the chips of pool {self.pool}"


class BadHost(Stored, frozen=True):
    """A slice that was replaced because an array's tasks failed on it alone."""

    slice: str
    array: int
    at: float


class Failback(Stored, frozen=True):
    """A slice of a nodeset was released, for its work to go back to an earlier capacity entry."""

    at: float
    missed_at: float = 0  # a slice was then seen to have come up on a later entry again
    misses: int = 0  # in a row


READS = "read"  # the throttle for listings; the others go by API and verb


class CacheState(Stored, frozen=True):
    born_at: float = 0  # when this cache was begun
    requests: dict[str, Request] = {}  # by slice
    records: dict[str, SliceRecord] = {}  # by slice
    cooldowns: dict[str, Refusal] = {}  # by place
    exhausted: dict[str, str] = {}  # by nodeset: why its capacity list has no open place
    breakers: dict[str, Breaker] = {}  # by nodeset
    throttles: dict[str, Throttle] = {}
    projects: frozenset[str] = frozenset()  # all that may hold a TPU of ours, on the TPU API
    compute_projects: frozenset[str] = frozenset()  # the same on Compute Engine
    preemptions: dict[str, Preemptions] = {}  # by place
    shortfalls: dict[int, Shortfall] = {}  # by job group
    rollouts: dict[str, RolloutProgress] = {}  # by nodeset
    first_in_line: dict[str, FirstInLine] = {}  # by nodeset, for those with pending jobs
    precedence: dict[str, Precedence] = {}  # by the nodeset that is closed for it
    preemptors: dict[str, FirstInLine] = {}  # by pool, if Slurm should preempt for its first job
    regroupings: dict[int, Regrouping] = {}  # by job group
    idle_warnings: dict[int, float] = {}  # when each idle job's group was warned
    bad_hosts: dict[str, BadHost] = {}  # by user, until the new TPU has shown the old one bad
    closed_slices: dict[str, str] = {}  # why each takes no new job, as the last pass has decided
    last_refusals: dict[str, Refusal] = {}  # by place, until a TPU has come up there
    failbacks: dict[str, Failback] = {}  # the last of each nodeset

    def projects_on(self, api: Api) -> frozenset[str]:
        """Returns the projects that may hold a TPU of ours on that API."""
        refs = (record.tpu.ref for record in self.records.values() if record.tpu.ref)
        noted = self.projects if api is Api.TPU else self.compute_projects
        return noted.union(ref.project for ref in refs if ref.api is api)
