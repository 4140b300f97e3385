"""Carrying out a plan's actions, in batches, and writing down how the calls went."""

import logging
from functools import partial

from msgspec import structs

from slurm_tpu.cloud.backend import CloudError, SliceBackend
from slurm_tpu.core.fleet import throttles
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.actions import Action, CallCloud, describe
from slurm_tpu.core.model.cache_state import CacheState, Verb
from slurm_tpu.core.model.cloud import Fault, FaultKind, Order
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.step import Step
from slurm_tpu.driver.cache_session import CacheSession
from slurm_tpu.driver.ports import Ports
from slurm_tpu.errors import Error
from slurm_tpu.hosts.metadata import startup_script, worker_metadata

log = logging.getLogger(__name__)

_HELD_BACK = Fault(FaultKind.RATE_LIMIT, "not sent, as another call met the rate limit")

Answer = str | Fault  # an operation's name, or why there is none


def apply(
    snapshot: Snapshot, steps: dict[str, Step], ports: Ports, session: CacheSession
) -> list[str]:
    """Sends the steps' actions, and returns what went wrong. Only the next plan retries."""
    actions = [action for step in steps.values() for action in step.actions]
    calls = [action for action in actions if isinstance(action, CallCloud)]
    changes = [action for action in actions if not isinstance(action, CallCloud)]
    refusals: list[str] = []
    answers: dict[CallCloud, Answer] = {}
    limited: set[str] = set()  # the kinds of call that have met a rate limit

    # Each call is logged as it goes out, so that a large batch's first call waits for no others.
    def send(call: CallCloud) -> None:
        _log(call.ref.name, steps[call.ref.name].why, [call])
        answers[call] = _send(ports.cloud[call.ref.api], snapshot, call, limited)

    def tell_slurm() -> None:
        refusals.extend(ports.slurm.apply(changes))
        for name, step in steps.items():
            if not step.routine:
                _log(name, step.why, [a for a in step.actions if not isinstance(a, CallCloud)])

    if any(call.verb is Verb.CREATE for call in calls):
        startup_script()  # or every thread would build its own before the first is cached
    ports.runtime.gather([*([tell_slurm] if changes else ()), *(partial(send, c) for c in calls)])
    if answers:
        now = ports.runtime.now()
        session.update(lambda cache_state: _with_answers(cache_state, answers, now), claimed=steps)
    return refusals + [
        f"{call.ref.name}: {call.verb.word} failed: {answer.message}"
        for call, answer in answers.items()
        if isinstance(answer, Fault) and answer.kind is not FaultKind.RATE_LIMIT
    ]


def _log(name: str, why: str, actions: list[Action]) -> None:
    if actions:
        log.info("%s: %s: %s", name, ", ".join(" ".join(describe(a)) for a in actions), why)


def _send(cloud: SliceBackend, snapshot: Snapshot, call: CallCloud, limited: set[str]) -> Answer:
    kind = throttles.key(call.verb, call.ref.api)
    if kind in limited:
        return _HELD_BACK
    try:
        return _call(cloud, snapshot, call)
    except CloudError as error:
        if error.fault.kind is FaultKind.RATE_LIMIT:
            limited.add(kind)
        return error.fault
    except Error as error:
        return Fault(FaultKind.INVALID, str(error))
    except Exception as error:
        # One slice's trouble stays its own. For all we know, the call went out.
        log.exception("%s: %s", call.ref.name, call.verb.value)
        return Fault(FaultKind.TRANSIENT, repr(error))


def _call(cloud: SliceBackend, snapshot: Snapshot, call: CallCloud) -> str:
    if call.verb is Verb.CREATE:
        return cloud.create(_order(snapshot, call))
    if call.verb.deletes:
        return cloud.delete(snapshot.cloud.slices[call.ref])
    return cloud.start(call.ref) if call.verb is Verb.START else cloud.stop(call.ref)


def _order(snapshot: Snapshot, call: CallCloud) -> Order:
    assert call.entry
    config, site, slice_ = snapshot.config, snapshot.site, snapshot.slices[call.ref.name]
    ours = worker_metadata(config, slice_, call.ref.zone, call.entry.kind, site, call.ref.api)
    return Order(
        ref=call.ref,
        nodeset=slice_.nodeset,
        entry=call.entry,
        labels=labels.for_tpu(config, slice_.nodeset, call.entry, site)
        | labels.name_label(slice_.name, slice_.nodeset, call.ref.api),
        metadata=slice_.nodeset.metadata | ours,
        expires_in=call.expires_in,
    )


def _with_answers(
    cache_state: CacheState, answers: dict[CallCloud, Answer], now: float
) -> CacheState:
    records, paces = dict(cache_state.records), dict(cache_state.throttles)
    for sent, answer in answers.items():
        if isinstance(answer, Fault) and answer.kind is FaultKind.RATE_LIMIT:
            paces[throttles.key(sent.verb, sent.ref.api)] = throttles.tripped(now)
        record = records.get(sent.ref.name)
        if (
            record
            and record.tpu.call
            and (record.tpu.ref, record.tpu.call.verb) == (sent.ref, sent.verb)
        ):
            outcome = {"fault" if isinstance(answer, Fault) else "operation": answer}
            call = structs.replace(record.tpu.call, answered_at=now, **outcome)
            records[sent.ref.name] = structs.replace(
                record, tpu=structs.replace(record.tpu, call=call)
            )
    return structs.replace(cache_state, records=records, throttles=paces)
