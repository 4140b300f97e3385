"""The one place where Google's errors are sorted."""

import re
from enum import Enum, IntEnum

from slurm_tpu.cloud.backend import account_fault
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.words import printable


class Code(IntEnum):
    """google.rpc.Code."""

    OK = 0
    CANCELLED = 1
    UNKNOWN = 2
    INVALID_ARGUMENT = 3
    DEADLINE_EXCEEDED = 4
    NOT_FOUND = 5
    ALREADY_EXISTS = 6
    PERMISSION_DENIED = 7
    RESOURCE_EXHAUSTED = 8
    FAILED_PRECONDITION = 9
    ABORTED = 10
    OUT_OF_RANGE = 11
    UNIMPLEMENTED = 12
    INTERNAL = 13
    UNAVAILABLE = 14
    DATA_LOSS = 15
    UNAUTHENTICATED = 16


class FaultOrigin(Enum):
    CALL = "call"
    OPERATION = "operation"
    QUEUE = "queue"  # why a queued resource FAILED


# One code covers several causes, so the text is tried first; the first match wins. These are whole
# phrases because messages quote names, and a nodeset may well be called "quota".
_BY_TEXT = tuple(
    (re.compile(pattern, re.IGNORECASE), kind)
    for pattern, kind in (
        (r"per minute|PerMinutePer|rate limit", FaultKind.RATE_LIMIT),
        (r"quota (limit '|'|exceeded)|you have reached \S+ limit", FaultKind.QUOTA),
        (r"insufficient reserved capacity", FaultKind.RESERVATION),
        (r"no more capacity|insufficient capacity|not have enough resources", FaultKind.STOCKOUT),
        (r"reservation not found|target reservation must", FaultKind.INVALID),
        (r"does not have permission|permissions denied", FaultKind.PERMISSION),
        (r"\binvalid_grant\b|reauthentication is needed", FaultKind.PERMISSION),
        (r"not supported (while in|when) state|unable to queue the op", FaultKind.CONFLICT),
    )
)
_BY_CODE: dict[int, FaultKind] = {
    Code.INVALID_ARGUMENT: FaultKind.INVALID,
    Code.NOT_FOUND: FaultKind.NOT_FOUND,
    Code.ALREADY_EXISTS: FaultKind.CONFLICT,
    Code.PERMISSION_DENIED: FaultKind.PERMISSION,
    Code.FAILED_PRECONDITION: FaultKind.INVALID,
    Code.OUT_OF_RANGE: FaultKind.INVALID,
    Code.UNIMPLEMENTED: FaultKind.INVALID,
    Code.UNAUTHENTICATED: FaultKind.PERMISSION,
}
# A call that ends in any other code may speak of the controller's own account.
_MAY_BLAME_HOSTS_ACCOUNT = (
    Code.INVALID_ARGUMENT,
    Code.NOT_FOUND,
    Code.PERMISSION_DENIED,
    Code.FAILED_PRECONDITION,
)
_EXPIRED = re.compile(r"\b(has|request) expired|valid[ _-]?until", re.IGNORECASE)
_MAX_MESSAGE = 600


def sort_fault(code: int, place: FaultOrigin, text: str) -> Fault:
    """Classify an error. Google's text is kept, as it holds such things as a quota's limit."""
    accepted = place is not FaultOrigin.CALL
    if (accepted or code in _MAY_BLAME_HOSTS_ACCOUNT) and (fault := account_fault(text)):
        return fault
    message = printable(text, _MAX_MESSAGE)
    kind = _kind(code, place, message)
    if not message:
        expired = place is FaultOrigin.QUEUE and kind is FaultKind.STOCKOUT
        message = "the queued request expired" if expired else f"error {code}, with no message"
    return Fault(kind, message)


def _kind(code: int, place: FaultOrigin, text: str) -> FaultKind:
    for pattern, kind in _BY_TEXT:
        if pattern.search(text):
            return kind
    if place is FaultOrigin.QUEUE and (
        code in (Code.OK, Code.DEADLINE_EXCEEDED) or _EXPIRED.search(text)
    ):
        return FaultKind.STOCKOUT
    if place is FaultOrigin.QUEUE and code == Code.NOT_FOUND:
        return FaultKind.INVALID  # the request exists, so it is something it names that does not
    if code == Code.RESOURCE_EXHAUSTED:
        return FaultKind.RATE_LIMIT if place is FaultOrigin.CALL else FaultKind.STOCKOUT
    # An error that we do not know proves nothing about whether the call took effect.
    return _BY_CODE.get(code, FaultKind.TRANSIENT)
