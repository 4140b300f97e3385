import json
import os
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl
from zlib import crc32

import pytest
from msgspec import structs

from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Tier
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.hosts.metadata import worker_metadata
from slurm_tpu.worker import agent, chips, containers, deadline, expiry, link, settings, system
from slurm_tpu.worker.metadata import ThisHost


class Server(ThreadingHTTPServer):
    """Answers each path, by its last part, from a list of (status, body). The last one repeats."""

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.address = f"127.0.0.1:{self.server_port}"
        self.replies = {"token": [(200, '{"access_token": "t0ken"}')], "boot": [(200, "")]}
        self.requests = []
        self.reports = []
        self.delayed = []  # the replies that Google would have held back until a timeout


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = self.path.partition("?")[0].rpartition("/")[2]
        replies = self.server.replies.get(name, [(404, "no such thing")])
        status, text = replies.pop(0) if len(replies) > 1 else replies[0]
        self.server.requests.append((name, dict(self.headers)))
        if self.command == "PUT" and status == 200:
            self.server.reports.append(json.loads(body))
        query, etag = dict(parse_qsl(self.path.partition("?")[2])), str(crc32(text.encode()))
        if "wait_for_change" in query and query.get("last_etag", etag) == etag:
            self.server.delayed.append(text)
        self.send_response(status)
        self.send_header("ETag", etag)
        self.end_headers()
        self.wfile.write(text.encode())

    do_PUT = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture(autouse=True)
def server(monkeypatch):
    """In every test, so that none can reach a real metadata server."""
    with Server() as stub:
        monkeypatch.setenv("GCE_METADATA_HOST", stub.address)
        threading.Thread(target=stub.serve_forever, args=(0.01,), daemon=True).start()
        yield stub
        stub.shutdown()


@pytest.fixture(autouse=True)
def huge_pages(monkeypatch, tmp_path_factory):
    """In every test, so that none can change this machine's kernel."""
    switch = tmp_path_factory.mktemp("kernel") / "enabled"
    switch.write_text("madvise\n")
    monkeypatch.setattr(system, "HUGE_PAGES_SWITCH", switch)
    return switch


@pytest.fixture(autouse=True)
def host_untouched(monkeypatch, tmp_path_factory):
    """In every test, so that no boot changes this machine's settings or leaves a process on it."""
    disk = tmp_path_factory.mktemp("disk")
    monkeypatch.setattr(containers, "USERS", disk / "users")
    for name in ("JOINED", "REGISTERED", "LAST_ANSWER"):
        monkeypatch.setattr(expiry, name, disk / name.lower())
    monkeypatch.setattr(deadline, "FIRST_BOOT", disk / "first-boot")
    monkeypatch.setattr(system, "stop_upgrades", lambda: None)
    monkeypatch.setattr(agent, "_leave_running", lambda *_: None)
    monkeypatch.setattr(link, "FIRST_UNPRIVILEGED_PORT", disk / "no such setting")


@pytest.fixture(autouse=True)
def dev(monkeypatch, tmp_path_factory):
    """In every test, so that none looks at this machine's devices. It has a v6e host's chips."""
    folder = tmp_path_factory.mktemp("host") / "dev"
    (folder / "vfio").mkdir(parents=True)
    for name in ("0", "1", "2", "3", "vfio"):
        (folder / "vfio" / name).touch()
    monkeypatch.setattr(chips, "DEV", folder)
    return folder


@pytest.fixture
def pauses(mocker):
    """Retries do not wait. Their pauses are listed here."""
    taken = []
    mocker.patch.object(
        system, "time", mocker.Mock(sleep=taken.append, monotonic=lambda: sum(taken))
    )
    return taken


@pytest.fixture
def program(tmp_path, monkeypatch):
    """Puts a Python script first on PATH. Gives a function that lists the calls it has had."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}:{os.environ['PATH']}")

    def install(name, body=""):
        log = folder / f"{name}.calls"
        log.touch()
        (folder / name).write_text(
            f"#!{sys.executable} -S\nimport json, sys\nargs = sys.argv[1:]\n"
            f"print(json.dumps(args), file=open({str(log)!r}, 'a'), flush=True)\n"
            f"calls = open({str(log)!r}).readlines()\n{body}\n"
        )
        (folder / name).chmod(0o755)
        return lambda: [json.loads(line) for line in log.read_text().splitlines()]

    return install


@pytest.fixture
def make_metadata():
    """For the last slice of a nodeset, which is four hosts unless the keys say otherwise."""

    def make(hooks=(), top=None, site=None, **keys):
        nodeset = {
            "nodeset_name": "pod",
            "zone": "us-east5-b",
            "node_type": "v6e-16",
            "node_count_dynamic_max": 8,
            "docker_image": "example.test/worker:1",
        }
        document = {
            "cluster_name": "lab",
            "project_id": "my-project",
            "slurm": {"controller": "ctl:6817"},
            "auth": {"munge_key_secret": "projects/my-project/secrets/munge"},
            "nodesets": [nodeset | keys],
        }
        config = parse_config(json.dumps(document | (top or {})))
        site = Site("lab", "ctl", "slurm", 64030, (24, 11), tuple(hooks), **(site or {}))
        *_, last = all_slices(config).values()
        entry = structs.replace(last.nodeset.capacity[0], kind=Tier.SPOT)
        return worker_metadata(config, last, "us-east5-a", entry, site, entry.api)

    return make


@pytest.fixture
def make_settings(make_metadata):
    """Settings as a worker gets them: through the config and the metadata."""
    return lambda **keys: settings.parse(make_metadata(**keys)[settings.SETTINGS_KEY])


@pytest.fixture
def host():
    peers = {f"lab-pod-{n}": f"10.0.0.{n}" for n in range(4, 8)}
    return ThisHost(
        worker=1, peers=peers, devices=["/dev/vfio/0", "/dev/vfio/vfio"], cgroup_v2=True
    )
