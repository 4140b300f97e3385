"""The cache as one process sees it: its own entries survive a lost or unwritable file."""

import logging
from collections.abc import Callable, Iterable

from msgspec import structs

from slurm_tpu.core.fleet import throttles
from slurm_tpu.core.model.cache_state import CacheState, Request, SliceRecord
from slurm_tpu.driver import clock
from slurm_tpu.driver.ports import Runtime
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.folder import StateError

log = logging.getLogger(__name__)


class CacheSession:
    def __init__(self, cache: Cache, runtime: Runtime) -> None:
        self._cache = cache
        self._runtime = runtime
        self._requests: dict[str, Request] = {}
        self._claimed: dict[str, SliceRecord] = {}  # as we last left them, in case the file is lost
        self._unsaved = CacheState()  # records and throttles, while there is trouble
        self._rewound: tuple[CacheState, CacheState] | None = (
            None  # the file's content, and moved back
        )
        self.trouble = ""  # why the cache cannot be written

    def post(self, requests: dict[str, Request]) -> None:
        """Records a program's intent."""
        self._requests.update(requests)
        self.update(lambda cache_state: cache_state)

    def read(self) -> CacheState:
        try:
            return self._with_ours(self._cache.read(self._runtime.now()))
        except StateError:
            return self._with_ours(CacheState(born_at=self._runtime.now()))

    def recover(self) -> CacheState:
        """Reads, having first written the cache if that last failed or the clock was put back.

        Of what could not be saved, only the records that we still claim are written: another
        process may have the rest by now.
        """
        cache_state = self.read()
        if not self.trouble and not self._rewound:
            return cache_state
        unsaved, self._unsaved = self._unsaved, CacheState()

        def save(found: CacheState) -> CacheState:
            cache_state = self._with_ours(found)
            return structs.replace(cache_state, records=cache_state.records | self._claimed)

        try:
            cache_state = self._cache.rewrite(self._runtime.now(), save)
        except StateError as error:
            self._unsaved = unsaved
            self._remember_trouble(error)
        else:
            self.trouble = ""
        return cache_state

    def update(
        self, change: Callable[[CacheState], CacheState], claimed: Iterable[str] = ()
    ) -> CacheState:
        """Changes the cache. If it cannot be written, `change` runs again with `trouble` set."""
        if not self.trouble:
            try:
                cache_state = self._cache.update(
                    self._runtime.now(), lambda found: change(self._with_ours(found))
                )
            except StateError as error:
                self._remember_trouble(error)
        if self.trouble:
            cache_state = change(self.read())
        ours = {name: cache_state.records.get(name, SliceRecord()) for name in claimed}
        self._claimed |= ours
        if self.trouble:
            self._unsaved = CacheState(
                records=self._unsaved.records | ours, throttles=cache_state.throttles
            )
        return cache_state

    def slow_down(self, calls: str) -> None:
        pace = {calls: throttles.tripped(self._runtime.now())}
        self.update(
            lambda cache_state: structs.replace(cache_state, throttles=cache_state.throttles | pace)
        )

    def let_go(self, names: Iterable[str]) -> None:
        """Forgets these records, as another process may write them from now on."""
        for name in names:
            self._claimed.pop(name, None)

    def _remember_trouble(self, error: StateError) -> None:
        if str(error) != self.trouble:
            log.error("%s", error)
        self.trouble = str(error)

    def _with_ours(self, found: CacheState) -> CacheState:
        """Adds our entries. The file's record outranks ours: others act for a stopped process."""
        cache_state = self._follow_clock(found)
        records = self._claimed | cache_state.records | self._unsaved.records
        self._requests = {
            name: request
            for name, request in self._requests.items()
            if name not in records or records[name].last_request_at < request.at
        }
        later = {
            name: request
            for name, request in self._requests.items()
            if name not in cache_state.requests or cache_state.requests[name].at < request.at
        }
        return structs.replace(
            cache_state,
            records=records,
            requests=cache_state.requests | later,
            throttles=cache_state.throttles | self._unsaved.throttles,
        )

    def _follow_clock(self, found: CacheState) -> CacheState:
        """Moves times back with the clock: once for one content, so that they go on ageing."""
        now = self._runtime.now()
        ours = clock.rewind(CacheState(records=self._claimed, requests=self._requests), now)
        self._claimed, self._requests = ours.records, ours.requests
        self._unsaved = clock.rewind(self._unsaved, now)
        known = self._rewound[1] if self._rewound and self._rewound[0] == found else found
        cache_state = clock.rewind(known, now)
        self._rewound = None if cache_state is found else (found, cache_state)
        return cache_state
