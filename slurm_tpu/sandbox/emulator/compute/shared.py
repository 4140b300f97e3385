"""The lifecycle of instance templates and resource policies."""

from collections.abc import Callable

from slurm_tpu.sandbox.emulator.compute import errors
from slurm_tpu.sandbox.emulator.compute.operations import Operations
from slurm_tpu.sandbox.emulator.compute.resources import ComputeOperation, Shared
from slurm_tpu.sandbox.emulator.specs import Json
from slurm_tpu.sandbox.emulator.timeline import Timeline


class SharedResources:
    """Each has its name from the moment of its insert, and cannot be used until that has ended."""

    def __init__(
        self, timeline: Timeline, operations: Operations, user_of: Callable[[str], str]
    ) -> None:
        self._timeline = timeline
        self._operations = operations
        self._user_of = user_of
        self.by_path: dict[str, Shared] = {}

    def get(self, path: str) -> Shared:
        if path not in self.by_path:
            raise errors.not_found(path)
        return self.by_path[path]

    def get_ready(self, path: str) -> Shared:
        if not (found := self.get(path)).ready:
            raise errors.not_ready(path)
        return found

    def insert(self, path: str, body: Json) -> ComputeOperation:
        if path in self.by_path:
            raise errors.already_exists(path)
        shared = self.by_path[path] = Shared(path, body, self._timeline.now)
        operation = self._operations.begin("insert", path)

        def end() -> None:
            shared.ready = True
            self._operations.finish(operation)

        self._timeline.after(self._timeline.latency.update, end)
        return operation

    def delete(self, path: str) -> ComputeOperation:
        shared = self.get_ready(path)
        if user := self._user_of(path):
            text = f"The resource '{path}' is already being used by '{user}'"
            in_use = errors.ProblemError("RESOURCE_IN_USE_BY_ANOTHER_RESOURCE", text)
            return self._operations.fail("delete", path, in_use)
        shared.ready = False
        operation = self._operations.begin("delete", path)

        def end() -> None:
            del self.by_path[path]
            self._operations.finish(operation)

        self._timeline.after(self._timeline.latency.update, end)
        return operation
