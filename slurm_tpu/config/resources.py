"""Google's resources, named as people name them: bare, by path or by self link."""

import re

from slurm_tpu.config.model import Reservation
from slurm_tpu.config.problems import Invalid, quoted

PROJECT = r"[a-z0-9][a-z0-9.:-]{0,99}"
REGION = r"[a-z]+-[a-z]+[0-9]+"
ZONE = rf"{REGION}-[a-z][a-z0-9]*"
NAME = r"[a-z](?:[a-z0-9-]{0,61}[a-z0-9])?"
ANY_RESERVATION = "-"

_LINK = r"^(?:(?:https:)?//[a-z.]+/(?:compute/)?(?:(?:v[0-9]\w*|alpha|beta)/)?|/)(?=projects/)"
_IN_PROJECT = rf"(?:projects/(?P<project>{PROJECT})/)?"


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
        rf"(?:{_IN_PROJECT}global/networks/)?(?P<name>{NAME})",
        "network",
        "projects/PROJECT/global/networks/NAME",
    )
    return f"projects/{parts['project'] or project}/global/networks/{parts['name']}"


def subnetwork(text: str, project: str, zone: str) -> str:
    parts = _parts(
        text,
        rf"(?:{_IN_PROJECT}regions/(?P<region>{REGION})/subnetworks/)?(?P<name>{NAME})",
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
        rf"(?:{_IN_PROJECT}zones/(?P<zone>{ZONE})/disks/)?(?P<name>{NAME})",
        "zonal disk",
        "projects/PROJECT/zones/ZONE/disks/NAME",
    )
    if zone and parts["zone"] not in (None, zone):
        cause = f"the disk is in {parts['zone']}, but the zone is {zone}"
        raise Invalid(cause, "a TPU can attach only disks of its own zone")
    return f"projects/{parts['project'] or project}/zones/{zone}/disks/{parts['name']}"


def reservation(text: str, project: str, zones: tuple[str, ...]) -> Reservation:
    """A reservation, or a block or sub-block of one."""
    block = r"reservationBlocks/[\w-]{1,128}(?:/reservationSubBlocks/[\w-]{1,128})?"
    owner = rf"projects/(?P<project>{PROJECT})/(?:(?:zones|locations)/(?P<zone>{ZONE})/)?"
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
        rf"(?:{_IN_PROJECT}global/images/)?(?P<name>(?:family/)?{NAME})",
        "boot image",
        "projects/PROJECT/global/images/[family/]NAME",
    )
    return f"projects/{parts['project'] or project}/global/images/{parts['name']}"


def secret(text: str, project: str) -> str:
    parts = _parts(
        text,
        rf"(?:projects/(?P<project>{PROJECT})/secrets/)?(?P<name>[\w-]{{1,255}})"
        r"(?:/versions/(?P<version>[\w-]+))?",
        "secret",
        "projects/PROJECT/secrets/NAME[/versions/N]",
        echo=False,  # it may be the key itself, pasted by mistake
    )
    owner = parts["project"] or project
    if not owner:
        raise Invalid("a bare name needs project_id at the top", "or give the secret's full path")
    return f"projects/{owner}/secrets/{parts['name']}/versions/{parts['version'] or 'latest'}"


def _parts(text: str, pattern: str, what: str, path: str, *, echo: bool = True) -> re.Match[str]:
    match = re.fullmatch(pattern, re.sub(_LINK, "", text).removesuffix("/"), re.ASCII)
    if not match:
        shown = quoted(text) if echo else "this"
        raise Invalid(f"{shown} does not name a {what}", f"write NAME, {path} or a self link")
    return match
