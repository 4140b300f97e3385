"""Why a batch script was never started. With no output file, its host had nowhere to say so."""

from pathlib import PurePosixPath

from slurm_tpu.config.model import Nodeset
from slurm_tpu.core.values.jobs import Job

_ON_EVERY_HOST = ("/dev", "/tmp")


def launch_failure(job: Job, nodeset: Nodeset) -> str:
    """The likely cause and the fix, or "" if the job was launched."""
    if not job.unopened:
        return ""
    shared = _mounted_folders(nodeset)
    for path in map(PurePosixPath, job.unopened):
        if not any(map(path.is_relative_to, (*shared, *_ON_EVERY_HOST))):
            return (
                f"not launched, as it could not open {path}: TPU hosts have"
                f" {', '.join(shared) or 'no shared folder'}, and not your {path.parent};"
                " choose other paths with -D and -o"
            )
    return (
        f"not launched, as it could not open {' or '.join(job.unopened)}; see that the folder"
        " exists, and that you may write to it"
    )


def _mounted_folders(nodeset: Nodeset) -> list[str]:
    return [
        *(storage.local_mount for storage in nodeset.network_storage),
        *(disk.mount for disk in nodeset.data_disks if disk.mount),
        *(mount.target for mount in nodeset.container.mounts),
    ]
