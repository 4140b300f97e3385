"""Creates the API clients. Google's libraries are slow to import, so the first call loads them."""

import gc
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, cast

from slurm_tpu.cloud.backend import Transport
from slurm_tpu.cloud.compute.api import API_VERSION, SERVICE, ComputeApi
from slurm_tpu.cloud.compute.replies import refusal_fault
from slurm_tpu.cloud.tpu.backend import TpuCalls
from slurm_tpu.config.model import Endpoints

# Two threads that import Google's packages at once can each see the other's half-made modules.
_IMPORT_LOCK = threading.Lock()


def connect(endpoints: Endpoints) -> TpuCalls:
    """Returns a client of the TPU API. Bad credentials or a bad network fail only its calls."""
    # gRPC reads this as it loads. Without it, gRPC logs to stderr whenever a connection drops.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if endpoints.proxy:
        # This overrides a shell's no_proxy, which gRPC would otherwise obey over the config.
        os.environ["no_grpc_proxy"] = ".invalid"  # noqa: SIM112 (gRPC's own spelling)

    def build() -> TpuCalls:
        from slurm_tpu.cloud.tpu.api import TpuApi

        return TpuApi(endpoints)

    return cast(TpuCalls, _LazyClient(build))


def connect_compute(endpoints: Endpoints) -> ComputeApi:
    """Returns a client of Compute Engine. Bad credentials or a bad network fail only its calls."""

    def build() -> Transport:
        from slurm_tpu.cloud.http import Authorizer, RestClient

        root = f"{endpoints.compute.rstrip('/')}/compute/v1"
        headers = {"X-Goog-Api-Version": API_VERSION}
        return RestClient(Authorizer(endpoints), SERVICE, root, refusal_fault, headers)

    return ComputeApi(cast(Transport, _LazyClient(build)))


class _LazyClient:
    """Forwards to a client that it builds when a method other than `close` is first used."""

    def __init__(self, build: Callable[[], TpuCalls | Transport]) -> None:
        self._build = build
        self._client: TpuCalls | Transport | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._client or self._load(), name)

    def close(self) -> None:
        if self._client:
            self._client.close()

    def _load(self) -> TpuCalls | Transport:
        with _IMPORT_LOCK:
            if self._client is None:
                # Imports make a great many objects and no garbage, so collecting them is wasted.
                imported = len(sys.modules)
                gc.disable()
                try:
                    self._client = self._build()
                finally:
                    if len(sys.modules) > imported:  # what is frozen is never collected
                        gc.freeze()
                    gc.enable()
            return self._client
