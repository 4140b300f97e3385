"""The key that the controller hands to hosts."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from slurm_tpu.cli.checks.findings import Finding, error, ok
from slurm_tpu.config.model import Config
from slurm_tpu.core.values.site import Site
from slurm_tpu.errors import Error
from slurm_tpu.hosts import keys
from slurm_tpu.worker.link import PORT


def check_key(config: Config, site: Site) -> Iterator[Finding]:
    """Checks that the key can be read. Only root can also tell whether its copy is current."""
    if not site.needs_link(config.auth):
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
