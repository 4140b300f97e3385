"""What processes tell each other through the cache. Losing any of it is safe.

These types are the cache's format: add fields with defaults, and rename none. Every float in them
is a time, so that all can be moved when the clock is put back.
"""

from enum import Enum

from msgspec import Struct

from slurm_tpu.core.cloud import Fault, Ref, TpuState


class Stored(Struct, frozen=True, omit_defaults=True):
    pass


class Program(str, Enum):
    RESUME = "resume"
    SUSPEND = "suspend"
    RESUME_FAIL = "resume-fail"


class Request(Stored, frozen=True):
    """One call of a program, kept until the planner has heard it."""

    program: Program
    at: float  # when it was called: of two overlapping calls, the later one wins
    job: int = 0


class Verb(str, Enum):
    CREATE = "create"
    START = "start"
    STOP = "stop"
    DELETE = "delete"
    WITHDRAW = "withdraw"

    @property
    def acquires(self) -> bool:
        return self in (Verb.CREATE, Verb.START)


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
    place: str
    fault: Fault
    until: float


class Requeue(Stored, frozen=True):
    """A job that a failure threw off, whose begin time we set once its slice is released."""

    job: int  # its group
    at: float
    delay: int = 0  # seconds


class Record(Stored, frozen=True):
    """One slice's progress. Only the process that has claimed the slice writes it."""

    phase: Phase = Phase.ASLEEP
    since: float = 0
    heard: float = 0  # the time of the last request acted on
    stage: str = ""  # what it is waiting for, in words
    failure: str = ""  # why the last wake or run ended badly
    parked: bool = False  # releasing, but there is no point in waiting for it
    retry: bool = False  # after that failure, another try need not wait
    requeue: Requeue | None = None
    freed_at: float = 0  # when we ended its hosts' POWERING_DOWN before suspend had been heard
    rearmed_at: float = 0  # its hosts are left POWERING_UP; when their timeout was last restarted
    kept_until: float = 0  # as its hosts' Reason last said
    drained: tuple[str, ...] = ()  # running hosts that an admin had drained before any reboot

    # Its TPU, or the place where one may yet appear.
    ref: Ref | None = None
    rung: str = ""
    queued: bool = False
    seen: TpuState | None = None
    call: Call | None = None
    accounted: bool = False  # it has no TPU but the one at `ref`, even where we cannot look
    doubt_until: float = 0  # an earlier, unanswered call may take effect until then
    suspect_since: float = 0  # orphaned
    repairing_since: float = 0
    removing_since: float = 0

    # This wake.
    asked_at: float = 0
    woken_for: int = 0  # a job's group
    booted: bool = False  # the TPU boots for this wake, so Slurm will accept its slurmd
    ready_at: float = 0
    reporting: bool = False
    registered: bool = False
    refusals: tuple[Refusal, ...] = ()

    # Whom the ledger charges.
    job: int = 0
    user: str = ""
    account: str = ""
    job_running: bool = False
    jobs_until: float = 0  # jobs that ended by then are in the ledger


class Breaker(Stored, frozen=True):
    failures: int
    config: str  # the nodeset's fingerprint: a change starts the count afresh
    cause: str


class Throttle(Stored, frozen=True):
    """After a rate limit, all processes share bursts that double until they no longer bind."""

    next_at: float
    burst: int = 1


class Preemptions(Stored, frozen=True):
    """Of TPUs in one place that had hardly come up."""

    count: int
    last_at: float


class Shortfall(Stored, frozen=True):
    """The rounds in which TPUs were made for a job that could not get all of its slices."""

    rounds: int
    started_at: float  # of the last round


class RolloutProgress(Stored, frozen=True):
    """A slice has gone first, or has come up, under the config that `target` is the hash of."""

    target: str
    proven: bool = False  # one has come up


class Wait(Stored, frozen=True):
    """The job that is first in line for a nodeset."""

    job: int = 0  # its group; 0: each pending job has a reason to wait
    since: float = 0  # when it was first seen beside enough usable slices
    nudged_at: float = 0


READS = "read"  # the throttle for listings; the others go by verb


class Memory(Stored, frozen=True):
    born_at: float = 0
    requests: dict[str, Request] = {}  # by slice
    records: dict[str, Record] = {}  # by slice
    cooldowns: dict[str, Refusal] = {}  # by place
    benches: dict[str, str] = {}  # nodeset -> why
    breakers: dict[str, Breaker] = {}  # by nodeset
    throttles: dict[str, Throttle] = {}
    projects: frozenset[str] = frozenset()  # all that may hold a TPU of ours
    preemptions: dict[str, Preemptions] = {}  # by place
    shortfalls: dict[int, Shortfall] = {}  # by job group
    rollouts: dict[str, RolloutProgress] = {}  # by nodeset
    waits: dict[str, Wait] = {}  # by nodeset, for those with pending jobs
