import socket

import pytest

from slurm_tpu.worker import readiness
from slurm_tpu.worker.settings import Probe
from slurm_tpu.worker.system import BootError

DOCKER = "print('no model given' if 'logs' in args else {state!r})"


def probe(http="", tcp=0, command=(), timeout=60):
    return Probe(http, tcp, list(command), timeout)


def test_a_service_is_awaited_until_it_answers(server, program, monkeypatch):
    monkeypatch.setattr(readiness, "POLL", 0)
    program("docker", DOCKER.format(state="running 0 42"))
    server.replies["health"] = [(503, ""), (503, ""), (200, "")]
    readiness.await_service("serve", probe(http=f"http://{server.address}/health"))
    assert len(server.requests) == 3


def test_a_port_is_ready_once_it_listens():
    with socket.socket() as port:
        port.bind(("127.0.0.1", 0))
        check = probe(tcp=port.getsockname()[1])
        assert not readiness.passes("serve", check)
        port.listen()
        assert readiness.passes("serve", check)


@pytest.mark.parametrize(
    ("state", "timeout", "message"),
    [
        ("exited 0 0", 60, "serve exited: no model given"),
        ("restarting 11 0", 60, "serve exited: no model given"),
        ("running 0 42", 0, "serve was not ready after 0 s: no model given"),
    ],
)
def test_a_service_that_fails_gives_its_last_words(server, program, state, timeout, message):
    program("docker", DOCKER.format(state=state))
    with pytest.raises(BootError, match=message):
        readiness.await_service("serve", probe(f"http://{server.address}/no", timeout=timeout))


def test_a_slurmd_that_is_turned_away_says_what_to_check(program):
    log = "munged: Info: Created socket\nslurmd: error: failed to load configs\n" * 3
    program("docker", f"print({log!r} if 'logs' in args else 'restarting 3 0')")
    with pytest.raises(BootError) as failure:
        readiness.await_slurmd("slurmd")
    assert "check the munge key" in str(failure.value)
    assert str(failure.value).endswith("exited: slurmd: error: failed to load configs")
