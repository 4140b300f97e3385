"""A client of libtpu's metric service, which is gRPC inside the process that holds the chips.

Hosts have no gRPC library, and these calls need little of HTTP/2 and of protocol buffers. The
server is a user's process, so each exchange is limited in time and size.
"""

from __future__ import annotations

import socket
import struct
import time
from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any, Iterator

DEFAULT_PORT = 8431
SERVICE = "tpu.monitoring.runtime.RuntimeMetricService"
DUTY_CYCLE = "tpu.runtime.tensorcore.dutycycle.percent"
HBM_USED = "tpu.runtime.hbm.memory.usage.bytes"
HBM_TOTAL = "tpu.runtime.hbm.memory.total.bytes"
SLICE_ERROR, MEGASCALE_ERROR = "slice.error.detected.gauge", "megascale.error.detected.gauge"

_DEADLINE = 2  # seconds, for one exchange
_MOST_BYTES = 65_535  # of one exchange's replies, which is HTTP/2's first window
_ERROR_LIMIT = 300  # characters

_PREFACE = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
_DATA, _HEADERS, _RST_STREAM, _SETTINGS = 0, 1, 3, 4
_END_STREAM, _END_HEADERS = 1, 4
_FRAME_HEADER = struct.Struct("!BHBBI")  # the length takes three bytes
_VARINT, _LENGTH_DELIMITED = 0, 2
_FIXED_SIZES = {1: 8, 5: 4}


@dataclass(frozen=True)
class Metrics:
    duty_cycles: list[float]  # percent, in the order of the devices' ids
    hbm_used: list[float]  # bytes
    hbm_total: list[float]
    errors: list[str]


def read(port: int, own_only: bool = False) -> Metrics | None:
    """Returns what the service on that local port says, or None if it gives no sound answer.

    Without `own_only`, the answer may cover the host's other processes too.
    """
    get = partial(_get, own_only=own_only)
    try:
        listing, *gauges = _call(
            port, [("ListSupportedMetrics", b""), *map(get, (DUTY_CYCLE, HBM_USED, HBM_TOTAL))]
        )
        served = [name for name in (SLICE_ERROR, MEGASCALE_ERROR) if name.encode() in listing]
        replies = _call(port, list(map(get, served))) if served else []
        errors = [text for name, reply in zip(served, replies) for text in _errors(name, reply)]
        duty_cycles, used, total = map(_by_device, gauges)
    except (OSError, ValueError, TypeError, IndexError, struct.error):
        return None
    return Metrics(duty_cycles, used, total, errors)


def _get(name: str, own_only: bool) -> tuple[str, bytes]:
    return "GetRuntimeMetric", b"\x0a" + _short_string(name) + (b"\x10\x01" if own_only else b"")


def _by_device(reply: bytes) -> list[float]:
    """Returns a gauge's values. Raises ValueError for one that no chip could have."""
    points = sorted((_last(_last(key, 2), 3, 0), value) for key, value in _points(reply))
    if not all(0 <= value < 2**53 for _, value in points):
        raise ValueError("a gauge is out of range")
    return [value for _, value in points]


def _errors(name: str, reply: bytes) -> Iterator[str]:
    for attribute, value in _points(reply):
        labels = _fields(_last(_last(attribute, 2), 6))[1]
        pairs = (b"%s=%s" % (_last(each, 1), _last(_last(each, 2), 1)) for each in labels)
        if value:
            said = b", ".join(pairs).decode(errors="replace")
            yield f"{name.partition('.')[0]} error: {said}"[:_ERROR_LIMIT]


def _points(reply: bytes) -> Iterator[tuple[bytes, float]]:
    """Yields the attribute and the value of each point. Raises IndexError if one has no value."""
    for point in _fields(_last(reply, 1))[3]:
        gauge = _fields(_last(point, 3))
        value = struct.unpack("<d", gauge[1][-1])[0] if gauge[1] else gauge[2][-1]
        yield _last(point, 1), value


def _last(message: bytes, number: int, default: Any = b"") -> Any:
    return [default, *_fields(message)[number]][-1]


def _fields(message: bytes) -> dict[int, list[Any]]:
    """Returns a message's values by field number: an int for a varint, and otherwise bytes."""
    fields: dict[int, list[Any]] = defaultdict(list)
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        number, wire_type = key >> 3, key & 7
        if wire_type == _VARINT:
            value, at = _varint(message, at)
            fields[number].append(value)
            continue
        if wire_type == _LENGTH_DELIMITED:
            size, at = _varint(message, at)
        elif not (size := _FIXED_SIZES.get(wire_type, 0)):
            raise ValueError(f"unknown wire type {wire_type}")
        fields[number].append(message[at : at + size])
        at += size
    return fields


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(data[at : at + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, at + index + 1
    raise ValueError("a varint has no end")


def _call(port: int, calls: list[tuple[str, bytes]]) -> list[bytes]:
    """Makes the calls on one connection, and returns their replies. A failed call's is empty."""
    streams = range(1, 2 * len(calls), 2)
    requests = (_request(stream, *call) for stream, call in zip(streams, calls))
    bodies, unfinished = dict.fromkeys(streams, b""), set(streams)
    with socket.create_connection(("127.0.0.1", port), _DEADLINE) as connection:
        connection.sendall(b"".join((_PREFACE, _frame(_SETTINGS, 0, 0, b""), *requests)))
        for kind, flags, stream, payload in _frames(connection):
            if kind == _DATA and stream in bodies:
                bodies[stream] += payload
            if kind == _RST_STREAM or (kind in (_DATA, _HEADERS) and flags & _END_STREAM):
                unfinished.discard(stream)
            if not unfinished:
                break
    return [body[5:] for body in bodies.values()]  # gRPC puts a flag and the length first


def _request(stream: int, method: str, message: bytes) -> bytes:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"/{SERVICE}/{method}",
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
    }
    block = b"".join(b"\0" + _short_string(k) + _short_string(v) for k, v in headers.items())
    body = struct.pack("!BI", 0, len(message)) + message
    return _frame(_HEADERS, _END_HEADERS, stream, block) + _frame(_DATA, _END_STREAM, stream, body)


def _short_string(text: str) -> bytes:
    """Returns text of under 127 bytes after its length, as HPACK and protocol buffers write it."""
    return bytes([len(text)]) + text.encode()


def _frame(kind: int, flags: int, stream: int, payload: bytes) -> bytes:
    return _FRAME_HEADER.pack(0, len(payload), kind, flags, stream) + payload


def _frames(connection: socket.socket) -> Iterator[tuple[int, int, int, bytes]]:
    """Yields each frame's kind, flags, stream and payload. Raises OSError when no more may come."""
    deadline, received, at = time.monotonic() + _DEADLINE, b"", 0
    while True:
        if len(received) >= (body := at + _FRAME_HEADER.size):
            high, low, kind, flags, stream = _FRAME_HEADER.unpack_from(received, at)
            if len(received) >= (end := body + (high << 16) + low):
                yield kind, flags, stream, received[body:end]
                at = end
                continue
        connection.settimeout(max(deadline - time.monotonic(), 0))
        more = connection.recv(_MOST_BYTES)
        received += more
        if not more or len(received) > _MOST_BYTES:
            raise ConnectionError("the reply is cut short, or too long")
