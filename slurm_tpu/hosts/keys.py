"""The cluster's key on the controller, and the credentials that the link derives from it.

The same key always gives the same credentials. So none is stored, a backup controller agrees with
the primary, and an instance template keeps its digest.
"""

import hmac
import os
import ssl
from dataclasses import dataclass, field
from datetime import datetime, timezone
from functools import lru_cache
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey
from msgspec import structs

from slurm_tpu.core.model.site import Site, Trust
from slurm_tpu.errors import Error
from slurm_tpu.state.folder import Folder, Owner

# SlurmUser cannot read munged's own key. The copy is not in slurm.conf's folder, which sites share.
MUNGE_KEY_COPY = Path("/etc/slurm-tpu/munge.key")
COPY_THE_KEY = "run `sudo slurm-tpu render` on this controller"


@dataclass(frozen=True)
class Credentials:
    key: bytes = field(repr=False)
    trust: Trust
    tls: ssl.SSLContext


def copy_munge_key(source: Path, slurm_user: Owner | None) -> bool:
    """Makes SlurmUser's copy of the key, and returns whether it has changed. Raises OSError."""
    key = source.read_bytes()
    changed = not MUNGE_KEY_COPY.exists() or MUNGE_KEY_COPY.read_bytes() != key
    Folder(MUNGE_KEY_COPY.parent, slurm_user).replace(MUNGE_KEY_COPY.name, key, 0o400)
    return changed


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
        path, fix = Path(site.conf_dir, "slurm.key"), "SlurmUser must own it"
    try:
        key = path.read_bytes()
    except OSError as error:
        raise Error(f"cannot read the key for hosts, {path}: {error.strerror}; {fix}") from None
    if not key:
        raise Error(f"the key for hosts, {path}, is empty; {fix}")
    return derive(key)


@lru_cache(maxsize=2)
def derive(key: bytes) -> Credentials:
    """Returns the link's certificate, ticket and TLS context, all derived from the key."""
    signer = Ed25519PrivateKey.from_private_bytes(_secret(key, "certificate"))
    certificate = _self_signed(signer).public_bytes(serialization.Encoding.PEM)
    private = signer.private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    trust = Trust(certificate.decode(), _secret(key, "ticket").hex())
    return Credentials(key, trust, _server_context(certificate + private))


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
