"""What Compute Engine holds."""

from dataclasses import dataclass, field

from slurm_tpu.sandbox.emulator.compute.specs import GroupSpec, Properties
from slurm_tpu.sandbox.emulator.resources import Node, Vm
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError
from slurm_tpu.sandbox.emulator.timeline import Timeline

INSTANCES, GROUPS = "instances", "instanceGroupManagers"
TEMPLATES, POLICIES = "instanceTemplates", "resourcePolicies"


@dataclass(slots=True, eq=False)
class ComputeOperation:
    path: str
    verb: str
    target: str  # a path
    created_at: float
    request_id: str = ""
    ended_at: float | None = None
    error: ApiError | None = None  # shown only once it has ended


@dataclass(slots=True, eq=False)
class Instance(Vm):
    labels: dict[str, str] = field(default_factory=dict)
    created_at: float = 0
    started_at: float = 0


@dataclass(slots=True, eq=False, kw_only=True)
class ComputeSlice(Node):
    """A lone VM, or a group with its VMs. The API shows no such thing, and none of its states:

    WAITING, CREATING, READY, REPAIRING, PREEMPTED, TERMINATED, FAILED, EMPTY and DELETING.
    """

    properties: Properties
    group: GroupSpec | None = None
    wait: int = 0  # seconds for which a lone VM may wait for capacity
    instances: list[Instance] = field(default_factory=list)  # in worker order
    charged: bool = False
    error: ApiError | None = None  # why it waits, or has failed
    change: ComputeOperation | None = None  # the insert or the delete that is running

    @property
    def path(self) -> str:
        project, zone, name = self.key
        return f"projects/{project}/zones/{zone}/{GROUPS if self.group else INSTANCES}/{name}"


@dataclass(slots=True, eq=False)
class Shared:
    """An instance template, or a resource policy."""

    path: str
    body: Json
    created_at: float
    ready: bool = False


# MERGED: Compute Engine's operations.


class Operations:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.by_path: dict[str, ComputeOperation] = {}
        self.by_request_id: dict[str, ComputeOperation] = {}

    def begin(self, verb: str, target: str) -> ComputeOperation:
        now, scope = self._timeline.now, target.rsplit("/", 2)[0]
        path = f"{scope}/operations/operation-{int(now * 1000)}-{next(self._timeline.serials):x}"
        self.by_path[path] = ComputeOperation(path, verb, target, now)
        return self.by_path[path]

    def finish(self, operation: ComputeOperation, error: ApiError | None = None) -> None:
        operation.ended_at = self._timeline.now
        operation.error = operation.error or error

    def fail(self, verb: str, target: str, error: ApiError) -> ComputeOperation:
        """One that is accepted, has no effect, and soon ends in that error."""
        operation = self.begin(verb, target)
        self._timeline.after(self._timeline.latency.refuse, lambda: self.finish(operation, error))
        return operation
