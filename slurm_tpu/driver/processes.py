"""How each kind of process runs the driver: the service, a program, and an admin's command."""

import logging
import secrets
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from msgspec import structs

from slurm_tpu.config.model import SlurmSettings
from slurm_tpu.core.model.cache_state import CacheState, Phase, Program, Request, SliceRecord
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.core.model.snapshot import SlurmSnapshot
from slurm_tpu.core.plan import Plan
from slurm_tpu.core.slice import unconfigured
from slurm_tpu.driver import schedule
from slurm_tpu.driver.loop import Driver
from slurm_tpu.driver.lost_launches import LostLaunches
from slurm_tpu.driver.rounds import PassResult
from slurm_tpu.errors import Error
from slurm_tpu.hosts.metadata import startup_script
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import Slurm
from slurm_tpu.state.cache import Command, Contents, Task
from slurm_tpu.state.folder import StateError

log = logging.getLogger(__name__)

_POLL = 0.05
# Seconds that a single pass waits for the lease, and a command for the driver's answer.
_WAIT_FOR_LEASE, _WAIT_FOR_ANSWER = 120, 600
# For a program that makes the passes of an absent reconciler.
_PASS_EVERY, _PASS_AT_MOST_EVERY = 60, 5
# Seconds for which a program's driver waits for the lease, which an impaired one is to hand over.
_WAIT_FOR_HANDOVER = 3
_BLANK = SliceRecord()


def run(tick: Callable[[], float | None], driver: Driver) -> None:
    """Calls `tick` and sleeps for as long as that says, until it returns None."""
    while (pause := tick()) is not None:
        driver.sleep(pause)


class Reconciler:
    """`slurm-tpu reconcile --watch`, which never ends. While another process drives, it watches."""

    def __init__(
        self,
        driver: Driver,
        on_pass: Callable[[PassResult | Error], None],
        interval: float,
        uncapped: bool = False,
    ) -> None:
        self._driver = driver
        self._on_pass = on_pass
        self._interval = interval
        self._uncapped = uncapped
        self._launches = LostLaunches(driver.check_lease)
        self._plans: list[Plan] = []  # made since the last pass
        self._pass_at = self._rested_at = 0.0
        self._last_was_dry = False
        driver.on_plan = self._note_plan
        startup_script()  # now, so that the first create does not wait for it

    def tick(self) -> float:
        driver, monotonic = self._driver, self._driver.ports.runtime.monotonic
        newer = driver.newer_format()
        if newer:
            driver.resign()
        driving = not newer and driver.take_over()
        if monotonic() >= self._pass_at or (driving and self._last_was_dry):
            began, self._last_was_dry = monotonic(), not driving
            self._on_pass(newer or self._make_pass())
            # However long a pass takes, the slices in progress get as much time between two.
            self._rested_at = began + 2 * (monotonic() - began)
            self._pass_at = max(began + self._interval, self._rested_at)
        pause = driver.follow() if driving else None
        return max(0, min(pause or schedule.EAGER, self._pass_at - monotonic()))

    def _note_plan(self, plan: Plan) -> None:
        self._plans.append(structs.replace(plan, cache_state=CacheState()))
        if plan.needs_pass:
            self._pass_at = self._rested_at

    def _make_pass(self) -> PassResult | Error:
        try:
            result = _full_pass(self._driver, self._launches, self._uncapped)
        except Error as error:
            return error
        earlier, self._plans = self._plans, []
        if result.dry:
            return replace(result, plans=tuple(earlier), unused=())
        return replace(result, plans=(*earlier, *result.plans))


def single_pass(driver: Driver, uncapped: bool = False) -> PassResult:
    """`slurm-tpu reconcile`: takes over from any other driver for one pass. Raises Error."""
    if newer := driver.newer_format():
        raise newer
    runtime = driver.ports.runtime
    deadline = runtime.monotonic() + _WAIT_FOR_LEASE
    while not driver.take_over():
        if runtime.monotonic() > deadline:
            raise Error(f"another process has kept driver.lock for {_WAIT_FOR_LEASE} s")
        driver.sleep(_POLL)
    result = _full_pass(driver, LostLaunches(driver.check_lease), uncapped)
    driver.finish_notices()
    return replace(result, errors=(*result.errors, *driver.resign()))


class ProgramDriver:
    """The driver that resume or suspend starts. It ends once there is nothing to wait for."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._passed_at = began = driver.ports.runtime.monotonic()
        self._gives_up_at = began + _WAIT_FOR_HANDOVER
        self._has_worked = True  # since its last pass

    def tick(self) -> float | None:
        driver, runtime = self._driver, self._driver.ports.runtime
        if not driver.take_over():
            return _POLL if runtime.monotonic() < self._gives_up_at else None
        self._gives_up_at = 0
        pause = driver.follow()
        self._has_worked |= pause is not None
        since = runtime.monotonic() - self._passed_at
        has_lease = driver.ports.lease.is_held()  # without which any number of programs would stay
        state, last_pass = driver.contents().memory, runtime.now() - since
        due = schedule.next_pass_due(state, driver.config, last_pass) if has_lease else 0
        overdue = 0 < due <= runtime.now() and since >= _PASS_AT_MOST_EVERY
        if overdue or (self._has_worked and (pause is None or since >= _PASS_EVERY)):
            if overdue or not driver.ports.heartbeat.lately(runtime.now()):
                pass_for_reconciler(driver)
            self._passed_at, self._has_worked = runtime.monotonic(), False
            return _POLL
        return schedule.STEADY if pause is None and due else pause


def pass_for_reconciler(driver: Driver) -> None:
    """Makes a pass in a program that drives, and logs its errors."""
    log.info("no reconciler is running, so this process makes a pass")
    try:
        errors = driver.make_pass().errors
    except Error as error:
        errors = (str(error),)
    for text in errors:
        log.warning("%s", text)


class Waiter:
    """A program's `--wait`: it stays until its slices are up or released, and drives if need be."""

    def __init__(self, driver: Driver, requests: dict[str, Request]) -> None:
        self._driver = driver
        self._open = dict(requests)
        self._seemed_done: set[str] = set()
        self._cache_born_at: float | None = None
        self._config, self._slices = driver.config, all_slices(driver.config)
        self.failures: dict[str, str] = {}

    def tick(self) -> float | None:
        driver = self._driver
        if self._cache_born_at is None:
            self._post()
        driving = driver.take_over()
        pause = driver.follow() if driving else None
        contents = _read(driver)
        if contents.memory.born_at != self._cache_born_at:  # lost, or the clock was put back
            self._post()
            return _POLL
        self._close_finished(contents, driving)
        if self._open:
            return pause or schedule.EAGER
        if driving and not driver.ports.heartbeat.lately(driver.ports.runtime.now()):
            pass_for_reconciler(driver)
        return None

    def _post(self) -> None:
        """Posts the open requests. The standby stops doing so once some driver has taken them."""
        now = self._driver.ports.runtime.now()
        self._open = {name: structs.replace(r, at=min(r.at, now)) for name, r in self._open.items()}
        self._driver.post(self._open, {})
        self._driver.take_over()
        self._cache_born_at = _read(self._driver).memory.born_at

    def _close_finished(self, contents: Contents, driving: bool) -> None:
        """Closes the requests that are done or out of time.

        A driver saves a record before it acts on it, so another driver's counts only when it has
        been seen twice.
        """
        driver, state = self._driver, contents.memory
        unheard = contents.requests.keys() | state.requests.keys() | driver.moving
        if (config := driver.config) is not self._config:
            self._config, self._slices = config, all_slices(config)
        records = {name: state.records.get(name, _BLANK) for name in self._open}
        done = {n for n in records.keys() - unheard if self._is_done(self._open[n], records[n])}
        for name, request in list(self._open.items()):
            if name not in self._slices:
                failure = ""  # it has left the config meanwhile, so passes see to it
            elif name in done and (driving or name in self._seemed_done):
                failure = self._failure(name, request, records[name])
            elif not (failure := self._overdue(name, request, records[name])):
                continue
            del self._open[name]
            self.failures |= {name: failure} if failure else {}
        self._seemed_done = done

    def _is_done(self, request: Request, record: SliceRecord) -> bool:
        if not schedule.in_progress(record):
            return True
        if request.program is not Program.RESUME:
            return record.phase in (Phase.WAKING, Phase.RUNNING)
        # Slurm has the addresses, and no host reports any more, so only a key could be wanted.
        silent = record.phase is Phase.WAKING and record.boot.ready_at and not record.boot.reporting
        return bool(silent) and not self._must_dial()

    def _must_dial(self) -> bool:
        """Returns whether booting hosts depend on this process for the key or a private file."""
        driver = self._driver
        try:
            needs_link = driver.ports.site(driver.config).needs_link(driver.config.auth)
        except SlurmError:
            return True
        return needs_link and driver.ports.lease.is_held()

    def _overdue(self, name: str, request: Request, record: SliceRecord) -> str:
        driver = self._driver
        allowed = schedule.time_allowed(name, request.program is Program.RESUME, driver.config)
        if driver.ports.runtime.now() < request.at + allowed:
            return ""
        last = driver.last_error or record.wait.text
        cause = f": {last}" if last else ""
        return f"not done after {allowed} s{cause}; reconcile will go on with it"

    def _failure(self, name: str, request: Request, record: SliceRecord) -> str:
        """Returns why a request that is done has not had its way, if it has not."""
        is_resume = request.program is Program.RESUME
        if record.phase is Phase.WAKING or (is_resume and record.phase is Phase.RUNNING):
            return ""
        if is_resume:
            if record.failure and record.since >= request.at:
                return record.failure.cause
            return "not woken, as Slurm has its nodes drained, down or powering down"
        if record.phase is Phase.RUNNING:
            return self._why_still_up(name)
        return record.wait.text if record.wait.is_stuck else ""

    def _why_still_up(self, name: str) -> str:
        """Returns why a suspend has left the slice up, or "" if it has rightly left it to a job.

        Another process may be the driver, so this one judges by what Slurm shows.
        """
        names = self._slices[name].hosts
        try:
            hosts = self._driver.ports.slurm.hosts(names)
        except SlurmError as error:
            return f"still up: {error}"
        if not any(hosts[each].allocated for each in names if each in hosts):
            return f"still up, with no job: {self._driver.last_error or 'slurm-tpu.log says why'}"
        log.warning("%s: left as it is, since a job is on it", name)
        return ""


class Client:
    """An admin's command, which has the driver do its tasks, and drives if no process does."""

    def __init__(self, driver: Driver) -> None:
        self.driver = driver
        self._id = secrets.token_hex(8)
        self._number = 0

    def ask(self, task: Task) -> tuple[str, ...]:
        """Returns the task's errors once it is done. Raises Error if no driver answers."""
        driver, runtime = self.driver, self.driver.ports.runtime
        deadline = runtime.monotonic() + _WAIT_FOR_ANSWER
        command, self._number = None, self._number + 1
        while runtime.monotonic() < deadline:
            if command is None or abs(runtime.now() - command.at) >= schedule.COMMAND_LIFE / 3:
                driver.post({}, {self._id: Command(task, runtime.now(), self._number)})
            if driver.take_over():
                driver.follow()
            command = _read(driver).commands.get(self._id)
            if command and command.number == self._number and command.errors is not None:
                return command.errors
            driver.sleep(_POLL)
        raise Error(f"the driver has not answered in {_WAIT_FOR_ANSWER} s; see slurm-tpu.log")

    def state(self) -> CacheState:
        return _read(self.driver).memory

    def close(self) -> None:
        """Withdraws its last task, which may be holding slices back."""
        ports = self.driver.ports

        def withdraw(found: Contents) -> Contents:
            others = {id_: each for id_, each in found.commands.items() if id_ != self._id}
            return structs.replace(found, commands=others)

        self.driver.finish_notices()
        self.driver.close()
        if self._number:
            with suppress(StateError):  # the driver drops it in time
                ports.cache.update(ports.runtime.now(), withdraw)


def turn_away(
    slurm: Slurm,
    program: Program,
    names: list[str],
    settings: SlurmSettings,
    has_config: bool,
    broken: str,
) -> list[str]:
    """Tells Slurm why no slice has these nodes, and returns that. It needs no config or driver."""
    cause = unconfigured.why_turn_away(program, has_config, broken)
    if not cause:
        return []
    known = SlurmSnapshot(slurm.hosts(names), slurm.jobs())
    actions = unconfigured.turn_away(names, known, cause, settings.placeholder_address)
    for refusal in slurm.apply(actions):
        log.warning("%s", refusal)
    return [f"{hostlist.fold(names)}: {cause}"]


def _read(driver: Driver) -> Contents:
    try:
        return driver.contents()
    except StateError:  # the next post fails too, and this process then drives by itself
        return Contents(CacheState())


def _full_pass(driver: Driver, launches: LostLaunches, uncapped: bool) -> PassResult:
    result, ports = driver.make_pass(uncapped), driver.ports
    if not ports.lease.is_held():
        return result
    errors = launches.check(ports.slurm, result.last.snapshot, ports.runtime.now())
    return replace(result, errors=(*result.errors, *errors))
