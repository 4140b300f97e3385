"""Checks the cluster's key: the controller's copy of it, and the key that running hosts have."""

import os
import stat
from collections.abc import Iterator

from slurm_tpu.checks.finding import Finding, error, ok, warning
from slurm_tpu.config.model import Config
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import TpuState
from slurm_tpu.core.model.site import Hook, Site
from slurm_tpu.core.model.view import SliceView
from slurm_tpu.errors import Error
from slurm_tpu.hosts import link, rotation
from slurm_tpu.slurm.credentials import CredentialError
from slurm_tpu.slurm.hostlist import fold
from slurm_tpu.worker.link import PORT
from slurm_tpu.worker.questions import Period

_KEY = "key"
_SAVE_THE_JOB = "unless you can mend that at once, put the old key back until its job has ended"


def check_key(config: Config, site: Site) -> Iterator[Finding]:
    """Checks the key and the private files that the controller hands to hosts."""
    needed = site.needs_link(config.auth)
    yield from _closed_to_jobs(site)
    if os.geteuid() not in (0, site.slurm_uid):
        yield warning(_KEY, "it was not checked", f"run this as root or {site.slurm_user}")
        return
    try:
        key = link.read_credentials(site).key
    except Error as failure:
        lost = "no host can be asked what its chips do, or be given a rotated key"
        yield error(_KEY, str(failure)) if needed else warning(_KEY, f"{lost}: {failure}")
        return
    yield from _key_folder(site)
    if doubt := _unless_in_force(key, site, needed):
        yield doubt
    elif needed:
        what = "the key" if config.auth.handed_over else "private hooks and included files"
        yield ok(_KEY, f"booting hosts get {what} from this controller, on their TCP port {PORT}")


def check_hosts(views: list[SliceView], site: Site, dialler: link.Link) -> Iterator[Finding]:
    """Reports the running hosts that are left with a key from before a rotation.

    It dials them as a pass does, so a host that can take the new key has it afterwards.
    """
    outdated = {
        view.name: tpu.addresses or tuple(tpu.vms)
        for view in views
        if (tpu := view.cloud_slice)
        and tpu.state is TpuState.READY
        and labels.has_other_key(tpu.labels, site)
    }
    no_questions = {address: list[Period]() for each in outdated.values() for address in each}
    calls = dialler.ask(no_questions, site) if no_questions else {}
    stale = {
        name: failure
        for name, addresses in outdated.items()
        if (failure := next(filter(None, (calls[each].result() for each in addresses)), None))
    }
    for name, failure in stale.items():
        message = (
            f"its hosts may still have the old key, and Slurm will then end its job: {failure}"
        )
        yield error(name, message, _SAVE_THE_JOB)
    if served := [name for name in outdated if name not in stale]:
        yield ok(_KEY, f"{fold(served)} took the new key, and will be replaced once idle")
    yield from _silent_hosts([view for view in views if view.name not in outdated])


def _unless_in_force(key: bytes, site: Site, needed: bool) -> Finding | None:
    try:
        if rotation.is_in_force(key, site):
            return None
    except CredentialError as failure:
        return warning(_KEY, f"cannot tell whether hosts get the key that Slurm uses: {failure}")
    if site.auth == "munge":
        cause, fix = f"{link.MUNGE_KEY_COPY} is not the key that munged uses", link.COPY_THE_KEY
    else:
        cause, fix = "slurmctld has yet to read the key beside slurm.conf", "restart slurmctld"
    if needed:
        return error(_KEY, f"{cause}, so running hosts are cut off and no new one can join", fix)
    return warning(_KEY, f"{cause}, so running hosts cannot be given that key", fix)


def _key_folder(site: Site) -> Iterator[Finding]:
    folder = link.MUNGE_KEY_COPY.parent
    if not folder.is_dir() or folder.stat().st_uid != site.slurm_uid:
        yield warning(
            _KEY,
            f"{site.slurm_user} does not own {folder}, so a rotation would end running jobs",
            f"install -d -o {site.slurm_user} {folder}",
        )


def _silent_hosts(views: list[SliceView]) -> Iterator[Finding]:
    """Warns of hosts that are up and do not answer Slurm, whose labels show no rotation."""
    ready = (host for view in views if view.state is TpuState.READY for host in view.hosts)
    if silent := [h.name for h in ready if h.registered and "not_responding" in h.flags]:
        yield warning(
            "hosts",
            f"{fold(silent)} should be up, but Slurm gets no answer from there",
            "check that they have Slurm's key, and the firewall from the controller to SlurmdPort",
        )


def _closed_to_jobs(site: Site) -> Iterator[Finding]:
    """Warns of private files that a job's user may need, as hosts keep their owner and mode."""
    for file in site.files:
        for_root = isinstance(file, Hook) and file.run_by_root
        if file.private and not file.private.mode & stat.S_IROTH and not for_root:
            yield warning(
                "slurm",
                f"{file.path} has mode {file.private.mode:o} on hosts too, so a job fails if it"
                " needs that file and its user cannot read it",
                "if jobs need it, let every user read it on the controller",
            )
