"""What processes tell each other through the cache. Losing any of it is safe.

These types are the cache's format: add fields with defaults, and rename none.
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


class Phase(str, Enum):
    ASLEEP = "asleep"
    WAKING = "waking"
    RUNNING = "running"
    RELEASING = "releasing"


class Refusal(Stored, frozen=True):
    place: str
    fault: Fault
    until: float


class Record(Stored, frozen=True):
    """One slice's progress. Only the process that has claimed the slice writes it."""

    phase: Phase = Phase.ASLEEP
    since: float = 0
    heard: float = 0  # the time of the last request acted on
    stage: str = ""  # what it is waiting for, in words
    failure: str = ""  # why the last wake or run ended badly
    parked: bool = False  # releasing, but there is no point in waiting for it

    # Its TPU, or the place where one may yet appear.
    ref: Ref | None = None
    rung: str = ""
    queued: bool = False
    seen: TpuState | None = None
    call: Call | None = None
    accounted: bool = False  # it has no TPU but the one at `ref`, even where we cannot look
    doubt_until: float = 0  # an earlier, unanswered call may take effect until then
    suspect_since: float = 0  # orphaned, or in repair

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
