"""Creates the API clients. Google's takes most of a second to import, so it is imported late."""

import gc
import os

from slurm_tpu.cloud.compute.api import ComputeApi
from slurm_tpu.cloud.tpu.calls import TpuCalls
from slurm_tpu.config.model import Endpoints


def connect(endpoints: Endpoints) -> TpuCalls:
    """A client of the TPU API. Bad credentials or a bad network fail its calls, never this one."""
    # gRPC reads this as it loads. Left alone, it logs to stderr whenever a connection drops.
    os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
    if endpoints.proxy:
        # Takes the place of a shell's no_proxy, which gRPC would obey over the config.
        os.environ["no_grpc_proxy"] = ".invalid"  # noqa: SIM112 (gRPC's own spelling)
    # The import makes a great many objects and no garbage, so collecting during it is wasted.
    gc.disable()
    try:
        from slurm_tpu.cloud.tpu.api import TpuApi
    finally:
        gc.freeze()
        gc.enable()
    return TpuApi(endpoints)


def connect_compute(endpoints: Endpoints) -> ComputeApi:
    """The same for Compute Engine."""
    from slurm_tpu.cloud.compute.https import Https

    return ComputeApi(Https(endpoints))
