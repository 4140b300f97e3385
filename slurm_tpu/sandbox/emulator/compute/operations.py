"""Compute Engine's operations."""

from slurm_tpu.sandbox.emulator.compute.resources import ComputeOperation
from slurm_tpu.sandbox.emulator.status import ApiError
from slurm_tpu.sandbox.emulator.timeline import Timeline


class Operations:
    def __init__(self, timeline: Timeline) -> None:
        self._timeline = timeline
        self.by_path: dict[str, ComputeOperation] = {}
        self.by_request_id: dict[str, ComputeOperation] = {}

    def begin(self, verb: str, target: str) -> ComputeOperation:
        now, scope = self._timeline.now, target.rsplit("/", 2)[0]
        path = f"{scope}/operations/operation-{int(now * 1000)}-{next(self._timeline.serials):x}"
        self.by_path[path] = ComputeOperation(path, verb, target, now)
        return self.by_path[path]

    def finish(self, operation: ComputeOperation, error: ApiError | None = None) -> None:
        operation.ended_at = self._timeline.now
        operation.error = operation.error or error

    def fail(self, verb: str, target: str, error: ApiError) -> ComputeOperation:
        """One that is accepted, has no effect, and soon ends in that error."""
        operation = self.begin(verb, target)
        self._timeline.after(self._timeline.latency.refuse, lambda: self.finish(operation, error))
        return operation
