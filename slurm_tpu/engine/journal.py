"""The cache as one process sees it: its own entries survive a lost or unwritable file."""

import logging
from collections.abc import Callable, Iterable

from msgspec import structs

from slurm_tpu.core import clock, throttle
from slurm_tpu.core.memory import Memory, Record, Request
from slurm_tpu.engine.ports import Runtime
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.folder import StateError

log = logging.getLogger(__name__)


class Journal:
    def __init__(self, cache: Cache, runtime: Runtime) -> None:
        self._cache = cache
        self._runtime = runtime
        self._requests: dict[str, Request] = {}
        self._claimed: dict[str, Record] = {}  # as we last left them, in case the file is lost
        self._unsaved = Memory()  # records and throttles, while there is trouble
        self._rewound: tuple[Memory, Memory] | None = None  # the file's content, and moved back
        self.trouble = ""  # why the cache cannot be written

    def post(self, requests: dict[str, Request]) -> None:
        self._requests.update(requests)
        self.update(lambda memory: memory)

    def read(self) -> Memory:
        try:
            return self._with_ours(self._cache.read(self._runtime.now()))
        except StateError:
            return self._with_ours(Memory(born_at=self._runtime.now()))

    def recover(self) -> Memory:
        """Reads, having first written the cache if that last failed or the clock was put back.

        Of what could not be saved, only the records that we still claim are written: another
        process may have the rest by now.
        """
        memory = self.read()
        if not self.trouble and not self._rewound:
            return memory
        unsaved, self._unsaved = self._unsaved, Memory()

        def save(found: Memory) -> Memory:
            memory = self._with_ours(found)
            return structs.replace(memory, records=memory.records | self._claimed)

        try:
            memory = self._cache.rewrite(self._runtime.now(), save)
        except StateError as error:
            self._unsaved = unsaved
            self._note(error)
        else:
            self.trouble = ""
        return memory

    def update(self, change: Callable[[Memory], Memory], claimed: Iterable[str] = ()) -> Memory:
        """If the cache cannot be written, `change` runs again with `trouble` set."""
        if not self.trouble:
            try:
                memory = self._cache.update(
                    self._runtime.now(), lambda found: change(self._with_ours(found))
                )
            except StateError as error:
                self._note(error)
        if self.trouble:
            memory = change(self.read())
        ours = {name: memory.records.get(name, Record()) for name in claimed}
        self._claimed |= ours
        if self.trouble:
            self._unsaved = Memory(records=self._unsaved.records | ours, throttles=memory.throttles)
        return memory

    def slow_down(self, calls: str) -> None:
        pace = {calls: throttle.tripped(self._runtime.now())}
        self.update(lambda memory: structs.replace(memory, throttles=memory.throttles | pace))

    def let_go(self, names: Iterable[str]) -> None:
        """Another process may write these records from now on."""
        for name in names:
            self._claimed.pop(name, None)

    def _note(self, error: StateError) -> None:
        if str(error) != self.trouble:
            log.error("%s", error)
        self.trouble = str(error)

    def _with_ours(self, found: Memory) -> Memory:
        """The file's record outranks one that we saved: others act for a stopped process."""
        memory = self._follow_clock(found)
        records = self._claimed | memory.records | self._unsaved.records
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
            throttles=memory.throttles | self._unsaved.throttles,
        )

    def _follow_clock(self, found: Memory) -> Memory:
        """Moves times back with the clock: once for one content, so that they go on ageing."""
        now = self._runtime.now()
        ours = clock.rewind(Memory(records=self._claimed, requests=self._requests), now)
        self._claimed, self._requests = ours.records, ours.requests
        self._unsaved = clock.rewind(self._unsaved, now)
        known = self._rewound[1] if self._rewound and self._rewound[0] == found else found
        memory = clock.rewind(known, now)
        self._rewound = None if memory is found else (found, memory)
        return memory
