"""Holds Compute Engine's resources, and plays out the lifecycles of a single VM and of a group.

An `injected` error is one that the operation must end in.
"""

import random
import string
from dataclasses import dataclass, field
from functools import partial

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.compute.specs import (
    GroupSpec,
    ProblemError,
    Properties,
    already_exists,
    no_capacity,
    not_found,
    not_ready,
    over_quota,
)
from slurm_tpu.sandbox.emulator.machines import Machines
from slurm_tpu.sandbox.emulator.resources import GONE, Capacity, Node, Timeline, Vm
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError, Code

INSTANCES, GROUPS = "instances", "instanceGroupManagers"
TEMPLATES, POLICIES = "instanceTemplates", "resourcePolicies"

_ASK_AGAIN_AFTER = 5  # seconds between a waiting slice's tries for capacity
_UP = ("CREATING", "READY", "REPAIRING")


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
    """A single VM, or a group with its VMs.

    The API shows neither this type nor its states, which are WAITING, CREATING, READY, REPAIRING,
    PREEMPTED, TERMINATED, FAILED, EMPTY and DELETING.
    """

    properties: Properties
    group: GroupSpec | None = None
    wait: int = 0  # seconds for which a lone VM may wait for capacity
    instances: list[Instance] = field(default_factory=list)  # in worker order
    charged: bool = False
    forbidden: ApiError | None = None  # why a policy refuses each VM of a group that it let in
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
        """Returns an operation that is accepted, has no effect, and soon ends in the error."""
        operation = self.begin(verb, target)
        self._timeline.after(self._timeline.latency.refuse, lambda: self.finish(operation, error))
        return operation


class Slices:
    def __init__(
        self, timeline: Timeline, capacity: Capacity, machines: Machines, operations: Operations
    ) -> None:
        self._timeline = timeline
        self._capacity = capacity
        self._machines = machines
        self._operations = operations
        self.by_path: dict[str, ComputeSlice] = {}
        self.instances: dict[str, Instance] = {}  # by path
        self.orphaned_disks: list[str] = []

    def get(self, path: str) -> ComputeSlice:
        if path not in self.by_path:
            raise not_found(path)
        return self.by_path[path]

    def user_of(self, path: str) -> str:
        """Returns the path of a group that uses the template or policy, or "" if none does."""
        for found in self.by_path.values():
            group = found.group
            links = (
                (group.instance_template, group.resource_policies.workload_policy) if group else ()
            )
            if any(link.endswith(path) for link in links):
                return found.path
        return ""

    def insert(self, new: ComputeSlice, injected: ApiError | None) -> ComputeOperation:
        """Starts creating the slice.

        A group's operation ends before any VM exists, and whether or not one ever will.
        """
        if new.path in self.by_path or new.path in self.instances:
            raise already_exists(new.path)
        self.by_path[new.path] = new
        new.change = self._operations.begin("insert", new.path)
        self._timeline.enter(new, "WAITING" if new.group or new.wait else "CREATING")
        if not new.group:
            self._add_instances(new)
            self._ask(new, injected)
        elif refusal := _refusal_of_group(new, injected):
            self._timeline.then(
                new, self._timeline.latency.refuse, partial(self.remove, new, refusal)
            )
        else:
            self._timeline.then(
                new, self._timeline.latency.queue, partial(self._accept, new, injected)
            )
        return new.change

    def plant(self, new: ComputeSlice) -> None:
        self.by_path[new.path] = new
        self._add_instances(new)
        self._power_on(new)
        self._timeline.enter(new, "READY")

    def delete(self, found: ComputeSlice, injected: ApiError | None) -> ComputeOperation:
        cancels = found.state == "WAITING" and not found.group
        if found.change and not cancels:
            raise not_ready(found.path)
        if injected:
            return self._operations.fail("delete", found.path, injected)
        self._finish(found, ProblemError("OPERATION_CANCELED_BY_USER", "It was cancelled."))
        found.change = self._operations.begin("delete", found.path)
        self._shut_down(found)
        return found.change

    def remove(self, found: ComputeSlice, error: ApiError | None = None) -> None:
        self._drop_instances(found)
        del self.by_path[found.path]
        self._finish(found, error)
        self._timeline.enter(found, GONE)

    def lose(self, found: ComputeSlice, state: str) -> None:
        """Halts every VM, as a preemption does. The slice keeps its quota until it is deleted."""
        if found.state not in _UP:
            return
        self._finish(found, status.internal())
        self._capacity.release(found)
        if not found.group and found.properties.scheduling.instance_termination_action == "DELETE":
            self._shut_down(found)
        else:
            self._machines.halt(found)
            self._timeline.enter(found, state)

    def fail(self, found: ComputeSlice, cause: str) -> None:
        """Makes a group FAILED, and leaves its VMs as they are."""
        if found.group and found.state in _UP:
            found.error = ProblemError("ACCELERATOR_TOPOLOGY_FAILED", cause)
            self._timeline.enter(found, "FAILED")

    def power_off(self, vm: Instance, found: ComputeSlice) -> None:
        if found.group:
            self._machines.halt_one(vm)
            self.fail(found, f"The instance {vm.name} was stopped.")
        elif found.state in _UP:
            self._finish(found)
            self._machines.halt(found)
            self._timeline.enter(found, "TERMINATED")

    def end_run(self, found: ComputeSlice) -> None:
        """Deletes the VMs, as the end of flex-start or of a reservation does. A group stays."""
        if found.state in ("DELETING", GONE) or found.change:
            return
        if found.group:
            self._drop_instances(found)
            self._timeline.enter(found, "EMPTY")
        else:
            self._shut_down(found)

    def repair(self, found: ComputeSlice, seconds: float, heals: bool, keeps_disk: bool) -> None:
        """Restarts all of the slice's VMs together, at new addresses and in a new order."""
        if found.state != "READY":
            return

        def heal() -> None:
            if not keeps_disk:
                self._machines.discard(found)
                for vm in found.instances:
                    vm.disk, vm.guest_attributes = next(self._timeline.serials), {}
            self._shuffle(found)
            self._power_on(found)
            self._timeline.enter(found, "READY")

        def break_down() -> None:
            self.fail(found, "The slice could not be repaired.")
            self.lose(found, "TERMINATED")

        self._machines.halt(found)
        self._timeline.enter(found, "REPAIRING")
        self._timeline.then(found, seconds, heal if heals else break_down)

    def _accept(self, group: ComputeSlice, injected: ApiError | None) -> None:
        assert group.group
        self._finish(group)
        if not group.group.target_size:
            self._timeline.enter(group, "EMPTY")
            return
        if group.demand.tier == "flex_start":
            self._add_instances(group)  # Google's docs disagree on whether waiting VMs exist
        self._ask(group, injected)

    def _ask(self, found: ComputeSlice, injected: ApiError | None = None) -> None:
        late = isinstance(injected, status.LateError)
        injected = injected and no_capacity(found.demand, injected)
        error = injected if injected and not late else self._acquire(found)
        if error:
            self._timeline.then(
                found, self._timeline.latency.refuse, partial(self._refuse, found, error)
            )
        else:
            self._provision(found, injected)

    def _refuse(self, found: ComputeSlice, error: ApiError) -> None:
        """Fails a single VM, at once or when its wait is over. A group asks again for ever."""
        if not found.group and self._timeline.now >= found.created_at + found.wait:
            self.remove(found, error)
            return
        found.error = error
        if found.state != "WAITING":
            self._drop_instances(found)
            if not found.group:
                self._add_instances(found)
            self._timeline.enter(found, "WAITING")
        self._timeline.then(found, _ASK_AGAIN_AFTER, partial(self._ask, found))

    def _acquire(self, found: ComputeSlice) -> ApiError | None:
        if found.forbidden:
            return found.forbidden
        try:
            self._capacity.charge(found.demand)
        except ApiError:
            return over_quota(found.demand)
        try:
            found.grant, found.charged = self._capacity.take(found.demand), True
        except ApiError as error:
            self._capacity.refund(found.demand)
            return no_capacity(found.demand, error)
        return None

    def _provision(self, found: ComputeSlice, injected: ApiError | None) -> None:
        """Plays out a create. The hosts boot before it ends, and it may fail even then."""
        timeline, latency = self._timeline, self._timeline.latency
        seconds = latency.create
        lead = latency.until_power_on(seconds)
        found.error = None
        if not found.instances:
            self._add_instances(found)
        if found.state != "CREATING":
            timeline.enter(found, "CREATING")

        def power_on() -> None:
            self._power_on(found)
            end = (
                partial(self._refuse, found, injected) if injected else partial(self._ready, found)
            )
            timeline.then(found, seconds - lead, end)

        timeline.then(found, lead, power_on)

    def _ready(self, found: ComputeSlice) -> None:
        self._finish(found)
        self._timeline.enter(found, "READY")
        if seconds := found.properties.scheduling.max_run_duration.seconds:
            self._timeline.after(seconds, partial(self.end_run, found))

    def _power_on(self, found: ComputeSlice) -> None:
        found.vms = tuple(found.instances)
        for vm in found.instances:
            vm.started_at = self._timeline.now
        self._machines.boot(found)

    def _shut_down(self, found: ComputeSlice) -> None:
        self._machines.halt(found)
        self._timeline.enter(found, "DELETING")
        self._timeline.then(found, self._timeline.latency.delete, partial(self.remove, found))

    def _add_instances(self, found: ComputeSlice) -> None:
        names, serials = [found.key.name], self._timeline.serials
        if found.group:
            draw, base = random.Random(next(serials)), found.group.base_instance_name or names[0]
            letters = string.ascii_lowercase + string.digits
            suffixes = ("".join(draw.choices(letters, k=4)) for _ in range(2 * found.shape.hosts))
            names = [f"{base}-{each}" for each in dict.fromkeys(suffixes)][: found.shape.hosts]
        found.instances = [
            Instance(found, 0, next(serials), name=name, created_at=self._timeline.now)
            for name in names
        ]
        for vm in found.instances:
            vm.labels = dict(found.properties.labels)
            self.instances[instance_path(vm)] = vm
        self._shuffle(found)

    def _shuffle(self, found: ComputeSlice) -> None:
        """Numbers the workers at random, because Google documents no rule for their order."""
        random.Random(next(self._timeline.serials)).shuffle(found.instances)
        for worker, vm in enumerate(found.instances):
            vm.worker = worker

    def _drop_instances(self, found: ComputeSlice) -> None:
        if found.vms and not found.properties.disks[0].auto_delete:
            self.orphaned_disks += (instance_path(vm, "disks") for vm in found.instances)
        self._machines.discard(found)
        for vm in found.instances:
            del self.instances[instance_path(vm)]
        found.instances = []
        self._capacity.release(found)
        if found.charged:
            self._capacity.refund(found.demand)
            found.charged = False

    def _finish(self, found: ComputeSlice, error: ApiError | None = None) -> None:
        if found.change:
            self._operations.finish(found.change, error)
            found.change = None


def instance_path(vm: Instance, collection: str = "instances") -> str:
    project, zone, _ = vm.node.key
    return f"projects/{project}/zones/{zone}/{collection}/{vm.name}"


def _refusal_of_group(new: ComputeSlice, injected: ApiError | None) -> ApiError | None:
    scheduling = new.properties.scheduling
    spot = scheduling.provisioning_model == "SPOT"
    if spot and scheduling.instance_termination_action == "DELETE":
        text = "Spot VMs with the action DELETE cannot be used with Managed Instance Groups."
        return ProblemError("UNSUPPORTED_OPERATION", text)
    if not spot and not scheduling.automatic_restart:
        return ProblemError("UNSUPPORTED_OPERATION", "A TPU slice needs automaticRestart.")
    return injected if injected and injected.code is Code.INTERNAL else None
