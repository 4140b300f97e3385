"""Checks the site's settings for things that its own nodes have and TPU workers lack.

Workers are sent the site's files, so every such setting applies to them too.
"""

import glob
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.checks.finding import (
    SLURM,
    Finding,
    Level,
    error,
    error_at,
    note,
    warning,
    warning_at,
)
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.slurm.site_conf import SiteConf, read_text

_PLUGIN = re.compile(r"^[ \t]*(required|optional)[ \t]+(\S+)", re.MULTILINE)
_INCLUDE = re.compile(r"^[ \t]*include[ \t]+(\S+)", re.MULTILINE)
_WITHOUT_PLUGIN = {
    "required": "requires {}, so slurmd will not start on a TPU host without it",
    "optional": "names {}, so srun prints errors on a TPU host without it",
}
_BASE_PATH_SETTINGS = {
    "tmpfs": ("job_container.conf", "AutoBasePath=true"),
    "linux": ("namespace.yaml", "auto_base_path: true"),
}
_MAKES_BASE_PATH = re.compile(r"^[^#\n]*auto_?base_?path\W+true", re.IGNORECASE | re.MULTILINE)


@dataclass(frozen=True)
class _Need:
    """What workers need for each item of `key` that `pattern` matches in full, ignoring case."""

    key: str
    pattern: str
    problem: str
    fix: str
    level: Level = Level.WARNING
    packages: str = ""  # with which our Dockerfile builds a Slurm that meets the need


def _any_except(*harmless: str) -> str:
    """Returns a pattern for any value but these, with or without a plugin's prefix."""
    return rf"(?!(\w+/)?({'|'.join(harmless)})$).+"


def _built_with(key: str, pattern: str, library: str, packages: str) -> _Need:
    problem = f"needs a Slurm built with {library} on TPU hosts, or slurmd or its steps fail there"
    return _Need(key, pattern, problem, _build_with(packages), packages=packages)


def _build_with(packages: str) -> str:
    return f"build `slurm-tpu print dockerfile` with --build-arg PACKAGES='{packages}'"


def _in_image(key: str, pattern: str, thing: str) -> _Need:
    return _Need(
        key, pattern, f"needs {thing} on every worker", "put it in the image or on a share"
    )


def _hardware(key: str, pattern: str, thing: str) -> _Need:
    problem = f"needs {thing}, which a TPU host lacks, so slurmd or its steps may fail there"
    return _Need(key, pattern, problem, f"try a TPU job, and remove {key} if it fails")


_SLURM_CONF = (
    _built_with(
        "AcctGatherEnergyType",
        r"(\w+/)?(ipmi|xcc)",
        "FreeIPMI",
        "libfreeipmi-dev libipmimonitoring-dev",
    ),
    _built_with("AcctGatherInterconnectType", r"(\w+/)?ofed", "OFED", "libibmad-dev libibumad-dev"),
    _hardware("SwitchType", _any_except("none"), "that interconnect"),
    _hardware("CoreSpecPlugin", _any_except("none"), "a Cray system"),
    _built_with("AcctGatherProfileType", r"(\w+/)?hdf5", "HDF5", "libhdf5-dev hdf5-helpers"),
    _in_image("AcctGatherProfileType", r"(\w+/)?hdf5", "the ProfileHDF5Dir of acct_gather.conf"),
    _built_with("AcctGatherProfileType", r"(\w+/)?influxdb", "libcurl", "libcurl4-openssl-dev"),
    _built_with("MpiDefault", ".*pmix.*", "PMIx", "libpmix-dev"),
    _in_image(
        "CliFilterPlugins", _any_except("none", "lua", "syslog", "user_defaults"), "that plugin"
    ),
    _in_image("TLSType", _any_except("none"), "a Slurm built with s2n, and a certificate,"),
    _in_image("NodeFeaturesPlugins", ".+", "each of that plugin's helper programs"),
    _in_image("DefRuntimePlugin", _any_except("none", "oci"), "that plugin"),
    _in_image("RelayIOPlugin", _any_except("none"), "a program that reads its socket"),
    _hardware("TaskPlugin", r"(\w+/)?resctrl", "resctrl's groups"),
    _in_image("PrEpPlugins", _any_except("script"), "that plugin"),
    _Need(
        "UsePAM",
        "1|yes|true",
        "does nothing on TPU hosts, unless their Slurm is built with PAM and they have your rules",
        f"{_build_with('libpam0g-dev')}, on a base image that has /etc/pam.d/slurm",
    ),
    _Need(
        "PlugStackConfig",
        "/.+",
        "is not sent to workers, so their jobs run without those plugins",
        "put that file and its plugins in the image, if TPU jobs need them",
    ),
    _Need(
        "CommunicationParameters",
        "DisableIPv4",
        "cuts off the workers, which are reached by IPv4",
        "remove DisableIPv4",
        Level.ERROR,
    ),
    _Need(
        "SlurmdUser",
        _any_except("root", "0"),
        "stops slurmd on workers, where it runs as root",
        "remove SlurmdUser",
        Level.ERROR,
    ),
)
_CGROUP_CONF = (
    _Need(
        "CgroupPlugin",
        r"(\w+/)?v1",
        "stops slurmd on a TPU host that has cgroup v2",
        "set CgroupPlugin=autodetect, which finds v1 on your own nodes",
    ),
    _Need(
        "CgroupMountpoint",
        "(?!/sys/fs/cgroup/?$).+",
        "does not exist on workers, whose cgroups are at /sys/fs/cgroup",
        "remove CgroupMountpoint",
    ),
    _Need(
        "CgroupSlice",
        _any_except(r"system\.slice"),
        "does not exist on workers, which have system.slice and no systemd",
        "remove CgroupSlice",
    ),
)


def worker_needs(target: Target) -> Iterator[Finding]:
    yield from _key_mismatch(target)
    yield from _unmet_needs(target.site, _SLURM_CONF)
    cgroup = SiteConf(target.site.path.with_name("cgroup.conf"), target.files.cgroup)
    yield from _unmet_needs(cgroup, _CGROUP_CONF)
    yield from _base_paths(target)
    yield from _spank_plugins(target)


def image_packages(conf: SiteConf) -> list[str]:
    """Returns the packages that the workers' Slurm must be built with for this slurm.conf."""
    needs = (need for need in _SLURM_CONF if _words_with_need(conf, need))
    return [package for need in needs for package in need.packages.split()]


def _unmet_needs(conf: SiteConf, needs: tuple[_Need, ...]) -> Iterator[Finding]:
    for need in needs:
        if line := conf.line(need.key):
            for word in _words_with_need(conf, need):
                message = f"{line.where}: {need.key}={word} {need.problem}"
                yield Finding(need.level, SLURM, message, need.fix)


def _words_with_need(conf: SiteConf, need: _Need) -> list[str]:
    return [w for w in conf.words(need.key) if re.fullmatch(need.pattern, w, re.IGNORECASE)]


def _key_mismatch(target: Target) -> Iterator[Finding]:
    """Reports an AuthType or CredType that does not match the one key that workers get."""
    auth = target.config.auth
    uses_munge = auth.uses_munge
    if auth.handed_over:  # workers get the kind of key that the site has
        uses_munge = target.site.plugins("AuthType") != ["slurm"]
    kind, other = ("munge", "slurm") if uses_munge else ("slurm", "munge")
    for key, prefix in (("AuthType", "auth"), ("CredType", "cred")):
        (used, *_), line = target.site.plugins(key) or ["munge"], target.site.line(key)
        if used == kind:
            continue
        message = f"{key} is {prefix}/{used}, but workers are given a {kind} key"
        fix = f"set {key}={prefix}/{kind}"
        if key == "AuthType" and used == other:
            fix = f"remove auth from the config, or set auth.{other}_key_file instead"
        yield (
            error_at(line, message, fix)
            if line
            else error(SLURM, f"{target.site.path}: by default {message}", fix)
        )
        return


def _base_paths(target: Target) -> Iterator[Finding]:
    """Warns of a plugin that gives jobs their own /tmp, unless it makes the folder for that."""
    for key in ("JobContainerType", "NamespaceType"):
        line, (plugin, *_) = target.site.line(key), target.site.plugins(key) or ["none"]
        name, setting = _BASE_PATH_SETTINGS.get(plugin, ("", ""))
        if line and name and not _MAKES_BASE_PATH.search(_text(target.site.path.with_name(name))):
            message = f"{key}={target.site.get(key)} needs a base path that TPU hosts lack"
            yield warning_at(line, f"{message}, so no job starts there", f"set {setting} in {name}")


def _spank_plugins(target: Target) -> Iterator[Finding]:
    """Reports the SPANK plugins of plugstack.conf, and of the files that it includes."""
    path = target.site.path.with_name("plugstack.conf")
    yield from _plugins_that_hosts_load(path)
    for pattern in _INCLUDE.findall(_text(path)):
        files = [path.parent / name for name in sorted(glob.glob(pattern, root_dir=path.parent))]
        if files == [path.parent / pattern] and "/" not in pattern:  # Slurm sends such a file
            yield from _plugins_that_hosts_load(files[0])
        elif plugins := [name for file in files for _, name in _PLUGIN.findall(_text(file))]:
            message = f"TPU jobs run without {', '.join(plugins)}, as hosts are not sent {pattern}"
            fix = "if they need that, put those files and plugins in the image"
            yield note(SLURM, f"{path}: {message}", fix)


def _plugins_that_hosts_load(path: Path) -> Iterator[Finding]:
    for number, text in enumerate(_text(path).split("\n"), start=1):
        if plugin := _PLUGIN.match(text):
            message = f"{path.name} {_WITHOUT_PLUGIN[plugin[1]].format(plugin[2])}"
            fix = "put it in the image, or move the line to a file that is included by a pattern"
            yield warning(SLURM, f"{path}:{number}: {message}", fix)


def _text(path: Path) -> str:
    """Returns a file's text, or "" if it cannot be read, as slurmctld itself needs none of it."""
    try:
        return read_text(path)
    except UsageError:
        return ""
