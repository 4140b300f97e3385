"""Everything outside that the engine touches. The simulation brings its own."""

import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol, TypeVar

from slurm_tpu.cloud.backend import Backends
from slurm_tpu.hosts.link import Link
from slurm_tpu.slurm.client import Slurm
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.claims import Claims
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.pauses import Pauses

T = TypeVar("T")

# Each call takes one round trip, as nothing waits on an operation.
_THREADS = 32


class Runtime(Protocol):
    def now(self) -> float: ...

    def utc_offset(self) -> int: ...

    def sleep(self, seconds: float) -> None: ...

    def gather(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        """Runs them side by side, and returns their results in order."""


class RealRuntime:
    def now(self) -> float:
        return time.time()

    def utc_offset(self) -> int:
        return time.localtime().tm_gmtoff

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def gather(self, tasks: Sequence[Callable[[], T]]) -> list[T]:
        if len(tasks) < 2:
            return [task() for task in tasks]
        with ThreadPoolExecutor(min(len(tasks), _THREADS)) as pool:
            return list(pool.map(lambda task: task(), tasks))


@dataclass(frozen=True)
class Ports:
    cloud: Backends
    slurm: Slurm
    cache: Cache
    claims: Claims
    event_log: EventLog
    runtime: Runtime
    pauses: Pauses
    link: Link
