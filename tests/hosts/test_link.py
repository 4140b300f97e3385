"""Both real ends of the link, over loopback."""

import json
import os
import socket
import ssl
import zlib
from base64 import b64decode, b64encode, urlsafe_b64encode
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from queue import Queue
from threading import Thread

import pytest
from msgspec import structs

from slurm_tpu.core.model.site import Access, Hook, Include
from slurm_tpu.hosts import link as controller
from slurm_tpu.hosts import rotation
from slurm_tpu.hosts.link import TlsLink, derive, with_trust
from slurm_tpu.slurm.credentials import CredentialError, Sack
from slurm_tpu.worker import link
from slurm_tpu.worker.questions import Answer, Period, Sample, Summary
from slurm_tpu.worker.settings import Link
from tests.support.world import SITE

KEY, OTHER_KEY = bytes(range(128)), b"rotated" * 8
TRUST = derive(KEY).trust
PROLOG = Hook("Prolog", "/etc/prolog", b"secret", Access(0o700, 0, 7))
HOST = "127.0.0.1"
SUMMARY = Summary(0, 0, 0, 0, 0, 0, [], [], [], Sample(busy=4), 0)


@pytest.fixture(autouse=True)
def port(monkeypatch, tmp_path):
    """A free port that any user may take, and a stand-in for the kernel's setting."""
    with socket.create_server((HOST, 0)) as probe:
        monkeypatch.setattr(link, "PORT", probe.getsockname()[1])
    monkeypatch.setattr(link, "FIRST_UNPRIVILEGED_PORT", tmp_path / "port_start")
    link.FIRST_UNPRIVILEGED_PORT.write_text("0")
    return link.PORT


@pytest.fixture(autouse=True)
def slurmctld_has(mocker):
    """Says whether slurmctld has a key. It has any that is asked about, unless a test objects."""
    return mocker.patch.object(Sack, "signs_with", return_value=True)


@pytest.fixture
def site(tmp_path):
    (tmp_path / "slurm.key").write_bytes(KEY)
    return structs.replace(SITE, auth="slurm", conf_dir=str(tmp_path), hooks=(PROLOG,))


@pytest.fixture
def listen(tmp_path):
    """Starts a host's end, and gives the future of its delivery."""

    def start(key=True, files=(), answer=answer_of, port=None):
        wanted, saved = Link(TRUST.certificate, TRUST.ticket, key, list(files)), tmp_path / "saved"
        port = stack.enter_context(port or link.listen())
        stack.callback(port.shutdown, socket.SHUT_RDWR)
        Thread(target=link.Listener(wanted, saved, answer).serve, args=[port], daemon=True).start()
        return stack.enter_context(link.awaiting(wanted, saved))

    with ExitStack() as stack:
        yield start


def answer_of(question):
    summaries = [replace(SUMMARY, busy=each.end - each.start) for each in question.periods]
    return Answer(summaries)


def ask(site, *periods):
    return TlsLink(link.PORT).ask({HOST: list(periods)}, site)[HOST].result(timeout=60)


def dial(site):
    """Why the host was not served, or ""."""
    outcomes = Queue()
    TlsLink(link.PORT).dial([HOST], site, lambda _, failure: outcomes.put(failure))
    return outcomes.get(timeout=60)


def test_a_host_gets_the_key_and_the_private_files_that_it_asks_for(site, listen):
    site = structs.replace(site, includes=(Include("/etc/more", b"A=1", Access(0o600, 0, 0)),))
    delivery = listen(files=[PROLOG.path, "/etc/shadow"])
    assert dial(site) == ""
    ((path, file),) = delivery.result().files.items()
    assert delivery.result().key_bytes == KEY
    assert (path, file.mode, file.gid) == (PROLOG.path, 0o700, 7)
    assert zlib.decompress(b64decode(file.packed)) == b"secret"


def test_a_host_that_fetches_its_own_key_is_sent_none(site, listen):
    delivery = listen(key=False, files=[PROLOG.path])
    assert dial(site) == ""
    assert delivery.result().key_bytes == b""


def test_a_host_that_has_been_served_still_answers_and_keeps_what_it_has(site, listen):
    delivery = listen()
    assert (dial(site), dial(site), delivery.result().key_bytes) == ("", "", KEY)


def test_another_run_of_the_startup_script_needs_no_controller(site, listen, tmp_path):
    listen()
    dial(site)
    with link.awaiting(Link("", "", True, []), tmp_path / "saved") as delivery:
        assert delivery.result(timeout=60).key_bytes == KEY
    assert (tmp_path / "saved").stat().st_mode & 0o777 == 0o400


def test_a_host_takes_nothing_from_a_sender_with_another_key(site, listen, tmp_path):
    delivery = listen()
    (tmp_path / "slurm.key").write_bytes(OTHER_KEY)
    assert "another key" in dial(site)
    assert not delivery.done()

    (tmp_path / "slurm.key").write_bytes(KEY)
    assert (dial(site), delivery.result().key_bytes) == ("", KEY)


def rotate(tmp_path, key):
    (tmp_path / "slurm.key").write_bytes(key)


def new_key(tmp_path):
    """What the agent has left for the container."""
    return (tmp_path / "new.key").read_bytes() if (tmp_path / "new.key").exists() else None


@contextmanager
def caller_with(key):
    """Connects as a controller with that key would, and gives a function that sends a new key."""

    def send(planted):
        trust = derive(planted).trust
        new = link.NewKey(b64encode(planted).decode(), trust.certificate, trust.ticket)
        tls.sendall(json.dumps({"key": "", "files": {}, "new_key": vars(new)}).encode() + b"\n")
        tls.makefile().read()

    plain = socket.create_connection((HOST, link.PORT))
    with derive(key).tls.wrap_socket(plain, server_side=True) as tls:
        yield send


@pytest.mark.parametrize("handed_over", [True, False])
def test_a_host_follows_each_rotation_and_a_way_back(site, listen, tmp_path, handed_over):
    listen(key=handed_over)
    assert (dial(site), new_key(tmp_path)) == ("", None)
    for key in (OTHER_KEY, b"third" * 9, OTHER_KEY):
        rotate(tmp_path, key)
        assert isinstance(ask(site, Period(0, 1, 1)), Answer)
        assert new_key(tmp_path) == key
    assert (tmp_path / "new.key").stat().st_mode & 0o777 == 0o400


def test_a_host_that_boots_through_a_rotation_gets_the_new_key(site, listen, tmp_path):
    dial(site)
    delivery = listen()
    rotate(tmp_path, OTHER_KEY)
    assert (dial(site), delivery.result().key_bytes) == ("", OTHER_KEY)


def test_a_new_key_waits_until_slurm_uses_it(site, listen, tmp_path, slurmctld_has):
    listen()
    dial(site)
    rotate(tmp_path, OTHER_KEY)
    slurmctld_has.return_value = False
    assert (dial(site), new_key(tmp_path), with_trust(site).trust) == ("", None, TRUST)
    slurmctld_has.return_value = True
    assert (dial(site), new_key(tmp_path)) == ("", OTHER_KEY)


def test_no_answer_from_slurm_changes_no_key(site, tmp_path, slurmctld_has):
    dial(site)
    rotate(tmp_path, OTHER_KEY)
    slurmctld_has.side_effect = CredentialError("timed out")
    assert with_trust(site).trust == TRUST


def test_the_copy_counts_at_once_where_munge_has_no_command(site, tmp_path, monkeypatch):
    site = structs.replace(site, auth="munge")
    monkeypatch.setenv("PATH", str(tmp_path))
    controller.MUNGE_KEY_COPY.write_bytes(KEY)
    dial(site)
    controller.MUNGE_KEY_COPY.write_bytes(OTHER_KEY)
    assert with_trust(site).trust == derive(OTHER_KEY).trust


@pytest.mark.parametrize(("uses", "expected"), [(("", "Default"), OTHER_KEY), (("", ""), KEY)])
def test_hosts_get_the_default_key_of_a_key_set(site, listen, tmp_path, uses, expected):
    listen()
    dial(site)
    texts = urlsafe_b64encode(KEY).rstrip(b"="), b64encode(OTHER_KEY)
    keys = [{"k": text.decode(), "use": use} for text, use in zip(texts, uses, strict=True)]
    (tmp_path / "slurm.jwks").write_text(json.dumps({"keys": keys}))
    assert (dial(site), new_key(tmp_path) or KEY) == ("", expected)
    assert with_trust(site).trust == derive(expected).trust


@pytest.mark.parametrize("text", ["", '{"keys": []}', '{"keys": [{"k": "a"}]}'])
def test_a_damaged_key_set_is_named(site, tmp_path, text):
    (tmp_path / "slurm.jwks").write_text(text)
    assert "slurm.jwks" in with_trust(site).key_error


def test_a_retired_key_cannot_change_the_key_again(site, listen, tmp_path):
    listen()
    dial(site)
    with caller_with(KEY) as send_late:
        rotate(tmp_path, OTHER_KEY)
        dial(site)
        send_late(b"planted" * 8)
    with pytest.raises(ssl.SSLError), caller_with(KEY):
        pass
    assert (new_key(tmp_path), dial(site)) == (OTHER_KEY, "")


def test_the_previous_key_is_forgotten_in_time(site, listen, tmp_path):
    dial(site)
    rotate(tmp_path, OTHER_KEY)
    dial(site)
    previous = controller.MUNGE_KEY_COPY.with_name(rotation.PREVIOUS)
    assert (previous.read_bytes(), previous.stat().st_mode & 0o777) == (KEY, 0o400)
    os.utime(previous, (0, previous.stat().st_mtime - rotation.HANDOVER_TIME))
    delivery = listen()
    assert "another key" in dial(site)
    assert (delivery.done(), previous.exists()) == (False, False)


@pytest.mark.parametrize(
    "greeting", [json.dumps({"ticket": "é", "key": True, "files": []}), "{}", "x" * 100_000]
)
def test_a_listener_with_no_ticket_is_sent_nothing(site, port, greeting):
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    tls.check_hostname, tls.verify_mode = False, ssl.CERT_NONE
    with socket.create_server((HOST, port)) as server, ThreadPoolExecutor() as pool:
        failure = pool.submit(dial, site)
        with tls.wrap_socket(server.accept()[0]) as connection:
            try:
                connection.sendall(greeting.encode() + b"\n")
                received = connection.recv(1000)
            except OSError:
                received = b""
    assert received == b""
    assert "not this cluster's agent" in failure.result()


def test_a_caller_that_says_nothing_holds_up_no_delivery(site, listen, port, monkeypatch):
    monkeypatch.setattr(link, "DEADLINE", 3600)
    delivery = listen()
    with socket.create_connection((HOST, port)):
        assert (dial(site), delivery.result().key_bytes) == ("", KEY)


def test_a_host_that_says_nothing_holds_up_no_other(site, listen, port, monkeypatch):
    monkeypatch.setattr(link, "DEADLINE", 3600)
    listen(port=socket.create_server((HOST, port)))
    outcomes = Queue()
    with socket.create_server(("127.0.0.2", port)):
        TlsLink(port).dial(["127.0.0.2", HOST], site, lambda *outcome: outcomes.put(outcome))
        assert outcomes.get(timeout=60) == (HOST, "")


def test_a_host_answers_for_each_period_and_is_served_by_the_same_call(site, listen):
    delivery = listen()
    answer = ask(site, Period(10, 17, 1), Period(20, 23, 1))
    assert (answer.summaries[0].sample.busy, [each.busy for each in answer.summaries]) == (
        4,
        [7, 3],
    )
    assert delivery.result().key_bytes == KEY


def test_a_caller_with_another_key_learns_nothing_of_the_chips(site, listen, tmp_path):
    asked = []
    listen(answer=asked.append)
    (tmp_path / "slurm.key").write_bytes(OTHER_KEY)
    assert ("another key" in ask(site, Period(0, 1, 1)), asked) == (True, [])


@pytest.mark.parametrize(
    "answer",
    [
        Answer([]),
        Answer([replace(SUMMARY, unused_for="long")]),
        Answer([replace(SUMMARY, logs={"kernel": "x" * (9 << 20)})]),
    ],
    ids=["too few periods", "a wrong type", "too long"],
)
def test_an_answer_that_is_not_sound_is_no_answer(site, listen, answer):
    listen(answer=lambda _: answer)
    assert isinstance(ask(site, Period(0, 1, 1)), str)


def test_a_host_with_no_agent_gives_no_answer(site):
    assert "no agent listens" in ask(site, Period(0, 1, 1))


def test_a_host_that_refuses_the_call_is_not_blamed_on_the_firewall(site):
    assert "no agent listens" in dial(site)


def test_a_host_that_cannot_be_reached_names_the_firewall(site, port, mocker):
    mocker.patch.object(controller, "_CONNECT_DEADLINE", 0)
    assert f"firewall from the controller to TCP port {port}" in dial(site)


def test_a_private_file_that_cannot_be_read_just_now_is_waited_for(site, listen):
    delivery = listen(files=[PROLOG.path])
    assert PROLOG.path in dial(structs.replace(site, unread=(PROLOG.path,)))
    assert not delivery.done()
    assert (dial(site), list(delivery.result().files)) == ("", [PROLOG.path])


def test_the_port_is_closed_to_other_users_first(listen):
    listen()
    assert link.FIRST_UNPRIVILEGED_PORT.read_text() == "1024"


def test_a_key_always_gives_the_same_credentials():
    """If they changed, an upgrade would replace every TPU."""
    derive.cache_clear()
    assert derive(KEY).trust == TRUST != derive(OTHER_KEY).trust
    assert (zlib.crc32(TRUST.certificate.encode()), TRUST.ticket[:16]) == (
        3561560151,
        "8b21df92536fc893",
    )


@pytest.mark.parametrize("content", [None, b""])
def test_a_missing_key_is_named_with_its_fix(monkeypatch, tmp_path, content):
    monkeypatch.setattr("slurm_tpu.hosts.link.MUNGE_KEY_COPY", tmp_path / "munge.key")
    if content is not None:
        (tmp_path / "munge.key").write_bytes(content)
    site = with_trust(structs.replace(SITE, trust=None))
    assert (site.trust, "slurm-tpu copy-key" in site.key_error) == (None, True)
