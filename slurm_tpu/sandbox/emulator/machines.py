"""Runs the VMs behind each TPU: their addresses, disks and guest attributes."""

import ipaddress
from dataclasses import dataclass
from functools import cache
from typing import Protocol

from slurm_tpu.sandbox.emulator.resources import Node, Timeline, Vm
from slurm_tpu.sandbox.emulator.status import ApiError, Code, bad_request, rate_limited

# Set aside for benchmarks (RFC 2544), so that no real host has one of these.
DEFAULT_ADDRESSES = "198.18.0.0/16"

_MAX_GUEST_KEY = 128
_MAX_GUEST_VALUE = 256 * 1024
_GUEST_QUERIES_A_MINUTE = 10
_GUEST_QUERIES_A_SECOND = 3


@dataclass(frozen=True)
class BootedVm:
    """One VM of a TPU, for the length of one boot."""

    id: str  # names its boot disk: the same after a stop and a start
    hostname: str
    address: str  # the metadata server knows it by this source address
    project: str
    zone: str
    tpu: str
    worker: int
    accelerator_type: str
    chips: int  # on this host
    metadata: dict[str, str]
    disks: tuple[str, ...]
    has_docker: bool = True
    peers: tuple[tuple[str, str], ...] = ()  # the names and addresses that its internal DNS knows


class Hosts(Protocol):
    """Boots and halts real machines behind the emulator's addresses.

    The server calls it on separate threads, so it may block. Calls for one worker of one TPU name
    come in order, and all other calls come concurrently.
    """

    def boot(self, host: BootedVm) -> None:
        """Powers the host on, and launches its startup script."""

    def halt(self, host: BootedVm) -> None:
        """Powers the host off, and keeps its disk."""

    def discard(self, host: BootedVm) -> None:
        """Deletes the disk of a halted host."""


class Machines:
    def __init__(self, timeline: Timeline, addresses: str, hosts: Hosts | None) -> None:
        self._timeline = timeline
        self._range = _usable(addresses)
        self._issued = 0
        self._hosts = hosts
        self.by_address: dict[str, Vm] = {}

    def boot(self, node: Node) -> None:
        """Powers on every VM of the node, at new addresses."""
        nics = len(node.spec.network_configs) or 1
        if len(self.by_address) + nics * node.shape.hosts > len(self._range):
            raise ApiError(Code.RESOURCE_EXHAUSTED, "You have reached INTERNAL_ADDRESSES limit.")
        node.vms = node.vms or tuple(
            Vm(node, worker, next(self._timeline.serials)) for worker in range(node.shape.hosts)
        )
        for vm in node.vms:
            vm.addresses = tuple(self._lease(vm) for _ in range(nics))
            vm.running, vm.preempted = True, False
        if self._hosts and not node.planted:
            for vm in node.vms:
                self._hosts.boot(_host(vm))

    def halt(self, node: Node) -> None:
        for vm in node.vms:
            self.halt_one(vm)

    def halt_one(self, vm: Vm) -> None:
        if not vm.running:
            return
        vm.running = False
        for address in vm.addresses:
            del self.by_address[address]
        if self._hosts and not vm.node.planted:
            self._hosts.halt(_host(vm))

    def discard(self, node: Node) -> None:
        self.halt(node)
        if self._hosts and not node.planted:
            for vm in node.vms:
                self._hosts.discard(_host(vm))
        node.vms = ()

    def read_guest_attribute(self, vm: Vm, path: str) -> str | None:
        self._count_guest_query(vm)
        return vm.guest_attributes.get(path)

    def write_guest_attribute(self, vm: Vm, path: str, value: str) -> None:
        namespace, _, key = path.partition("/")
        if not namespace or not key or len(key.encode()) > _MAX_GUEST_KEY:
            raise bad_request("A guest attribute is named NAMESPACE/KEY, in at most 128 bytes")
        if len(value.encode()) > _MAX_GUEST_VALUE:
            raise bad_request("A guest attribute holds at most 256 KiB")
        self._count_guest_query(vm)
        vm.guest_attributes[path] = value

    def count_api_read(self, node: Node) -> None:
        """Counts a read of guest attributes through the API, which has the same limit as a VM."""
        now = self._timeline.now
        recent = [at for at in node.guest_reads if now - at < 60]
        if len(recent) >= _GUEST_QUERIES_A_MINUTE:
            raise rate_limited("GetGuestAttributes")
        node.guest_reads = [*recent, now]

    def _count_guest_query(self, vm: Vm) -> None:
        now = self._timeline.now
        recent = [at for at in vm.guest_queries if now - at < 60]
        burst = sum(now - at < 1 for at in recent)
        if len(recent) >= _GUEST_QUERIES_A_MINUTE or burst >= _GUEST_QUERIES_A_SECOND:
            raise ApiError(Code.RESOURCE_EXHAUSTED, "Too many guest attribute queries")
        vm.guest_queries = [*recent, now]

    def _lease(self, vm: Vm) -> str:
        """Gives the VM the next free address in turn, so that addresses are reused late."""
        while True:
            number = self._range[self._issued % len(self._range)]
            self._issued += 1
            address = str(ipaddress.IPv4Address(number))
            if self.by_address.get(address) is None:
                self.by_address[address] = vm
                return address


@cache
def _usable(addresses: str) -> range:
    network = ipaddress.IPv4Network(addresses)
    return range(int(network.network_address) + 1, int(network.broadcast_address))


def _host(vm: Vm) -> BootedVm:
    node = vm.node
    return BootedVm(
        id=f"vm{vm.disk}",
        hostname=vm.hostname,
        address=vm.addresses[0],
        project=node.key.project,
        zone=node.key.zone,
        tpu=node.key.name,
        worker=vm.worker,
        accelerator_type=node.shape.name,
        chips=node.shape.chips // node.shape.hosts,
        metadata=node.spec.metadata,
        disks=tuple(disk.source_disk for disk in node.spec.data_disks),
        has_docker=node.has_docker,
        peers=tuple((peer.name, peer.addresses[0]) for peer in node.vms if peer.name),
    )
