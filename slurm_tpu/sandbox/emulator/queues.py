"""A queued resource's lifecycle. It holds quota from its creation until it is deleted."""

from slurm_tpu.sandbox.emulator import specs, status
from slurm_tpu.sandbox.emulator.nodes import Nodes
from slurm_tpu.sandbox.emulator.resources import (
    GONE,
    Capacity,
    Demand,
    Key,
    Node,
    Operation,
    QueuedResource,
    ShortageError,
)
from slurm_tpu.sandbox.emulator.status import ApiError, Code
from slurm_tpu.sandbox.emulator.timeline import Timeline

_WAITING = "WAITING_FOR_RESOURCES"


class Queues:
    def __init__(self, timeline: Timeline, capacity: Capacity, nodes: Nodes) -> None:
        self._timeline = timeline
        self._capacity = capacity
        self._nodes = nodes
        self.by_key: dict[Key, QueuedResource] = {}
        # One line for each kind of demand: when its head finds no room, nor will the rest.
        self._lines: dict[Demand, dict[Key, QueuedResource]] = {}
        nodes.on_change = self._follow

    def get(self, key: Key) -> QueuedResource:
        if key not in self.by_key:
            raise status.not_found(key.path("queuedResources"))
        return self.by_key[key]

    def create(self, queued: QueuedResource, doom: ApiError | None) -> Operation:
        if queued.key in self.by_key:
            raise status.already_exists(queued.key.path("queuedResources"))
        self._nodes.check_free(_node_key(queued))
        self._capacity.charge(queued.demand)
        self.by_key[queued.key] = queued
        operation = self._timeline.begin("create", queued)
        self._timeline.enter(queued, "CREATING")
        self._timeline.then(queued, self._timeline.latency.queue, lambda: self._join(queued, doom))
        return operation

    def delete(self, queued: QueuedResource, force: bool, doom: ApiError | None) -> Operation:
        if queued.operation:
            raise status.busy()
        operation = self._timeline.begin("delete", queued)
        if refusal := doom or _undeletable(queued, force):
            self._timeline.after(
                self._timeline.latency.refuse, lambda: self._timeline.finish(queued, refusal)
            )
            return operation
        self._leave_line(queued)
        queued.initiator = "USER"
        self._timeline.enter(queued, "DELETING")
        if queued.node:
            self._evict(queued.node)
        else:
            self._timeline.then(queued, self._timeline.latency.queue, lambda: self._remove(queued))
        return operation

    def serve(self) -> None:
        """Grant whatever now fits, oldest first."""
        for line in list(self._lines.values()):
            while line and self._grant(next(iter(line.values()))):
                pass

    def _join(self, queued: QueuedResource, doom: ApiError | None) -> None:
        self._timeline.finish(queued)
        if doom and not isinstance(doom, status.LateError):
            self._fail(queued, doom)
            return
        queued.doom = doom
        self._timeline.enter(queued, _WAITING)
        self._lines.setdefault(queued.demand, {})[queued.key] = queued
        if (expires_at := _expires_at(queued)) is not None:
            expired = ApiError(Code.DEADLINE_EXCEEDED, "The request expired in the queue.")
            delay = max(0.0, expires_at - self._timeline.now)
            self._timeline.then(queued, delay, lambda: self._fail(queued, expired))
        self.serve()

    def _grant(self, queued: QueuedResource) -> bool:
        """Try to grant the request. Returns whether it has left the queue, granted or failed."""
        try:
            self._nodes.check_free(_node_key(queued))
            grant = self._capacity.take(queued.demand)
        except ShortageError:
            return False
        except ApiError as error:
            self._fail(queued, error)
            return True
        self._leave_line(queued)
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
        self._nodes.provision(queued.node, queued.doom)
        return True

    def _follow(self, node: Node) -> None:
        """Keep a queued resource in step with its node, and pass freed chips on."""
        if queued := node.queue:
            if node.state == "READY" and queued.state == "PROVISIONING":
                self._activate(queued, node)
            elif node.state in ("PREEMPTED", "TERMINATED"):
                queued.initiator = "SERVICE"
                self._nodes.tear_down(node)
            elif node.state == "DELETING" and queued.state != "DELETING":
                self._timeline.enter(queued, "SUSPENDING")
            elif node.state == GONE:
                self._outlive_node(queued)
        if self._lines and node.grant is None:
            self._timeline.after(0, self.serve)

    def _activate(self, queued: QueuedResource, node: Node) -> None:
        self._timeline.enter(queued, "ACTIVE")
        if run := queued.spec.run_duration:
            lifetime = specs.seconds(run.max_run_duration)
            self._timeline.after(lifetime, lambda: self._nodes.lose(node, "TERMINATED"))

    def _outlive_node(self, queued: QueuedResource) -> None:
        queued.node = None
        if queued.state == "DELETING":
            self._remove(queued)
        elif queued.state == "PROVISIONING":
            self._fail(queued, queued.doom or status.internal())
        else:
            self._timeline.enter(queued, "SUSPENDED")

    def _evict(self, node: Node) -> None:
        if node.state != "DELETING":
            self._nodes.interrupt(node)
            self._nodes.tear_down(node)

    def _fail(self, queued: QueuedResource, error: ApiError) -> None:
        self._leave_line(queued)
        queued.error, queued.initiator = error, "SERVICE"
        self._timeline.enter(queued, "FAILED")

    def _remove(self, queued: QueuedResource) -> None:
        del self.by_key[queued.key]
        self._capacity.refund(queued.demand)
        self._timeline.finish(queued)
        self._timeline.enter(queued, GONE)

    def _leave_line(self, queued: QueuedResource) -> None:
        line = self._lines.get(queued.demand, {})
        if line.pop(queued.key, None) and not line:
            del self._lines[queued.demand]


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
