"""What became of a call to the cloud, and when it may be repeated."""

from slurm_tpu.core.model.cache_state import Call, Verb
from slurm_tpu.core.model.cloud import (
    CALL_DEADLINE,
    CloudSlice,
    Deletion,
    Fault,
    FaultKind,
    TpuState,
)
from slurm_tpu.core.model.snapshot import CloudSnapshot
from slurm_tpu.core.model.view import SliceView

# How long after a call has ended with no clear answer its TPU may still appear.
DOUBT = 20
# An operation that shows no effect for this long is given up on.
OPERATION_LIMIT = 600
MAX_TRIES = 4
MAX_BACKOFF = 30
RATE_LIMITED = "slowed by Google's rate limit"

NO_CAPACITY = (FaultKind.STOCKOUT, FaultKind.QUOTA, FaultKind.RESERVATION)
PERMANENT = (FaultKind.PERMISSION, FaultKind.INVALID)
# Of a create: asking there again will not help, and a dearer entry must not hide it.
REJECTIONS = (*PERMANENT, FaultKind.NOT_FOUND)
_UNANSWERED = Fault(FaultKind.TRANSIENT, "the call was never answered")
_NO_EFFECT = Fault(FaultKind.TRANSIENT, "the call ended, but the TPU does not show it")

_SHOWN_BY = {
    Verb.START: (TpuState.STARTING, TpuState.READY),
    Verb.STOP: (TpuState.STOPPING, TpuState.STOPPED),
    Verb.DELETE: (TpuState.DELETING,),
    Verb.WITHDRAW: (TpuState.DELETING,),
}


def has_taken_effect(call: Call, cloud_slice: CloudSlice | None) -> bool:
    """Whether the TPU's own state shows the call's effect, which outranks its operation."""
    if cloud_slice is None:
        return not call.verb.acquires
    if call.verb.deletes and cloud_slice.live and cloud_slice.deletion is Deletion.UNDER_WAY:
        return True
    return call.verb is Verb.CREATE or cloud_slice.state in _SHOWN_BY[call.verb]


def call_failure(call: Call, cloud: CloudSnapshot, now: float) -> Fault | None:
    """Why a call shows no effect, or None while it is under way."""
    if call.fault:
        return call.fault
    if not call.operation:
        return _UNANSWERED
    operation = cloud.operations.get(call.operation)
    if operation and operation.done:
        return operation.fault or _NO_EFFECT
    return _NO_EFFECT if now > call.at + OPERATION_LIMIT else None


def doubt_until(view: SliceView) -> float:
    """Until when a create or start that we cannot see may still take effect."""
    call, earlier = view.record.tpu.call, view.record.tpu.may_appear_until
    if call is None or not call.verb.acquires:
        return earlier
    fault = call_failure(call, view.snapshot.cloud, view.now)
    if fault is None:
        return call.at + OPERATION_LIMIT
    unsure = fault is not _NO_EFFECT and fault.kind in (FaultKind.TRANSIENT, FaultKind.CONFLICT)
    ended_at = call.answered_at or call.at + CALL_DEADLINE
    return max(earlier, ended_at + DOUBT) if unsure else earlier


def in_doubt(view: SliceView) -> bool:
    return view.now < doubt_until(view)


def retry_at(call: Call) -> float:
    return call.at + min(1 << min(call.tries - 1, 8), MAX_BACKOFF)


def may_repeat(call: Call, fault: Fault, now: float) -> bool:
    """Whether its backoff is over. A rate limit has none, as all calls then share one pace."""
    return fault.kind is FaultKind.RATE_LIMIT or now >= retry_at(call)


def next_call(verb: Verb, last: Call | None, now: float) -> Call:
    if last is None or last.verb is not verb:
        return Call(verb, now)
    limited = last.fault is not None and last.fault.kind is FaultKind.RATE_LIMIT
    return Call(verb, now, tries=last.tries if limited else last.tries + 1)
