"""Enforces organisation policies on new VMs, and words their refusals as Compute Engine does.

Google does not say which constraints reach the TPU API's VMs. Here they all do, but for those
about an image or about Compute Engine's own calls.
"""

from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from slurm_tpu.sandbox.emulator.resources import Key
from slurm_tpu.sandbox.emulator.status import ApiError, Code

Constraint = Literal[
    "compute.disableGuestAttributesAccess",
    "compute.requireOsLogin",
    "compute.requireShieldedVm",
    "compute.restrictNonConfidentialComputing",
    "compute.restrictSharedVpcHostProjects",  # allows projects
    "compute.restrictSharedVpcSubnetworks",  # allows subnetworks, by path
    "compute.trustedImageProjects",  # allows projects
    "compute.vmExternalIpAccess",
    "gcp.resourceLocations",  # allows zones and regions
    "gcp.restrictCmekCryptoKeyProjects",  # allows projects
    "gcp.restrictNonCmekServices",
]


class NewVm(NamedTuple):
    """What the constraints look at. A resource is given by its path, or is empty."""

    secure_boot: bool
    disk_key: str
    external_ip: bool
    subnetwork: str
    metadata: dict[str, str]
    image: str = ""


class Constraints:
    """The constraints in force, on every project."""

    def __init__(self) -> None:
        self._allowed: dict[Constraint, tuple[str, ...]] = {}

    def enforce(self, constraint: Constraint, allowed: Sequence[str] = ()) -> None:
        self._allowed[constraint] = tuple(allowed)

    def check_location(self, key: Key) -> None:
        places = (key.zone, key.zone.rpartition("-")[0])
        if all(self._forbids("gcp.resourceLocations", place) for place in places):
            raise ApiError(
                Code.FAILED_PRECONDITION,
                f"Location ZONE:{key.zone} violates constraint constraints/gcp.resourceLocations "
                f"on the resource projects/{key.project}/zones/{key.zone}/instances/{key.name}.",
            )

    def check_guest_attributes(self, project: str) -> None:
        """Refuses a read through Compute Engine's API. A VM can still write its attributes."""
        if self._forbids("compute.disableGuestAttributesAccess"):
            raise _violated("compute.disableGuestAttributesAccess", project, "")

    def refusal(self, project: str, vm: NewVm) -> ApiError | None:
        """Returns the first constraint's refusal of the VM, if any refuses it."""
        for constraint, value, detail in _uses(project, vm):
            if self._forbids(constraint, value):
                return _violated(constraint, project, detail)
        return None

    def _forbids(self, constraint: Constraint, value: str = "") -> bool:
        return constraint in self._allowed and value not in self._allowed[constraint]


def _uses(project: str, vm: NewVm) -> Iterator[tuple[Constraint, str, str]]:
    """Yields each constraint that bears on the VM, the value that it must allow, and its words."""
    if not vm.secure_boot:
        detail = "Secure Boot is not enabled in the 'shielded_instance_config' field."
        yield "compute.requireShieldedVm", "", detail
    if vm.disk_key:
        yield "gcp.restrictCmekCryptoKeyProjects", _project_of(vm.disk_key), ""
    else:
        yield "gcp.restrictNonCmekServices", "", ""
    if vm.external_ip:
        yield "compute.vmExternalIpAccess", "", ""
    if vm.metadata.get("enable-oslogin", "").lower() == "false":
        yield "compute.requireOsLogin", "", ""
    if vm.image:
        detail = f"Use of images from project {_project_of(vm.image)} is prohibited."
        yield "compute.trustedImageProjects", _project_of(vm.image), detail
    if vm.subnetwork.startswith("projects/") and _project_of(vm.subnetwork) != project:
        yield "compute.restrictSharedVpcHostProjects", _project_of(vm.subnetwork), ""
        yield "compute.restrictSharedVpcSubnetworks", vm.subnetwork, ""
    yield "compute.restrictNonConfidentialComputing", "", ""


def _project_of(path: str) -> str:
    return path.removeprefix("projects/").partition("/")[0]


def _violated(constraint: Constraint, project: str, detail: str) -> ApiError:
    text = f"Constraint constraints/{constraint} violated for project {project}. {detail}"
    return ApiError(Code.FAILED_PRECONDITION, text.rstrip())
