"""Implements `SliceBackend` on Compute Engine. A slice is one VM, or a managed instance group."""

import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass

from msgspec import structs

from slurm_tpu.cloud.backend import CloudError, parse_reports
from slurm_tpu.cloud.compute import orders, replies, slices
from slurm_tpu.cloud.compute.api import ComputeApi
from slurm_tpu.cloud.compute.orders import GROUPS, INSTANCES, POLICIES, TEMPLATES, Insert
from slurm_tpu.cloud.compute.replies import (
    Group,
    GuestAttributes,
    Instance,
    InstanceMetadata,
    Problems,
    Shared,
    VmErrors,
    path_of,
)
from slurm_tpu.config.model import Api
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import (
    CALL_DEADLINE,
    EVERY_ZONE,
    BootReport,
    CloudSlice,
    Fault,
    FaultKind,
    Listing,
    Location,
    Operation,
    Order,
    Ref,
    TpuState,
    UnusedResource,
)
from slurm_tpu.worker.protocol import REPORT_KEY, REPORT_NAMESPACE

_POLL = 0.25
# Seconds for which a template or a policy is assumed to still exist. Passes delete unused ones.
_TRUST_FOR = 60
_TOO_SLOW = Fault(FaultKind.TRANSIENT, "its instance template and policy are not ready yet")
_CANNOT_STOP = Fault(FaultKind.INVALID, "a TPU on Compute Engine cannot be stopped or started")
_RELABEL_TOO_SLOW = Fault(FaultKind.TRANSIENT, "not all of its VMs are relabelled yet")


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float]
    sleep: Callable[[float], None]


class _Deadline:
    """One deadline for several calls.

    After a crash, the planner assumes that a change took no longer than one call may.
    """

    def __init__(self, clock: Clock, fault: Fault) -> None:
        self._clock = clock
        self._fault = fault
        self._at = clock.now() + CALL_DEADLINE

    def left(self) -> float:
        """Returns the seconds that are left, or raises CloudError if there are none."""
        if (seconds := self._at - self._clock.now()) <= 0:
            raise CloudError(self._fault)
        return seconds

    def pause(self) -> None:
        self._clock.sleep(min(_POLL, self.left()))

    def finish(self, api: ComputeApi, operation: str) -> None:
        """Waits for the operation, and raises its fault if it has one."""
        while (found := api.operation(operation, self.left())).status != "DONE":
            self.pause()
        if fault := replies.problems_fault(found.error):
            raise CloudError(fault)


class _GroupMaker:
    """Creates instance groups, and first the template and the policy that each needs.

    It is thread-safe. The slices of a capacity entry share a template, which a batch creates once.
    """

    def __init__(self, api: ComputeApi, clock: Clock) -> None:
        self._api = api
        self._clock = clock
        self._made_at: dict[str, float] = {}
        self._locks: dict[str, threading.Lock] = {}

    def create(self, order: Order) -> str:
        deadline = _Deadline(self._clock, _TOO_SLOW)
        shared = (orders.template(order), orders.policy(order))
        group = orders.group(order, *(each.path for each in shared))
        while True:
            with self._locks.setdefault(shared[0].path, threading.Lock()):
                self._make(shared, deadline)
            try:
                return self._api.change("POST", group.collection, group.body, deadline.left())
            except CloudError as error:
                if not any(each.body["name"] in error.fault.message for each in shared):
                    raise
                if error.fault.kind is not FaultKind.TRANSIENT:
                    raise
            # The template or the policy is not ready yet, or has been deleted meanwhile.
            for each in shared:
                self._made_at.pop(each.path, None)
            deadline.pause()

    def _make(self, shared: tuple[Insert, ...], deadline: _Deadline) -> None:
        now = self._clock.now()
        due = [s for s in shared if now >= self._made_at.get(s.path, -_TRUST_FOR) + _TRUST_FOR]
        for each, operation in [(each, self._insert(each, deadline)) for each in due]:
            if operation:
                deadline.finish(self._api, operation)
            self._made_at[each.path] = now

    def _insert(self, insert: Insert, deadline: _Deadline) -> str:
        """Sends the insert. Returns its operation, or "" if the resource already exists."""
        try:
            return self._api.change("POST", insert.collection, insert.body, deadline.left())
        except CloudError as error:
            if error.fault.kind is FaultKind.CONFLICT:
                return ""
            raise


_REAL_TIME = Clock(time.monotonic, time.sleep)


class ComputeBackend:
    """See `SliceBackend` for what each method promises."""

    def __init__(self, api: ComputeApi, clock: Clock = _REAL_TIME) -> None:
        self._api = api
        self._clock = clock
        self._groups = _GroupMaker(api, clock)
        self._groupless: set[Ref] = set()  # slices with VMs but no group to read by name

    def list_slices(self, project: str, zone: str, queued: bool = True) -> Listing[CloudSlice]:
        """Lists only what a slurm-tpu made, as a project may have any number of other VMs."""
        vms = self._api.list(project, zone, INSTANCES, Instance, f"labels.{labels.OWNER}:*")
        groups = self._api.list(project, zone, GROUPS, Group)
        marked = {
            Ref(project, where, group.name, Api.COMPUTE): group
            for where, group in groups.items
            if orders.read_mark(group.description)
        }
        by_group: dict[Ref, list[Instance]] = defaultdict(list)
        for where, vm in vms.items:
            if name := slices.group_name(vm):
                by_group[Ref(project, where, name, Api.COMPUTE)].append(vm)
        members = {
            ref: self._without_copies(ref, marked.get(ref), v) for ref, v in by_group.items()
        }
        grouped = {(ref.zone, vm.name) for ref, each in members.items() for vm in each}
        found: dict[Ref, CloudSlice] = {}
        for where, vm in vms.items:
            if (where, vm.name) not in grouped:
                ref = Ref(project, where, vm.name, Api.COMPUTE)
                found[ref] = slices.of_lone_vm(ref, vm)
        found |= {r: slices.of_group(r, group, members.pop(r, [])) for r, group in marked.items()}
        members = {ref: each for ref, each in members.items() if each}
        self._groupless |= members.keys()
        found |= {ref: slices.of_groupless(ref, each) for ref, each in members.items()}
        unreachable = vms.unreachable | groups.unreachable
        whole = tuple(each for ref, each in found.items() if ref.zone not in unreachable)
        return Listing(whole, tuple(sorted(unreachable)))

    def get_slice(self, ref: Ref, queued: bool = True) -> CloudSlice | None:
        group = self._api.get(orders.zonal(ref, GROUPS), Group)
        if group and orders.read_mark(group.description):
            return self._with_cause(slices.of_group(ref, group, self._members(ref, group)))
        if ref in self._groupless and (members := self._members(ref, None)):
            return slices.of_groupless(ref, members)
        self._groupless.discard(ref)
        if vm := self._api.get(orders.zonal(ref, INSTANCES), Instance):
            return slices.of_lone_vm(ref, vm)
        return slices.of_group(ref, group, []) if group else None

    def addresses(self, found: CloudSlice) -> tuple[str, ...]:
        if found.addresses or not found.layout:
            return found.addresses
        keys = self._metadata(found.ref, min(found.vms.values())) or {}
        return slices.in_worker_order(found, keys.get("worker-network-endpoints", ""))

    def get_operation(self, name: str) -> Operation:
        found = self._api.operation(name)
        return Operation(found.status == "DONE", replies.problems_fault(found.error))

    def create(self, order: Order) -> str:
        if order.nodeset.accelerator.hosts > 1:
            return self._groups.create(order)
        insert = orders.instance(order)
        return self._api.change("POST", insert.collection, insert.body)

    def start(self, ref: Ref) -> str:
        raise CloudError(_CANNOT_STOP)

    def stop(self, ref: Ref) -> str:
        raise CloudError(_CANNOT_STOP)

    def delete(self, found: CloudSlice) -> str:
        """Deletes the slice's parts. Google deletes a group's VMs with it, and a VM's boot disk."""
        return [self._api.change("DELETE", path) for path in found.parts][-1]

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        """Relabels every VM of the slice.

        The first VM's labels count as the slice's, so that VM is relabelled last. If the call is
        interrupted, the slice keeps its old labels, and a repeat finishes the work.
        """
        lone = self._api.get(orders.zonal(ref, INSTANCES), Instance)
        if not (vms := self._members(ref, None) or ([lone] if lone else [])):
            raise CloudError(Fault(FaultKind.NOT_FOUND, f"{ref.name} has no VM in {ref.zone}"))
        first, *others = sorted(vms, key=lambda vm: vm.name)
        deadline = _Deadline(self._clock, _RELABEL_TOO_SLOW)
        due = (vm for vm in others if vm.labels != labels)
        for operation in [self._set_labels(ref, vm, labels) for vm in due]:
            deadline.finish(self._api, operation)
        return self._set_labels(ref, first, labels)

    def boot_reports(self, found: CloudSlice) -> tuple[BootReport, ...]:
        """Reads the reports of a few random hosts, as most boot faults hit every host."""
        values = [""] * len(found.addresses)
        for worker in random.sample(range(len(values)), min(len(values), found.report_calls)):
            values[worker] = self._boot_report(found.ref, found.vms[found.addresses[worker]])
        return parse_reports(values)

    def list_unused(self, project: str) -> tuple[UnusedResource, ...]:
        named = f'name eq "{orders.SHARED_PREFIX}.*-[0-9a-f]{{16}}"'
        shared = [
            (path_of(each.self_link), mark)
            for collection in (TEMPLATES, POLICIES)
            for _, each in self._api.list(project, EVERY_ZONE, collection, Shared, named).items
            if (mark := orders.read_mark(each.description))
        ]
        if not shared:
            return ()
        groups = self._api.list(project, EVERY_ZONE, GROUPS, Group)
        used = {
            _in_project(link)
            for _, group in groups.items
            for link in (group.instance_template, group.resource_policies.workload_policy)
        }
        location = Location(project, EVERY_ZONE, Api.COMPUTE)
        return tuple(
            UnusedResource(location, path, mark.labels)
            for path, mark in shared
            if _in_project(path) not in used and not groups.unreachable
        )

    def delete_unused(self, unused: UnusedResource) -> str:
        return self._api.change("DELETE", unused.path)

    def close(self) -> None:
        self._api.close()

    def _with_cause(self, found: CloudSlice) -> CloudSlice:
        """Adds why a group waits, from its VMs' errors. If that read fails, nothing is added."""
        if found.state is not TpuState.PENDING or found.fault:
            return found
        try:
            listed = self._api.get(f"{found.parts[0]}/listErrors", VmErrors, once=True)
        except CloudError:
            return found
        problems = Problems(errors=tuple(each.error for each in (listed or VmErrors()).items))
        return structs.replace(found, fault=replies.problems_fault(problems))

    def _members(self, ref: Ref, group: Group | None) -> list[Instance]:
        named = f'name eq "{ref.name}{slices.MEMBER_SUFFIX}"'
        vms = self._api.list(ref.project, ref.zone, INSTANCES, Instance, named).items
        return self._without_copies(ref, group, [vm for _, vm in vms if slices.group_name(vm)])

    def _without_copies(self, ref: Ref, group: Group | None, vms: list[Instance]) -> list[Instance]:
        """Returns only the VMs that the group made, since a copy of one can have a matching name.

        Checking costs a call for each VM, so it is done only if there is no group, or if there are
        more VMs than the group's size.
        """
        if group and len(vms) <= group.target_size:
            return vms
        made_by = f"/{GROUPS}/{ref.name}"
        answers = ((vm, self._metadata(ref, vm.name)) for vm in vms)
        return [
            vm
            for vm, keys in answers
            if keys is None or keys.get("created-by", "").endswith(made_by)
        ]

    def _metadata(self, ref: Ref, vm: str) -> dict[str, str] | None:
        """Returns a VM's metadata, or None if the VM is gone."""
        found = self._api.get(orders.zonal(ref, INSTANCES, vm), InstanceMetadata)
        return {item.key: item.value for item in found.metadata.items} if found else None

    def _set_labels(self, ref: Ref, vm: Instance, labels: dict[str, str]) -> str:
        body = {"labels": labels, "labelFingerprint": vm.label_fingerprint}
        return self._api.change("POST", f"{orders.zonal(ref, INSTANCES, vm.name)}/setLabels", body)

    def _boot_report(self, ref: Ref, vm: str) -> str:
        path = f"{orders.zonal(ref, INSTANCES, vm)}/getGuestAttributes"
        found = self._api.get(path, GuestAttributes, once=True, queryPath=f"{REPORT_NAMESPACE}/")
        items = found.query_value.items if found else ()
        return next((item.value for item in items if item.key == REPORT_KEY), "")


def _in_project(link: str) -> str:
    """Returns a link from its region on, as its project may be given by id or by number."""
    return link.partition("/regions/")[2]
