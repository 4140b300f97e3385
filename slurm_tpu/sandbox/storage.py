"""Fills the storage that a config names with what the admin would have put there."""

from pathlib import Path

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.sandbox.namespace import write_file


def fill(folder: Path, config: Config, key: bytes) -> None:
    """Makes the key file and the folders that containers mount, on shares and boot images.

    Any other path stays missing, so that a boot fails here if it would on Google's images.
    """
    if path := config.auth.key_file:
        for place in _places(folder, path, config.nodesets):
            write_file(place, key, 0o400)
    users: dict[str, tuple[Nodeset, ...]] = {}
    for nodeset in config.nodesets:
        for mount in nodeset.container.mounts:
            users[mount.source] = (*users.get(mount.source, ()), nodeset)
    for path, nodesets in users.items():
        for place in _places(folder, path, nodesets):
            if not place.exists():
                place.mkdir(parents=True)


def _places(folder: Path, path: str, nodesets: tuple[Nodeset, ...]) -> set[Path]:
    """Returns where to put a file so that those nodesets' hosts find it at `path`.

    All hosts have one boot image here, so it gets only what each host's own image could hold.
    """
    shared = [(nodeset, _on_share(folder, Path(path), nodeset)) for nodeset in nodesets]
    places = {place for _, place in shared if place}
    images = {nodeset.boot_image for nodeset, place in shared if not place}
    if images and all(images):
        places.add(folder / "skeleton" / path.lstrip("/"))
    return places


def _on_share(folder: Path, path: Path, nodeset: Nodeset) -> Path | None:
    shares = {Path(each.local_mount): each.remote_mount for each in nodeset.network_storage}
    for local in (path, *path.parents):
        if local in shares:
            export = Path(shares[local].removeprefix("gs://").lstrip("/"))
            top = folder if export.parts[:1] == ("home",) else folder / "exports"
            return top / export / path.relative_to(local)
    return None
