"""Stands in for libtpu's metric service, on a real gRPC server, for jobs that play busy or idle.

The worker image has no Python. So its `play-tpu` only holds the chips and calls the emulator, which
runs this module in that host's network for as long as the call lasts.
"""

import socket
import struct
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Thread

import grpc

from slurm_tpu.sandbox import namespace
from slurm_tpu.worker import libtpu

PORT = 9003
HBM_BYTES = 32 << 30

PLAY_TPU = f"""\
#!/bin/bash
# usage: play-tpu busy|idle|silent|error [SECONDS [DUTY_PERCENT [HBM_GIB]]]
# Holds the job's chips as JAX would. `silent` serves no metrics, and `error` sets an error gauge.
set -eu
case ${{1-}} in
    busy) duty=${{3:-85}} ;;
    idle | silent | error) duty=0 ;;
    *) sed -n 's/^# //p' "$0" >&2 && exit 2 ;;
esac
shopt -s nullglob
devices=(/dev/accel[0-9]* /dev/vfio/[0-9] /dev/vfio/[0-9][0-9])
[ -z "${{TPU_VISIBLE_CHIPS-}}" ] || devices=("${{devices[TPU_VISIBLE_CHIPS]}}")
for device in "${{devices[@]}}"; do exec {{held}}<"$device"; done
chips=${{#devices[@]}} port={libtpu.DEFAULT_PORT}
[[ ! ${{LIBTPU_INIT_ARGS-}} =~ runtime_metric_service_port=([0-9]+) ]] || port=${{BASH_REMATCH[1]}}
echo "$(date) playing $1 on $chips chips" >>"${{TPU_LOG_DIR:-/tmp/tpu_logs}}/tpu_driver.$$.INFO"
if [ "$1" != silent ]; then
    exec {{service}}<>/dev/tcp/{namespace.CONTROLLER_ADDRESS}/{PORT}
    echo "$1 $chips $duty ${{4:-20}} $port" >&$service
    read -r _ <&$service
fi
exec sleep "${{2:-infinity}}"
"""


def start(
    address: str, duty_cycles: list[float], hbm_used: int, error: str = ""
) -> tuple[grpc.Server, int]:
    """Serves these figures, as one process with those chips would. Returns the server and port."""
    ids = [_field(1, b"device-id") + _field(2, _number(3, 8 + n)) for n in range(len(duty_cycles))]
    doubles = (b"\x09" + struct.pack("<d", duty) for duty in duty_cycles)
    labels = {"error_message": error, "session_id": "1", "type": "ICI_ERROR", "topology": "2x2"}
    pairs = (_field(1, k.encode()) + _field(2, _field(1, v.encode())) for k, v in labels.items())
    listed = _field(1, b"labels") + _field(2, _field(6, b"".join(_field(1, p) for p in pairs)))
    gauges = {
        libtpu.DUTY_CYCLE: list(zip(ids, doubles, strict=True)),
        libtpu.HBM_USED: [(id_, _number(2, hbm_used)) for id_ in ids],
        libtpu.HBM_TOTAL: [(id_, _number(2, HBM_BYTES)) for id_ in ids],
        libtpu.SLICE_ERROR: [(listed, _number(2, int(bool(error))))],
    }

    def get(request: bytes, context: grpc.ServicerContext) -> bytes:
        name = request[2 : 2 + request[1]].decode()
        if name not in gauges:
            context.abort(grpc.StatusCode.NOT_FOUND, f"no metric {name}")
        points = (_field(3, _field(1, key) + _field(3, gauge)) for key, gauge in gauges[name])
        return _field(1, _field(1, name.encode()) + b"".join(points))

    def list_names(_request: bytes, _context: grpc.ServicerContext) -> bytes:
        return b"".join(_field(1, _field(1, name.encode())) for name in gauges)

    methods = {"GetRuntimeMetric": get, "ListSupportedMetrics": list_names}
    handlers: dict[str, grpc.RpcMethodHandler[bytes, bytes]]
    handlers = {name: grpc.unary_unary_rpc_method_handler(each) for name, each in methods.items()}
    service = grpc.method_handlers_generic_handler(libtpu.SERVICE, handlers)
    server = grpc.server(ThreadPoolExecutor(4), [service])
    port = server.add_insecure_port(address)
    server.start()
    return server, port


def answer_jobs(pid_at: Callable[[str], int | None]) -> None:
    """Starts to answer `play-tpu`. `pid_at` gives a process of the host that has an address."""

    def play(call: socket.socket, caller: tuple[str, int]) -> None:
        with call:
            if pid := pid_at(caller[0]):
                command = ("nsenter", f"--target={pid}", "--net", sys.executable, "-m", __name__)
                subprocess.run(command, stdin=call.fileno(), check=False)

    def accept(listener: socket.socket) -> None:
        while True:
            Thread(target=play, args=listener.accept(), daemon=True).start()

    listener = socket.create_server((namespace.CONTROLLER_ADDRESS, PORT))
    Thread(target=accept, args=(listener,), daemon=True).start()


def _play(call: socket.socket) -> None:
    call.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)  # its host may be powered off
    call.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 5)
    mode, chips, duty, gibibytes, port = call.makefile().readline().split()
    error = "a link between chips is down" if mode == "error" else ""
    used = int(float(gibibytes) * (1 << 30))
    server, _ = start(f"127.0.0.1:{port}", [float(duty)] * int(chips), used, error)
    try:
        call.sendall(b"ready\n")
        call.recv(1)
    finally:
        server.stop(None)


def _field(number: int, content: bytes) -> bytes:
    return _varint(number << 3 | 2) + _varint(len(content)) + content


def _number(number: int, value: int) -> bytes:
    return _varint(number << 3) + _varint(value)


def _varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _varint(value >> 7)


if __name__ == "__main__":
    _play(socket.socket(fileno=sys.stdin.fileno()))
