"""The controls of an emulator in another process. See `Controls` for what each does."""

import inspect
import urllib.error
import urllib.request
from collections.abc import Callable
from typing import Any, Concatenate, ParamSpec, TypeVar

import msgspec

from slurm_tpu.errors import Error
from slurm_tpu.sandbox.emulator.controls import Controls

P = ParamSpec("P")
R = TypeVar("R")

_TIMEOUT = 30


def _remote(
    method: Callable[Concatenate[Controls, P], R],
) -> Callable[Concatenate["Control", P], R]:
    names = list(inspect.signature(method).parameters)[1:]

    def call(control: "Control", /, *args: P.args, **kwargs: P.kwargs) -> R:
        inspect.signature(method).bind(control, *args, **kwargs)
        result: R = control.post(method.__name__, dict(zip(names, args, strict=False), **kwargs))
        return result

    return call


class Control:
    def __init__(self, rest_url: str) -> None:
        self._url = rest_url.rstrip("/")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, name: str, arguments: dict[str, object]) -> Any:
        url, body = f"{self._url}/control/{name}", msgspec.json.encode(arguments)
        try:
            with self._opener.open(url, body, _TIMEOUT) as response:
                return msgspec.json.decode(response.read())
        except urllib.error.HTTPError as error:
            with error:
                raise Error(msgspec.json.decode(error.read())["error"]["message"]) from None
        except OSError as error:
            raise Error(f"cannot reach the emulator at {self._url}: {error}") from None

    set_latency = _remote(Controls.set_latency)
    set_capacity = _remote(Controls.set_capacity)
    set_quota = _remote(Controls.set_quota)
    add_reservation = _remote(Controls.add_reservation)
    set_create_rate = _remote(Controls.set_create_rate)
    set_compute_rate = _remote(Controls.set_compute_rate)
    set_machine_types = _remote(Controls.set_machine_types)
    add_image = _remote(Controls.add_image)
    set_page_limit = _remote(Controls.set_page_limit)
    set_offers = _remote(Controls.set_offers)
    add_secret = _remote(Controls.add_secret)
    set_account = _remote(Controls.set_account)
    set_outage = _remote(Controls.set_outage)
    set_call_delay = _remote(Controls.set_call_delay)
    set_unreachable = _remote(Controls.set_unreachable)
    inject = _remote(Controls.inject)
    clear_faults = _remote(Controls.clear_faults)
    preempt = _remote(Controls.preempt)
    terminate = _remote(Controls.terminate)
    repair = _remote(Controls.repair)
    fail_link = _remote(Controls.fail_link)
    end_run = _remote(Controls.end_run)
    power_off = _remote(Controls.power_off)
    vanish = _remote(Controls.vanish)
    plant = _remote(Controls.plant)
    plant_vm = _remote(Controls.plant_vm)
    write_guest_attribute = _remote(Controls.write_guest_attribute)
    tpus = _remote(Controls.tpus)
    leftovers = _remote(Controls.leftovers)
    queued = _remote(Controls.queued)
    calls = _remote(Controls.calls)
    transitions = _remote(Controls.transitions)
