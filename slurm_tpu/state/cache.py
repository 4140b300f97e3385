"""The locked JSON cache."""

import logging
from collections.abc import Callable

import msgspec
from filelock import Timeout

from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.state.folder import Folder, StateError, unreadable

FILE = "cache.json"
LOCK = "cache.lock"
FORMAT = 3

log = logging.getLogger(__name__)


class NewerFormatError(StateError):
    pass


class _Envelope(msgspec.Struct):
    version: int
    memory: msgspec.Raw = msgspec.Raw()


_ENVELOPE = msgspec.json.Decoder(_Envelope)
_MEMORY = msgspec.json.Decoder(CacheState)


class Cache:
    def __init__(self, folder: Folder, patience: float = 20) -> None:
        self._folder = folder
        self._path = folder.path / FILE
        self._patience = patience

    def read(self, now: float) -> CacheState:
        """Takes no lock, as writes are atomic. A missing or damaged cache reads as a new one."""
        return self._load()[0] or CacheState(born_at=now)

    def refuse_newer(self) -> None:
        """Raises NewerFormatError. Any other trouble shows when the cache is updated."""
        try:
            self._load()
        except NewerFormatError:
            raise
        except StateError:
            return

    def update(self, now: float, change: Callable[[CacheState], CacheState]) -> CacheState:
        """`change` runs under the lock, so it must not touch the network."""
        return self._locked(lambda: self._update(now, change, always=False))

    def rewrite(self, now: float, change: Callable[[CacheState], CacheState]) -> CacheState:
        """As `update`, but it writes even if nothing has changed, which shows that it can."""
        return self._locked(lambda: self._update(now, change, always=True))

    def _locked(self, work: Callable[[], CacheState]) -> CacheState:
        try:
            with self._folder.lock(LOCK).acquire(timeout=self._patience, poll_interval=0.01):
                return work()
        except Timeout:
            lock = self._folder.path / LOCK
            raise StateError(
                f"{lock} has been locked for {self._patience:g} s; `fuser {lock}` shows by whom"
            ) from None
        except OSError as error:
            raise self._folder.error(FILE, error) from error

    def _update(
        self, now: float, change: Callable[[CacheState], CacheState], always: bool
    ) -> CacheState:
        before, damage = self._load()
        if damage:
            aside = self._path.rename(self._path.with_name(f"{FILE}.damaged-{now:.0f}"))
            log.warning("the cache is damaged (%s); it is now %s, and is rebuilt", damage, aside)
        after = change(before or CacheState(born_at=now))
        if always or after != before:
            self._folder.replace(FILE, msgspec.json.encode({"version": FORMAT, "memory": after}))
        return after

    def _load(self) -> tuple[CacheState | None, str]:
        try:
            envelope = _ENVELOPE.decode(self._path.read_bytes())
            if envelope.version > FORMAT:
                raise NewerFormatError(
                    f"{self._path} has format {envelope.version}, and this release knows"
                    f" {FORMAT}; upgrade slurm-tpu, or move the file away to have it rebuilt"
                )
            if envelope.version < FORMAT:
                from slurm_tpu.state.migrations import upgrade

                return upgrade(envelope.version, bytes(envelope.memory)), ""
            return _MEMORY.decode(envelope.memory), ""
        except (FileNotFoundError, NotADirectoryError):
            return None, ""
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            return None, str(error)
        except OSError as error:
            raise unreadable(self._path, error) from error


class DryRunCache(Cache):
    """A cache whose changes are returned and never saved, as when a dry run meets a rate limit."""

    def update(self, now: float, change: Callable[[CacheState], CacheState]) -> CacheState:
        return change(self.read(now))

    rewrite = update
