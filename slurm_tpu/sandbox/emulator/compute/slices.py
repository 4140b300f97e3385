"""The lifecycle of a lone VM, and of a group. `doom` is an injected error."""

import random
import string
from functools import partial

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.compute import errors
from slurm_tpu.sandbox.emulator.compute.errors import ProblemError
from slurm_tpu.sandbox.emulator.compute.resources import (
    ComputeOperation,
    ComputeSlice,
    Instance,
    Operations,
)
from slurm_tpu.sandbox.emulator.machines import Machines
from slurm_tpu.sandbox.emulator.resources import GONE, Capacity
from slurm_tpu.sandbox.emulator.status import ApiError, Code
from slurm_tpu.sandbox.emulator.timeline import Timeline

_ASK_AGAIN_AFTER = 5  # seconds, for whatever waits for capacity
_UP = ("CREATING", "READY", "REPAIRING")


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
            raise errors.not_found(path)
        return self.by_path[path]

    def user_of(self, path: str) -> str:
        """The group that uses that template or policy, or ""."""
        for found in self.by_path.values():
            group = found.group
            links = (
                (group.instance_template, group.resource_policies.workload_policy) if group else ()
            )
            if any(link.endswith(path) for link in links):
                return found.path
        return ""

    def insert(self, new: ComputeSlice, doom: ApiError | None) -> ComputeOperation:
        """A group's operation ends before any VM exists, and whether or not one ever will."""
        if new.path in self.by_path or new.path in self.instances:
            raise errors.already_exists(new.path)
        self.by_path[new.path] = new
        new.change = self._operations.begin("insert", new.path)
        self._timeline.enter(new, "WAITING" if new.group or new.wait else "CREATING")
        if not new.group:
            self._add_instances(new)
            self._ask(new, doom)
        elif refusal := _refusal_of_group(new, doom):
            self._timeline.then(
                new, self._timeline.latency.refuse, partial(self.remove, new, refusal)
            )
        else:
            self._timeline.then(new, self._timeline.latency.queue, partial(self._accept, new, doom))
        return new.change

    def plant(self, new: ComputeSlice) -> None:
        self.by_path[new.path] = new
        self._add_instances(new)
        self._power_on(new)
        self._timeline.enter(new, "READY")

    def delete(self, found: ComputeSlice, doom: ApiError | None) -> ComputeOperation:
        cancels = found.state == "WAITING" and not found.group
        if found.change and not cancels:
            raise errors.not_ready(found.path)
        if doom:
            return self._operations.fail("delete", found.path, doom)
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
        """Halt every VM, as a preemption does. It keeps its quota until it is deleted."""
        if found.state not in _UP:
            return
        self._finish(found, status.internal())
        self._return_stock(found)
        if not found.group and found.properties.scheduling.instance_termination_action == "DELETE":
            self._shut_down(found)
        else:
            self._machines.halt(found)
            self._timeline.enter(found, state)

    def fail(self, found: ComputeSlice, cause: str) -> None:
        """Make a group FAILED, and leave its VMs as they are."""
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
        """Delete its VMs, as the end of flex-start or of a reservation does. A group stays."""
        if found.state in ("DELETING", GONE) or found.change:
            return
        if found.group:
            self._drop_instances(found)
            self._timeline.enter(found, "EMPTY")
        else:
            self._shut_down(found)

    def repair(self, found: ComputeSlice, seconds: float, heals: bool, keeps_disk: bool) -> None:
        """All of its VMs restart together, at new addresses and in a new order."""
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

    def _accept(self, group: ComputeSlice, doom: ApiError | None) -> None:
        assert group.group
        self._finish(group)
        if not group.group.target_size:
            self._timeline.enter(group, "EMPTY")
            return
        if group.demand.tier == "flex_start":
            self._add_instances(group)  # Google's docs say both that they exist and that they don't
        self._ask(group, doom)

    def _ask(self, found: ComputeSlice, doom: ApiError | None = None) -> None:
        late = isinstance(doom, status.LateError)
        doom = doom and errors.no_capacity(found.demand, doom)
        if error := self._acquire(found) if late or not doom else doom:
            self._timeline.then(
                found, self._timeline.latency.refuse, partial(self._refuse, found, error)
            )
        else:
            self._provision(found, doom)

    def _refuse(self, found: ComputeSlice, error: ApiError) -> None:
        """A lone VM fails, at once or when its wait is over. A group asks again for ever."""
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
        try:
            self._capacity.charge(found.demand)
        except ApiError:
            return errors.over_quota(found.demand)
        try:
            found.grant, found.charged = self._capacity.take(found.demand), True
        except ApiError as error:
            self._capacity.refund(found.demand)
            return errors.no_capacity(found.demand, error)
        return None

    def _provision(self, found: ComputeSlice, doom: ApiError | None) -> None:
        """Its hosts boot before it is ready, and it may fail even then."""
        timeline, latency = self._timeline, self._timeline.latency
        seconds = latency.create
        lead = seconds / 2 if latency.power_on is None else min(latency.power_on, seconds)
        found.error = None
        if not found.instances:
            self._add_instances(found)
        if found.state != "CREATING":
            timeline.enter(found, "CREATING")

        def power_on() -> None:
            self._power_on(found)
            end = partial(self._refuse, found, doom) if doom else partial(self._ready, found)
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
        """Google documents no rule for the workers' order, so none holds here."""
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
        self._return_stock(found)
        if found.charged:
            self._capacity.refund(found.demand)
            found.charged = False

    def _return_stock(self, found: ComputeSlice) -> None:
        if found.grant:
            self._capacity.give_back(found.grant)
            found.grant = None

    def _finish(self, found: ComputeSlice, error: ApiError | None = None) -> None:
        if found.change:
            self._operations.finish(found.change, error)
            found.change = None


def instance_path(vm: Instance, collection: str = "instances") -> str:
    project, zone, _ = vm.node.key
    return f"projects/{project}/zones/{zone}/{collection}/{vm.name}"


def _refusal_of_group(new: ComputeSlice, doom: ApiError | None) -> ApiError | None:
    scheduling = new.properties.scheduling
    spot = scheduling.provisioning_model == "SPOT"
    if spot and scheduling.instance_termination_action == "DELETE":
        text = "Spot VMs with the action DELETE cannot be used with Managed Instance Groups."
        return ProblemError("UNSUPPORTED_OPERATION", text)
    if not spot and not scheduling.automatic_restart:
        return ProblemError("UNSUPPORTED_OPERATION", "A TPU slice needs automaticRestart.")
    return doom if doom and doom.code is Code.INTERNAL else None
