"""The way in. Google's client takes most of a second to import, so it waits until it is needed."""

import gc
import os

from slurm_tpu.cloud.tpu.calls import TpuCalls
from slurm_tpu.config.model import Endpoints


def connect(endpoints: Endpoints) -> TpuCalls:
    """Never fails: trouble with credentials or the network shows as each call's CloudError."""
    # gRPC reads this as it loads. Left alone, it chats on stderr whenever a connection drops.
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
