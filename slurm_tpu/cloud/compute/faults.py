"""The one place where Compute Engine's errors are sorted."""

import re
from collections.abc import Iterable

import msgspec
from msgspec import Struct

from slurm_tpu.cloud.backend import account_fault
from slurm_tpu.cloud.compute.resources import Problems
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.words import printable

# These share their codes with other causes, so only the text tells.
_BY_TEXT = tuple(
    (re.compile(pattern, re.IGNORECASE), kind)
    for pattern, kind in (
        (r"reservation \S+ does not have available resources", FaultKind.RESERVATION),
        (r"requires reservation to be in READY state", FaultKind.RESERVATION),
        (r"specified reservations? .* do(es)? not exist", FaultKind.INVALID),
        (r"no available resources in specified reservations", FaultKind.INVALID),
        # Another process may be making or deleting it, and the next try makes it again.
        (
            r"/(instanceTemplates|resourcePolicies)/\S+ (was not found|is not ready)",
            FaultKind.TRANSIENT,
        ),
    )
)

# A call's reasons and an operation's codes. Where an error has several, the first here wins.
_BY_CODE = {
    FaultKind.RATE_LIMIT: """rateLimitExceeded userRateLimitExceeded RATE_LIMIT_EXCEEDED
        CONCURRENT_OPERATIONS_QUOTA_EXCEEDED RESOURCE_OPERATION_RATE_EXCEEDED""",
    FaultKind.PERMISSION: "PERMISSIONS_ERROR SERVICE_ACCOUNT_ACCESS_DENIED",
    FaultKind.INVALID: "CONDITION_NOT_MET UNSUPPORTED_OPERATION INVALID_FIELD_VALUE INVALID_USAGE",
    FaultKind.NOT_FOUND: "RESOURCE_NOT_FOUND EXTERNAL_RESOURCE_NOT_FOUND",
    FaultKind.QUOTA: "QUOTA_EXCEEDED quotaExceeded IP_SPACE_EXHAUSTED",
    FaultKind.STOCKOUT: """ZONE_RESOURCE_POOL_EXHAUSTED ZONE_RESOURCE_POOL_EXHAUSTED_WITH_DETAILS
        RESOURCE_POOL_EXHAUSTED INSUFFICIENT_CAPACITY VM_MIN_COUNT_NOT_REACHED""",
    FaultKind.CONFLICT: """resourceNotReady RESOURCE_NOT_READY RESOURCE_ALREADY_EXISTS
        resourceInUseByAnotherResource RESOURCE_IN_USE_BY_ANOTHER_RESOURCE""",
}

_BY_STATUS = {
    400: FaultKind.INVALID,
    401: FaultKind.PERMISSION,
    403: FaultKind.PERMISSION,
    404: FaultKind.NOT_FOUND,
    409: FaultKind.CONFLICT,
    412: FaultKind.CONFLICT,
    429: FaultKind.RATE_LIMIT,
}

_MAX_MESSAGE = 600


class _Reason(Struct):
    reason: str = ""


class _Error(Struct):
    message: str
    errors: tuple[_Reason, ...] = ()
    details: tuple[_Reason, ...] = ()


class _Refusal(Struct):
    error: _Error


def of_refusal(status: int, body: bytes) -> Fault:
    """The fault of a call that ended in that HTTP status."""
    try:
        error = msgspec.json.decode(body, type=_Refusal).error
    except msgspec.DecodeError:
        # Not Google's own answer, so not even a 404 says what exists.
        kind = FaultKind.PERMISSION if status in (401, 403) else FaultKind.TRANSIENT
        return Fault(kind, f"HTTP {status} from the Compute Engine endpoint")
    # With any other status, Google may speak of the controller's own account.
    if status in (400, 403, 404) and (fault := account_fault(error.message)):
        return fault
    reasons = (each.reason for each in (*error.errors, *error.details))
    return _sort(reasons, error.message, _BY_STATUS.get(status, FaultKind.TRANSIENT))


def of_problems(problems: Problems) -> Fault | None:
    """The fault of an operation or of a group, if it has one."""
    if not problems.errors:
        return None
    text = "; ".join(dict.fromkeys(each.message or each.code for each in problems.errors))
    if fault := account_fault(text):
        return fault
    # An error that we do not know proves nothing about whether the call took effect.
    return _sort((each.code for each in problems.errors), text, FaultKind.TRANSIENT)


def _sort(codes: Iterable[str], text: str, otherwise: FaultKind) -> Fault:
    message, found = printable(text, _MAX_MESSAGE), set(codes)
    by_text = (kind for pattern, kind in _BY_TEXT if pattern.search(message))
    by_code = (kind for kind, known in _BY_CODE.items() if not found.isdisjoint(known.split()))
    return Fault(next(by_text, None) or next(by_code, otherwise), message)
