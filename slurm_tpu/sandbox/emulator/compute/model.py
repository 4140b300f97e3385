"""Carries out Compute Engine's changes, which raise ApiError, and shows its resources as JSON."""

import base64
import zlib
from collections.abc import Callable
from datetime import datetime, timedelta, timezone
from functools import lru_cache

from slurm_tpu.sandbox.emulator.compute import specs
from slurm_tpu.sandbox.emulator.compute.slices import (
    GROUPS,
    INSTANCES,
    TEMPLATES,
    ComputeOperation,
    ComputeSlice,
    Instance,
    Operations,
    Shared,
    Slices,
    instance_path,
)
from slurm_tpu.sandbox.emulator.compute.specs import (
    GroupSpec,
    ProblemError,
    Properties,
    already_exists,
    invalid,
    not_found,
    not_ready,
    path_of,
    unusable_account,
)
from slurm_tpu.sandbox.emulator.constraints import Constraints
from slurm_tpu.sandbox.emulator.machines import Machines
from slurm_tpu.sandbox.emulator.resources import Capacity, Key, Timeline, project_number
from slurm_tpu.sandbox.emulator.specs import AccountState, Json, bounds
from slurm_tpu.sandbox.emulator.status import ApiError, Code, rate_limited

ROOT = "https://www.googleapis.com/compute/v1/"

_PACIFIC = timezone(timedelta(hours=-8))
_VM_STATUS = {"WAITING": "PENDING", "REPAIRING": "REPAIRING", "DELETING": "STOPPING"}
_TOPOLOGY_STATES = {
    "WAITING": "ACTIVATING",
    "CREATING": "ACTIVATING",
    "READY": "ACTIVE",
    "REPAIRING": "REACTIVATING",
    "EMPTY": "INCOMPLETE",
    "DELETING": "DEACTIVATING",
}


class SharedResources:
    """The instance templates and resource policies.

    Each takes its name as soon as its insert begins, and cannot be used until the insert ends.
    """

    def __init__(
        self, timeline: Timeline, operations: Operations, user_of: Callable[[str], str]
    ) -> None:
        self._timeline = timeline
        self._operations = operations
        self._user_of = user_of
        self.by_path: dict[str, Shared] = {}

    def get(self, path: str) -> Shared:
        if path not in self.by_path:
            raise not_found(path)
        return self.by_path[path]

    def get_ready(self, path: str) -> Shared:
        if not (found := self.get(path)).ready:
            raise not_ready(path)
        return found

    def insert(self, path: str, body: Json) -> ComputeOperation:
        if path in self.by_path:
            raise already_exists(path)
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
            in_use = ProblemError("RESOURCE_IN_USE_BY_ANOTHER_RESOURCE", text)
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
        constraints: Constraints,
    ) -> None:
        self._timeline = timeline
        self._accounts = accounts
        self._constraints = constraints
        self.operations = Operations(timeline)
        self.slices = Slices(timeline, capacity, machines, self.operations)
        self.shared = SharedResources(timeline, self.operations, self.slices.user_of)
        self.images = set(specs.GOOGLES_IMAGES)
        self.machine_types: dict[str, tuple[str, ...]] = {}  # by zone; every type where unset
        self.calls_a_minute: dict[str, int] = {}  # of "reads" and of "writes"
        self._counted: dict[tuple[str, str], tuple[int, int]] = {}

    def count_call(self, project: str, kind: str) -> None:
        """Counts a call against its rate quota, which refills on the clock's minute."""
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
            raise not_found(path)
        return self.slices.instances[path]

    def listing(self, collection: str) -> dict[str, Json]:
        """Returns the collection's resources in every project, by path."""
        if collection == INSTANCES:
            return {path: instance_json(vm) for path, vm in self.slices.instances.items()}
        if collection == GROUPS:
            return {path: group_json(s) for path, s in self.slices.by_path.items() if s.group}
        shared = self.shared.by_path.items()
        return {path: shared_json(each) for path, each in shared if f"/{collection}/" in path}

    def insert_instance(self, at: Key, body: Json, injected: ApiError | None) -> ComputeOperation:
        extras, properties = specs.parse(body, specs.InstanceExtras), specs.parse(body, Properties)
        self._check(properties, in_template=False)
        new = self._new_slice(at._replace(name=extras.name), properties)
        new.wait = specs.lone_wait(extras) if new.demand.tier == "flex_start" else 0
        return self._insert(new, injected)

    def plant(self, key: Key, labels: dict[str, str]) -> None:
        disks = (specs.Disk(boot=True, auto_delete=True),)
        new = self._new_slice(key, Properties("tpu7x-standard-4t", disks, ({},), labels=labels))
        new.planted = True
        self.slices.plant(new)

    def insert_group(self, at: Key, body: Json, injected: ApiError | None) -> ComputeOperation:
        group = specs.parse(body, GroupSpec)
        region = f"projects/{at.project}/regions/{at.zone.rpartition('-')[0]}/"
        links = (group.instance_template, group.resource_policies.workload_policy)
        if not all(region in link for link in links):
            raise invalid("resource", f"its template and policy must be under {region}")
        template, policy = (self.shared.get_ready(path_of(link)).body for link in links)
        properties = specs.parse(template, specs.TemplateSpec).properties
        topology = specs.parse(policy, specs.PolicySpec).workload_policy.accelerator_topology
        new = self._new_slice(at._replace(name=group.name), properties, topology)
        if group.target_size not in (0, new.shape.hosts):
            raise invalid("resource.targetSize", f"{topology} has {new.shape.hosts} VMs")
        if any(disk.mode != "READ_ONLY" for disk in properties.disks[1:]):
            raise invalid("resource.instanceTemplate", "shared disks must be read-only")
        new.group = group
        return self._insert(new, injected)

    def insert_shared(
        self, collection: str, body: Json, injected: ApiError | None
    ) -> ComputeOperation:
        """Inserts a template or a policy into the collection with that path."""
        if collection.endswith(TEMPLATES):
            self._check(specs.parse(body, specs.TemplateSpec).properties, in_template=True)
        else:
            specs.parse(body, specs.PolicySpec)
        path = f"{collection}/{body['name']}"
        if injected and injected.code is Code.INTERNAL:
            return self.operations.fail("insert", path, injected)
        return self.shared.insert(path, body)

    def delete_instance(self, path: str, injected: ApiError | None) -> ComputeOperation:
        if self.get_instance(path).node.key.name != path.rpartition("/")[2]:
            raise invalid("instance", "one VM of a TPU slice cannot be deleted")
        return self.slices.delete(self.slices.get(path), injected)

    def set_labels(self, vm: Instance, body: Json, injected: ApiError | None) -> ComputeOperation:
        wanted = specs.parse(body, specs.NewLabels)
        if wanted.label_fingerprint != _fingerprint(vm.labels):
            raise ApiError(Code.FAILED_PRECONDITION, "Labels fingerprint either invalid or stale")
        if injected:
            return self.operations.fail("setLabels", instance_path(vm), injected)
        operation = self.operations.begin("setLabels", instance_path(vm))

        def end() -> None:
            vm.labels = wanted.labels
            self.operations.finish(operation)

        self._timeline.after(self._timeline.latency.update, end)
        return operation

    def _insert(self, new: ComputeSlice, injected: ApiError | None) -> ComputeOperation:
        self._constraints.check_location(new.key)
        if refusal := self._constraints.refusal(new.key.project, specs.new_vm(new.properties)):
            if not new.group:
                raise refusal
            new.forbidden = ProblemError("CONDITION_NOT_MET", refusal.message)
        email = new.spec.service_account.email
        if (state := self._accounts.get(email, "usable")) != "usable":
            return self.operations.fail("insert", new.path, unusable_account(email, state))
        return self.slices.insert(new, injected)

    def _check(self, properties: Properties, in_template: bool) -> None:
        specs.check(properties, in_template)
        if properties.image not in self.images:
            raise not_found(properties.image)

    def _new_slice(self, key: Key, properties: Properties, topology: str = "") -> ComputeSlice:
        if properties.machine_name not in self.offers(key.zone):
            why = f"Machine type '{properties.machine_name}' does not exist in zone '{key.zone}'."
            raise invalid("resource.machineType", why)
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


def instance_json(vm: Instance) -> Json:
    owner = _slice_of(vm)
    zone = f"{ROOT}projects/{owner.key.project}/zones/{owner.key.zone}"
    added = tpu_attributes(vm) if vm.addresses else {}
    items = [{"key": key, "value": value} for key, value in (owner.spec.metadata | added).items()]
    reply = {
        "kind": "compute#instance",
        "name": vm.name,
        "selfLink": ROOT + instance_path(vm),
        "zone": zone,
        "creationTimestamp": _timestamp(vm.created_at),
        "status": _vm_status(vm, owner),
        "machineType": f"{zone}/machineTypes/{owner.properties.machine_name}",
        "labels": vm.labels,
        "labelFingerprint": _fingerprint(vm.labels),
        "networkInterfaces": [{"name": "nic0"} | _present(networkIP="".join(vm.addresses))],
        "scheduling": {"provisioningModel": owner.properties.scheduling.provisioning_model},
        "metadata": {"fingerprint": _fingerprint(added), "items": items},
    }
    return reply | _present(lastStartTimestamp=vm.started_at and _timestamp(vm.started_at))


def tpu_attributes(vm: Instance) -> dict[str, str]:
    """Returns the metadata that Google adds to a VM, which differs from the TPU API's."""
    owner = _slice_of(vm)
    shape, (project, zone, name) = owner.shape, owner.key
    env = {
        "ALT": "false",
        "CONSUMER_PROJECT_ID": project,
        "NODE_ID": "0",
        "TOPOLOGY": shape.topology,
        "TPU_ACCELERATOR_TYPE": shape.name,
        "TPU_WORKER_ID": vm.worker,
        "WRAP": "false,false,false",
        "ZONE": zone,
        **bounds(shape),
    }
    made_by = f"projects/{project_number(project)}/zones/{zone}/instanceGroupManagers/{name}"
    return {
        "accelerator-type": shape.name,
        "agent-worker-number": str(vm.worker),
        "tpu-env": "".join(f"{key}: '{value}'\n" for key, value in env.items()),
        "worker-network-endpoints": ",".join(peer.name for peer in owner.instances),
        **({"created-by": made_by} if owner.group else {}),
    }


def group_json(found: ComputeSlice) -> Json:
    spec, (project, zone, name) = found.group, found.key
    assert spec
    has_notice = found.state == "READY" and any(vm.preempted for vm in found.instances)
    state = "FAILED" if has_notice else _TOPOLOGY_STATES.get(found.state, "FAILED")
    cause = {"error": specs.problems_json(found.error)} if found.error else {}
    topology = {"acceleratorTopology": found.shape.topology, "state": state}
    waiting = found.state == "WAITING"
    return {
        "kind": "compute#instanceGroupManager",
        "name": name,
        "selfLink": ROOT + found.path,
        "zone": f"{ROOT}projects/{project}/zones/{zone}",
        "description": spec.description,
        "creationTimestamp": _timestamp(found.created_at),
        "baseInstanceName": spec.base_instance_name or name,
        "instanceTemplate": ROOT + path_of(spec.instance_template),
        "resourcePolicies": {
            "workloadPolicy": ROOT + path_of(spec.resource_policies.workload_policy)
        },
        "targetSize": 0 if found.state in ("EMPTY", "DELETING") else spec.target_size,
        "targetSizePolicy": {"mode": "BULK"},
        "status": {
            "isStable": found.state in ("READY", "EMPTY"),
            "appliedAcceleratorTopologies": [
                topology | _present(stateDetails=state == "FAILED" and cause)
            ],
            "bulkInstanceOperation": {"inProgress": waiting}
            | _present(lastProgressCheck=waiting and cause),
        },
    }


def group_errors_json(found: ComputeSlice) -> Json:
    problems = specs.problems_json(found.error)["errors"] if found.error else []
    return _present(items=[{"error": problem} for problem in problems])


def shared_json(found: Shared) -> Json:
    region = found.path.rsplit("/", 2)[0]
    return found.body | {
        "selfLink": ROOT + found.path,
        "region": ROOT + region,
        "creationTimestamp": _timestamp(found.created_at),
    }


def operation_json(found: ComputeOperation) -> Json:
    scope, _, name = found.path.rsplit("/", 2)
    failed = found.error if found.ended_at is not None else None
    return {
        "kind": "compute#operation",
        "name": name,
        "selfLink": ROOT + found.path,
        "zone" if "/zones/" in scope else "region": ROOT + scope,
        "operationType": found.verb,
        "targetLink": ROOT + found.target,
        "insertTime": _timestamp(found.created_at),
        "status": "RUNNING" if found.ended_at is None else "DONE",
    } | _present(
        clientOperationId=found.request_id,
        httpErrorStatusCode=failed and 400,
        error=failed and specs.problems_json(failed),
    )


def _fingerprint(value: object) -> str:
    return base64.b64encode(zlib.crc32(repr(value).encode()).to_bytes(8, "big")).decode()


def _vm_status(vm: Instance, owner: ComputeSlice) -> str:
    """Returns the VM's status. Compute Engine has no DELETING and no PREEMPTED."""
    if owner.state in _VM_STATUS:
        return _VM_STATUS[owner.state]
    if owner.state == "CREATING" and not (owner.group and vm.running):
        return "STAGING"
    if not vm.running:
        return "TERMINATED"
    return "STOPPING" if vm.preempted else "RUNNING"


def _slice_of(vm: Instance) -> ComputeSlice:
    assert isinstance(vm.node, ComputeSlice)
    return vm.node


def _present(**fields: object) -> Json:
    return {name: value for name, value in fields.items() if value}


@lru_cache(maxsize=4096)
def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, _PACIFIC).isoformat(timespec="milliseconds")
