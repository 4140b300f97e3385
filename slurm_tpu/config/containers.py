"""The job container and the services beside it."""

import re

from slurm_tpu.config.model import Container, Mount, Probe, Service
from slurm_tpu.config.shapes import Section

_TPU_DEVICES = r"/|/dev|/dev/accel.*|/dev/vfio.*"
_PROBES = ("http", "tcp", "command")


def container(section: Section, *, has_tpu: bool) -> Container:
    ulimits = section.section("ulimits").values
    settings = section.pick("privileged", "shm_size")
    return Container(
        ulimits={name: limit.replace("unlimited", "-1") for name, limit in ulimits.items()},
        env=section.section("env").values,
        mounts=_mounts(section, has_tpu=has_tpu),
        **settings,
    )


def services(nodeset: Section) -> tuple[Service, ...]:
    found: list[Service] = []
    for section in nodeset.get("services", ()):
        service = _service(section)
        owner = next((other for other in found if other.tpu), None)
        if service.name and any(other.name == service.name for other in found):
            section.refuse("name", f"two services are named {service.name}", "rename one")
        if service.tpu and owner:
            cause = (
                f"services {owner.name} and {service.name} both ask for the TPU, "
                "which serves one process at a time"
            )
            section.refuse("tpu", cause, "keep tpu: true on one")
        found.append(service)
    return tuple(found)


def _service(section: Section) -> Service:
    return Service(
        name=section.get("name", ""),
        image=section.get("image", ""),
        env=section.section("env").values,
        mounts=_mounts(section, has_tpu=section.get("tpu", False)),
        readiness=_probe(section.section("readiness")),
        **section.pick("command", "tpu", "workers"),
    )


def _probe(section: Section) -> Probe | None:
    if not section.places:
        return None
    kinds = [kind for kind in _PROBES if section.written(kind) and section.get(kind) != ()]
    if len(kinds) != 1:
        section.place.refuse("needs exactly one of http, tcp and command")
    return Probe(**section.values)


def _mounts(parent: Section, *, has_tpu: bool) -> tuple[Mount, ...]:
    mounts: dict[str, Mount] = {}
    for section in parent.get("mounts", ()):
        source = section.get("source")
        if source is None:
            continue
        target = section.get("target", source)
        if not has_tpu and re.fullmatch(_TPU_DEVICES, source):
            cause = f"{source} holds the TPU devices, which belong to another container"
            section.refuse("source", cause, "mount something narrower")
        if target == "/" or target in mounts:
            section.refuse("target", f"{target} is already taken", "choose another folder")
        mounts[target] = Mount(source=source, target=target, **section.pick("read_only"))
    return tuple(mounts.values())
