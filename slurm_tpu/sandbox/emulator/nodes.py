"""A TPU's lifecycle. `doom` is an injected error that the operation ends in, with no effect."""

from collections.abc import Callable

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.machines import Machines
from slurm_tpu.sandbox.emulator.resources import GONE, Capacity, Key, Node, Operation
from slurm_tpu.sandbox.emulator.specs import NodeSpec
from slurm_tpu.sandbox.emulator.status import ApiError, Code
from slurm_tpu.sandbox.emulator.timeline import Timeline

_PREEMPTIBLE_LIFE = 24 * 3600

Fail = Callable[[Node, ApiError], None]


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

    def create(self, node: Node, doom: ApiError | None) -> Operation:
        self.check_free(node.key)
        self._capacity.charge(node.demand)
        operation = self._timeline.begin("create", node)
        self.provision(node, doom or self._take_stock(node))
        if node.demand.tier == "preemptible":
            self._timeline.after(_PREEMPTIBLE_LIFE, lambda: self.lose(node, "TERMINATED"))
        return operation

    def provision(self, node: Node, doom: ApiError | None) -> None:
        """Start creating the node. Even one that will fail is CREATING until its operation ends."""
        self._add(node)
        self._enter(node, "CREATING")
        self._bring_up(node, self._timeline.latency.create, doom, self.remove)

    def plant(self, node: Node) -> None:
        self.check_free(node.key)
        self._add(node)
        self._boot(node, self.remove)

    def stop(self, node: Node, doom: ApiError | None) -> Operation:
        _check_stoppable(node, "StopNode")
        operation = self._begin("stop", node)
        if refusal := doom or _wrong_state(node, "stop", "READY", "STOPPED"):
            self._refuse(node, refusal)
            return operation
        self._machines.halt(node)
        self._enter(node, "STOPPING")
        self._timeline.then(node, self._timeline.latency.stop, lambda: self._rest(node))
        return operation

    def start(self, node: Node, doom: ApiError | None) -> Operation:
        _check_stoppable(node, "StartNode")
        if node.demand.tier in ("spot", "preemptible"):
            raise status.bad_request('"StartNode" is not supported on spot or preemptible nodes')
        operation = self._begin("start", node)
        if refusal := _wrong_state(node, "start", "STOPPED"):
            self._refuse(node, refusal)
            return operation
        self._enter(node, "STARTING")
        refusal = doom or self._take_stock(node)
        self._bring_up(node, self._timeline.latency.start, refusal, self._rest)
        return operation

    def update(self, node: Node, spec: NodeSpec, doom: ApiError | None) -> Operation:
        operation = self._begin("update", node)
        if refusal := doom or _wrong_state(node, "update", "READY", "STOPPED"):
            self._refuse(node, refusal)
            return operation

        def apply() -> None:
            node.spec = spec
            node.revision += 1
            self._timeline.finish(node)

        self._timeline.then(node, self._timeline.latency.update, apply)
        return operation

    def delete(self, node: Node, doom: ApiError | None) -> Operation:
        if node.state == "DELETING" or (node.queue and node.state == "CREATING"):
            raise status.busy()
        operation = self._begin("delete", node)
        if doom:
            self._refuse(node, doom)
        else:
            self.tear_down(node)
        return operation

    def tear_down(self, node: Node) -> None:
        self._machines.halt(node)
        self._enter(node, "DELETING")
        self._timeline.then(node, self._timeline.latency.delete, lambda: self.remove(node))

    def remove(self, node: Node, error: ApiError | None = None) -> None:
        self._machines.discard(node)
        self._return_stock(node)
        if not node.queue and not node.planted:
            self._capacity.refund(node.demand)
        del self.by_key[node.key]
        self.by_name[node.key.name].remove(node)
        self._timeline.finish(node, error)
        self._enter(node, GONE)

    def lose(self, node: Node, state: str) -> None:
        """Halt the node and take its chips back. It keeps its quota until it is deleted."""
        if node.state not in ("CREATING", "STARTING", "READY", "REPAIRING"):
            return
        self.interrupt(node)
        self._machines.halt(node)
        self._return_stock(node)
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

    def _bring_up(self, node: Node, seconds: float, doom: ApiError | None, fail: Fail) -> None:
        """Play out a create or a start. Hosts boot before it ends, and it may fail even then."""
        timeline, latency = self._timeline, self._timeline.latency
        if doom and not isinstance(doom, status.LateError):
            timeline.then(node, latency.refuse, lambda: fail(node, doom))
            return
        lead = seconds / 2 if latency.power_on is None else min(latency.power_on, seconds)

        def end() -> None:
            return fail(node, doom) if doom else self._ready(node)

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

    def _rest(self, node: Node, error: ApiError | None = None) -> None:
        self._machines.halt(node)
        self._return_stock(node)
        self._timeline.finish(node, error)
        self._enter(node, "STOPPED")

    def _take_stock(self, node: Node) -> ApiError | None:
        try:
            node.grant = self._capacity.take(node.demand)
        except ApiError as error:
            return error
        return None

    def _return_stock(self, node: Node) -> None:
        if node.grant:
            self._capacity.give_back(node.grant)
            node.grant = None


def _check_stoppable(node: Node, method: str) -> None:
    if node.shape.hosts > 1:
        raise status.bad_request(f'"{method}" is not supported on pod nodes')
    if node.queue:
        raise status.bad_request(f'"{method}" is not supported on queued resource nodes')


def _wrong_state(node: Node, verb: str, *allowed: str) -> ApiError | None:
    if node.state in allowed:
        return None
    return ApiError(Code.INVALID_ARGUMENT, f"{verb} is not supported while in state {node.state}")
