"""The key and the private files that the controller hands to hosts."""

import os
import stat
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slurm_tpu.cli.checks.findings import Finding, error, ok, warning
from slurm_tpu.config.model import Config
from slurm_tpu.core.model.site import Hook, Site
from slurm_tpu.errors import Error
from slurm_tpu.hosts import keys
from slurm_tpu.worker.link import PORT


def check_key(config: Config, site: Site) -> Iterator[Finding]:
    """Checks that the key can be read. Only root can also tell whether its copy is current."""
    if not site.needs_link(config.auth):
        return
    yield from _closed_to_jobs(site)
    if os.geteuid() not in (0, site.slurm_uid):
        yield warning("key", "it was not checked", f"run this as root or {site.slurm_user}")
        return
    try:
        key = keys.read_credentials(site).key
    except Error as failure:
        yield error("key", str(failure))
        return
    with suppress(OSError):
        if site.auth == "munge" and Path(config.slurm.munge_key).read_bytes() != key:
            stale = f"{keys.MUNGE_KEY_COPY} differs from {config.slurm.munge_key}"
            yield error("key", f"{stale}, so no new host can join", keys.COPY_THE_KEY)
            return
    what = "the key" if config.auth.handed_over else "private hooks and included files"
    yield ok("key", f"booting hosts get {what} from this controller, on their TCP port {PORT}")


def _closed_to_jobs(site: Site) -> Iterator[Finding]:
    """Warns of private files that a job's own user may need, as hosts keep their owner and mode."""
    for file in site.files:
        for_root = isinstance(file, Hook) and file.run_by_root
        if file.private and not file.private.mode & stat.S_IROTH and not for_root:
            yield warning(
                "slurm",
                f"{file.path} has mode {file.private.mode:o} on hosts too, so a job fails if it"
                " needs that file and its user cannot read it",
                "if jobs need it, let every user read it on the controller",
            )
