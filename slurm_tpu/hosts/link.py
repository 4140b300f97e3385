"""Dials hosts, to hand each the key and the private files that it lacks, and to ask it questions.

worker/link.py is the other end, and defines the port and the messages.
"""

import asyncio
import base64
import hmac
import logging
import os
import resource
import socket
import ssl
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path
from threading import Thread
from typing import Protocol

import msgspec
from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import structs

from slurm_tpu.core.model.site import Hook, Include, Site, Trust
from slurm_tpu.errors import Error
from slurm_tpu.hosts.rotation import KeyHistory
from slurm_tpu.slurm.credentials import CredentialError, default_key
from slurm_tpu.state.folder import Folder, Owner
from slurm_tpu.worker import link as wire
from slurm_tpu.worker.questions import Answer, Period, Question
from slurm_tpu.worker.settings import File

log = logging.getLogger(__name__)

# SlurmUser cannot read munged's own key. The copy is not in slurm.conf's folder, which sites share.
MUNGE_KEY_COPY = Path("/etc/slurm-tpu/munge.key")
COPY_THE_KEY = "run `sudo slurm-tpu copy-key` on this controller"
# Seconds, enough to send a lost packet again. A VM that is not up yet does not answer at all.
_CONNECT_DEADLINE = 3
_CONVERSATIONS = 64  # at once in a batch, as asyncio gives each TLS connection 256 KB
_LONGEST_LINE = 8 << 20

# A function that takes a host's address, and why the host was not served, or "" if it was.
OnOutcome = Callable[[str, str], None]


@dataclass(frozen=True)
class Credentials:
    key: bytes = field(repr=False)
    trust: Trust
    tls: ssl.SSLContext


@dataclass(frozen=True)
class _Batch:
    site: Site
    credentials: Credentials
    previous: Credentials | None  # those from before a recent rotation
    conversations: asyncio.Semaphore


def copy_munge_key(source: Path, slurm_user: Owner | None) -> bool:
    """Makes SlurmUser's copy of the key, and returns whether it has changed. Raises OSError."""
    key = source.read_bytes()
    changed = not MUNGE_KEY_COPY.exists() or MUNGE_KEY_COPY.read_bytes() != key
    Folder(MUNGE_KEY_COPY.parent, slurm_user).replace(MUNGE_KEY_COPY.name, key, 0o400)
    return changed


def make_key_folder(slurm_user: Owner | None) -> None:
    """Makes the folder in which SlurmUser keeps the keys that hosts have. Raises OSError."""
    MUNGE_KEY_COPY.parent.mkdir(exist_ok=True)
    MUNGE_KEY_COPY.parent.chmod(0o755)  # whatever root's umask
    if slurm_user and os.geteuid() == 0:
        os.chown(MUNGE_KEY_COPY.parent, *slurm_user)


def with_trust(site: Site) -> Site:
    """Returns the site with what hosts are told of its key, or with why the key cannot be read."""
    try:
        return structs.replace(site, trust=read_credentials(site).trust)
    except Error as error:
        return structs.replace(site, key_error=str(error))


def read_credentials(site: Site) -> Credentials:
    """Reads the key that slurm.conf's AuthType uses. Raises Error."""
    if site.auth == "munge":
        path, fix = MUNGE_KEY_COPY, COPY_THE_KEY
    else:
        jwks = Path(site.conf_dir, "slurm.jwks")  # which Slurm prefers
        path = jwks if os.path.exists(jwks) else jwks.with_suffix(".key")
        fix = "SlurmUser must own it"
    try:
        key = default_key(path.read_bytes()) if path.suffix == ".jwks" else path.read_bytes()
    except CredentialError as error:
        raise Error(f"cannot read the key for hosts, {path}: {error}") from None
    except OSError as error:
        raise Error(f"cannot read the key for hosts, {path}: {error.strerror}; {fix}") from None
    if not key:
        raise Error(f"the key for hosts, {path}, is empty; {fix}")
    return derive(KeyHistory(MUNGE_KEY_COPY.parent).choose(key, site))


@lru_cache(maxsize=2)
def derive(key: bytes) -> Credentials:
    """Returns the link's certificate, ticket and TLS context, all derived from the key.

    The same key always gives the same credentials. So none is stored, a backup controller agrees
    with the primary, and an instance template keeps its digest.
    """
    signer = Ed25519PrivateKey.from_private_bytes(_secret(key, "certificate"))
    certificate = _self_signed(signer).public_bytes(serialization.Encoding.PEM)
    private = signer.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    trust = Trust(certificate.decode(), _secret(key, "ticket").hex())
    return Credentials(key, trust, _server_context(certificate + private))


@lru_cache(maxsize=256)
def packed(source: Hook | Include) -> File | None:
    """Returns a hook or included file as hosts get it, or None if the controller lacks it."""
    if source.content is None:
        return None
    content = base64.b64encode(zlib.compress(source.content)).decode()
    if access := source.private:
        return File(content, access.mode, access.uid, access.gid)
    return File(content, 0o755 if isinstance(source, Hook) else 0o644, 0, 0)


class Link(Protocol):
    def most_at_once(self) -> int:
        """Returns how many attempts may be under way together."""

    def dial(self, addresses: Sequence[str], site: Site, on_outcome: OnOutcome) -> None:
        """Starts one attempt for each host, and returns without waiting for any."""

    def ask(
        self, periods: Mapping[str, list[Period]], site: Site
    ) -> dict[str, Future[Answer | str]]:
        """Does as `dial`, and asks each host about its periods. A text says why none answered."""


class TlsLink:
    """Dials each batch of hosts on its own thread. A process that exits waits only for `dial`."""

    def __init__(self, port: int = wire.PORT) -> None:
        self._port = port

    def most_at_once(self) -> int:
        """Raises the limit on open files and returns half of it, as each attempt holds one."""
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        return most // 2

    def dial(self, addresses: Sequence[str], site: Site, on_outcome: OnOutcome) -> None:
        def report(address: str, outcome: Answer | str) -> None:
            on_outcome(address, str(outcome))

        calls = self._call_all(dict.fromkeys(addresses), site, len(addresses), report)
        Thread(target=asyncio.run, args=(calls,)).start()

    def ask(
        self, periods: Mapping[str, list[Period]], site: Site
    ) -> dict[str, Future[Answer | str]]:
        futures = {address: Future[Answer | str]() for address in periods}

        def report(address: str, outcome: Answer | str) -> None:
            futures[address].set_result(outcome)

        def call() -> None:
            try:
                asyncio.run(self._call_all(periods, site, self.most_at_once() // 4, report))
            finally:  # a slice is not asked again until its last question has an outcome
                for address in (address for address in periods if not futures[address].done()):
                    report(address, "the controller could not ask its host")

        Thread(target=call, daemon=True).start()
        return futures

    async def _call_all(
        self,
        periods: Mapping[str, list[Period] | None],
        site: Site,
        at_once: int,
        report: Callable[[str, Answer | str], None],
    ) -> None:
        try:
            credentials = read_credentials(site)
        except Error as error:
            for address in periods:
                report(address, str(error))
            return
        previous = _record(credentials)
        batch = _Batch(site, credentials, previous, asyncio.Semaphore(_CONVERSATIONS))
        sockets = asyncio.Semaphore(at_once)

        async def attempt(address: str) -> None:
            async with sockets:
                report(address, await self._attempt(address, periods[address], batch))

        await asyncio.gather(*map(attempt, periods))

    async def _attempt(
        self, address: str, periods: list[Period] | None, batch: _Batch
    ) -> Answer | str:
        """Serves one host. Returns why that failed, or else any answer, or ""."""
        try:
            return await self._serve(address, periods, batch)
        except Error as error:
            return str(error)
        except ssl.SSLError:
            return f"{address} does not trust this controller; its TPU was made for another key"
        except (ValueError, msgspec.DecodeError):
            return f"what listens at {address} on port {self._port} is not this cluster's agent"
        except (OSError, asyncio.TimeoutError) as error:
            if isinstance(error, ConnectionRefusedError):  # Google's firewall drops, not refuses
                return (
                    f"no agent listens at {address} on TCP port {self._port}: it has not started "
                    "or has exited, or its TPU is of an earlier release"
                )
            number = getattr(error, "errno", None)
            cause = os.strerror(number) if number else "no answer"
            return (
                f"the controller cannot reach {address} ({cause}); "
                f"open the firewall from the controller to TCP port {self._port}"
            )

    async def _serve(
        self, address: str, periods: list[Period] | None, batch: _Batch
    ) -> Answer | str:
        """Calls the host, and hands it the new key if it trusts only the previous one."""
        try:
            return await self._call(address, periods, batch, batch.credentials)
        except ssl.SSLError:
            if batch.previous is None:
                raise
            await self._call(address, None, batch, batch.previous)
        outcome = await self._call(address, periods, batch, batch.credentials)
        log.info("%s has taken the new key", address)
        return outcome

    async def _call(
        self, address: str, periods: list[Period] | None, batch: _Batch, credentials: Credentials
    ) -> Answer | str:
        with socket.socket() as connection:
            connection.setblocking(False)
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            connect = asyncio.get_running_loop().sock_connect(connection, (address, self._port))
            await asyncio.wait_for(connect, _CONNECT_DEADLINE)
            async with batch.conversations:
                talk = _converse(connection, periods, batch, credentials)
                return await asyncio.wait_for(talk, wire.DEADLINE)


def _record(credentials: Credentials) -> Credentials | None:
    """Notes the key that hosts are about to be dialled with, and returns the one before it."""
    history = KeyHistory(MUNGE_KEY_COPY.parent)
    with suppress(OSError):  # `check` reports a folder that SlurmUser cannot write
        history.record(credentials.key)
    previous = history.previous()
    return derive(previous) if previous else None


async def _converse(
    connection: socket.socket, periods: list[Period] | None, batch: _Batch, credentials: Credentials
) -> Answer | str:
    """Answers the host's greeting. Sends nothing and raises ValueError if its ticket is wrong."""
    reader = asyncio.StreamReader(_LONGEST_LINE)
    transport, _ = await asyncio.get_running_loop().connect_accepted_socket(
        lambda: asyncio.StreamReaderProtocol(reader), connection, ssl=credentials.tls
    )
    try:
        greeting = msgspec.json.decode(await reader.readline(), type=wire.Greeting)
        if not hmac.compare_digest(greeting.ticket.encode(), credentials.trust.ticket.encode()):
            raise ValueError("wrong ticket")
        delivery = _delivery(greeting, batch.site, batch.credentials.key)
        is_outdated = credentials.trust != batch.credentials.trust
        extras = {
            "question": Question(time.time(), periods) if periods else None,
            "new_key": _new_key(batch.credentials) if is_outdated else None,
        }
        transport.write(msgspec.json.encode(vars(delivery) | extras) + b"\n")
        line = await reader.readline()  # with no question, the host hangs up once it has read all
    finally:
        transport.abort()
    if not periods:
        return ""
    answer = msgspec.json.decode(line, type=Answer) if line else None
    if answer is None or len(answer.summaries) != len(periods):
        raise Error("a host's agent has hung up with no answer; /run/slurm-tpu/link.log says why")
    return answer


def _delivery(greeting: wire.Greeting, site: Site, key: bytes) -> wire.Delivery:
    """Returns what the host asks for. Raises Error if a file is unreadable, as that may pass."""
    if unread := [path for path in greeting.files if path in site.unread]:
        raise Error(f"the controller cannot read {unread[0]}; SlurmUser needs to")
    wanted = (each for each in site.files if each.path in greeting.files)
    return wire.Delivery(
        key=base64.b64encode(key).decode() if greeting.key else "",
        files={each.path: file for each in wanted if (file := packed(each))},
    )


def _new_key(credentials: Credentials) -> wire.NewKey:
    key, trust = base64.b64encode(credentials.key).decode(), credentials.trust
    return wire.NewKey(key, trust.certificate, trust.ticket)


def _secret(key: bytes, purpose: str) -> bytes:
    return hmac.digest(key, f"slurm-tpu link {purpose}".encode(), "sha256")


def _self_signed(signer: Ed25519PrivateKey) -> x509.Certificate:
    """Makes a certificate that is valid at any time, as it lasts exactly as long as the key."""
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "slurm-tpu")])
    return x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=signer.public_key(),
        serial_number=1,
        not_valid_before=datetime(1970, 1, 1, tzinfo=timezone.utc),
        not_valid_after=datetime(9999, 12, 31, tzinfo=timezone.utc),
    ).sign(signer, None)


def _server_context(pem: bytes) -> ssl.SSLContext:
    """Returns a TLS context for the PEM, loaded from a file in memory so that no disk has it."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_3
    context.num_tickets = 0
    with open(os.memfd_create("slurm-tpu-link"), "wb", buffering=0) as file:
        file.write(pem)
        context.load_cert_chain(f"/proc/self/fd/{file.fileno()}")
    return context
