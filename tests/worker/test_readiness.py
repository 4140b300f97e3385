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


@pytest.fixture
def slurmd(program, monkeypatch):
    """Plays one that stays up. scontrol gives each state in turn, and fails when none is left."""
    monkeypatch.setattr(readiness, "POLL", 0)

    def play(log="", states=()):
        body = f"""
if args[0] == "exec":
    state = {list(states)!r}[sum('"exec"' in call for call in calls) - 1]
    print(f"NodeName=n State={{state}} Reason=was POWERING_UP")
else:
    print({log!r} if args[0] == "logs" else "running 0 42")
"""
        calls = program("docker", body)
        return lambda: sum(call[0] == "exec" for call in calls())

    return play


def test_slurmd_is_awaited_until_it_has_registered_though_an_attempt_failed(slurmd):
    states = ("IDLE+CLOUD+POWERED_DOWN", "MIXED+CLOUD+NOT_RESPONDING+POWERING_UP", "MIXED+CLOUD")
    log = "error: Unable to register: refused\ndebug: Unable to register with slurm controller"
    questions = slurmd(log, states)
    readiness.await_slurmd("slurmd")
    assert questions() == 3


NO_FILES = "error: _fetch_child: failed to fetch remote configs: "
NO_CONFIGS = "error: _establish_configuration: failed to load configs"
NO_START = [NO_FILES + "Zero Bytes", NO_CONFIGS, "error: slurmd initialization failed"]
UNREACHABLE = "error: Unable to register: connect failure"


@pytest.mark.parametrize(
    ("lines", "advice"),
    [
        (["error: s_p_parse_file: cannot stat file /etc/q.conf"], "file that this worker lacks"),
        ([UNREACHABLE, UNREACHABLE], "address in SlurmctldHost"),
        ([NO_CONFIGS, UNREACHABLE], "address in SlurmctldHost"),
        ([*NO_START, *NO_START[:2]], "check the slurm key, the controller's address"),
        ([NO_FILES + "Protocol authentication error"], "check the slurm key"),
        (["error: Unable to register: Protocol authentication error"], "check the slurm key"),
        ([NO_FILES + "Incompatible versions of client and server code"], "image's Slurm version"),
        (["fatal: auth/slurm: key file is insecure: '/etc/slurm.jwks' mode=0644"], "mode 600"),
    ],
)
def test_a_slurmd_that_stays_up_in_vain_gets_one_report_whenever_its_log_is_read(
    slurmd, lines, advice
):
    def report(later):
        slurmd("\n".join([*lines, *later]))
        with pytest.raises(BootError, match=advice) as failure:
            readiness.await_slurmd("slurmd", "slurm")
        return str(failure.value)

    at_once = report([])
    assert lines[-1] in at_once
    assert report([NO_CONFIGS, "error: one", "error: two", "error: three"]) == at_once


def test_only_the_errors_that_matter_are_reported_and_each_once(slurmd):
    slurmd(
        "[10:00] error: ResumeProgram 1 specified more than once, latest value used\n"
        "[10:09] error: Unable to register: connect failure\n"
        "[10:19] error: Unable to register: connect failure\n"
    )
    with pytest.raises(BootError) as failure:
        readiness.await_slurmd("slurmd")
    assert str(failure.value).endswith("Port. error: Unable to register: connect failure")


def test_without_scontrol_only_a_long_quiet_will_do(slurmd, monkeypatch):
    slurmd()
    monkeypatch.setattr(readiness, "QUIET", float("inf"))
    assert not readiness.Registration("slurmd", {}).is_done()
    monkeypatch.setattr(readiness, "QUIET", 0)
    assert readiness.Registration("slurmd", {}).is_done()


def test_a_silent_slurmd_is_not_done_while_no_controller_answers(slurmd, server, monkeypatch):
    slurmd()
    monkeypatch.setattr(readiness, "ROUTE_CHECK", 0)
    monkeypatch.setattr(readiness, "QUIET", 0)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        up, down = server.server_address, deaf.getsockname()
        readiness.await_slurmd("slurmd", routes={"slurm.controller": [down, up]})
        with pytest.raises(BootError, match=f"127.0.0.1 port {down[1]}: check SlurmctldHost"):
            readiness.await_slurmd(
                "slurmd", routes={"slurm.controller": [up], "SlurmctldHost": [down]}
            )
