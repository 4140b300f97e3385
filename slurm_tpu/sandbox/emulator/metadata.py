"""Serves the VMs' metadata. It knows each host by the address that its request comes from."""

import zlib
from datetime import datetime, timedelta, timezone

import msgspec

from slurm_tpu.sandbox.emulator import specs, status
from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.compute import model
from slurm_tpu.sandbox.emulator.compute.slices import Instance
from slurm_tpu.sandbox.emulator.resources import Seconds, Vm, project_number
from slurm_tpu.sandbox.emulator.runtime import HTTP_STATUS, Request, Response, Runtime
from slurm_tpu.sandbox.emulator.specs import Json, bounds
from slurm_tpu.sandbox.emulator.status import ApiError, Code

ACCESS_TOKEN = "emulated-access-token"

_ROOT = "/computeMetadata/v1/"
_GUEST = f"{_ROOT}instance/guest-attributes/"
_FLAVOR = {"Metadata-Flavor": "Google"}


class _Query(msgspec.Struct):
    recursive: bool = False
    wait_for_change: bool = False
    timeout_sec: Seconds | None = None
    last_etag: str | None = None


def answer_metadata(runtime: Runtime, request: Request) -> Response:
    try:
        if request.headers.get("Metadata-Flavor") != "Google":
            raise ApiError(Code.PERMISSION_DENIED, "Missing Metadata-Flavor:Google header.")
        with runtime.api() as api:
            if not (vm := api.machines.by_address.get(request.source)):
                raise ApiError(Code.PERMISSION_DENIED, f"No VM has the address {request.source}.")
            if request.path.startswith(_GUEST):
                text = _guest_attribute(api, vm, request)
            else:
                text = _watch(runtime, vm, request)
    except ApiError as error:
        return Response(HTTP_STATUS[error.code], error.message.encode(), "text/plain", _FLAVOR)
    is_json = request.path.endswith("/token") or "recursive" in request.query
    content_type = "application/json" if is_json else "application/text"
    return Response(200, text.encode(), content_type, _FLAVOR | {"ETag": _etag(text)})


def _guest_attribute(api: Api, vm: Vm, request: Request) -> str:
    path = request.path.removeprefix(_GUEST)
    if isinstance(vm, Instance) and vm.node.spec.metadata.get("enable-guest-attributes") != "TRUE":
        raise ApiError(Code.PERMISSION_DENIED, "Guest attributes endpoint access is disabled.")
    if request.method == "PUT":
        api.machines.write_guest_attribute(vm, path, request.body.decode(errors="replace"))
        return ""
    value = api.machines.read_guest_attribute(vm, path)
    if value is None or request.method != "GET":
        raise status.not_found(request.path)
    return value


def _watch(runtime: Runtime, vm: Vm, request: Request) -> str:
    if request.method != "GET":
        raise status.not_found(request.path)
    query = specs.parse(request.query, _Query, strict=False)

    def read() -> str:
        return _read(vm, request.path, query.recursive)

    if query.wait_for_change:
        seen = query.last_etag or _etag(read())
        runtime.wait_until(lambda: not vm.running or _etag(read()) != seen, query.timeout_sec)
    return read()


def _read(vm: Vm, path: str, recursive: bool) -> str:
    entry: Json | str = _tree(vm)
    for name in path.removeprefix(_ROOT).rstrip("/").split("/"):
        if isinstance(entry, str) or name not in entry:
            raise status.not_found(path)
        entry = entry[name]
    if isinstance(entry, str):
        return entry
    if recursive:
        return msgspec.json.encode(entry).decode()
    return "".join(f"{name}{'' if isinstance(v, str) else '/'}\n" for name, v in entry.items())


def _tree(vm: Vm) -> Json:
    node = vm.node
    project, zone, _ = node.key
    number = project_number(project)
    token = {"access_token": ACCESS_TOKEN, "expires_in": 3599, "token_type": "Bearer"}
    email = node.spec.service_account.email or f"{number}-compute@developer.gserviceaccount.com"
    account = {"email": email, "token": msgspec.json.encode(token).decode()}
    added = model.tpu_attributes(vm) if isinstance(vm, Instance) else _tpu_attributes(vm)
    return {
        "project": {"project-id": project, "numeric-project-id": number},
        "instance": {
            "attributes": node.spec.metadata | added,
            "hostname": f"{vm.hostname}.{zone}.c.{project}.internal",
            "id": str(vm.disk),
            "maintenance-event": "NONE",
            "name": vm.hostname,
            "network-interfaces": {str(n): {"ip": ip} for n, ip in enumerate(vm.addresses)},
            "preempted": _flag(vm.preempted),
            "scheduling": {"preemptible": _flag(_preemptible(vm))},
            "service-accounts": {"default": account},
            "upcoming-maintenance": msgspec.json.encode(_maintenance(vm)).decode(),
            "zone": f"projects/{number}/zones/{zone}",
        },
    }


def _maintenance(vm: Vm) -> dict[str, str]:
    if not vm.maintenance_at:
        return {"error": "no notifications have been received yet, try again later"}
    start = datetime.fromtimestamp(int(vm.maintenance_at), timezone.utc)
    return {
        "can_reschedule": "true",
        "latest_window_start_time": start.isoformat(),
        "maintenance_status": "PENDING",
        "type": "SCHEDULED",
        "window_end_time": (start + timedelta(hours=4)).isoformat(),
        "window_start_time": start.isoformat(),
    }


def _tpu_attributes(vm: Vm) -> dict[str, str]:
    node = vm.node
    env = {
        "ACCELERATOR_TYPE": node.shape.name,
        "CONSUMER_PROJECT_ID": node.key.project,
        "NODE_ID": node.key.name,
        "PREEMPTIBLE": str(_preemptible(vm)).lower(),
        "TOPOLOGY": node.shape.topology,
        "TYPE": node.shape.family,
        "WORKER_ID": vm.worker,
        "ZONE": node.key.zone,
        **bounds(node.shape),
    }
    peers = (f"{peer.hostname}:{peer.disk}:{peer.addresses[0]}" for peer in node.vms)
    return {
        "accelerator-type": node.shape.name,
        "agent-worker-number": str(vm.worker),
        "instance-id": node.key.name,
        "tpu-env": "".join(f"{key}: '{value}'\n" for key, value in env.items()),
        "worker-network-endpoints": ",".join(peers),
    }


def _preemptible(vm: Vm) -> bool:
    return vm.node.demand.tier in ("spot", "preemptible")


def _flag(value: bool) -> str:
    return "TRUE" if value else "FALSE"


def _etag(text: str) -> str:
    return f"{zlib.crc32(text.encode()):08x}"
