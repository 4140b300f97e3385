"""Time: what is due when, how long things take, and what has happened."""

import heapq
import itertools
from collections import deque
from collections.abc import Callable
from typing import Annotated

from msgspec import Meta, Struct

from slurm_tpu.sandbox.emulator.resources import (
    Call,
    Key,
    Node,
    Operation,
    QueuedResource,
    Transition,
)
from slurm_tpu.sandbox.emulator.status import ApiError

Seconds = Annotated[float, Meta(ge=0, le=10**9)]
_LOG_LENGTH = 500_000


class Latency(Struct, frozen=True, forbid_unknown_fields=True):
    create: Seconds = 1.0
    start: Seconds = 0.5
    stop: Seconds = 0.5
    delete: Seconds = 0.5
    refuse: Seconds = 0.2  # until an operation that is going to fail says so
    update: Seconds = 0.1
    queue: Seconds = 0.1  # until a queued resource has joined the queue
    power_on: Seconds | None = None  # into a create or a start, until hosts boot; None: halfway


class Timeline:
    def __init__(self, clock: Callable[[], float]) -> None:
        self._clock = clock
        self._due: list[tuple[float, int, Callable[[], None]]] = []
        self._stuck: dict[Node | QueuedResource, list[Callable[[], None]]] = {}
        self.serials = itertools.count(1)
        self.now = clock()
        self.latency = Latency()
        self.operations: dict[Key, Operation] = {}
        self.calls: deque[Call] = deque(maxlen=_LOG_LENGTH)
        self.transitions: deque[Transition] = deque(maxlen=_LOG_LENGTH)

    @property
    def next_due(self) -> float | None:
        return self._due[0][0] if self._due else None

    def after(self, delay: float, event: Callable[[], None]) -> None:
        heapq.heappush(self._due, (self.now + delay, next(self.serials), event))

    def cancel_all(self) -> None:
        self._due.clear()

    def catch_up(self) -> None:
        """Run what is due, each event at its own time, however far the clock has jumped."""
        until = max(self.now, self._clock())
        while self._due and self._due[0][0] <= until:
            self.now, _, event = heapq.heappop(self._due)
            event()
        self.now = until

    def enter(self, resource: Node | QueuedResource, state: str) -> None:
        resource.state = state
        resource.revision += 1
        kind = "node" if isinstance(resource, Node) else "queued"
        self.transitions.append(Transition(self.now, kind, *resource.key, state))

    def then(self, resource: Node | QueuedResource, delay: float, step: Callable[[], None]) -> None:
        """Take a step later, unless something else has happened to the resource by then."""
        revision = resource.revision

        def take() -> None:
            if resource in self._stuck:
                self._stuck[resource].append(take)
            elif resource.revision == revision:
                step()

        self.after(delay, take)

    def stick(self, resource: Node | QueuedResource) -> None:
        """Keep it in its present state until `unstick_all`."""
        self._stuck.setdefault(resource, [])

    def unstick_all(self) -> None:
        stuck, self._stuck = self._stuck, {}
        for step in itertools.chain.from_iterable(stuck.values()):
            self.after(0, step)

    def begin(self, verb: str, target: Node | QueuedResource) -> Operation:
        key = target.key._replace(name=f"operation-{int(self.now * 1000)}-{next(self.serials):x}")
        target.operation = self.operations[key] = Operation(key, verb, target, self.now)
        return target.operation

    def finish(self, target: Node | QueuedResource, error: ApiError | None = None) -> None:
        """End the operation that is running on the target, if one is."""
        if operation := target.operation:
            operation.ended_at = self.now
            operation.error = operation.error or error
            target.operation = None
