"""An HTTP proxy on loopback, which reaches nothing but loopback."""

import select
import socket
import socketserver
import threading
from contextlib import contextmanager, suppress
from http.client import parse_headers
from urllib.parse import urlsplit


class Proxy(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.login = None  # the Proxy-Authorization that it asks for
        self.passed = set()  # each HOST:PORT that it has connected to


class _Handler(socketserver.StreamRequestHandler):
    rbufsize = 0  # so that the body stays in the socket

    def handle(self):
        method, target, version = self.rfile.readline().decode().split()
        headers = parse_headers(self.rfile)
        url = urlsplit(f"//{target}" if method == "CONNECT" else target)
        if headers["Proxy-Authorization"] != self.server.login:
            self._answer("407 Proxy Authentication Required")
        elif url.hostname != "127.0.0.1":
            self._answer("403 Forbidden")
        else:
            self.server.passed.add(url.netloc)
            with socket.create_connection((url.hostname, url.port)) as upstream:
                if method == "CONNECT":
                    self._answer("200 Connection established")
                else:
                    del headers["Proxy-Authorization"]
                    lines = [f"{method} {url.path}?{url.query} {version}"]
                    lines += [f"{name}: {value}" for name, value in headers.items()]
                    upstream.sendall("\r\n".join([*lines, "", ""]).encode())
                with suppress(ConnectionError):
                    _forward(self.connection, upstream)

    def _answer(self, status):
        self.wfile.write(f"HTTP/1.0 {status}\r\n\r\n".encode())


def _forward(client, upstream):
    while True:
        for source in select.select([client, upstream], [], [])[0]:
            if not (data := source.recv(1 << 16)):
                return
            (upstream if source is client else client).sendall(data)


@contextmanager
def running_proxy():
    with Proxy() as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.01,)).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()
