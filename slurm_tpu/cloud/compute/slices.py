"""Turns Compute Engine's VMs and instance groups into slices."""

import hashlib
import re
from collections.abc import Sequence

from msgspec import structs

from slurm_tpu.cloud.compute import orders, replies
from slurm_tpu.cloud.compute.replies import Group, Instance, Topology
from slurm_tpu.config import accelerators
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import CloudSlice, Deletion, Ref, TpuState

# A read of a slice's boot reports asks this many of its hosts, as each is a call.
_REPORTS_AT_ONCE = 4
# A group names each of its VMs by adding this to its own name.
MEMBER_SUFFIX = "-[a-z0-9]{4}"

_SHUTTING_DOWN = ("PENDING_STOP", "STOPPING", "DEPROVISIONING", "SUSPENDING")
_STOPPED = ("STOPPED", "SUSPENDED", "TERMINATED")
_VM_STATES = {
    "PENDING": TpuState.PENDING,
    "PROVISIONING": TpuState.CREATING,
    "STAGING": TpuState.CREATING,
    "RUNNING": TpuState.READY,
    "REPAIRING": TpuState.REPAIRING,
    **dict.fromkeys(_SHUTTING_DOWN, TpuState.DELETING),
    **dict.fromkeys(_STOPPED, TpuState.TERMINATED),
}
_GROUP_STATES = {
    "ACTIVE": TpuState.READY,
    "ACTIVE_DEGRADED": TpuState.READY,
    "REACTIVATING": TpuState.REPAIRING,
    "DEACTIVATING": TpuState.DELETING,
}
_NOT_YET_ACTIVE = ("", "INCOMPLETE", "ACTIVATING")


def group_name(vm: Instance) -> str:
    """Returns the group that made one of our VMs, going by the VM's name, or "" if none did."""
    found = re.fullmatch(f"(.+){MEMBER_SUFFIX}", vm.name)
    return found[1] if found and _has_several_hosts(vm) else ""


def of_lone_vm(ref: Ref, vm: Instance) -> CloudSlice:
    """Returns the slice of a VM that is in no group.

    If the VM has the labels of a group's member, someone has copied it. Its name label is then
    blanked, so that it does not count as ours.
    """
    found = _of_vm(ref, vm)
    copied = _has_several_hosts(vm)
    return structs.replace(found, labels=vm.labels | {labels.NAME: ""}) if copied else found


def _has_several_hosts(vm: Instance) -> bool:
    return (labels.host_count(vm.labels) or 1) > 1


def _of_vm(ref: Ref, vm: Instance) -> CloudSlice:
    state = _vm_state(vm)
    machine = accelerators.from_machine_type(vm.machine_type.rpartition("/")[2])
    has_address = bool(vm.address) and state is not TpuState.PENDING
    return CloudSlice(
        ref=ref,
        state=state,
        accelerator_type=machine.name if machine else "",
        labels=vm.labels,
        created_at=vm.creation_timestamp.timestamp(),
        addresses=(vm.address,) if has_address else (),
        queued=vm.scheduling.provisioning_model == "FLEX_START",
        deletion=Deletion.UNDER_WAY if vm.status in _SHUTTING_DOWN else Deletion.POSSIBLE,
        api_state=vm.status.lower(),
        parts=(orders.zonal(ref, orders.INSTANCES, vm.name),),
        vms={vm.address: vm.name} if has_address else {},
    )


def of_group(ref: Ref, group: Group, members: Sequence[Instance]) -> CloudSlice:
    """Returns the slice of a group.

    The state comes from the group. The labels come from its VMs, because the group's description
    cannot be changed.
    """
    # A lagging listing may still have the VMs of an earlier group of this name.
    vms = _in_name_order([m for m in members if m.creation_timestamp >= group.creation_timestamp])
    mark = orders.read_mark(group.description) or orders.Mark({})
    topology = next(iter(group.status.applied_accelerator_topologies), Topology())
    state = _group_state(group, topology, vms)
    errors = {
        TpuState.PENDING: group.status.bulk_instance_operation.last_progress_check.problems,
        TpuState.BROKEN: topology.state_details.error,
    }
    up = [vm for vm in vms if vm.address and vm.status == "RUNNING"]
    return CloudSlice(
        ref=ref,
        state=state,
        accelerator_type=mark.type,
        labels=vms[0].labels if vms and mark.labels else mark.labels,
        created_at=group.creation_timestamp.timestamp(),
        queued=mark.queued,
        revoked=state is TpuState.PARTIAL,
        fault=replies.problems_fault(errors[state]) if state in errors else None,
        deletion=Deletion.UNDER_WAY if state is TpuState.DELETING else Deletion.POSSIBLE,
        api_state=f"group:{topology.state.lower() or state.value}",
        parts=(orders.zonal(ref, orders.GROUPS),),
        vms={vm.address: vm.name for vm in vms if vm.address},
        layout=_layout(up) if up and len(up) == group.target_size else "",
        report_calls=min(len(vms), _REPORTS_AT_ONCE),
    )


def of_groupless(ref: Ref, members: Sequence[Instance]) -> CloudSlice:
    """Returns the slice of VMs whose group is gone or unlisted. Each VM is deleted separately."""
    slices = [_of_vm(ref, vm) for vm in _in_name_order(members)]
    left = [each for each in slices if each.deletion is Deletion.POSSIBLE] or slices
    return structs.replace(
        max(left, key=lambda each: each.live),
        accelerator_type="",
        addresses=(),
        parts=tuple(part for each in left for part in each.parts),
        vms={address: name for each in slices for address, name in each.vms.items()},
    )


def in_worker_order(found: CloudSlice, endpoints: str) -> tuple[str, ...]:
    """Returns the slice's addresses in the order of Google's `worker-network-endpoints`.

    The result is empty unless that value names every VM.
    """
    addresses = {name: address for address, name in found.vms.items()}
    names = [entry.strip().partition(":")[0].partition(".")[0] for entry in endpoints.split(",")]
    return tuple(addresses[name] for name in names) if sorted(names) == sorted(addresses) else ()


def _vm_state(vm: Instance) -> TpuState:
    state = _VM_STATES.get(vm.status, TpuState.UNKNOWN)
    if _has_notice(vm):
        return TpuState.READY
    return TpuState.PREEMPTED if vm.spot and state is TpuState.TERMINATED else state


def _has_notice(vm: Instance) -> bool:
    """Returns whether the VM may be about to be preempted, while its job saves its work."""
    return vm.spot and vm.status in _SHUTTING_DOWN


def _group_state(group: Group, topology: Topology, vms: list[Instance]) -> TpuState:
    if topology.state == "FAILED" or _cannot_activate(group, topology, vms):
        if any(map(_has_notice, vms)):
            return TpuState.READY
        preempted = vms and all(_vm_state(vm) is TpuState.PREEMPTED for vm in vms)
        return TpuState.PREEMPTED if preempted else TpuState.BROKEN
    if topology.state not in _NOT_YET_ACTIVE:
        return _GROUP_STATES.get(topology.state, TpuState.UNKNOWN)
    if not group.target_size:
        return TpuState.PARTIAL
    # A VM or two may be tried while the group as a whole still waits.
    starting = [vm.status for vm in vms if vm.status not in ("PENDING", *_STOPPED)]
    granted = len(starting) >= group.target_size or "RUNNING" in starting
    return TpuState.CREATING if granted else TpuState.PENDING


def _cannot_activate(group: Group, topology: Topology, vms: list[Instance]) -> bool:
    """Returns whether an inactive group has a stopped VM, and no VM that may yet come up.

    Our groups never restart a stopped VM. While Google still shows a group as activating, all of
    its VMs must have stopped.
    """
    if topology.state not in _NOT_YET_ACTIVE or group.status.bulk_instance_operation.in_progress:
        return False
    others = [vm.status for vm in vms if vm.status not in _STOPPED]
    if not group.target_size or len(others) == len(vms):
        return False
    if topology.state == "INCOMPLETE":
        return all(status in ("RUNNING", *_SHUTTING_DOWN) for status in others)
    return not others and len(vms) >= group.target_size


def _in_name_order(vms: Sequence[Instance]) -> list[Instance]:
    return sorted(vms, key=lambda vm: vm.name)


def _layout(vms: list[Instance]) -> str:
    """Returns a digest that changes whenever the VMs' addresses or their order may have changed."""
    facts = [(vm.name, vm.address, vm.last_start_timestamp, vm.metadata.fingerprint) for vm in vms]
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
