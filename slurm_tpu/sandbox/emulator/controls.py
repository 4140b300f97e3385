"""Causes faults and events that no API call can cause, and shows all that has happened.

`Controls` acts on a model in this process. `Control` has the same methods, and acts on a running
emulator through its REST port.
"""

import copy
import inspect
import urllib.error
import urllib.request
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Concatenate, Literal, ParamSpec, TypeVar

import msgspec
from msgspec import Meta

from slurm_tpu.errors import Error
from slurm_tpu.sandbox.emulator import specs, status
from slurm_tpu.sandbox.emulator.api import Api
from slurm_tpu.sandbox.emulator.compute.slices import GROUPS, INSTANCES, ComputeSlice
from slurm_tpu.sandbox.emulator.faults import Fault, Method, Rule
from slurm_tpu.sandbox.emulator.resources import Key, Latency, Node, Reservation, Seconds
from slurm_tpu.sandbox.emulator.specs import RUNTIME_VERSIONS, AccountState, Json, shapes_by_name
from slurm_tpu.sandbox.emulator.status import ApiError, Code

K = TypeVar("K")
Count = Annotated[int, Meta(ge=0)]
Positive = Annotated[int, Meta(ge=1)]
TierName = Literal["on_demand", "spot", "preemptible", "flex_start"]

P = ParamSpec("P")
R = TypeVar("R")

_TIMEOUT = 30


class Controls:
    """The emulator's controls. `tpu` means every TPU with that id. A limit of None is no limit."""

    def __init__(self, api: Api) -> None:
        self._model = api

    @property
    def _api(self) -> Api:
        """Returns the model, brought up to the present time."""
        self._model.timeline.catch_up()
        return self._model

    def set_latency(self, /, **seconds: float) -> None:
        """Changes fields of `resources.Latency`, for the steps that begin from now on."""
        timeline = self._api.timeline
        timeline.latency = specs.parse(msgspec.structs.asdict(timeline.latency) | seconds, Latency)

    def set_capacity(self, zone: str, chips: Count | None, tier: TierName | None = None) -> None:
        """Sets the zone's stock of chips. 0 is a stockout. Running TPUs keep running."""
        _set_limit(self._api.capacity.stock, (zone, tier), chips)
        self._api.queues.serve()

    def set_quota(self, project: str, zone: str, chips: Count | None, spot: bool = False) -> None:
        """Sets a project's quota in a zone. The spot quota covers preemptible and flex-start too.

        Compute Engine has separate quotas. To set one, give a region as `zone`.
        """
        _set_limit(self._api.capacity.quotas, (project, zone, spot), chips)

    def add_reservation(
        self,
        owner: str,
        zone: str,
        name: str,
        chips: Count,
        consumers: Sequence[str] = (),
        specific: bool = False,
        queues: bool = False,
        calendar: bool = False,
        blocks: Sequence[str] = (),
    ) -> None:
        """Makes a reservation, or changes one. See `resources.Reservation`."""
        key = Key(owner, zone, name)
        reservation = self._api.capacity.reservations.setdefault(key, Reservation(key, chips))
        reservation.chips, reservation.consumers = chips, tuple(consumers)
        reservation.blocks = tuple(blocks)
        reservation.specific, reservation.queues, reservation.calendar = specific, queues, calendar
        self._api.queues.serve()

    def set_create_rate(self, per_minute: Count | None) -> None:
        """Limits each project's creates over any 60 seconds. Refused calls do not count."""
        self._api.creates_a_minute = per_minute

    def set_compute_rate(self, kind: Literal["reads", "writes"], per_minute: Count | None) -> None:
        """Limits each project's calls to Compute Engine. The quota refills on the minute."""
        _set_limit(self._api.compute.calls_a_minute, kind, per_minute)

    def set_machine_types(self, zone: str, types: Sequence[str]) -> None:
        self._api.compute.machine_types[zone] = tuple(types)

    def add_image(self, path: str) -> None:
        """Makes a boot image. Unlike Google's own images, it has Docker."""
        self._api.compute.images.add(path)

    def set_page_limit(self, items: Positive) -> None:
        self._api.page_limit = items

    def set_offers(self, zone: str, types: Sequence[str]) -> None:
        if unknown := sorted(set(types).difference(shapes_by_name())):
            raise status.bad_request(f"Unknown accelerator types: {', '.join(unknown)}")
        self._api.offers[zone] = tuple(types)

    def add_secret(self, name: str, data: bytes) -> None:
        """Adds a version to the secret projects/P/secrets/S."""
        self._api.secrets.setdefault(name, []).append(data)

    def set_account(self, email: str, state: AccountState) -> None:
        """Sets whether a new TPU can have this service account. Every account starts as usable."""
        self._api.accounts[email] = state

    def set_outage(self, down: bool) -> None:
        """Starts or ends an outage, in which the API refuses every call. TPUs keep running."""
        self._api.faults.outage = down

    def set_call_delay(self, seconds: Seconds) -> None:
        """Delays each call to either API. A call takes effect even if its caller has given up."""
        self._api.faults.call_delay = seconds

    def set_unreachable(self, zones: Sequence[str]) -> None:
        """Makes calls to these zones fail. A listing of every zone leaves them out and says so."""
        self._api.faults.unreachable = tuple(zones)

    def inject(
        self,
        fault: Fault,
        method: Method = "",
        name: str = "",
        times: Positive | None = 1,
        zone: str = "",
    ) -> None:
        """Applies a fault to the next matching calls. ("internal", "StopNode") fails a stop."""
        api = self._api
        rule = Rule(fault, method, name, times, zone=zone)
        if fault == "stale":
            rule.nodes = {key: _snapshot(node) for key, node in api.nodes.by_key.items()}
            rule.queued = {key: copy.copy(queued) for key, queued in api.queues.by_key.items()}
            rule.listings = {kind: api.compute.listing(kind) for kind in (INSTANCES, GROUPS)}
        api.faults.rules.append(rule)

    def clear_faults(self) -> None:
        """Ends injected faults, the outage, slow calls and unreachable zones. Limits stay."""
        faults = self._api.faults
        faults.rules, faults.outage, faults.unreachable = [], False, ()
        faults.call_delay = 0
        self._api.timeline.unstick_all()

    def preempt(self, tpu: str, notice: Seconds = 0) -> None:
        """Preempts the TPU after `notice` seconds. The metadata server tells its hosts at once."""
        api, nodes = self._api, self._named(tpu)
        for vm in (vm for node in nodes for vm in node.vms):
            vm.preempted = True

        def take_back() -> None:
            for node in nodes:
                self._lose(node, "PREEMPTED")

        api.timeline.after(notice, take_back)
        api.timeline.catch_up()

    def announce_maintenance(self, tpu: str, seconds: Seconds) -> None:
        """Tells the TPU's hosts of a window that opens then. `repair` stands for the work."""
        for vm in (vm for node in self._named(tpu) for vm in node.vms):
            vm.maintenance_at = self._api.timeline.now + seconds

    def terminate(self, tpu: str) -> None:
        for node in self._named(tpu):
            self._lose(node, "TERMINATED")

    def repair(
        self, tpu: str, seconds: Seconds = 5, heals: bool = True, keeps_disk: bool = False
    ) -> None:
        """Makes a READY TPU REPAIRING for a while, then READY at new addresses, or UNKNOWN."""
        for node in self._named(tpu):
            if isinstance(node, ComputeSlice):
                self._model.compute.slices.repair(node, seconds, heals, keeps_disk)
            else:
                self._model.nodes.repair(node, seconds, heals, keeps_disk)

    def fail_link(self, tpu: str) -> None:
        """Makes an instance group FAILED, with every VM still running."""
        for found in self._on_compute(tpu):
            self._model.compute.slices.fail(found, "A link between its chips has failed.")

    def end_run(self, tpu: str) -> None:
        """Deletes the TPU's Compute Engine VMs, as the end of flex-start does. A group stays."""
        for found in self._on_compute(tpu):
            self._model.compute.slices.end_run(found)

    def power_off(self, vm: str) -> None:
        """Stops a Compute Engine VM, as if its guest had powered it off."""
        slices = self._api.compute.slices
        for found in list(slices.by_path.values()):
            for instance in (each for each in found.instances if each.name == vm):
                slices.power_off(instance, found)

    def vanish(self, tpu: str) -> None:
        """Removes the TPU at once, as if someone else had deleted it."""
        for node in self._named(tpu):
            if isinstance(node, ComputeSlice):
                self._model.compute.slices.remove(node)
            else:
                self._model.nodes.interrupt(node)
                self._model.nodes.remove(node)

    def plant(
        self,
        project: str,
        zone: str,
        tpu: str,
        accelerator_type: str,
        labels: dict[str, str] | None = None,
    ) -> None:
        """Adds someone else's TPU, READY at once. No real host boots for it."""
        body = {
            "acceleratorType": accelerator_type,
            "runtimeVersion": RUNTIME_VERSIONS[0],
            "labels": labels or {},
        }
        node = self._api.new_node(Key(project, zone, tpu), body)
        node.planted = True
        self._api.nodes.plant(node)

    def plant_vm(
        self, project: str, zone: str, name: str, labels: dict[str, str] | None = None
    ) -> None:
        """Adds someone else's single-host TPU on Compute Engine. No real host boots for it."""
        self._api.compute.plant(Key(project, zone, name), labels or {})

    def write_guest_attribute(self, tpu: str, worker: Count, path: str, value: str) -> None:
        """Writes a guest attribute as the worker would, for a TPU that has no real hosts."""
        vms = [vm for node in self._named(tpu) for vm in node.vms if vm.worker == worker]
        if not vms:
            raise ApiError(Code.NOT_FOUND, f"{tpu} has no worker {worker}")
        for vm in vms:
            self._model.machines.write_guest_attribute(vm, path, value)

    def tpus(self) -> list[Json]:
        return [
            {
                **node.key._asdict(),
                "state": node.state,
                "accelerator_type": node.shape.name,
                "tier": node.demand.tier,
                "labels": _labels(node),
                "addresses": [vm.addresses[0] for vm in node.vms],
                **({"api": "compute"} if isinstance(node, ComputeSlice) else {}),
            }
            for node in (
                *self._api.nodes.by_key.values(),
                *self._model.compute.slices.by_path.values(),
            )
        ]

    def leftovers(self) -> list[str]:
        """Returns the paths of all templates and policies, and of boot disks that have no VM."""
        compute = self._api.compute
        return [*compute.shared.by_path, *compute.slices.orphaned_disks]

    def queued(self) -> list[Json]:
        return [
            {
                **queued.key._asdict(),
                "state": queued.state,
                "accelerator_type": queued.shape.name,
                "tier": queued.demand.tier,
                "labels": queued.spec.tpu.node_spec[0].node.labels,
            }
            for queued in self._api.queues.by_key.values()
        ]

    def calls(self, since: float = 0) -> list[Json]:
        """Returns each `resources.Call` since that time, oldest first."""
        return [call._asdict() for call in self._api.timeline.calls if call.at >= since]

    def transitions(self, since: float = 0) -> list[Json]:
        """Returns each `resources.Transition` since that time, oldest first."""
        return [each._asdict() for each in self._api.timeline.transitions if each.at >= since]

    def _named(self, tpu: str) -> list[Node]:
        if not (nodes := [*self._api.nodes.by_name.get(tpu, ()), *self._on_compute(tpu)]):
            raise ApiError(Code.NOT_FOUND, f"There is no TPU named {tpu}")
        return nodes

    def _on_compute(self, tpu: str) -> list[ComputeSlice]:
        return [each for each in self._api.compute.slices.by_path.values() if each.key.name == tpu]

    def _lose(self, node: Node, state: str) -> None:
        if isinstance(node, ComputeSlice):
            self._model.compute.slices.lose(node, state)
        else:
            self._model.nodes.lose(node, state)


def _remote(
    method: Callable[Concatenate[Controls, P], R],
) -> Callable[Concatenate["Control", P], R]:
    """Returns a method with the signature of `method` that posts its arguments to the emulator."""
    names = list(inspect.signature(method).parameters)[1:]

    def call(control: "Control", /, *args: P.args, **kwargs: P.kwargs) -> R:
        inspect.signature(method).bind(control, *args, **kwargs)
        result: R = control.post(method.__name__, dict(zip(names, args, strict=False), **kwargs))
        return result

    return call


class Control:
    """The controls of an emulator in another process. See `Controls` for what each does."""

    def __init__(self, rest_url: str) -> None:
        self._url = rest_url.rstrip("/")
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def post(self, name: str, arguments: dict[str, object]) -> Any:
        url, body = f"{self._url}/control/{name}", msgspec.json.encode(arguments)
        try:
            with self._opener.open(url, body, _TIMEOUT) as response:
                return msgspec.json.decode(response.read())
        except urllib.error.HTTPError as error:
            with error:
                raise Error(msgspec.json.decode(error.read())["error"]["message"]) from None
        except OSError as error:
            raise Error(f"cannot reach the emulator at {self._url}: {error}") from None

    set_latency = _remote(Controls.set_latency)
    set_capacity = _remote(Controls.set_capacity)
    set_quota = _remote(Controls.set_quota)
    add_reservation = _remote(Controls.add_reservation)
    set_create_rate = _remote(Controls.set_create_rate)
    set_compute_rate = _remote(Controls.set_compute_rate)
    set_machine_types = _remote(Controls.set_machine_types)
    add_image = _remote(Controls.add_image)
    set_page_limit = _remote(Controls.set_page_limit)
    set_offers = _remote(Controls.set_offers)
    add_secret = _remote(Controls.add_secret)
    set_account = _remote(Controls.set_account)
    set_outage = _remote(Controls.set_outage)
    set_call_delay = _remote(Controls.set_call_delay)
    set_unreachable = _remote(Controls.set_unreachable)
    inject = _remote(Controls.inject)
    clear_faults = _remote(Controls.clear_faults)
    preempt = _remote(Controls.preempt)
    announce_maintenance = _remote(Controls.announce_maintenance)
    terminate = _remote(Controls.terminate)
    repair = _remote(Controls.repair)
    fail_link = _remote(Controls.fail_link)
    end_run = _remote(Controls.end_run)
    power_off = _remote(Controls.power_off)
    vanish = _remote(Controls.vanish)
    plant = _remote(Controls.plant)
    plant_vm = _remote(Controls.plant_vm)
    write_guest_attribute = _remote(Controls.write_guest_attribute)
    tpus = _remote(Controls.tpus)
    leftovers = _remote(Controls.leftovers)
    queued = _remote(Controls.queued)
    calls = _remote(Controls.calls)
    transitions = _remote(Controls.transitions)


def _labels(node: Node) -> dict[str, str]:
    vms = node.instances if isinstance(node, ComputeSlice) else []
    return min(vms, key=lambda vm: vm.name).labels if vms else node.spec.labels


def _set_limit(limits: dict[K, int], key: K, limit: int | None) -> None:
    if limit is None:
        limits.pop(key, None)
    else:
        limits[key] = limit


def _snapshot(node: Node) -> Node:
    frozen = copy.copy(node)
    frozen.vms = tuple(map(copy.copy, node.vms))
    return frozen
