"""The calls of the Cloud TPU API that we make, in our own types."""

from typing import Protocol

from slurm_tpu.cloud.tpu.resources import Queued, ReservationInfo, Tpu
from slurm_tpu.core.values.cloud import BootReport, Listing, Operation, Order, Ref


class TpuCalls(Protocol):
    """Deadlines, retries and errors are as for a `SliceBackend`."""

    def list_tpus(self, project: str, zone: str) -> Listing[Tpu]:
        """The TPUs in the zone, which may be EVERY_ZONE. Raises rather than return only some."""

    def list_queued(self, project: str, zone: str) -> Listing[Queued]: ...

    def get_tpu(self, ref: Ref) -> Tpu | None: ...

    def get_queued(self, ref: Ref) -> Queued | None: ...

    def get_operation(self, name: str) -> Operation: ...

    def create(self, order: Order) -> str:
        """Ask for the TPU, through a queued resource of the same id if the rung is queued."""

    def start(self, ref: Ref) -> str: ...

    def stop(self, ref: Ref) -> str: ...

    def delete(self, ref: Ref) -> str: ...

    def withdraw(self, ref: Ref) -> str:
        """Delete a queued resource, and its TPU with it."""

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        """Replace all of a TPU's labels."""

    def boot_reports(self, ref: Ref) -> tuple[BootReport, ...]:
        """The well-formed reports, at most one a worker. One try, with no retries."""

    def accelerator_types(self, project: str, zone: str) -> tuple[str, ...]: ...

    def runtime_versions(self, project: str, zone: str) -> tuple[str, ...]: ...

    def reservation(self, owner: str, zone: str, name: str) -> ReservationInfo: ...
