"""Defines what the driver needs of a cloud API, and holds what both backends share.

The driver deals only in slices. Which resources make up a slice is each backend's business.
"""

from collections.abc import Mapping, Sequence
from typing import Annotated, Protocol, TypeVar

import msgspec
from msgspec import Meta, Raw, Struct

from slurm_tpu.config.model import Api
from slurm_tpu.core.model.cloud import (
    CALL_DEADLINE,
    BootReport,
    CloudSlice,
    Fault,
    FaultKind,
    Listing,
    Operation,
    Order,
    Ref,
    UnusedResource,
)
from slurm_tpu.errors import Error
from slurm_tpu.words import printable
from slurm_tpu.worker.protocol import REPORT_ERROR_LIMIT

T = TypeVar("T")

MAX_MESSAGE = 600  # characters of an error from Google that a fault keeps
_MAX_REPORT = 16 * 1024


class CloudError(Error):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class NoCredentials(CloudError):
    """This machine has no Google credentials at all."""


class SliceBackend(Protocol):
    """Reads and changes the slices of one cloud API.

    Every method has a deadline, is thread-safe and raises CloudError. Reads retry transient faults
    briefly. A change returns its operation's name. Only the planner asks for a change again,
    because after a lost reply it must first read what happened. A repeated create or delete
    continues from wherever the last one stopped.
    """

    def list_slices(self, project: str, zone: str, queued: bool = True) -> Listing[CloudSlice]:
        """Lists every slice in the zone, which may be EVERY_ZONE.

        It raises rather than return only some of a zone's slices. If `queued` is false, a backend
        may save a call by leaving out the slices that wait for capacity.
        """

    def get_slice(self, ref: Ref, queued: bool = True) -> CloudSlice | None: ...

    def addresses(self, found: CloudSlice) -> tuple[str, ...]:
        """Returns the slice's addresses in Slurm's order, or none while they are unknown.

        A listing may leave the addresses out, where learning their order costs a call.
        """

    def get_operation(self, name: str) -> Operation: ...

    def create(self, order: Order) -> str: ...

    def start(self, ref: Ref) -> str: ...

    def stop(self, ref: Ref) -> str: ...

    def delete(self, found: CloudSlice) -> str:
        """Deletes every resource that the slice is made of."""

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        """Replaces all of the slice's labels."""

    def boot_reports(self, found: CloudSlice) -> tuple[BootReport, ...]:
        """Returns the well-formed boot reports, at most one for each worker. It never retries."""

    def list_unused(self, project: str) -> tuple[UnusedResource, ...]:
        """Lists the shared resources that any slurm-tpu has made and that no slice uses."""

    def delete_unused(self, unused: UnusedResource) -> str:
        """Deletes a shared resource. Google refuses if a slice has begun to use it."""

    def close(self) -> None:
        """Closes any open connections, each as soon as its calls have ended.

        This never waits or raises, and a later call connects again.
        """


Backends = Mapping[Api, SliceBackend]


class Call(Struct, frozen=True):
    """One request to a REST API of Google's."""

    method: str
    path: str  # below the transport's root URL
    query: dict[str, str]
    body: object = None
    timeout: float = CALL_DEADLINE
    once: bool = False  # do not retry it


class Transport(Protocol):
    def send(self, call: Call) -> bytes:
        """Returns the body of a successful reply, or raises CloudError. It is thread-safe."""

    def close(self) -> None: ...


def decode_reply(body: bytes | Raw, kind: type[T], service: str) -> T:
    """Decodes a service's JSON reply. An unreadable reply raises a transient CloudError."""
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.DecodeError as error:
        fault = Fault(FaultKind.TRANSIENT, f"cannot read {service}'s reply: {error}")
        raise CloudError(fault) from error


class _Report(Struct):
    worker: int
    at: Annotated[float, Meta(ge=0, le=1e11)]  # a larger time cannot be shown as a date
    stage: Annotated[str, Meta(pattern=r"^[a-z]{1,20}\Z")]
    error: str = ""


def parse_reports(values: Sequence[str]) -> tuple[BootReport, ...]:
    """Parses one guest attribute for each worker, in worker order, and drops the invalid ones.

    Any user on a host can forge a report. A report therefore counts only at the position of the
    worker that it names, so that one host cannot report for another.
    """
    return tuple(
        report
        for position, report in enumerate(map(_parse_report, values))
        if report and report.worker == position
    )


def _parse_report(value: str) -> BootReport | None:
    if len(value) > _MAX_REPORT:
        return None
    try:
        report = msgspec.json.decode(value, type=_Report)
    except (msgspec.DecodeError, RecursionError):
        return None
    # Keep the end of the error, which is where its cause is.
    error = printable(report.error, _MAX_REPORT)[-REPORT_ERROR_LIMIT:]
    return BootReport(report.worker, report.at, report.stage, error)
