"""Declares Compute Engine's replies, and classifies its errors.

Each reply type has only the fields that we ask for, and `mask` derives the request from it.
"""

import re
from collections.abc import Iterable
from datetime import datetime
from functools import cache
from typing import Any, get_args

import msgspec
from msgspec import Struct, structs

from slurm_tpu.cloud.backend import MAX_MESSAGE
from slurm_tpu.cloud.refusals import setup_fault
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.words import printable

# These errors share their codes with other causes, so only their text tells them apart.
_BY_TEXT = tuple(
    (re.compile(pattern, re.IGNORECASE), kind)
    for pattern, kind in (
        (r"reservation \S+ does not have available resources", FaultKind.RESERVATION),
        (r"requires reservation to be in READY state", FaultKind.RESERVATION),
        (r"specified reservations? .* do(es)? not exist", FaultKind.INVALID),
        (r"no available resources in specified reservations", FaultKind.INVALID),
        # The template or policy is being created or deleted. The next try creates it if need be.
        (
            r"/(instanceTemplates|resourcePolicies)/\S+ (was not found|is not ready)",
            FaultKind.TRANSIENT,
        ),
    )
)

# The reasons of calls and the codes of operations. If an error has several, the first here wins.
# Any code may also come with the suffix _WITH_DETAILS.
_BY_CODE = {
    FaultKind.RATE_LIMIT: """rateLimitExceeded userRateLimitExceeded RATE_LIMIT_EXCEEDED
        CONCURRENT_OPERATIONS_QUOTA_EXCEEDED RESOURCE_OPERATION_RATE_EXCEEDED""",
    FaultKind.PERMISSION: "PERMISSIONS_ERROR SERVICE_ACCOUNT_ACCESS_DENIED",
    FaultKind.INVALID: "CONDITION_NOT_MET UNSUPPORTED_OPERATION INVALID_FIELD_VALUE INVALID_USAGE",
    FaultKind.NOT_FOUND: "RESOURCE_NOT_FOUND EXTERNAL_RESOURCE_NOT_FOUND",
    FaultKind.QUOTA: "QUOTA_EXCEEDED quotaExceeded IP_SPACE_EXHAUSTED",
    FaultKind.STOCKOUT: """ZONE_RESOURCE_POOL_EXHAUSTED REGION_RESOURCE_POOL_EXHAUSTED
        RESOURCE_POOL_EXHAUSTED POOL_CAPACITY_INSUFFICIENT INSUFFICIENT_CAPACITY
        VM_MIN_COUNT_NOT_REACHED""",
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


class Reply(Struct, rename="camel", frozen=True, kw_only=True):
    pass


class Named(Reply, frozen=True):
    name: str


class Problem(Reply, frozen=True):
    code: str = ""
    message: str = ""


class Problems(Reply, frozen=True):
    errors: tuple[Problem, ...] = ()


class Operation(Reply, frozen=True):
    self_link: str
    status: str = ""
    error: Problems = Problems()


class Interface(Reply, frozen=True, rename={"address": "networkIP"}):
    address: str = ""


class Scheduling(Reply, frozen=True):
    provisioning_model: str = ""


class Fingerprint(Reply, frozen=True):
    fingerprint: str = ""


class Instance(Reply, frozen=True):
    name: str
    creation_timestamp: datetime
    status: str = ""
    machine_type: str = ""
    labels: dict[str, str] = {}
    label_fingerprint: str = ""
    last_start_timestamp: str = ""
    network_interfaces: tuple[Interface, ...] = ()
    scheduling: Scheduling = Scheduling()
    metadata: Fingerprint = Fingerprint()

    @property
    def address(self) -> str:
        return self.network_interfaces[0].address if self.network_interfaces else ""

    @property
    def spot(self) -> bool:
        return self.scheduling.provisioning_model == "SPOT"


class Item(Reply, frozen=True):
    key: str = ""
    value: str = ""


class Items(Reply, frozen=True):
    items: tuple[Item, ...] = ()


class InstanceMetadata(Reply, frozen=True):
    """A VM's metadata. Listings omit it, as a mask cannot leave out the startup script."""

    metadata: Items = Items()


class GuestAttributes(Reply, frozen=True):
    query_value: Items = Items()


class Checked(Reply, frozen=True):
    error: Problems = Problems()


class Topology(Reply, frozen=True):
    state: str = ""
    state_details: Checked = Checked()


class ProgressCheck(Struct, frozen=True):
    """The errors of a group that waits.

    Google's docs show them both under `error` and bare. This is not a `Reply`, so that the mask
    names neither field.
    """

    error: Problems = Problems()
    errors: tuple[Problem, ...] = ()

    @property
    def problems(self) -> Problems:
        return Problems(errors=self.error.errors + self.errors)


class BulkOperation(Reply, frozen=True):
    in_progress: bool = False
    last_progress_check: ProgressCheck = ProgressCheck()


class VmError(Reply, frozen=True):
    error: Problem = Problem()


class VmErrors(Reply, frozen=True):
    items: tuple[VmError, ...] = ()


class GroupStatus(Reply, frozen=True):
    applied_accelerator_topologies: tuple[Topology, ...] = ()
    bulk_instance_operation: BulkOperation = BulkOperation()


class GroupPolicies(Reply, frozen=True):
    workload_policy: str = ""


class Group(Reply, frozen=True):
    """A managed instance group."""

    name: str
    creation_timestamp: datetime
    description: str = ""
    target_size: int = 0
    instance_template: str = ""
    resource_policies: GroupPolicies = GroupPolicies()
    status: GroupStatus = GroupStatus()


class Shared(Reply, frozen=True):
    """An instance template, or a resource policy."""

    self_link: str
    description: str = ""


class Accelerator(Reply, frozen=True):
    accelerator_count: int = 0


class ReservedResource(Reply, frozen=True):
    accelerator: Accelerator = Accelerator()


class AggregateReservation(Reply, frozen=True):
    reserved_resources: tuple[ReservedResource, ...] = ()
    in_use_resources: tuple[ReservedResource, ...] = ()


class ShareSettings(Reply, frozen=True):
    project_map: dict[str, Any] = {}


class Reservation(Reply, frozen=True):
    status: str
    aggregate_reservation: AggregateReservation | None = None
    share_settings: ShareSettings = msgspec.field(default_factory=ShareSettings)


@cache
def mask(kind: type[Reply]) -> str:
    """Returns the `fields` parameter that asks for just what the type holds."""
    parts = []
    for field in structs.fields(kind):
        types = (field.type, *get_args(field.type))
        nested = next((t for t in types if type(t) is type(Reply) and issubclass(t, Reply)), None)
        parts.append(f"{field.encode_name}({mask(nested)})" if nested else field.encode_name)
    return ",".join(parts)


def path_of(link: str) -> str:
    """Returns the part of a link from `projects/` on."""
    return link[link.find("projects/") :]


class _Reason(Struct):
    reason: str = ""


class _Error(Struct):
    message: str
    errors: tuple[_Reason, ...] = ()
    details: tuple[_Reason, ...] = ()


class _Refusal(Struct):
    error: _Error


def refusal_fault(status: int, body: bytes) -> Fault:
    """Classifies a call's error reply."""
    try:
        error = msgspec.json.decode(body, type=_Refusal).error
    except msgspec.DecodeError:
        # The reply is not Google's, so even a 404 does not mean that the resource is absent.
        kind = FaultKind.PERMISSION if status in (401, 403) else FaultKind.TRANSIENT
        return Fault(kind, f"HTTP {status} from the Compute Engine endpoint")
    # With any other status, the error may be about the controller's account and not the hosts'.
    if status in (400, 403, 404, 412) and (fault := setup_fault(error.message)):
        return fault
    reasons = (each.reason for each in (*error.errors, *error.details))
    return _sort(reasons, error.message, _BY_STATUS.get(status, FaultKind.TRANSIENT))


def problems_fault(problems: Problems) -> Fault | None:
    """Classifies the errors of an operation or a group. Returns None if there are none."""
    if not problems.errors:
        return None
    text = "; ".join(dict.fromkeys(each.message or each.code for each in problems.errors))
    if fault := setup_fault(text):
        return fault
    # An unknown error proves nothing about whether the call took effect.
    return _sort((each.code for each in problems.errors), text, FaultKind.TRANSIENT)


def _sort(codes: Iterable[str], text: str, otherwise: FaultKind) -> Fault:
    message = printable(text, MAX_MESSAGE)
    found = {code.removesuffix("_WITH_DETAILS") for code in codes}
    by_text = (kind for pattern, kind in _BY_TEXT if pattern.search(message))
    by_code = (kind for kind, known in _BY_CODE.items() if not found.isdisjoint(known.split()))
    return Fault(next(by_text, None) or next(by_code, otherwise), message)
