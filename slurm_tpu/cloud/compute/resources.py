"""Compute Engine's replies. Each type has only the fields that we ask for."""

from datetime import datetime
from functools import cache
from typing import get_args

from msgspec import Struct, structs


class Reply(Struct, rename="camel", frozen=True, kw_only=True):
    pass


class Named(Reply, frozen=True):
    name: str


class Problem(Reply, frozen=True):
    code: str = ""
    message: str = ""


class Problems(Reply, frozen=True):
    errors: tuple[Problem, ...] = ()


class Operation(Reply, frozen=True):
    self_link: str
    status: str = ""
    error: Problems = Problems()


class Interface(Reply, frozen=True, rename={"address": "networkIP"}):
    address: str = ""


class Scheduling(Reply, frozen=True):
    provisioning_model: str = ""


class Fingerprint(Reply, frozen=True):
    fingerprint: str = ""


class Instance(Reply, frozen=True):
    name: str
    creation_timestamp: datetime
    status: str = ""
    machine_type: str = ""
    labels: dict[str, str] = {}
    label_fingerprint: str = ""
    last_start_timestamp: str = ""
    network_interfaces: tuple[Interface, ...] = ()
    scheduling: Scheduling = Scheduling()
    metadata: Fingerprint = Fingerprint()

    @property
    def address(self) -> str:
        return self.network_interfaces[0].address if self.network_interfaces else ""

    @property
    def spot(self) -> bool:
        return self.scheduling.provisioning_model == "SPOT"


class Item(Reply, frozen=True):
    key: str = ""
    value: str = ""


class Items(Reply, frozen=True):
    items: tuple[Item, ...] = ()


class InstanceMetadata(Reply, frozen=True):
    """It holds the startup script, and a mask cannot pick one key. So no listing asks for it."""

    metadata: Items = Items()


class GuestAttributes(Reply, frozen=True):
    query_value: Items = Items()


class Checked(Reply, frozen=True):
    error: Problems = Problems()


class Topology(Reply, frozen=True):
    state: str = ""
    state_details: Checked = Checked()


class ProgressCheck(Struct, frozen=True):
    """Google's docs show its errors both under `error` and bare. So no mask reaches into it."""

    error: Problems = Problems()
    errors: tuple[Problem, ...] = ()

    @property
    def problems(self) -> Problems:
        return Problems(errors=self.error.errors + self.errors)


class BulkOperation(Reply, frozen=True):
    last_progress_check: ProgressCheck = ProgressCheck()


class VmError(Reply, frozen=True):
    error: Problem = Problem()


class VmErrors(Reply, frozen=True):
    items: tuple[VmError, ...] = ()


class GroupStatus(Reply, frozen=True):
    applied_accelerator_topologies: tuple[Topology, ...] = ()
    bulk_instance_operation: BulkOperation = BulkOperation()


class GroupPolicies(Reply, frozen=True):
    workload_policy: str = ""


class Group(Reply, frozen=True):
    """A managed instance group."""

    name: str
    creation_timestamp: datetime
    description: str = ""
    target_size: int = 0
    instance_template: str = ""
    resource_policies: GroupPolicies = GroupPolicies()
    status: GroupStatus = GroupStatus()


class Shared(Reply, frozen=True):
    """An instance template, or a resource policy."""

    self_link: str
    description: str = ""


@cache
def mask(kind: type[Reply]) -> str:
    """The `fields` parameter that asks for just what the type holds."""
    parts = []
    for field in structs.fields(kind):
        types = (field.type, *get_args(field.type))
        nested = next((t for t in types if type(t) is type(Reply) and issubclass(t, Reply)), None)
        parts.append(f"{field.encode_name}({mask(nested)})" if nested else field.encode_name)
    return ",".join(parts)


def path_of(link: str) -> str:
    """A link from `projects/` on."""
    return link[link.find("projects/") :]
