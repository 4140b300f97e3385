"""The controller: Slurm's configuration against ours, our folders, and the reconciler."""

import time
from collections.abc import Generator, Iterator
from pathlib import Path

from slurm_tpu.cli.checks.findings import Finding, Level, error, ok, warning
from slurm_tpu.cli.checks.folders import check_folders
from slurm_tpu.cli.checks.key import check_key
from slurm_tpu.cli.checks.sharing import MOUNTS, check_sharing
from slurm_tpu.config.model import Config
from slurm_tpu.core.model.site import Site
from slurm_tpu.errors import Error
from slurm_tpu.slurm.client import Live, SlurmClient, read_live
from slurm_tpu.slurm.conf.checks import audit
from slurm_tpu.slurm.site_conf import SiteConf, find_slurm_conf
from slurm_tpu.state.folder import Folder
from slurm_tpu.state.heartbeat import Heartbeat


def check_controller(config: Config, config_path: Path) -> Generator[Finding, None, Site | None]:
    """Check Slurm and our folders. Returns the controller's identity, if it answered."""
    settings, site = yield from _slurm(config)
    user = (settings.get("SlurmUser") or "root").partition("(")[0] if settings else "slurm"
    yield from check_folders(config, config_path, user)
    yield from check_key(config, site) if site else ()
    slurms_hosts = settings.get_all("SlurmctldHost") if settings else []
    if len(slurms_hosts) > 1 or len(config.slurm.controller) > 1:
        saved_in = settings.get("StateSaveLocation") if settings else None
        yield check_sharing(config.state_dir, saved_in, MOUNTS.read_text(errors="replace"))
    yield check_reconciler(config, time.time())
    return site


def check_reconciler(config: Config, now: float) -> Finding:
    heartbeat = Heartbeat(Folder(Path(config.state_dir)))
    last = heartbeat.last()
    if last is not None and heartbeat.lately(now):
        return ok("reconciler", f"its last pass was {abs(now - last):.0f} s ago")
    when = "none has run" if last is None else f"its last pass was {(now - last) / 60:.0f} min ago"
    return warning(
        "reconciler",
        f"{when}; without it, static nodes stay down, and lost or leaked TPUs go unnoticed",
        "run `slurm-tpu reconcile --watch` as a service, as in docs/setup.md",
    )


def _slurm(config: Config) -> Generator[Finding, None, tuple[SiteConf | None, Site | None]]:
    """Audit Slurm. Returns its settings (in force, or else in its files) and its identity."""
    slurm_conf = find_slurm_conf()
    try:
        # Without a slurm.conf, scontrol would spend a minute looking for one in DNS.
        installation = audit.read_installation(slurm_conf)
    except Error as failure:
        yield error("slurm", str(failure), "run check on the controller, or set SLURM_CONF")
        return None, None
    live: Live | None = None
    site: Site | None = None
    try:
        live = read_live(config.slurm.bin_dir, slurm_conf)
        site = SlurmClient(config.slurm.bin_dir).site()
    except Error as failure:
        yield error("slurm", str(failure), "start slurmctld, and check slurm.bin_dir")
    findings = [
        Finding(Level(each.severity), "slurm", each.message, each.fix)
        for each in audit.audit(config, installation, live)
    ]
    settings = live.settings if live else installation.files.conf
    findings += _ports(config, settings)
    if live and all(finding.level is Level.NOTE for finding in findings):
        yield ok("slurm", "the running configuration matches the config")
    yield from findings
    return settings, site


def _ports(config: Config, settings: SiteConf) -> Iterator[Finding]:
    listening = settings.get("SlurmctldPort") or "6817"
    first, _, last = listening.partition("-")
    if not (first + last).isdecimal():
        return
    for controller in config.slurm.controller:
        if not int(first) <= int(controller.rpartition(":")[2]) <= int(last or first):
            message = f"workers will dial {controller}, but SlurmctldPort is {listening}"
            yield warning(
                "slurm", message, "correct slurm.controller, unless the port is forwarded"
            )
