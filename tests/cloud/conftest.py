import time

import msgspec
import pytest

from slurm_tpu.cli.wiring import real_backends
from slurm_tpu.cloud.tpu.backend import TpuBackend
from slurm_tpu.config.model import Api, Endpoints
from slurm_tpu.sandbox.emulator.compute import service
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.emulator.server import Emulator
from tests.support import discovery
from tests.support.direct_backend import DirectBackend, FakeClock
from tests.support.direct_compute import DirectTransport, direct_compute


class Cloud:
    """Both backends, on one emulator. Every step takes no time unless a test says so."""

    def __init__(self, backends, control, sleep):
        self.backends, self.control, self.sleep = backends, control, sleep
        control.set_latency(create=0, start=0, stop=0, delete=0, refuse=0, update=0, queue=0)


@pytest.fixture
def direct_cloud():
    """Each call to Compute Engine, and its whole reply, is held to the discovery document."""
    clock = FakeClock()
    direct = DirectBackend(clock)

    def check(call, status, reply):
        discovery.check(call, status, reply)
        if call.method == "GET" and status == 200:
            query = {name: value for name, value in call.query.items() if name != "fields"}
            whole = service.Request("GET", call.path, query, version="any")
            discovery.check(call, *service.answer(direct.api, whole))
        elif status == 200:
            path = reply["selfLink"].partition("/compute/v1/")[2]
            read = msgspec.structs.replace(call, method="GET", path=path, query={}, body=None)
            discovery.check(read, *service.answer(direct.api, service.Request("GET", path)))

    compute = direct_compute(DirectTransport(direct.api, check), clock)
    return Cloud({Api.TPU: TpuBackend(direct), Api.COMPUTE: compute}, direct.control, clock.advance)


@pytest.fixture
def served_cloud():
    with Emulator() as emulator:
        endpoints = Endpoints(
            tpu_grpc=emulator.grpc, tpu_rest=emulator.rest, compute=emulator.rest, insecure=True
        )
        yield Cloud(real_backends(endpoints), Control(emulator.rest), time.sleep)
