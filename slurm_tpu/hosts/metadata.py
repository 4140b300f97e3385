"""The metadata that makes a new TPU's hosts join the cluster."""

import base64
import gzip
import io
import tarfile
from dataclasses import replace
from functools import cache
from importlib import resources
from pathlib import PurePosixPath

import msgspec

from slurm_tpu.config.accelerators import GENERATIONS
from slurm_tpu.config.model import (
    Api,
    Auth,
    CapacityEntry,
    Config,
    Mount,
    NetworkStorage,
    Nodeset,
    Service,
)
from slurm_tpu.core.model import controllers
from slurm_tpu.core.model.site import Hook, Include, Site
from slurm_tpu.core.model.slices import Slice
from slurm_tpu.errors import Error
from slurm_tpu.hosts import link
from slurm_tpu.worker import settings as wire

_VALUE_LIMIT = 256 * 1024  # bytes; Google's limit on one metadata value
_TOTAL_LIMIT = 500_000  # bytes; Google's limit on them all is 512 KB, with its own keys
_BUCKET_OPTIONS = "implicit_dirs,file_mode=666,dir_mode=777"  # root owns the files, not the jobs

# The agent is unpacked, because Python would compile a zip file again in each of its processes.
_STARTUP_SCRIPT = """\
#!/bin/sh
# Unpacks slurm-tpu's agent and runs it.
set -eu
agent=$(mktemp -d /run/slurm-tpu-agent.XXXXXX)
base64 -d <<'END' | gzip -d | tar -xmf - -C "$agent"
{payload}END
exec python3 -I "$agent"
"""


def worker_metadata(
    config: Config, slice_: Slice, zone: str, entry: CapacityEntry, site: Site, api: Api = Api.TPU
) -> dict[str, str]:
    """Returns all that we add to a TPU's metadata, which anyone who can list TPUs can read."""
    settings = _worker_settings(config, slice_, zone, entry, site)
    if api is Api.COMPUTE:
        settings = _on_compute(settings, slice_.nodeset)
    encoded = msgspec.json.encode(settings)
    others = (startup_script(), *slice_.nodeset.metadata, *slice_.nodeset.metadata.values())
    room = min(_VALUE_LIMIT, _TOTAL_LIMIT - sum(len(text.encode()) for text in others))
    if len(encoded) > room:
        copied = [hook.path for hook in settings.hooks if hook.file]
        copied += [path for path, file in settings.includes.items() if file]
        raise Error(
            f"nodeset {slice_.nodeset.name}: its settings and the site's hook scripts and "
            f"included files ({', '.join(copied) or 'none'}) "
            f"take {len(encoded)} bytes, and TPU metadata holds {room} of them. "
            "Move the bulk into the image or onto network_storage."
        )
    return {
        "startup-script": startup_script(),
        "slurm_docker_image": slice_.nodeset.docker_image,
        "enable-guest-attributes": "TRUE",
        wire.SETTINGS_KEY: encoded.decode(),
    }


@cache
def startup_script() -> str:
    """Returns the startup script, which holds the worker package.

    It holds no setting, so no shell ever sees one.
    """
    package = resources.files("slurm_tpu.worker")
    names = [file.name for file in package.iterdir() if file.name.endswith(".py")]
    names += [f"inside/{file.name}" for file in (package / "inside").iterdir()]
    members = {
        "__main__.py": b"from slurm_tpu.worker.agent import main\nraise SystemExit(main())\n",
        "slurm_tpu/__init__.py": b"",
        **{f"slurm_tpu/worker/{name}": (package / name).read_bytes() for name in sorted(names)},
    }
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", format=tarfile.USTAR_FORMAT) as tar:
        for name, content in members.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    payload = base64.encodebytes(gzip.compress(archive.getvalue(), compresslevel=6, mtime=0))
    return _STARTUP_SCRIPT.format(payload=payload.decode())


def _worker_settings(
    config: Config, slice_: Slice, zone: str, entry: CapacityEntry, site: Site
) -> wire.Settings:
    endpoints, secret = controllers.for_hosts(config, site), config.auth.key_secret
    _, nodeset = controllers.as_if_written(config, slice_.nodeset, endpoints)
    return wire.Settings(
        tpu=_tpu(slice_, zone, entry),
        slurm=wire.Slurm(
            controllers=list(endpoints),
            user=site.slurm_user,
            uid=site.slurm_uid,
            spool_dir=site.spool_dir,
            munge_socket=site.munge_socket,
            reboot_program=site.reboot_program,
            auth=_kind_of_key(config.auth, site),
            names={controller.name: controller.address for controller in site.controllers},
            port=site.port,
            bin_dir=config.slurm.bin_dir,
            plugin_dirs=list(site.plugin_dirs),
            scratch_dirs=list(site.scratch_dirs),
        ),
        key_url=secret and f"{config.endpoints.secret_manager.rstrip('/')}/v1/{secret}:access",
        key_file=config.auth.key_file,
        link=_link(config.auth, site),
        image=nodeset.docker_image,
        privileged=nodeset.container.privileged,
        shm_size=nodeset.container.shm_size,
        ulimits=nodeset.container.ulimits,
        env=nodeset.container.env,
        binds=_binds(nodeset.container.mounts),
        shares=[_share(storage) for storage in nodeset.network_storage],
        disks=[
            wire.Disk(n, disk.mount, disk.fs_type, disk.read_only, disk.format, disk.may_be_blank)
            for n, disk in enumerate(nodeset.data_disks, start=1)
            if disk.mount
        ],
        services=[_service(service) for service in nodeset.services],
        hooks=[wire.Hook(hook.key, hook.path, _public(hook)) for hook in site.hooks],
        preemption_signal=nodeset.preemption_signal,
        includes=_includes(site.includes, nodeset),
        power_off_after=0,
        job_images=bool(nodeset.job_images),
        share_hosts=nodeset.share_hosts,
    )


def _on_compute(settings: wire.Settings, nodeset: Nodeset) -> wire.Settings:
    """Returns the settings without the slice's name, so that slices can share a template."""
    return replace(
        settings,
        tpu=replace(settings.tpu, name="", runtime_version="", api=Api.COMPUTE.value),
        power_off_after=2 * nodeset.timeouts.resume_timeout + nodeset.keep_failed,
    )


def _tpu(slice_: Slice, zone: str, entry: CapacityEntry) -> wire.Tpu:
    accelerator = slice_.nodeset.accelerator
    return wire.Tpu(
        name=slice_.name,
        hosts=len(slice_.hosts),
        chips=accelerator.chips_per_host if accelerator.generation in GENERATIONS else 0,
        zone=zone,
        tier=entry.kind.value,
        accelerator_type=accelerator.name,
        topology=accelerator.topology,
        runtime_version=slice_.nodeset.runtime_version,
        api=Api.TPU.value,
        max_run_duration=entry.max_run_duration,
        ends_at=entry.ends_at,
    )


def _binds(mounts: tuple[Mount, ...]) -> list[wire.Bind]:
    return [wire.Bind(mount.source, mount.target, mount.read_only) for mount in mounts]


def _share(storage: NetworkStorage) -> wire.Share:
    source, options = storage.remote_mount, storage.mount_options
    if storage.fs_type == "gcsfuse":
        source, _, folder = source.removeprefix("gs://").strip("/").partition("/")
        parts = (options or _BUCKET_OPTIONS, "allow_other", folder and f"only_dir={folder}")
        options = ",".join(filter(None, parts))
    elif storage.server_ip:
        source = f"{storage.server_ip}:/{source.lstrip('/')}"
    return wire.Share(source, storage.local_mount, storage.fs_type, options)


def _service(service: Service) -> wire.Service:
    probe = service.readiness
    return wire.Service(
        name=service.name,
        image=service.image,
        command=list(service.command),
        env=service.env,
        binds=_binds(service.mounts),
        tpu=service.tpu,
        first_only=service.workers == "first",
        probe=wire.Probe(probe.http, probe.tcp, list(probe.command), probe.timeout)
        if probe
        else None,
    )


def _kind_of_key(auth: Auth, site: Site) -> str:
    if auth.handed_over:
        return site.auth
    return "munge" if auth.uses_munge else "slurm"


def _link(auth: Auth, site: Site) -> wire.Link | None:
    if site.trust is None:
        assert not site.needs_link(auth), "nothing is created without the key"
        return None
    private = [file.path for file in site.files if file.private]
    return wire.Link(site.trust.certificate, site.trust.ticket, auth.handed_over, private)


def _public(source: Hook | Include) -> wire.File | None:
    """Returns the packed file, or None if it is private, because every job can read metadata."""
    return None if source.private else link.packed(source)


def _includes(includes: tuple[Include, ...], nodeset: Nodeset) -> dict[str, wire.File | None]:
    """Returns the packed includes by path, except those that workers can read on a mount."""
    mounts = nodeset.mounted_folders
    return {
        include.path: _public(include)
        for include in includes
        if not any(map(PurePosixPath(include.path).is_relative_to, mounts))
    }
