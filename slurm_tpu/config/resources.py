"""Checks names and addresses by the rules of Google, Slurm and Docker.

A Google resource may be given by bare name, by path or by self link. Its function here returns the
full path, and raises Invalid for anything else.
"""

import ipaddress
import re

from slurm_tpu.config.document import Invalid, quoted
from slurm_tpu.config.model import Reservation
from slurm_tpu.config.shapes import Scalar, matching

ANY_RESERVATION = "-"
_PROJECT = r"[a-z0-9][a-z0-9.:-]{0,99}"
_REGION = r"[a-z]+-[a-z]+[0-9]+"
_ZONE = rf"{_REGION}-[a-z][a-z0-9]*"
_NAME = r"[a-z](?:[a-z0-9-]{0,61}[a-z0-9])?"
_LINK = r"^(?:(?:https:)?//[a-z.]+/(?:compute/)?(?:(?:v[0-9]\w*|alpha|beta)/)?|/)(?=projects/)"
_IN_PROJECT = rf"(?:projects/(?P<project>{_PROJECT})/)?"
_SLURMCTLD_PORT = 6817
_HOST = r"(?:[A-Za-z0-9_][A-Za-z0-9_.-]{0,252}|\[[0-9A-Fa-f:.]+\])"
_PROXY_SERVER = (
    r"(?P<host>[\w-]{1,63}(\.[\w-]{1,63})*\.?|\[(?P<v6>[0-9A-Fa-f:.]+)\])(:(?P<port>\d{1,5}))?/?"
)
# Docker would refuse any other form, but only on a TPU that is already billed.
_REGISTRY = r"[A-Za-z0-9][A-Za-z0-9.-]{0,252}(:[0-9]{1,5})?"
_IMAGE_PART = r"[a-z0-9][a-z0-9._-]*"
_IMAGE = (
    rf"({_REGISTRY}/)?{_IMAGE_PART}(/{_IMAGE_PART})*(:\w[\w.-]{{0,127}})?(@sha256:[0-9a-f]{{64}})?"
)
_SCOPE_PREFIX = "https://www.googleapis.com/auth/"
_OUR_PREFIXES = ("slurm_tpu_", "slurm-tpu-")
_OUR_METADATA = (
    "startup-script",
    "startup-script-url",
    "slurm_docker_image",
    "enable-guest-attributes",
)
_GOOGLES_METADATA = (
    *("accelerator-type", "agent-worker-number", "instance-id", "tpu-env"),
    "worker-network-endpoints",
)


def region_of(zone: str) -> str:
    return zone.rpartition("-")[0]


def worker_account(project: str) -> str:
    """Returns the email of the account that hosts act as when the config names none.

    Google writes a domain-scoped project, DOMAIN:NAME, as NAME.DOMAIN in an email.
    """
    domain, _, name = project.rpartition(":")
    home = f"{name}.{domain}" if domain else name
    return f"slurm-worker@{home}.iam.gserviceaccount.com"


def network(text: str, project: str) -> str:
    parts = _parts(
        text,
        rf"(?:{_IN_PROJECT}global/networks/)?(?P<name>{_NAME})",
        "network",
        "projects/PROJECT/global/networks/NAME",
    )
    return f"projects/{parts['project'] or project}/global/networks/{parts['name']}"


def subnetwork(text: str, project: str, zone: str) -> str:
    parts = _parts(
        text,
        rf"(?:{_IN_PROJECT}regions/(?P<region>{_REGION})/subnetworks/)?(?P<name>{_NAME})",
        "subnetwork",
        "projects/PROJECT/regions/REGION/subnetworks/NAME",
    )
    region = region_of(zone)
    if zone and parts["region"] not in (None, region):
        cause = f"the subnetwork is in {parts['region']}, but the zone is {zone}"
        raise Invalid(cause, f"use a subnetwork in {region}")
    return f"projects/{parts['project'] or project}/regions/{region}/subnetworks/{parts['name']}"


def disk(text: str, project: str, zone: str) -> str:
    parts = _parts(
        text,
        rf"(?:{_IN_PROJECT}zones/(?P<zone>{_ZONE})/disks/)?(?P<name>{_NAME})",
        "zonal disk",
        "projects/PROJECT/zones/ZONE/disks/NAME",
    )
    if zone and parts["zone"] not in (None, zone):
        cause = f"the disk is in {parts['zone']}, but the zone is {zone}"
        raise Invalid(cause, "a TPU can attach only disks of its own zone")
    return f"projects/{parts['project'] or project}/zones/{zone}/disks/{parts['name']}"


def reservation(text: str, project: str, zones: tuple[str, ...]) -> Reservation:
    """Returns the reservation that the text names, with its block or sub-block if it has one."""
    block = r"reservationBlocks/[\w-]{1,128}(?:/reservationSubBlocks/[\w-]{1,128})?"
    owner = rf"projects/(?P<project>{_PROJECT})/(?:(?:zones|locations)/(?P<zone>{_ZONE})/)?"
    parts = _parts(
        text,
        rf"(?:{owner}reservations/)?(?P<name>[A-Za-z0-9-]{{1,128}})(?:/(?P<block>{block}))?",
        "reservation",
        "projects/OWNER/[zones/ZONE/]reservations/NAME[/reservationBlocks/BLOCK]",
    )
    if parts["zone"] and zones and zones != (parts["zone"],):
        cause = f"the reservation is in zone {parts['zone']}, not {' and '.join(zones)}"
        raise Invalid(
            cause, f"correct the path, or give its capacity entry zones: [{parts['zone']}]"
        )
    owning = parts["project"] or project
    return Reservation(project=owning, name=parts["name"], block=parts["block"] or "")


def image(text: str, project: str) -> str:
    parts = _parts(
        text,
        rf"(?:{_IN_PROJECT}global/images/)?(?P<name>(?:family/)?{_NAME})",
        "boot image",
        "projects/PROJECT/global/images/[family/]NAME",
    )
    return f"projects/{parts['project'] or project}/global/images/{parts['name']}"


def kms_key(text: str, zones: list[str]) -> str:
    """Returns a Cloud KMS key's path. A key in one region serves only the zones of that region."""
    parts = _parts(
        text,
        rf"(?P<path>projects/{_PROJECT}/locations/(?:(?P<region>{_REGION})|[a-z0-9-]+)"
        r"/keyRings/[\w-]{1,63}/cryptoKeys/[\w-]{1,63})",
        "Cloud KMS key",
        "projects/PROJECT/locations/REGION/keyRings/RING/cryptoKeys/KEY",
        echo=False,  # it may be a key itself, pasted by mistake
        bare=False,
    )
    for zone in zones:
        if parts["region"] not in (None, region_of(zone)):
            cause = f"the key is in {parts['region']}, so it cannot encrypt a disk in {zone}"
            raise Invalid(cause, "give each region a nodeset and a key of its own")
    return parts["path"]


def secret(text: str, project: str) -> str:
    parts = _parts(
        text,
        rf"(?:projects/(?P<project>{_PROJECT})/secrets/)?(?P<name>[\w-]{{1,255}})"
        r"(?:/versions/(?P<version>[\w-]+))?",
        "secret",
        "projects/PROJECT/secrets/NAME[/versions/N]",
        echo=False,  # it may be the key itself, pasted by mistake
    )
    owner = parts["project"] or project
    if not owner:
        raise Invalid("a bare name needs project_id at the top", "or give the secret's full path")
    return f"projects/{owner}/secrets/{parts['name']}/versions/{parts['version'] or 'latest'}"


def label_key(text: str) -> str:
    if text.startswith("slurm_tpu_"):
        raise Invalid("labels that begin slurm_tpu_ are set by slurm-tpu", "rename it")
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", text):
        fix = "use up to 63 lower-case letters, digits, _ and -, beginning with a letter"
        raise Invalid("not a label's key", fix)
    return text


def metadata_key(text: str) -> str:
    if text in _OUR_METADATA or text.startswith(_OUR_PREFIXES):
        fix = "remove it; put set-up work in the image or a service"
        raise Invalid("slurm-tpu boots its workers with this key", fix)
    if text in _GOOGLES_METADATA:
        raise Invalid("Google sets this key on each worker", "remove it")
    if not re.fullmatch(r"[\w-]{1,128}", text, re.ASCII):
        raise Invalid("not a metadata key", "use up to 128 letters, digits, _ and -")
    return text


def pool_name(text: str) -> str:
    if not re.fullmatch(r"[a-z][a-z0-9_-]{0,62}", text):
        fix = "use up to 63 lower-case letters, digits, _ and -, beginning with a letter"
        raise Invalid(f"{quoted(text)} is not a pool's name", fix)
    return text


def pool_name_for(reservation: str) -> str:
    """Returns a name for a reservation's pool: the reservation's own if it is valid for one."""
    name = re.sub(r"^.*reservations/|/.*$", "", reservation).lower()
    return name if re.fullmatch(r"[a-z][a-z0-9-]{0,59}", name) and name != "null" else "shared"


def env_key(text: str) -> str:
    if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", text):
        raise Invalid("not a variable's name", "use letters, digits and _")
    return text


def _parts(
    text: str, pattern: str, what: str, path: str, *, echo: bool = True, bare: bool = True
) -> re.Match[str]:
    match = re.fullmatch(pattern, re.sub(_LINK, "", text).removesuffix("/"), re.ASCII)
    if not match:
        shown = quoted(text) if echo else "this"
        forms = f"NAME, {path}" if bare else path
        raise Invalid(f"{shown} does not name a {what}", f"write {forms} or a self link")
    return match


def _id_part(text: str) -> str:
    """Accepts a name that can be part of a TPU's id, a label's value and a host's name."""
    if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", text):
        fix = "use lower-case letters, digits and single hyphens, beginning with a letter"
        raise Invalid(f"{quoted(text)} cannot be part of a TPU's id", fix)
    return text


def _nodeset_name(text: str) -> str:
    if text in ("default", "all"):
        raise Invalid(f"Slurm gives the name {text} a meaning of its own", "choose another")
    return _id_part(text)


def _host_and_port(text: str, default_port: int) -> str:
    match = re.fullmatch(rf"({_HOST})(?::([0-9]{{1,5}}))?", text)
    if not match or not 0 < int(match[2] or default_port) < 65536:
        raise Invalid(f"{quoted(text)} is not HOST or HOST:PORT")
    return f"{match[1]}:{match[2] or default_port}"


def _proxy(text: str) -> str:
    """Returns a proxy's URL with its port. No error quotes the text, which may hold a password."""
    if not text.lower().startswith("http://"):
        raise Invalid("must begin with http://", "gRPC supports no other kind of proxy")
    login, at, server = text[len("http://") :].rpartition("@")
    if not re.fullmatch(r"[\w.~%!$&'()*+,;=:@-]*", login, re.ASCII):
        fix = "percent-encode it, such as %2F for /"
        raise Invalid("the user or password holds a character that a URL cannot", fix)
    match = re.fullmatch(_PROXY_SERVER, server, re.ASCII)
    if not match or not 0 < int(match["port"] or 80) < 65536 or not _is_ipv6(match["v6"] or "::"):
        raise Invalid("is not a proxy's URL", "write http://[USER:PASSWORD@]HOST[:PORT]")
    return f"http://{login}{at}{match['host']}:{match['port'] or 80}"


def _is_ipv6(text: str) -> bool:
    try:
        ipaddress.IPv6Address(text)
    except ValueError:
        return False
    return True


def _address(text: str) -> str:
    try:
        return str(ipaddress.ip_address(text))
    except ValueError:
        raise Invalid(f"{quoted(text)} is not a numeric IP address") from None


def _scope(text: str) -> str:
    if not re.fullmatch(r"(https://[\w./-]+|[\w.-]+)", text, re.ASCII):
        raise Invalid(f"{quoted(text)} is not an OAuth scope", "cloud-platform is the usual one")
    return text if text.startswith("https://") else _SCOPE_PREFIX + text


def _label_value(text: str) -> str:
    if not re.fullmatch(r"[a-z0-9_-]{0,63}", text):
        fix = "use up to 63 lower-case letters, digits, _ and -"
        raise Invalid(f"{quoted(text)} is not a label's value", fix)
    return text


CLUSTER = Scalar(_id_part)
NODESET = Scalar(_nodeset_name)
CONTROLLER = Scalar(lambda text: _host_and_port(text, _SLURMCTLD_PORT))
GRPC_TARGET = Scalar(lambda text: _host_and_port(text, 443))
PROXY = Scalar(_proxy)
ADDRESS = Scalar(_address)
SCOPE = Scalar(_scope)
LABEL_VALUE = Scalar(_label_value, {"type": ["string", "number", "boolean"]}, verbatim=True)
PROJECT = matching(_PROJECT, "a project id", "use its id, not its display name")
REGION = matching(_REGION, "a region", "write one such as us-east5", lower=True)
ZONE = matching(_ZONE, "a zone", "write one such as us-east5-b", lower=True)
TAG = matching(_NAME, "a network tag", "use up to 63 lower-case letters, digits and -")
SERVICE = matching(r"[a-z0-9][a-z0-9_.-]{0,62}", "a service's name", "use a-z, 0-9, _ . and -")
FS_TYPE = matching(r"[a-z][a-z0-9_.-]{0,31}", "a file system", "write nfs or gcsfuse", lower=True)
IMAGE = matching(_IMAGE, "an image", "write REGISTRY/NAME:TAG, with NAME in lower case")
JOB_IMAGES = matching(
    rf"{_IMAGE}|{_REGISTRY}/({_IMAGE_PART}/)*",
    "an image or a folder of them",
    "write REGISTRY/NAME, or REGISTRY/PATH/ for all below it, with no *",
)
EMAIL = matching(r"default|[\w.+-]+@[\w.-]+", "a service account's email")
URL = matching(rf"https?://{_HOST}(:[0-9]{{1,5}})?([/?][!-~]*)?", "an http or https URL")
SERVER = matching(rf"\$controller|{_HOST}", "a host's name or address")
VERSION = matching(r"[A-Za-z0-9][\w.-]{0,99}", "a version", "use letters, digits, . and -")
