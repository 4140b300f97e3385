"""What became of a call to the cloud, and when it may be repeated."""

from msgspec import structs

from slurm_tpu.core.model.cache_state import Call, Verb
from slurm_tpu.core.model.cloud import (
    CALL_DEADLINE,
    CloudSlice,
    Deletion,
    Fault,
    FaultKind,
    TpuState,
)
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.snapshot import CloudSnapshot
from slurm_tpu.core.model.step import RateLimited, Step, event, wait
from slurm_tpu.core.model.view import SliceView

# Seconds for which a TPU may still appear after its call has ended with no clear answer.
_LATE_EFFECT = 20
# An operation that shows no effect for this long is given up on.
OPERATION_LIMIT = 600
MAX_TRIES = 4
MAX_BACKOFF = 30
RATE_LIMITED = "slowed by Google's rate limit"

NO_CAPACITY = (FaultKind.STOCKOUT, FaultKind.QUOTA, FaultKind.RESERVATION)
PERMANENT = (FaultKind.PERMISSION, FaultKind.INVALID)
# Faults of a create that show a mistake. A retry will not help, and a dearer entry would hide it.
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
    """Returns whether the TPU's own state shows the call's effect, whatever its operation says."""
    if cloud_slice is None:
        return not call.verb.acquires
    if call.verb.deletes and cloud_slice.live and cloud_slice.deletion is Deletion.UNDER_WAY:
        return True
    return call.verb is Verb.CREATE or cloud_slice.state in _SHOWN_BY[call.verb]


def call_failure(call: Call, cloud: CloudSnapshot, now: float) -> Fault | None:
    """Returns why a call shows no effect, or None while it is under way."""
    if call.fault:
        return call.fault
    if not call.operation:
        return _UNANSWERED
    operation = cloud.operations.get(call.operation)
    if operation and operation.done:
        return operation.fault or _NO_EFFECT
    return _NO_EFFECT if now > call.at + OPERATION_LIMIT else None


def may_appear_until(view: SliceView) -> float:
    """Returns the time until which a create or a start that we cannot see may still take effect."""
    call, earlier = view.record.tpu.call, view.record.tpu.may_appear_until
    if call is None or not call.verb.acquires:
        return earlier
    fault = call_failure(call, view.snapshot.cloud, view.now)
    if fault is None:
        return call.at + OPERATION_LIMIT
    unsure = fault is not _NO_EFFECT and fault.kind in (FaultKind.TRANSIENT, FaultKind.CONFLICT)
    ended_at = call.answered_at or call.at + CALL_DEADLINE
    return max(earlier, ended_at + _LATE_EFFECT) if unsure else earlier


def may_yet_appear(view: SliceView) -> bool:
    return view.now < may_appear_until(view)


def retry_at(call: Call) -> float:
    return call.at + min(1 << min(call.tries - 1, 8), MAX_BACKOFF)


def may_repeat(call: Call, fault: Fault, now: float) -> bool:
    """Returns whether the call's backoff is over.

    A rate limit has no backoff, because all calls then share one throttle.
    """
    return fault.kind is FaultKind.RATE_LIMIT or now >= retry_at(call)


def next_call(verb: Verb, last: Call | None, now: float) -> Call:
    if last is None or last.verb is not verb:
        return Call(verb, now)
    limited = last.fault is not None and last.fault.kind is FaultKind.RATE_LIMIT
    return Call(verb, now, tries=last.tries if limited else last.tries + 1)


def await_earlier_call(view: SliceView, fault: Fault | None = None) -> Step:
    """Returns a wait until a create or a start with no clear answer can no longer take effect."""
    text = "waiting to learn what became of an earlier request"
    text = f"making sure that nothing was left by: {fault.message}" if fault else text
    return wait(view, WaitingOn.EARLIER_CALL, text)


def follow_rate_limit(view: SliceView) -> Step | None:
    """Returns the step that records a rate limit which Google has reported in the operation.

    The call itself was accepted, so the driver has not seen that fault.
    """
    call = view.record.tpu.call
    if call is None or call.fault or has_taken_effect(call, view.cloud_slice):
        return None
    fault = call_failure(call, view.snapshot.cloud, view.now)
    if fault is None or fault.kind is not FaultKind.RATE_LIMIT:
        return None
    record = view.with_tpu(call=structs.replace(call, operation="", fault=fault)).record
    return Step(
        record, effects=(RateLimited(call.verb, record.tpu.ref.api),) if record.tpu.ref else ()
    )


def events(view: SliceView, last: Call | None, why: str) -> tuple[Event, ...]:
    """Returns the events for the call just recorded. A repeat says why the last try failed."""
    call = view.record.tpu.call
    assert call
    if last is None or last.verb is not call.verb:
        return (event(view, EventKind(call.verb.value), why),)
    fault = call_failure(last, view.snapshot.cloud, view.now)
    if fault is None or fault.kind is FaultKind.RATE_LIMIT:
        return ()
    cause = f"{call.verb.word}: {fault.message}; trying again"
    return (event(view, EventKind.ERROR, cause, fault.kind.value),)
