"""The cache as one process sees it: its own entries survive a lost or unwritable file."""

import logging
from collections.abc import Callable, Iterable

from msgspec import structs

from slurm_tpu.core import throttle
from slurm_tpu.core.memory import Memory, Record, Request, Throttle
from slurm_tpu.engine.ports import Runtime
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.folder import StateError

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, cache: Cache, runtime: Runtime) -> None:
        self._cache = cache
        self._runtime = runtime
        self._requests: dict[str, Request] = {}
        self._records: dict[str, Record] = {}
        self._throttles: dict[str, Throttle] = {}
        self.trouble = ""  # why the last update is not on disk

    def post(self, requests: dict[str, Request]) -> None:
        self._requests.update(requests)
        self.update(lambda memory: memory)

    def read(self) -> Memory:
        now = self._runtime.now()
        try:
            return self._with_ours(self._cache.read(now))
        except StateError:
            return self._with_ours(Memory(born_at=now))

    def update(self, change: Callable[[Memory], Memory], claimed: Iterable[str] = ()) -> Memory:
        """If the cache cannot be written, `change` runs again with `trouble` set."""
        known, self.trouble = self.trouble, ""
        try:
            memory = self._cache.update(self._runtime.now(), lambda m: change(self._with_ours(m)))
            self._throttles = {}
        except StateError as error:
            self.trouble = str(error)
            if self.trouble != known:
                log.error("%s", error)
            memory = change(self.read())
            self._throttles = memory.throttles
        self._records.update({name: memory.records.get(name, Record()) for name in claimed})
        return memory

    def slow_down(self, calls: str) -> None:
        pace = {calls: throttle.tripped(self._runtime.now())}
        self.update(lambda memory: structs.replace(memory, throttles=memory.throttles | pace))

    def let_go(self, names: Iterable[str]) -> None:
        """Another process may write these records from now on."""
        if not self.trouble:
            for name in names:
                self._records.pop(name, None)

    def _with_ours(self, memory: Memory) -> Memory:
        records = memory.records | self._records
        self._requests = {
            name: request
            for name, request in self._requests.items()
            if name not in records or records[name].heard < request.at
        }
        later = {
            name: request
            for name, request in self._requests.items()
            if name not in memory.requests or memory.requests[name].at < request.at
        }
        return structs.replace(
            memory,
            records=records,
            requests=memory.requests | later,
            throttles=memory.throttles | self._throttles,
        )
