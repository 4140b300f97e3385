"""What Compute Engine holds."""

from dataclasses import dataclass, field

from slurm_tpu.sandbox.emulator.compute.specs import GroupSpec, Properties
from slurm_tpu.sandbox.emulator.resources import Node, Vm
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError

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
