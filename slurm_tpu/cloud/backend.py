"""What the engine needs of a cloud. It deals in slices, whatever an API builds them of."""

import re
from collections.abc import Mapping
from typing import Protocol

from slurm_tpu.config.model import Api
from slurm_tpu.core.model.cloud import (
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


class CloudError(Error):
    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


class NoCredentials(CloudError):
    """This machine has no Google credentials at all."""


def is_transient(error: BaseException) -> bool:
    return isinstance(error, CloudError) and error.fault.kind is FaultKind.TRANSIENT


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

    def addresses(self, found: CloudSlice) -> tuple[str, ...]:
        """Its addresses in Slurm's order, which a listing may leave out. Empty until known."""

    def get_operation(self, name: str) -> Operation: ...

    def create(self, order: Order) -> str: ...

    def start(self, ref: Ref) -> str: ...

    def stop(self, ref: Ref) -> str: ...

    def delete(self, found: CloudSlice) -> str:
        """Delete every resource that the slice is made of."""

    def relabel(self, ref: Ref, labels: dict[str, str]) -> str:
        """Replace all of the slice's labels."""

    def boot_reports(self, found: CloudSlice) -> tuple[BootReport, ...]:
        """The well-formed reports, at most one a worker. One try, with no retries."""

    def list_unused(self, project: str) -> tuple[UnusedResource, ...]:
        """What any slurm-tpu has made for its slices to share, and none of them uses."""

    def delete_unused(self, unused: UnusedResource) -> str:
        """Google refuses this if a slice has come to use it."""

    def close(self) -> None:
        """Closes any open connections, each as soon as its calls have ended.

        This never waits or raises, and a later call connects again.
        """


Backends = Mapping[Api, SliceBackend]


# MERGED: Errors about the hosts' service account, which is missing or which the controller may not use.

# Messages quote the names of TPUs, and no name can hold one of these.
_NAMES_AN_ACCOUNT = re.compile(
    r"service[ _]account|'serviceAccount'|iam\.serviceAccount", re.IGNORECASE
)
_FIXES = (
    "create the account and give the controller roles/iam.serviceAccountUser on it, "
    "or set service_account.email to another account or to default"
)
# This leaves room for both fixes in a node's Reason.
_MAX_CAUSE = 170


def account_fault(text: str) -> Fault | None:
    """Returns the fault, with its fixes, if Google's text blames a service account.

    The codes for it vary, and some would be taken for a transient error and lead to a dearer tier.
    """
    if not _NAMES_AN_ACCOUNT.search(text):
        return None
    cause = printable(text.removesuffix("."), _MAX_CAUSE)
    return Fault(FaultKind.PERMISSION, f"{cause}; {_FIXES}")
