"""Compares a fresh render of the config with the installed files and the running slurmctld."""

import os
from collections.abc import Iterator
from dataclasses import astuple, dataclass
from pathlib import Path

from slurm_tpu.checks import pools
from slurm_tpu.checks.finding import SLURM, Finding, error
from slurm_tpu.checks.slurm_conf import file_hazards, refusals, setting_hazards
from slurm_tpu.checks.topology import choose_topology
from slurm_tpu.config.model import Config
from slurm_tpu.core.model.pools import LICENSE_PREFIX
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm import hostlist, site_conf, version
from slurm_tpu.slurm.answers import parse_records
from slurm_tpu.slurm.client import Live
from slurm_tpu.slurm.render import install, settings, topology
from slurm_tpu.slurm.render.install import render
from slurm_tpu.slurm.render.nodes import partition_record
from slurm_tpu.slurm.render.settings import PROGRAM_KEYS, Setting, cluster_settings
from slurm_tpu.slurm.render.target import Programs, SiteFiles, Target
from slurm_tpu.slurm.site_conf import SiteConf, parse_lines

_RENDER = "run `sudo slurm-tpu install`"
_RESTART = "restart slurmctld"
_PARTITION_KEYS = (
    *("Nodes", "MinNodes", "MaxNodes", "OverSubscribe", "ExclusiveUser", "LLN"),
    *("Topology", "TRESBillingWeights"),
)


@dataclass(frozen=True)
class Installation:
    """The site's files and ours, as they are on disk."""

    files: SiteFiles
    ours: dict[str, str]  # the text of each rendered file that is there, by name
    lost_programs: tuple[str, ...] = ()  # named in slurm-tpu.conf, but not executable


def read_installation(slurm_conf: Path) -> Installation:
    """Reads the site's files and ours. Raises UsageError for a file that cannot be read."""
    files = install.read_site_files(slurm_conf)
    included = (site_conf.CONF_FILE, site_conf.TOPOLOGY_FILE, site_conf.GRES_FILE)
    texts = {name: install.text_if_any(slurm_conf.with_name(name)) for name in included}
    folder = Path(_notes(texts[site_conf.CONF_FILE] or "").get("folder", slurm_conf.parent))
    for name in (site_conf.GUARD_FILE, site_conf.PROLOG_FILE, site_conf.TOPOLOGY_YAML_FILE):
        texts[name] = install.text_if_any(folder / name)
    texts[site_conf.WHOLE_TOPOLOGY_FILE] = install.our_topology_yaml(slurm_conf.parent)
    ours = {name: text for name, text in texts.items() if text is not None}
    programs = astuple(_programs(ours.get(site_conf.CONF_FILE, "")))
    lost = tuple(path for path in programs if path and not os.access(path, os.X_OK))
    return Installation(files, ours, lost)


def audit(config: Config, installation: Installation, live: Live | None) -> list[Finding]:
    """Returns every finding about Slurm's configuration. Without `live`, only files count."""
    site = installation.files.conf
    try:
        target = _last_target(config, installation, live)
        found = refusals(target) or _differences(target, installation, live)
        return [*found, *_with_live_hazards(file_hazards(target), live, target)]
    except UsageError as failure:
        unreadable = error(SLURM, str(failure), f"fix that, {_RENDER}")
        return [unreadable, *_with_live_hazards(setting_hazards(site), live, None)]


def _differences(target: Target, installation: Installation, live: Live | None) -> list[Finding]:
    notes = _notes(installation.ours.get(site_conf.CONF_FILE, ""))
    if not {"folder", "slurm_version"} <= notes.keys():
        path = target.site.path.with_name(site_conf.CONF_FILE)
        return [error(SLURM, f"{path} is missing or damaged", _RENDER)]
    found = [*_stale(target, installation), *_missing_lines(target)]
    # slurmctld cannot be right while its files are wrong, so that would only add noise.
    return found if found or not live else list(_not_in_force(target, live))


def _with_live_hazards(
    in_files: Iterator[Finding], live: Live | None, target: Target | None
) -> list[Finding]:
    """Returns the hazards in the files, followed by those that only the running slurmctld has."""
    written = list(in_files)
    fixes = {finding.fix for finding in written}
    running = setting_hazards(live.settings, target) if live else ()
    return [*written, *(finding for finding in running if finding.fix not in fixes)]


def _notes(text: str) -> dict[str, str]:
    try:
        return site_conf.read_notes(text)
    except ValueError:
        return {}


def _programs(text: str) -> Programs:
    path = Path(site_conf.CONF_FILE)
    ours = SiteConf(path, tuple(parse_lines(text, path)))
    return Programs(*(ours.get(key) or "" for key in PROGRAM_KEYS))


def _last_target(config: Config, installation: Installation, live: Live | None) -> Target:
    """Returns a target for today's config and site, with the options of the last render, if any."""
    text = installation.ours.get(site_conf.CONF_FILE, "")
    notes = _notes(text)
    running = live.settings.get("SLURM_VERSION") if live else None
    release = running or notes.get("slurm_version")
    target = Target(
        config=config,
        files=installation.files,
        version=version.parse_version(release) if release else version.OLDEST,
        programs=_programs(text),
        folder=Path(notes.get("folder", installation.files.conf.path.parent)),
    )
    return choose_topology(target)


def _stale(target: Target, installation: Installation) -> Iterator[Finding]:
    fresh, installed = render(target), installation.ours
    if lost := installation.lost_programs:
        yield error(SLURM, f"slurmctld cannot run {', '.join(lost)}", _RENDER)
    if missing := [name for name in fresh if name not in installed]:
        yield error(SLURM, f"missing from {target.folder}: {', '.join(missing)}", _RENDER)
    if stale := [name for name, text in fresh.items() if installed.get(name, text) != text]:
        message = f"stale render of {', '.join(stale)}: the config, slurm.conf or Slurm has changed"
        yield error(SLURM, message, _RENDER)


def _missing_lines(target: Target) -> Iterator[Finding]:
    for step in install.manual_steps(target):
        yield error(SLURM, step.lack, f"in {step.file}, {step.action}: {step.line}")


def _not_in_force(target: Target, live: Live) -> Iterator[Finding]:
    running = live.settings
    differences = [
        f"{setting.key}={running.get(setting.key) or ''}, not {setting.value}"
        for setting in cluster_settings(target)
        if not _is_in_force(running, setting)
    ]
    differences += _removed_licenses(target, running)
    differences += _partition_differences(target, live)
    if target.uses_topology_conf:
        differences += _switch_differences(target, live)
    if differences:
        more = f", and {len(differences) - 5} more" if len(differences) > 5 else ""
        message = f"the running slurmctld has {'; '.join(differences[:5])}{more}"
        yield error(SLURM, message, _RESTART)


def _is_in_force(running: SiteConf, setting: Setting) -> bool:
    """Returns whether the running slurmctld has the setting.

    scontrol shows four settings in another form than slurm.conf has, so those are judged by their
    effect.
    """
    if setting.key == "SuspendTime":
        return not (running.get(setting.key) or "").isdecimal()
    if setting.key == "SuspendExcStates":
        return not settings.excludes_cloud(running)
    if setting.key == "SuspendExcNodes":
        return running.get(setting.key) is not None
    values = (value.removesuffix(" sec") for value in running.get_all(setting.key))
    have = {word.lower() for value in values for word in value.split(",")}
    wanted = ["cloud"] if setting.key == "PrivateData" else setting.value.lower().split(",")
    return have.issuperset(wanted)


def _removed_licenses(target: Target, running: SiteConf) -> Iterator[str]:
    wanted = pools.license_counts(target)
    for name in pools.parse_licenses(running.get("Licenses") or ""):
        if name.startswith(LICENSE_PREFIX) and name not in wanted:
            yield f"the license {name}, which no pool needs"


def _partition_differences(target: Target, live: Live) -> Iterator[str]:
    partitions = parse_records(live.partitions, "PartitionName")
    for nodeset in target.nodesets:
        running = partitions.get(nodeset.name)
        if running is None:
            yield f"no partition {nodeset.name}"
            continue
        if running.get("Exclusive") == "NODE":  # how the newest releases show it
            running["OverSubscribe"] = "EXCLUSIVE"
        if nodeset.share_hosts and "Exclusive" in running:
            running["ExclusiveUser"] = "YES" if running["Exclusive"] == "USER" else "NO"
        running.setdefault("Topology", "")
        if target.config.slurm.billing:
            running.setdefault("TRESBillingWeights", "")
        wanted = {**partition_record(target, nodeset), "LLN": "NO"}
        for key in _PARTITION_KEYS:
            if key in wanted and key in running and running[key].lower() != wanted[key].lower():
                yield f"{key}={running[key]} on {nodeset.name}, not {wanted[key]}"


def _switch_differences(target: Target, live: Live) -> Iterator[str]:
    running = parse_records(live.topology, "SwitchName")
    wrong = [
        name
        for name, nodes in topology.switches(target).items()
        if running.get(name, {}).get("Nodes") != nodes
    ]
    if wrong:
        yield f"no switch, or another one, for the slices {hostlist.fold(wrong)}"
