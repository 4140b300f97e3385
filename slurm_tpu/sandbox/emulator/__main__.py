"""Runs the emulator until SIGTERM or SIGINT, and then halts its hosts.

Once it listens, it prints its endpoints as one line of JSON: {"grpc", "rest", "metadata"}.
"""

import argparse
import json
import pkgutil
import signal
import sys
import threading

from slurm_tpu.errors import Error
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.emulator.machines import DEFAULT_ADDRESSES
from slurm_tpu.sandbox.emulator.resources import Latency
from slurm_tpu.sandbox.emulator.server import Emulator


def latency(text: str) -> tuple[str, float]:
    step, _, seconds = text.partition("=")
    return step, float(seconds)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m slurm_tpu.sandbox.emulator", description=__doc__)
    parser.add_argument("--bind", default="127.0.0.1", metavar="IP")
    for side in ("grpc", "rest", "metadata"):
        parser.add_argument(f"--{side}-port", type=int, default=0, help="default: any free one")
    parser.add_argument(
        "--addresses", default=DEFAULT_ADDRESSES, metavar="CIDR", help="what hosts are given"
    )
    parser.add_argument(
        "--hosts", metavar="MODULE:FACTORY", help="FACTORY(TEXT) gives the hook that boots hosts"
    )
    parser.add_argument("--hosts-arg", default="", metavar="TEXT")
    parser.add_argument(
        "--latency",
        type=latency,
        nargs="+",
        action="extend",
        default=[],
        metavar="STEP=SECONDS",
        help=f"steps: {', '.join(Latency.__struct_fields__)}",
    )
    return parser


def _serve(args: argparse.Namespace) -> None:
    stop = threading.Event()
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, lambda *_: stop.set())
    hosts = pkgutil.resolve_name(args.hosts)(args.hosts_arg) if args.hosts else None
    ports = args.grpc_port, args.rest_port, args.metadata_port
    with Emulator(args.bind, *ports, addresses=args.addresses, hosts=hosts) as emulator:
        Control(emulator.rest).set_latency(**dict(args.latency))
        endpoints = {"grpc": emulator.grpc, "rest": emulator.rest, "metadata": emulator.metadata}
        print(json.dumps(endpoints), flush=True)
        # A signal may land on one of gRPC's threads, and its handler runs only once we wake.
        while not stop.wait(0.2):
            pass


if __name__ == "__main__":
    try:
        _serve(_parser().parse_args())
    except (Error, OSError, ValueError, ImportError) as error:
        sys.exit(f"emulator: {error}")
