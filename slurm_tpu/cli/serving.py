"""What a power-save program does about the nodes that it was called for."""

import logging
from dataclasses import dataclass
from pathlib import Path

import tenacity

from slurm_tpu.cli.fallback import Loaded, following_edits
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.cli.wiring import lasting_engine, real_ports
from slurm_tpu.config.model import Config, SlurmSettings
from slurm_tpu.core import nodes
from slurm_tpu.core.memory import Program, Request
from slurm_tpu.core.slices import all_slices
from slurm_tpu.engine.follow import Follower
from slurm_tpu.engine.journal import Journal
from slurm_tpu.engine.ports import RealRuntime
from slurm_tpu.engine.standin import stand_in
from slurm_tpu.engine.sweep import sweep
from slurm_tpu.slurm import hostlist, invocation
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.rendered import Rendered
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
class Names:
    slices: dict[str, list[str]]  # each slice's hosts that were named
    unconfigured: list[str]  # ours in slurm.conf, but not in the config
    foreign: list[str]


@dataclass(frozen=True)
class Order:
    program: Program
    config_path: Path
    loaded: Loaded
    names: Names
    bin_dir: str
    patient: bool  # nobody is waiting for this process to end


@dataclass(frozen=True)
class Intent:
    journal: Journal
    requests: dict[str, Request]


def sort_names(
    program: Program, names: list[str], config: Config | None, rendered: Rendered | None
) -> Names:
    slices = all_slices(config).values() if config else ()
    slice_of = {host: slice_.name for slice_ in slices for host in slice_.hosts}
    # With nothing to go by, the nodes are ours unless there is someone else to take them.
    all_ours = not config and not rendered and not invocation.site_program(program)
    result = Names({}, [], [])
    for name in dict.fromkeys(names):
        if name in slice_of:
            result.slices.setdefault(slice_of[name], []).append(name)
        elif all_ours or (rendered and name in rendered.nodes):
            result.unconfigured.append(name)
        else:
            result.foreign.append(name)
    return result


def record_intent(order: Order, called_at: float, jobs: dict[str, int]) -> Intent | None:
    config = order.loaded.config
    if config is None:
        return None
    requests = {
        name: Request(order.program, called_at, jobs.get(hosts[0], 0))
        for name, hosts in order.names.slices.items()
    }
    journal = Journal(Cache(shared_folder(config.state_dir)), RealRuntime())
    if requests:
        journal.post(requests)
    return Intent(journal, requests)


def serve(order: Order, intent: Intent | None) -> list[str]:
    """Returns what failed."""
    config, names = order.loaded.config, order.names
    failures = _turn_away(order) if names.unconfigured else []
    if config is None or intent is None or not (names.slices or names.unconfigured):
        return failures
    ports = real_ports(config)
    settings = following_edits(order.config_path, config)
    engine = _until_slurm_answers(lasting_engine)(settings, ports, intent.journal)
    follower = Follower(engine, intent.requests, order.patient)
    while (pause := follower.tick()) is not None:
        ports.runtime.sleep(pause)
    failures += [f"{name}: {cause}" for name, cause in follower.failures.items()]
    if names.unconfigured:
        failures += sweep(engine).errors  # which finds any TPU behind them by its labels
    stand_in(engine, Heartbeat(shared_folder(config.state_dir)), order.patient)
    return failures


def _turn_away(order: Order) -> list[str]:
    """We know nothing of these nodes, so all that we can do is say so where it will be seen."""
    config, names = order.loaded.config, order.names.unconfigured
    if config and order.program is Program.SUSPEND:
        return []
    cause = order.loaded.broken or "it has left the config; run `slurm-tpu render`"
    settings = config.slurm if config else SlurmSettings(controller=(), bin_dir=order.bin_dir)
    slurm = SlurmClient(settings.bin_dir)
    known = slurm.hosts(names)
    hosts = [known[name] for name in names if name in known]
    for refusal in slurm.apply(
        nodes.turn_away(hosts, slurm.jobs(), cause, settings.placeholder_address)
    ):
        log.warning("%s", refusal)
    return [f"{hostlist.fold(names)}: {cause}"]
