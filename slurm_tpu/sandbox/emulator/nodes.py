"""Plays out the lifecycles of TPUs and of queued resources.

An `injected` error is one that the operation must end in, having had no effect.
"""

from collections.abc import Callable

from slurm_tpu.sandbox.emulator import specs, status
from slurm_tpu.sandbox.emulator.machines import Machines
from slurm_tpu.sandbox.emulator.resources import (
    GONE,
    Capacity,
    Demand,
    Key,
    Node,
    Operation,
    QueuedResource,
    ShortageError,
    Timeline,
)
from slurm_tpu.sandbox.emulator.specs import NodeSpec
from slurm_tpu.sandbox.emulator.status import ApiError, Code

_PREEMPTIBLE_LIFE = 24 * 3600

Fail = Callable[[Node, ApiError], None]

_WAITING = "WAITING_FOR_RESOURCES"


class Nodes:
    def __init__(self, timeline: Timeline, capacity: Capacity, machines: Machines) -> None:
        self._timeline = timeline
        self._capacity = capacity
        self._machines = machines
        self.by_key: dict[Key, Node] = {}
        self.by_name: dict[str, list[Node]] = {}
        self.on_change: Callable[[Node], None] = lambda node: None

    def get(self, key: Key) -> Node:
        if key not in self.by_key:
            raise status.not_found(key.path("nodes"))
        return self.by_key[key]

    def check_free(self, key: Key) -> None:
        if key in self.by_key:
            raise status.already_exists(key.path("nodes"))

    def create(self, node: Node, injected: ApiError | None) -> Operation:
        self.check_free(node.key)
        self._capacity.charge(node.demand)
        operation = self._timeline.begin("create", node)
        self.provision(node, injected or self._take_stock(node))
        if node.demand.tier == "preemptible":
            self._timeline.after(_PREEMPTIBLE_LIFE, lambda: self.lose(node, "TERMINATED"))
        return operation

    def provision(self, node: Node, injected: ApiError | None) -> None:
        """Starts creating the node. A node that will fail is CREATING until its operation ends."""
        self._add(node)
        self._enter(node, "CREATING")
        self._bring_up(node, self._timeline.latency.create, injected, self.remove)

    def plant(self, node: Node) -> None:
        self.check_free(node.key)
        self._add(node)
        self._boot(node, self.remove)

    def stop(self, node: Node, injected: ApiError | None) -> Operation:
        _check_stoppable(node, "StopNode")
        operation = self._begin("stop", node)
        if refusal := injected or _wrong_state(node, "stop", "READY", "STOPPED"):
            self._refuse(node, refusal)
            return operation
        self._machines.halt(node)
        self._enter(node, "STOPPING")
        self._timeline.then(node, self._timeline.latency.stop, lambda: self._stopped(node))
        return operation

    def start(self, node: Node, injected: ApiError | None) -> Operation:
        _check_stoppable(node, "StartNode")
        if node.demand.tier in ("spot", "preemptible"):
            raise status.bad_request('"StartNode" is not supported on spot or preemptible nodes')
        operation = self._begin("start", node)
        if refusal := _wrong_state(node, "start", "STOPPED"):
            self._refuse(node, refusal)
            return operation
        self._enter(node, "STARTING")
        refusal = injected or self._take_stock(node)
        self._bring_up(node, self._timeline.latency.start, refusal, self._stopped)
        return operation

    def update(self, node: Node, spec: NodeSpec, injected: ApiError | None) -> Operation:
        operation = self._begin("update", node)
        if refusal := injected or _wrong_state(node, "update", "READY", "STOPPED"):
            self._refuse(node, refusal)
            return operation

        def apply() -> None:
            node.spec = spec
            node.revision += 1
            self._timeline.finish(node)

        self._timeline.then(node, self._timeline.latency.update, apply)
        return operation

    def delete(self, node: Node, injected: ApiError | None) -> Operation:
        if node.state == "DELETING" or (node.queue and node.state == "CREATING"):
            raise status.busy()
        operation = self._begin("delete", node)
        if injected:
            self._refuse(node, injected)
        else:
            self.tear_down(node)
        return operation

    def tear_down(self, node: Node) -> None:
        self._machines.halt(node)
        self._enter(node, "DELETING")
        self._timeline.then(node, self._timeline.latency.delete, lambda: self.remove(node))

    def remove(self, node: Node, error: ApiError | None = None) -> None:
        self._machines.discard(node)
        self._capacity.release(node)
        if not node.queue and not node.planted:
            self._capacity.refund(node.demand)
        del self.by_key[node.key]
        self.by_name[node.key.name].remove(node)
        self._timeline.finish(node, error)
        self._enter(node, GONE)

    def lose(self, node: Node, state: str) -> None:
        """Halts the node and takes its chips back. It keeps its quota until it is deleted."""
        if node.state not in ("CREATING", "STARTING", "READY", "REPAIRING"):
            return
        self.interrupt(node)
        self._machines.halt(node)
        self._capacity.release(node)
        self._enter(node, state)

    def repair(self, node: Node, seconds: float, heals: bool, keeps_disk: bool) -> None:
        if node.state != "READY":
            return

        def break_down(node: Node, _error: ApiError | None = None) -> None:
            self._enter(node, "UNKNOWN")

        def heal() -> None:
            if not keeps_disk:
                self._machines.discard(node)
            node.health_description = f"The TPU had a maintenance event at {began:.0f}"
            self._boot(node, break_down)

        began = self._timeline.now
        self.interrupt(node)
        self._machines.halt(node)
        self._enter(node, "REPAIRING")
        self._timeline.then(node, seconds, heal if heals else lambda: break_down(node))

    def interrupt(self, node: Node) -> None:
        self._timeline.finish(node, ApiError(Code.ABORTED, "The operation was interrupted."))

    def _add(self, node: Node) -> None:
        self.by_key[node.key] = node
        self.by_name.setdefault(node.key.name, []).append(node)

    def _enter(self, node: Node, state: str) -> None:
        self._timeline.enter(node, state)
        self.on_change(node)

    def _begin(self, verb: str, node: Node) -> Operation:
        if node.operation:
            raise status.busy()
        return self._timeline.begin(verb, node)

    def _refuse(self, node: Node, error: ApiError) -> None:
        operation = node.operation
        self._timeline.after(
            self._timeline.latency.refuse,
            lambda: self._timeline.finish(node, error) if node.operation is operation else None,
        )

    def _bring_up(self, node: Node, seconds: float, injected: ApiError | None, fail: Fail) -> None:
        """Plays out a create or a start. Hosts boot before it ends, and it may fail even then."""
        timeline, latency = self._timeline, self._timeline.latency
        if injected and not isinstance(injected, status.LateError):
            timeline.then(node, latency.refuse, lambda: fail(node, injected))
            return
        lead = latency.until_power_on(seconds)

        def end() -> None:
            return fail(node, injected) if injected else self._ready(node)

        def power_on() -> None:
            if self._power_on(node, fail):
                timeline.then(node, seconds - lead, end)

        timeline.then(node, lead, power_on)

    def _boot(self, node: Node, fail: Fail) -> None:
        if self._power_on(node, fail):
            self._ready(node)

    def _power_on(self, node: Node, fail: Fail) -> bool:
        try:
            self._machines.boot(node)
        except ApiError as error:
            fail(node, error)
            return False
        node.revision += 1  # it has addresses now
        return True

    def _ready(self, node: Node) -> None:
        if node.state != "REPAIRING":
            self._timeline.finish(node)
        self._enter(node, "READY")

    def _stopped(self, node: Node, error: ApiError | None = None) -> None:
        self._machines.halt(node)
        self._capacity.release(node)
        self._timeline.finish(node, error)
        self._enter(node, "STOPPED")

    def _take_stock(self, node: Node) -> ApiError | None:
        try:
            node.grant = self._capacity.take(node.demand)
        except ApiError as error:
            return error
        return None


class Queues:
    """The queued resources. Each holds quota from its creation until it is deleted."""

    def __init__(self, timeline: Timeline, capacity: Capacity, nodes: Nodes) -> None:
        self._timeline = timeline
        self._capacity = capacity
        self._nodes = nodes
        self.by_key: dict[Key, QueuedResource] = {}
        # One queue for each kind of demand: if its first request finds no room, the rest cannot.
        self._waiting: dict[Demand, dict[Key, QueuedResource]] = {}
        nodes.on_change = self._on_node_change

    def get(self, key: Key) -> QueuedResource:
        if key not in self.by_key:
            raise status.not_found(key.path("queuedResources"))
        return self.by_key[key]

    def create(self, queued: QueuedResource, injected: ApiError | None) -> Operation:
        if queued.key in self.by_key:
            raise status.already_exists(queued.key.path("queuedResources"))
        self._nodes.check_free(_node_key(queued))
        self._capacity.charge(queued.demand)
        self.by_key[queued.key] = queued
        operation = self._timeline.begin("create", queued)
        self._timeline.enter(queued, "CREATING")
        self._timeline.then(
            queued, self._timeline.latency.queue, lambda: self._join(queued, injected)
        )
        return operation

    def delete(self, queued: QueuedResource, force: bool, injected: ApiError | None) -> Operation:
        if queued.operation:
            raise status.busy()
        operation = self._timeline.begin("delete", queued)
        if refusal := injected or _undeletable(queued, force):
            self._timeline.after(
                self._timeline.latency.refuse, lambda: self._timeline.finish(queued, refusal)
            )
            return operation
        self._dequeue(queued)
        queued.initiator = "USER"
        self._timeline.enter(queued, "DELETING")
        if queued.node:
            self._evict(queued.node)
        else:
            self._timeline.then(queued, self._timeline.latency.queue, lambda: self._remove(queued))
        return operation

    def serve(self) -> None:
        """Grants the waiting requests that now fit, oldest first."""
        for queue in list(self._waiting.values()):
            while queue and self._grant(next(iter(queue.values()))):
                pass

    def _join(self, queued: QueuedResource, injected: ApiError | None) -> None:
        self._timeline.finish(queued)
        if injected and not isinstance(injected, status.LateError):
            self._fail(queued, injected)
            return
        queued.injected = injected
        self._timeline.enter(queued, _WAITING)
        self._waiting.setdefault(queued.demand, {})[queued.key] = queued
        if (expires_at := _expires_at(queued)) is not None:
            expired = ApiError(Code.DEADLINE_EXCEEDED, "The request expired in the queue.")
            delay = max(0.0, expires_at - self._timeline.now)
            self._timeline.then(queued, delay, lambda: self._fail(queued, expired))
        self.serve()

    def _grant(self, queued: QueuedResource) -> bool:
        """Tries to grant the request. Returns whether it has left the queue, granted or failed."""
        try:
            self._nodes.check_free(_node_key(queued))
            grant = self._capacity.take(queued.demand)
        except ShortageError:
            return False
        except ApiError as error:
            self._fail(queued, error)
            return True
        self._dequeue(queued)
        self._timeline.enter(queued, "PROVISIONING")
        queued.node = Node(
            key=_node_key(queued),
            serial=next(self._timeline.serials),
            spec=queued.spec.tpu.node_spec[0].node,
            shape=queued.shape,
            demand=queued.demand,
            created_at=self._timeline.now,
            queue=queued,
            grant=grant,
        )
        self._nodes.provision(queued.node, queued.injected)
        return True

    def _on_node_change(self, node: Node) -> None:
        """Keeps a queued resource in step with its node, and offers freed chips to the queues."""
        if queued := node.queue:
            if node.state == "READY" and queued.state == "PROVISIONING":
                self._activate(queued, node)
            elif node.state in ("PREEMPTED", "TERMINATED"):
                queued.initiator = "SERVICE"
                self._nodes.tear_down(node)
            elif node.state == "DELETING" and queued.state != "DELETING":
                self._timeline.enter(queued, "SUSPENDING")
            elif node.state == GONE:
                self._on_node_gone(queued)
        if self._waiting and node.grant is None:
            self._timeline.after(0, self.serve)

    def _activate(self, queued: QueuedResource, node: Node) -> None:
        self._timeline.enter(queued, "ACTIVE")
        if run := queued.spec.run_duration:
            lifetime = specs.seconds(run.max_run_duration)
            self._timeline.after(lifetime, lambda: self._nodes.lose(node, "TERMINATED"))

    def _on_node_gone(self, queued: QueuedResource) -> None:
        queued.node = None
        if queued.state == "DELETING":
            self._remove(queued)
        elif queued.state == "PROVISIONING":
            self._fail(queued, queued.injected or status.internal())
        else:
            self._timeline.enter(queued, "SUSPENDED")

    def _evict(self, node: Node) -> None:
        if node.state != "DELETING":
            self._nodes.interrupt(node)
            self._nodes.tear_down(node)

    def _fail(self, queued: QueuedResource, error: ApiError) -> None:
        self._dequeue(queued)
        queued.error, queued.initiator = error, "SERVICE"
        self._timeline.enter(queued, "FAILED")

    def _remove(self, queued: QueuedResource) -> None:
        del self.by_key[queued.key]
        self._capacity.refund(queued.demand)
        self._timeline.finish(queued)
        self._timeline.enter(queued, GONE)

    def _dequeue(self, queued: QueuedResource) -> None:
        queue = self._waiting.get(queued.demand, {})
        if queue.pop(queued.key, None) and not queue:
            del self._waiting[queued.demand]


def _check_stoppable(node: Node, method: str) -> None:
    if node.shape.hosts > 1:
        raise status.bad_request(f'"{method}" is not supported on pod nodes')
    if node.queue:
        raise status.bad_request(f'"{method}" is not supported on queued resource nodes')


def _wrong_state(node: Node, verb: str, *allowed: str) -> ApiError | None:
    if node.state in allowed:
        return None
    return ApiError(Code.INVALID_ARGUMENT, f"{verb} is not supported while in state {node.state}")


def _node_key(queued: QueuedResource) -> Key:
    return queued.key._replace(name=queued.spec.tpu.node_spec[0].node_id)


def _expires_at(queued: QueuedResource) -> float | None:
    policy = queued.spec.queueing_policy
    if policy.valid_until_duration:
        return queued.created_at + specs.seconds(policy.valid_until_duration)
    return policy.valid_until_time.timestamp() if policy.valid_until_time else None


def _undeletable(queued: QueuedResource, force: bool) -> ApiError | None:
    if queued.state in (_WAITING, "SUSPENDED", "FAILED") or (force and queued.state == "ACTIVE"):
        return None
    return ApiError(
        Code.FAILED_PRECONDITION,
        f"DeleteQueuedResource is not supported when state is {queued.state}",
    )
