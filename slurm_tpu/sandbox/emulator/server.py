"""The emulator's three listeners around one model."""

from contextlib import ExitStack
from functools import partial

from slurm_tpu.sandbox.emulator.grpc_front import serve_grpc
from slurm_tpu.sandbox.emulator.machines import DEFAULT_ADDRESSES, Hosts
from slurm_tpu.sandbox.emulator.metadata import answer_metadata
from slurm_tpu.sandbox.emulator.rest_front import answer_rest
from slurm_tpu.sandbox.emulator.runtime import Runtime
from slurm_tpu.sandbox.emulator.web import WebServer


class Emulator:
    """Listens from its construction until `close`. Port 0 is any free one.

    `grpc` and `rest` are the config's endpoints; `metadata` is a host's GCE_METADATA_HOST.
    Nothing checks who calls, so bind it only to loopback or inside a closed network.
    """

    def __init__(
        self,
        bind: str = "127.0.0.1",
        grpc_port: int = 0,
        rest_port: int = 0,
        metadata_port: int = 0,
        addresses: str = DEFAULT_ADDRESSES,
        hosts: Hosts | None = None,
    ) -> None:
        with ExitStack() as stack:
            runtime = Runtime(addresses, hosts)
            stack.callback(runtime.close)
            rest = WebServer(bind, rest_port, partial(answer_rest, runtime))
            stack.callback(rest.close)
            metadata = WebServer(bind, metadata_port, partial(answer_metadata, runtime))
            stack.callback(metadata.close)
            server, grpc_port = serve_grpc(runtime, bind, grpc_port)
            stack.callback(lambda: server.stop(grace=1).wait())
            self._stack = stack.pop_all()
        self.grpc = f"{bind}:{grpc_port}"
        self.rest = f"http://{bind}:{rest.port}"
        self.metadata = f"{bind}:{metadata.port}"

    def close(self) -> None:
        """Stop listening, then halt and discard every host."""
        self._stack.close()

    def __enter__(self) -> "Emulator":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
