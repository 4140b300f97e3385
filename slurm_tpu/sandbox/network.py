"""The sandbox's one network: a bridge on the controller, with no route out."""

import ctypes
import ipaddress
import os
import secrets
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from slurm_tpu.sandbox.namespace import CommandRunner, Namespace, SandboxError

T = TypeVar("T")

CONTROLLER_NAME = "ctl"
CONTROLLER_ADDRESS = "10.0.0.1"
PLACEHOLDER_ADDRESS = "10.0.0.254"  # on the bridge, and nobody's
FIRST_NODE_ADDRESS = ipaddress.IPv4Address("10.0.1.1")
_PREFIX_LENGTH = 8
_BRIDGE = "sandbox0"
_CLONE_NEWNET = 0x40000000


def make_bridge(controller: CommandRunner) -> None:
    _ip(
        controller,
        "link set lo up",
        f"link add {_BRIDGE} address {_mac(CONTROLLER_ADDRESS)} type bridge",
        f"address add {CONTROLLER_ADDRESS}/{_PREFIX_LENGTH} dev {_BRIDGE}",
        f"link set {_BRIDGE} up",
    )


def plug_in(controller: CommandRunner, machine: Namespace, address: str) -> None:
    port = f"port{secrets.token_hex(4)}"
    _ip(
        controller,
        f"link add {port} type veth peer name eth0 address {_mac(address)} netns {machine.pid}",
        f"link set {port} master {_BRIDGE} up",
    )
    _ip(
        machine,
        "link set lo up",
        f"address add {address}/{_PREFIX_LENGTH} dev eth0",
        "link set eth0 up",
    )


def call_inside(controller: Namespace, function: Callable[[], T]) -> T:
    """Call `function` on a thread that has joined the network, and ends with the call."""

    def join_and_call() -> T:
        with open(f"/proc/{controller.pid}/ns/net") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), _CLONE_NEWNET):
                raise SandboxError(f"cannot join the network: {os.strerror(ctypes.get_errno())}")
        return function()

    with ThreadPoolExecutor(1) as thread:
        return thread.submit(join_and_call).result()


def resolver_files(hosts: dict[str, str]) -> dict[str, str]:
    """Files for /etc under which `hosts` (name to address) resolve, and the rest fail at once."""
    known = {"localhost": "127.0.0.1", **hosts}
    return {
        "hosts": "".join(f"{address} {name}\n" for name, address in known.items()),
        "resolv.conf": "nameserver 127.0.0.1\n",
        "nsswitch.conf": "passwd: files\ngroup: files\nhosts: files\n",
    }


def _mac(address: str) -> str:
    """A MAC address made from the IP address, so that no ARP entry goes stale over a reboot."""
    return "42:01:" + ipaddress.IPv4Address(address).packed.hex(":")


def _ip(place: CommandRunner, *commands: str) -> None:
    place.run("ip", "-batch", "-", stdin="\n".join(commands) + "\n")
