"""What the engine needs of a cloud. It deals in slices, whatever an API builds them of."""

from typing import Protocol

from slurm_tpu.core.values.cloud import (
    BootReport,
    CloudSlice,
    Fault,
    Listing,
    Operation,
    Order,
    Ref,
)
from slurm_tpu.errors import Error


class CloudError(Error):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class SliceBackend(Protocol):
    """Every method has a deadline, is thread-safe and raises CloudError.

    Reads retry transient faults briefly. Changes are sent once and return an operation's name:
    only the planner repeats one, because after a lost reply it has to read first. A create or a
    delete that is repeated goes on from wherever the last one stopped.
    """

    def list_slices(self, project: str, zone: str, queued: bool = True) -> Listing[CloudSlice]:
        """Every slice in the zone, which may be EVERY_ZONE. Raises rather than return only some.

        Without `queued`, a backend may save a call by leaving out what waits for capacity.
        """

    def get_slice(self, ref: Ref, queued: bool = True) -> CloudSlice | None: ...

    def get_operation(self, name: str) -> Operation: ...

    def create(self, order: Order) -> str: ...

    def start(self, ref: Ref) -> str: ...

    def stop(self, ref: Ref) -> str: ...

    def delete(self, found: CloudSlice) -> str:
        """Delete every resource that the slice is made of."""

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        """Replace all of the slice's labels."""

    def boot_reports(self, ref: Ref) -> tuple[BootReport, ...]:
        """The well-formed reports, at most one a worker. One try, with no retries."""
