"""The model in real time and among threads."""

import logging
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.machines import BootedVm, Hosts

log = logging.getLogger(__name__)


class Runtime:
    """Guards the model with one lock, and moves it on when no request does."""

    def __init__(self, addresses: str, hosts: Hosts | None) -> None:
        self._power = Power(hosts) if hosts else None
        self._api = Api(time.time, addresses, self._power)
        self._changed = threading.Condition(threading.Lock())
        self._closed = False
        self._timer = threading.Thread(target=self._keep_time, daemon=True)
        self._timer.start()

    @contextmanager
    def api(self) -> Iterator[Api]:
        with self._changed:
            self._api.timeline.catch_up()
            try:
                yield self._api
            finally:
                self._changed.notify_all()

    def delay_call(self) -> None:
        """Wait out the injected call delay. Others may use the model meanwhile."""
        if seconds := self._api.faults.call_delay:
            with self.api():
                self.wait_until(lambda: False, seconds)

    def wait_until(self, condition: Callable[[], bool], timeout: float | None) -> None:
        """Wait for the condition, from inside `api()`. Others may use the model meanwhile."""
        self._changed.wait_for(lambda: self._closed or condition(), timeout)

    def close(self) -> None:
        """Leave no host running and no disk behind."""
        with self.api() as api:
            self._closed = True
            api.faults.outage = True
            api.timeline.cancel_all()
            for node in (*api.nodes.by_key.values(), *api.compute.slices.by_path.values()):
                api.machines.discard(node)
        self._timer.join()
        if self._power:
            self._power.finish()

    def _keep_time(self) -> None:
        timeline = self._api.timeline
        with self._changed:
            while not self._closed:
                timeline.catch_up()
                self._changed.notify_all()
                due = timeline.next_due
                self._changed.wait(None if due is None else due - time.time())


class Power:
    """Takes the hook's slow work off the model's lock, keeping each worker's in order."""

    def __init__(self, hosts: Hosts) -> None:
        self._hosts = hosts
        self._changed = threading.Condition()
        self._backlogs: dict[tuple[str, int], deque[Callable[[], None]]] = {}

    def boot(self, host: BootedVm) -> None:
        self._submit(self._hosts.boot, host)

    def halt(self, host: BootedVm) -> None:
        self._submit(self._hosts.halt, host)

    def discard(self, host: BootedVm) -> None:
        self._submit(self._hosts.discard, host)

    def finish(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._backlogs)

    def _submit(self, action: Callable[[BootedVm], None], host: BootedVm) -> None:
        # By name, so that a TPU's successor cannot boot while its own host still runs slurmd.
        worker = (host.tpu, host.worker)
        with self._changed:
            if worker not in self._backlogs:
                self._backlogs[worker] = deque()
                threading.Thread(target=self._work, args=(worker,), daemon=True).start()
            self._backlogs[worker].append(partial(action, host))

    def _work(self, worker: tuple[str, int]) -> None:
        while task := self._next_task(worker):
            try:
                task()
            except Exception:
                log.exception("the host hook failed for %s, worker %d", *worker)

    def _next_task(self, worker: tuple[str, int]) -> Callable[[], None] | None:
        with self._changed:
            if self._backlogs[worker]:
                return self._backlogs[worker].popleft()
            del self._backlogs[worker]
            self._changed.notify_all()
            return None
