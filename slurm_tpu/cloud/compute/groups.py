"""Creating an instance group, and first the template and the policy that it needs."""

import threading
from collections.abc import Callable
from dataclasses import dataclass

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute import faults, orders
from slurm_tpu.cloud.compute.api import ComputeApi
from slurm_tpu.cloud.compute.orders import Insert
from slurm_tpu.core.values.cloud import CALL_DEADLINE, Fault, FaultKind, Order

_POLL = 0.25
# Seconds for which a template or a policy is taken to exist still. A pass deletes unused ones.
_TRUST_FOR = 60
_TOO_SLOW = Fault(FaultKind.TRANSIENT, "its instance template and policy are not ready yet")


@dataclass(frozen=True)
class Clock:
    now: Callable[[], float]
    sleep: Callable[[float], None]


class Deadline:
    """Several calls share the time of one, as the planner counts on that after a death."""

    def __init__(self, clock: Clock, fault: Fault) -> None:
        self._clock = clock
        self._fault = fault
        self._at = clock.now() + CALL_DEADLINE

    def left(self) -> float:
        """The seconds that are left. Raises CloudError if that is none."""
        if (seconds := self._at - self._clock.now()) <= 0:
            raise CloudError(self._fault)
        return seconds

    def pause(self) -> None:
        self._clock.sleep(min(_POLL, self.left()))

    def finish(self, api: ComputeApi, operation: str) -> None:
        """Waits for the operation, and raises its fault."""
        while (found := api.operation(operation, self.left())).status != "DONE":
            self.pause()
        if fault := faults.of_problems(found.error):
            raise CloudError(fault)


class GroupMaker:
    """Thread-safe. All slices of a nodeset's rung share one template, so a batch makes it once."""

    def __init__(self, api: ComputeApi, clock: Clock) -> None:
        self._api = api
        self._clock = clock
        self._made_at: dict[str, float] = {}
        self._locks: dict[str, threading.Lock] = {}

    def create(self, order: Order) -> str:
        deadline = Deadline(self._clock, _TOO_SLOW)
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
            # Another process is making them, or has deleted them.
            for each in shared:
                self._made_at.pop(each.path, None)
            deadline.pause()

    def _make(self, shared: tuple[Insert, ...], deadline: Deadline) -> None:
        now = self._clock.now()
        due = [s for s in shared if now >= self._made_at.get(s.path, -_TRUST_FOR) + _TRUST_FOR]
        for each, operation in [(each, self._insert(each, deadline)) for each in due]:
            if operation:
                deadline.finish(self._api, operation)
            self._made_at[each.path] = now

    def _insert(self, insert: Insert, deadline: Deadline) -> str:
        """Its operation, or "" if it exists already."""
        try:
            return self._api.change("POST", insert.collection, insert.body, deadline.left())
        except CloudError as error:
            if error.fault.kind is FaultKind.CONFLICT:
                return ""
            raise
