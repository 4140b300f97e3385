"""The gRPC connection. Every failure leaves here as a CloudError."""

# mypy: allow-untyped-calls

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import grpc
from google.api_core.gapic_v1 import routing_header
from google.auth.transport.grpc import AuthMetadataPlugin
from google.cloud.tpu_v2.services.tpu.transports import TpuGrpcTransport

from slurm_tpu.cloud import http
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.http import Authorizer
from slurm_tpu.cloud.tpu.faults import FaultOrigin, sort_fault
from slurm_tpu.config.model import Endpoints

_CHANNEL_OPTIONS = (
    ("grpc.max_receive_message_length", -1),
    # gRPC's own limit is two minutes, which we would sit out after every outage.
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Google's front ends accept a ping every 30 s. gRPC sends none while no call is in flight.
    ("grpc.keepalive_time_ms", 30_000),
    # How long the answer to a ping may take. gRPC reads one or the other, by its version.
    ("grpc.keepalive_timeout_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 10_000),
    # Otherwise a new channel would share the connection of the one that it replaces.
    ("grpc.use_local_subchannel_pool", 1),
)


class Link(Authorizer):
    """The channel to the API. It connects on first use, and again after a call has timed out.

    A firewall or a NAT gateway can drop a connection and tell neither end.
    """

    def __init__(self, endpoints: Endpoints) -> None:
        super().__init__(endpoints)
        self._transport: TpuGrpcTransport | None = None
        self._calls_in_flight: Counter[TpuGrpcTransport] = Counter()

    def call(
        self, method: str, request: Any, route: tuple[str, str], timeout: float, fields: str = ""
    ) -> Any:
        """Send one request through the client's transport.

        TpuClient would wrap an operation in a future, which unpacks a finished one at once and
        raises TypeError when Google answers with a type that it did not expect.
        """
        metadata = [routing_header.to_grpc_metadata([route])]
        if fields:
            metadata.append(("x-goog-fieldmask", fields))
        with self._connected() as transport:
            try:
                return getattr(transport, method)(request, timeout=timeout, metadata=metadata)
            except grpc.RpcError as error:
                if error.code() is grpc.StatusCode.DEADLINE_EXCEEDED:
                    self._retire(transport)
                code, _ = error.code().value
                raise CloudError(
                    sort_fault(code, FaultOrigin.CALL, error.details() or "")
                ) from error

    def close(self) -> None:
        with self._lock:
            if self._transport:
                self._retire(self._transport)

    @contextmanager
    def _connected(self) -> Iterator[TpuGrpcTransport]:
        """The transport for one call. The last call on a retired one closes it.

        Closing it sooner would cancel the others, which may only be slow.
        """
        with self._lock:
            if self._transport is None:
                self._transport = TpuGrpcTransport(channel=self._open_channel())
            transport = self._transport
            self._calls_in_flight[transport] += 1
        try:
            yield transport
        finally:
            with self._lock:
                self._calls_in_flight[transport] -= 1
                self._close_if_unused(transport)

    def _retire(self, transport: TpuGrpcTransport) -> None:
        """Send later calls on a new channel, unless another call has already seen to that."""
        with self._lock:
            if transport is self._transport:
                self._transport = None
                self._close_if_unused(transport)

    def _close_if_unused(self, transport: TpuGrpcTransport) -> None:
        if transport is not self._transport and not self._calls_in_flight[transport]:
            del self._calls_in_flight[transport]
            transport.close()

    def _open_channel(self) -> grpc.Channel:
        target = self._endpoints.tpu_grpc
        proxied = http.grpc_options(self._endpoints.proxy)
        if self._endpoints.insecure:
            route = proxied or [("grpc.enable_http_proxy", 0)]
            return grpc.insecure_channel(target, (*_CHANNEL_OPTIONS, *route))
        tokens = AuthMetadataPlugin(self.credentials(), self.token_transport())
        credentials = grpc.composite_channel_credentials(
            grpc.ssl_channel_credentials(), grpc.metadata_call_credentials(tokens)
        )
        return grpc.secure_channel(target, credentials, (*_CHANNEL_OPTIONS, *proxied))
