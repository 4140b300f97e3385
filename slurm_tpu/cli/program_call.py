"""What a power-save program does about the nodes that it was called for."""

import logging
from dataclasses import dataclass
from pathlib import Path

import tenacity

from slurm_tpu.cli.config_loading import LoadedConfig, following_edits
from slurm_tpu.cli.folders import compress_events, shared_folder
from slurm_tpu.cli.wiring import lasting_engine, real_ports
from slurm_tpu.config.model import Config, SlurmSettings
from slurm_tpu.core.model.cache_state import Program, Request
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.core.model.snapshot import SlurmSnapshot
from slurm_tpu.core.slice import unconfigured
from slurm_tpu.driver.cache_session import CacheSession
from slurm_tpu.driver.follow import Follower, ProgramWaiter
from slurm_tpu.driver.loop import Engine
from slurm_tpu.driver.ports import RealRuntime
from slurm_tpu.driver.reconcile import pass_for_reconciler, run_pass, stand_in
from slurm_tpu.slurm import hostlist, invocation
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.site_conf import Rendered
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.heartbeat import Heartbeat

log = logging.getLogger(__name__)

# slurmctld may be restarting.
_until_slurm_answers = tenacity.retry(
    retry=tenacity.retry_if_exception_type(SlurmError),
    wait=tenacity.wait_random_exponential(multiplier=0.5, max=5),
    stop=tenacity.stop_after_delay(60) | tenacity.stop_after_attempt(10),
    reraise=True,
)


@dataclass(frozen=True)
class SortedNames:
    slices: dict[str, list[str]]  # each slice's hosts that were named
    unconfigured: list[str]  # ours in slurm.conf, but not in the config
    foreign: list[str]


@dataclass(frozen=True)
class ProgramCall:
    program: Program
    config_path: Path
    loaded: LoadedConfig
    names: SortedNames
    bin_dir: str
    wait: bool  # --wait


@dataclass(frozen=True)
class Intent:
    session: CacheSession
    requests: dict[str, Request]


def sort_names(
    program: Program, names: list[str], config: Config | None, rendered: Rendered | None
) -> SortedNames:
    slices = all_slices(config).values() if config else ()
    slice_of = {host: slice_.name for slice_ in slices for host in slice_.hosts}
    # With nothing to go by, the nodes are ours unless there is someone else to take them.
    all_ours = not config and not rendered and not invocation.site_program(program)
    result = SortedNames({}, [], [])
    for name in dict.fromkeys(names):
        if name in slice_of:
            result.slices.setdefault(slice_of[name], []).append(name)
        elif all_ours or (rendered and name in rendered.nodes):
            result.unconfigured.append(name)
        else:
            result.foreign.append(name)
    return result


def record_intent(call: ProgramCall, called_at: float, jobs: dict[str, int]) -> Intent | None:
    config = call.loaded.config
    if config is None:
        return None
    requests = {
        name: Request(call.program, called_at, jobs.get(hosts[0], 0))
        for name, hosts in call.names.slices.items()
    }
    session = CacheSession(Cache(shared_folder(config.state_dir)), RealRuntime())
    if requests:
        session.post(requests)
    return Intent(session, requests)


def serve(call: ProgramCall, intent: Intent | None) -> bool:
    """Does the call's work, and the waiting if that falls to it. Returns whether any failed."""
    config, names = call.loaded.config, call.names
    failed = names.unconfigured and _log_all(_turn_away(call))
    if config is None or intent is None or not (names.slices or names.unconfigured):
        return bool(failed)
    engine = _engine(call.config_path, config, intent.session)
    follower = Follower(engine, intent.requests, call.wait)
    while (pause := follower.tick()) is not None:
        engine.ports.runtime.sleep(pause)
    failures = [f"{name}: {cause}" for name, cause in follower.failures.items()]
    if names.unconfigured:
        failures += run_pass(engine).errors  # which finds any TPU behind them by its labels
    failed = _log_all(failures) or failed
    heartbeat = Heartbeat(shared_folder(config.state_dir))
    if not call.wait:
        stand_in(engine, follower.waiter, heartbeat)
    elif not heartbeat.lately(engine.ports.runtime.now()):
        pass_for_reconciler(engine)
    _log_all(compress_events(config))
    return bool(failed)


def replace_waiter(config_path: Path, config: Config) -> None:
    engine = _engine(config_path, config, None)
    stand_in(engine, ProgramWaiter(engine), Heartbeat(shared_folder(config.state_dir)))


def _engine(config_path: Path, config: Config, session: CacheSession | None) -> Engine:
    settings = following_edits(config_path, config)
    return _until_slurm_answers(lasting_engine)(settings, real_ports(settings().config), session)


def _turn_away(call: ProgramCall) -> list[str]:
    """Tells Slurm that we have no slice for these nodes, which is all that we can do."""
    config, names = call.loaded.config, call.names.unconfigured
    cause = unconfigured.why_turn_away(call.program, config is not None, call.loaded.broken)
    if not cause:
        return []
    settings = config.slurm if config else SlurmSettings(controller=(), bin_dir=call.bin_dir)
    slurm = SlurmClient(settings.bin_dir)
    known = SlurmSnapshot(slurm.hosts(names), slurm.jobs())
    actions = unconfigured.turn_away(names, known, cause, settings.placeholder_address)
    for refusal in slurm.apply(actions):
        log.warning("%s", refusal)
    return [f"{hostlist.fold(names)}: {cause}"]


def _log_all(failures: list[str]) -> bool:
    for failure in failures:
        log.error("%s", failure)
    return bool(failures)
