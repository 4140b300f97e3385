"""All that Compute Engine holds, and the changes that make it. Each raises ApiError."""

from collections.abc import Callable

from slurm_tpu.sandbox.emulator.compute import errors, specs, wire
from slurm_tpu.sandbox.emulator.compute.resources import (
    GROUPS,
    INSTANCES,
    TEMPLATES,
    ComputeOperation,
    ComputeSlice,
    Instance,
    Operations,
    Shared,
)
from slurm_tpu.sandbox.emulator.compute.slices import Slices, instance_path
from slurm_tpu.sandbox.emulator.compute.specs import GroupSpec, Properties
from slurm_tpu.sandbox.emulator.machines import Machines
from slurm_tpu.sandbox.emulator.resources import Capacity, Key
from slurm_tpu.sandbox.emulator.specs import AccountState, Json
from slurm_tpu.sandbox.emulator.status import ApiError, Code, rate_limited
from slurm_tpu.sandbox.emulator.timeline import Timeline

# MERGED: The lifecycle of instance templates and resource policies.


class SharedResources:
    """Each has its name from the moment of its insert, and cannot be used until that has ended."""

    def __init__(
        self, timeline: Timeline, operations: Operations, user_of: Callable[[str], str]
    ) -> None:
        self._timeline = timeline
        self._operations = operations
        self._user_of = user_of
        self.by_path: dict[str, Shared] = {}

    def get(self, path: str) -> Shared:
        if path not in self.by_path:
            raise errors.not_found(path)
        return self.by_path[path]

    def get_ready(self, path: str) -> Shared:
        if not (found := self.get(path)).ready:
            raise errors.not_ready(path)
        return found

    def insert(self, path: str, body: Json) -> ComputeOperation:
        if path in self.by_path:
            raise errors.already_exists(path)
        shared = self.by_path[path] = Shared(path, body, self._timeline.now)
        operation = self._operations.begin("insert", path)

        def end() -> None:
            shared.ready = True
            self._operations.finish(operation)

        self._timeline.after(self._timeline.latency.update, end)
        return operation

    def delete(self, path: str) -> ComputeOperation:
        shared = self.get_ready(path)
        if user := self._user_of(path):
            text = f"The resource '{path}' is already being used by '{user}'"
            in_use = errors.ProblemError("RESOURCE_IN_USE_BY_ANOTHER_RESOURCE", text)
            return self._operations.fail("delete", path, in_use)
        shared.ready = False
        operation = self._operations.begin("delete", path)

        def end() -> None:
            del self.by_path[path]
            self._operations.finish(operation)

        self._timeline.after(self._timeline.latency.update, end)
        return operation


class Compute:
    def __init__(
        self,
        timeline: Timeline,
        capacity: Capacity,
        machines: Machines,
        accounts: dict[str, AccountState],
    ) -> None:
        self._timeline = timeline
        self._accounts = accounts
        self.operations = Operations(timeline)
        self.slices = Slices(timeline, capacity, machines, self.operations)
        self.shared = SharedResources(timeline, self.operations, self.slices.user_of)
        self.images = set(specs.GOOGLES_IMAGES)
        self.machine_types: dict[str, tuple[str, ...]] = {}  # by zone; every type where unset
        self.calls_a_minute: dict[str, int] = {}  # of "reads" and of "writes"
        self._counted: dict[tuple[str, str], tuple[int, int]] = {}

    def count_call(self, project: str, kind: str) -> None:
        """Count a call against its rate quota, which refills on the clock's minute."""
        minute = int(self._timeline.now // 60)
        since, calls = self._counted.get((project, kind), (minute, 0))
        calls = calls if since == minute else 0
        if calls >= self.calls_a_minute.get(kind, calls + 1):
            raise rate_limited(kind)
        self._counted[project, kind] = minute, calls + 1

    def offers(self, zone: str) -> tuple[str, ...]:
        return self.machine_types.get(zone, tuple(specs.MACHINES))

    def get_instance(self, path: str) -> Instance:
        if path not in self.slices.instances:
            raise errors.not_found(path)
        return self.slices.instances[path]

    def listing(self, collection: str) -> dict[str, Json]:
        """Every project's, by path."""
        if collection == INSTANCES:
            return {path: wire.instance(vm) for path, vm in self.slices.instances.items()}
        if collection == GROUPS:
            return {path: wire.group(s) for path, s in self.slices.by_path.items() if s.group}
        shared = self.shared.by_path.items()
        return {path: wire.shared(each) for path, each in shared if f"/{collection}/" in path}

    def insert_instance(self, at: Key, body: Json, doom: ApiError | None) -> ComputeOperation:
        extras, properties = specs.parse(body, specs.InstanceExtras), specs.parse(body, Properties)
        self._check(properties, in_template=False)
        new = self._new_slice(at._replace(name=extras.name), properties)
        new.wait = specs.lone_wait(extras) if new.demand.tier == "flex_start" else 0
        return self._insert(new, doom)

    def plant(self, key: Key, labels: dict[str, str]) -> None:
        disks = (specs.Disk(boot=True, auto_delete=True),)
        new = self._new_slice(key, Properties("tpu7x-standard-4t", disks, ({},), labels=labels))
        new.planted = True
        self.slices.plant(new)

    def insert_group(self, at: Key, body: Json, doom: ApiError | None) -> ComputeOperation:
        group = specs.parse(body, GroupSpec)
        region = f"projects/{at.project}/regions/{at.zone.rpartition('-')[0]}/"
        links = (group.instance_template, group.resource_policies.workload_policy)
        if not all(region in link for link in links):
            raise errors.invalid("resource", f"its template and policy must be under {region}")
        template, policy = (self.shared.get_ready(wire.path_of(link)).body for link in links)
        properties = specs.parse(template, specs.TemplateSpec).properties
        topology = specs.parse(policy, specs.PolicySpec).workload_policy.accelerator_topology
        new = self._new_slice(at._replace(name=group.name), properties, topology)
        if group.target_size not in (0, new.shape.hosts):
            raise errors.invalid("resource.targetSize", f"{topology} has {new.shape.hosts} VMs")
        if any(disk.mode != "READ_ONLY" for disk in properties.disks[1:]):
            raise errors.invalid("resource.instanceTemplate", "shared disks must be read-only")
        new.group = group
        return self._insert(new, doom)

    def insert_shared(self, collection: str, body: Json, doom: ApiError | None) -> ComputeOperation:
        """`collection` is its path."""
        if collection.endswith(TEMPLATES):
            self._check(specs.parse(body, specs.TemplateSpec).properties, in_template=True)
        else:
            specs.parse(body, specs.PolicySpec)
        path = f"{collection}/{body['name']}"
        if doom and doom.code is Code.INTERNAL:
            return self.operations.fail("insert", path, doom)
        return self.shared.insert(path, body)

    def delete_instance(self, path: str, doom: ApiError | None) -> ComputeOperation:
        if self.get_instance(path).node.key.name != path.rpartition("/")[2]:
            raise errors.invalid("instance", "one VM of a TPU slice cannot be deleted")
        return self.slices.delete(self.slices.get(path), doom)

    def set_labels(self, vm: Instance, body: Json, doom: ApiError | None) -> ComputeOperation:
        wanted = specs.parse(body, specs.NewLabels)
        if wanted.label_fingerprint != wire.fingerprint(vm.labels):
            raise ApiError(Code.FAILED_PRECONDITION, "Labels fingerprint either invalid or stale")
        if doom:
            return self.operations.fail("setLabels", instance_path(vm), doom)
        operation = self.operations.begin("setLabels", instance_path(vm))

        def end() -> None:
            vm.labels = wanted.labels
            self.operations.finish(operation)

        self._timeline.after(self._timeline.latency.update, end)
        return operation

    def _insert(self, new: ComputeSlice, doom: ApiError | None) -> ComputeOperation:
        email = new.spec.service_account.email
        if (state := self._accounts.get(email, "usable")) != "usable":
            return self.operations.fail("insert", new.path, errors.unusable_account(email, state))
        return self.slices.insert(new, doom)

    def _check(self, properties: Properties, in_template: bool) -> None:
        specs.check(properties, in_template)
        if properties.image not in self.images:
            raise errors.not_found(properties.image)

    def _new_slice(self, key: Key, properties: Properties, topology: str = "") -> ComputeSlice:
        if properties.machine_name not in self.offers(key.zone):
            why = f"Machine type '{properties.machine_name}' does not exist in zone '{key.zone}'."
            raise errors.invalid("resource.machineType", why)
        shape = specs.shape(properties, topology)
        return ComputeSlice(
            key,
            next(self._timeline.serials),
            specs.node_spec(properties),
            shape,
            specs.demand(key, properties, shape),
            self._timeline.now,
            properties=properties,
            has_docker=properties.image not in specs.GOOGLES_IMAGES,
        )
