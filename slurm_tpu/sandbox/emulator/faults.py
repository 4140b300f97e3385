"""Applies injected faults, each to the next calls that match it."""

import re
from dataclasses import dataclass, field
from typing import Literal

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.resources import Key, Node, QueuedResource
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.status import ApiError, Code

Fault = Literal[
    "unavailable",  # the call is refused as unavailable
    "denied",  # the call is refused for lack of permission
    "rate_limit",  # the call is refused as over the rate limit
    "lost_reply",  # the call takes effect, and its caller gets an error
    "internal",  # code 13: a read is refused; a change is accepted, then fails with no effect
    "internal_created",  # a change takes effect, and its operation ends in code 13 all the same
    "odd_types",  # an operation's metadata and response have types that the client does not expect
    "stockout",  # a create or a start fails for want of capacity
    "late_stockout",  # the same, but only after its hosts have booted
    "no_reservation",  # a create fails with "Reservation not found", though it named none
    "type_denied",  # a create is refused, as the project may not have that type
    "stuck",  # a change begins, and its operation does not end until the faults are cleared
    "empty",  # a listing has nothing in it
    "stale",  # a listing shows the cloud as it was when this was injected
]
Method = Literal[
    "",  # any
    "CreateNode",
    "GetNode",
    "ListNodes",
    "StartNode",
    "StopNode",
    "UpdateNode",
    "DeleteNode",
    "GetGuestAttributes",
    "CreateQueuedResource",
    "GetQueuedResource",
    "ListQueuedResources",
    "DeleteQueuedResource",
    "GetOperation",
    "GetAcceleratorType",
    "ListAcceleratorTypes",
    "ListRuntimeVersions",
    "GetReservation",
    "AccessSecretVersion",
    "CreateInstance",
    "GetInstance",
    "ListInstances",
    "DeleteInstance",
    "UpdateLabels",
    "GetInstanceAttributes",
    "CreateGroup",
    "GetGroup",
    "ListGroups",
    "ListGroupErrors",
    "DeleteGroup",
    "CreateTemplate",
    "GetTemplate",
    "ListTemplates",
    "DeleteTemplate",
    "CreatePolicy",
    "GetPolicy",
    "ListPolicies",
    "DeletePolicy",
    "GetComputeOperation",
    "ListAutoscalers",
    "ListMachineTypes",
    "GetImage",
]

_CHANGES = ("Create", "Start", "Stop", "Update", "Delete")
_LISTINGS = ("ListNodes", "ListQueuedResources", "ListInstances", "ListGroups")
_CREATES = ("CreateNode", "CreateQueuedResource", "CreateInstance", "CreateGroup")
_APPLIES_TO: dict[str, tuple[str, ...]] = {
    "internal_created": _CHANGES,
    "odd_types": _CHANGES,
    "stuck": _CHANGES,
    "stockout": (*_CREATES, "Start"),
    "late_stockout": (*_CREATES, "Start"),
    "no_reservation": _CREATES,
    "type_denied": _CREATES,
    "empty": _LISTINGS,
    "stale": _LISTINGS,
}


@dataclass(slots=True, eq=False)
class Rule:
    fault: Fault
    method: Method
    name: str  # of the resource; empty for any
    times: int | None  # None for every call
    nodes: dict[Key, Node] = field(default_factory=dict)  # what a faulty listing shows
    queued: dict[Key, QueuedResource] = field(default_factory=dict)
    zone: str = ""  # empty for any
    listings: dict[str, dict[str, Json]] = field(
        default_factory=dict
    )  # likewise, on Compute Engine

    @property
    def falsifies(self) -> bool:
        return self.fault in ("empty", "stale")

    def matches(self, method: str, name: str) -> bool:
        return (
            self.method in ("", method)
            and self.name in ("", name)
            and method.startswith(_APPLIES_TO.get(self.fault, ""))
        )

    def call_error(self, method: str, key: Key) -> ApiError | None:
        """Returns the error that refuses the call before it has any effect, if there is one."""
        if self.fault == "unavailable":
            return status.unavailable()
        if self.fault == "rate_limit":
            return status.rate_limited(method)
        if self.fault == "denied":
            verb, *_ = re.findall("[A-Z][a-z]+", method)
            return ApiError(
                Code.PERMISSION_DENIED,
                f"Permission 'tpu.nodes.{verb.lower()}' denied on 'projects/{key.project}'",
            )
        if self.fault == "type_denied":
            return ApiError(
                Code.PERMISSION_DENIED,
                "User does not have permission to submit requests for accelerator type",
            )
        if self.fault == "internal" and not method.startswith(_CHANGES):
            return status.internal()
        return None

    def operation_error(self, key: Key) -> ApiError | None:
        """Returns the error that a change's operation ends in with no effect, if there is one."""
        if self.fault == "stockout":
            return status.stockout(key.zone)
        if self.fault == "late_stockout":
            return status.LateError(Code.RESOURCE_EXHAUSTED, status.stockout(key.zone).message)
        if self.fault == "no_reservation":
            return ApiError(Code.NOT_FOUND, "Reservation not found")
        return status.internal() if self.fault == "internal" else None


class Faults:
    def __init__(self) -> None:
        self.rules: list[Rule] = []
        self.outage = False
        self.call_delay = 0.0  # seconds that each call spends on its way, before it has any effect
        self.unreachable: tuple[str, ...] = ()

    def apply(self, method: str, key: Key) -> Rule | None:
        """Raises the fault that refuses this call, or returns the rule that alters its outcome."""
        down = self.outage or key.zone in self.unreachable
        if down and method != "AccessSecretVersion":
            raise status.unavailable()
        for rule in self.rules:
            if rule.matches(method, key.name) and rule.zone in ("", key.zone):
                self._spend(rule)
                if refusal := rule.call_error(method, key):
                    raise refusal
                return rule
        return None

    def _spend(self, rule: Rule) -> None:
        if rule.times is not None:
            rule.times -= 1
            if not rule.times:
                self.rules.remove(rule)
