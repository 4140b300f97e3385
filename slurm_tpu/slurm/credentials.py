"""Proves one user to another process, through whichever AuthType the cluster has.

A credential carries a payload, which ties it to one request. munge is asked through its commands,
and auth/slurm through the socket on which sackd and Slurm's daemons serve Slurm's own commands.
"""

import base64
import hashlib
import hmac
import json
import os
import re
import socket
import struct
import subprocess
from dataclasses import dataclass

import msgspec

from slurm_tpu.errors import Error
from slurm_tpu.slurm.site_conf import SiteConf
from slurm_tpu.words import printable

_TIMEOUT = 5
_SACK_FOLDERS = ("/run/slurm-{cluster}", "/run/slurm", "/run/slurmctld", "/run/slurmdbd")
_SACK_VERSION = 40 << 8  # that of Slurm 23.11, which brought auth/slurm
_SACK_CREATE, _SACK_VERIFY = 64001, 64002
_ANY_READER = 0xFFFFFFFF
# With these options, a munge credential is a header, an HMAC-SHA256 of the rest, and a plain body.
_PLAIN_CREDENTIAL = ("--cipher=none", "--zip=none", "--mac=sha256")
_HEADER_END, _MAC_END = 5, 37
_UID = re.compile(rb"^UID: +.*\(([0-9]+)\)$", re.MULTILINE)


class CredentialError(Error):
    """A credential could not be made, or proves nothing."""


class NoMungeError(CredentialError):
    """munge's commands are not on the PATH, so asking again would not help."""


@dataclass(frozen=True)
class Munge:
    options: tuple[str, ...] = ()

    def create(self, payload: bytes) -> str:
        return self._run("munge", payload).decode().strip()

    def verify(self, credential: str) -> tuple[int, bytes]:
        """Returns the uid that made the credential, and its payload."""
        metadata, _, payload = self._run("unmunge", credential.encode(), "--keys=UID").partition(
            b"\n"
        )
        if not (uid := _UID.match(metadata)):
            raise CredentialError("unmunge names no user")
        return int(uid[1]), payload.removeprefix(b"\n")

    def signs_with(self, key: bytes) -> bool:
        """Returns whether munged has this key. munge derives the key of its MAC by SHA-1."""
        text = self._run("munge", b"", *_PLAIN_CREDENTIAL).strip()
        signed = base64.b64decode(text.removeprefix(b"MUNGE:").removesuffix(b":"))
        mac_key = hashlib.sha1(key + b"2", usedforsecurity=False).digest()
        mac = hmac.digest(mac_key, signed[:_HEADER_END] + signed[_MAC_END:], "sha256")
        return hmac.compare_digest(mac, signed[_HEADER_END:_MAC_END])

    def _run(self, program: str, data: bytes, *options: str) -> bytes:
        try:
            done = subprocess.run(
                [program, *self.options, *options],
                input=data,
                capture_output=True,
                timeout=_TIMEOUT,
            )
        except FileNotFoundError as error:
            raise NoMungeError(f"cannot run {program}: {error}") from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise CredentialError(f"cannot run {program}: {error}") from None
        if done.returncode:
            raise CredentialError(printable(done.stderr.decode(errors="replace"), 200))
        return done.stdout


@dataclass(frozen=True)
class Sack:
    cluster_name: str

    def create(self, payload: bytes) -> str:
        reply = self._call(_SACK_CREATE, struct.pack("!II", _ANY_READER, len(payload)) + payload)
        if not (token := reply[4:].rstrip(b"\0")):
            raise CredentialError("Slurm's sack socket gave no token")
        return token.decode()

    def verify(self, credential: str) -> tuple[int, bytes]:
        """Returns the uid and the payload of a token whose signature Slurm accepts."""
        if not re.fullmatch(r"[\w-]+\.[\w-]+\.[\w-]+", credential, re.ASCII):
            raise CredentialError("the credential is no token of auth/slurm")
        token = credential.encode() + b"\0"
        if self._call(_SACK_VERIFY, struct.pack("!I", len(token)) + token) != bytes(4):
            raise CredentialError("Slurm does not accept the token")
        claims = json.loads(base64.urlsafe_b64decode(credential.split(".")[1] + "=="))
        return int(claims["uid"]), base64.b64decode(claims.get("payload", ""))

    def signs_with(self, key: bytes) -> bool:
        """Returns whether Slurm's daemon has this key. Its tokens are JWTs, signed by HS256."""
        signed, _, signature = self.create(b"").rpartition(".")
        mac = hmac.digest(key, signed.encode(), "sha256")
        return hmac.compare_digest(mac, base64.urlsafe_b64decode(signature + "=="))

    def _call(self, rpc: int, body: bytes) -> bytes:
        usual = (f"{each.format(cluster=self.cluster_name)}/sack.socket" for each in _SACK_FOLDERS)
        named = os.environ.get("SLURM_SACK_SOCKET")
        cause = ""
        for path in [named] if named else usual:
            try:
                with socket.socket(socket.AF_UNIX) as sack, sack.makefile("rb") as reply:
                    sack.settimeout(_TIMEOUT)
                    sack.connect(path)
                    sack.sendall(struct.pack("!HII", _SACK_VERSION, len(body) + 8, rpc) + body)
                    return reply.read()
            except OSError as error:
                cause = f"{path}: {error}"
        raise CredentialError(f"no sack socket answers ({cause})")


class _WebKey(msgspec.Struct, frozen=True):
    k: str  # base64, in either alphabet
    use: str = ""


class _KeySet(msgspec.Struct, frozen=True):
    keys: tuple[_WebKey, ...]


def default_key(jwks: bytes) -> bytes:
    """Returns the key of a slurm.jwks that Slurm signs with. Raises CredentialError.

    A daemon that has only this key, as its slurm.key, can talk to one that has the whole set.
    """
    try:
        keys = msgspec.json.decode(jwks, type=_KeySet).keys
        chosen = next((key for key in keys if key.use.lower() == "default"), None) or keys[0]
        return base64.urlsafe_b64decode(chosen.k + "==")
    except (msgspec.DecodeError, ValueError, IndexError):
        raise CredentialError('it is no JSON with "keys", each of which has a "k"') from None


def authority(conf: SiteConf) -> Munge | Sack:
    """Returns what makes and checks credentials here. Both may raise CredentialError."""
    if conf.plugins("AuthType") == ["slurm"]:
        return Sack((conf.get("ClusterName") or "").lower())
    named = re.search(r"(?:^|,)(?:socket=)?(/[^,]+)", conf.get("AuthInfo") or "")
    return Munge((f"--socket={named[1]}",) if named else ())
