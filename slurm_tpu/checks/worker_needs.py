"""Checks the site's settings for things that its own nodes have and TPU workers lack.

Workers are sent the site's files, so every such setting applies to them too.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from slurm_tpu.checks.finding import SLURM, Finding, Level, error, error_at, warning
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.slurm.site_conf import SiteConf

_REQUIRED_PLUGIN = re.compile(r"[ \t]*required[ \t]+(\S+)")


@dataclass(frozen=True)
class _Need:
    """What workers need for each item of `key` that `pattern` matches in full, ignoring case."""

    key: str
    pattern: str
    problem: str
    fix: str
    level: Level = Level.WARNING


def _any_except(*harmless: str) -> str:
    """Returns a pattern for any value but these, with or without a plugin's prefix."""
    return rf"(?!(\w+/)?({'|'.join(harmless)})$).+"


def _built_with(key: str, pattern: str, library: str) -> _Need:
    problem = f"needs a Slurm built with {library}, which etc/Dockerfile leaves out"
    return _Need(key, pattern, problem, f"build the image with {library}, or remove {key}")


def _in_image(key: str, pattern: str, thing: str) -> _Need:
    return _Need(
        key, pattern, f"needs {thing} on every worker", "put it in the image or on a share"
    )


def _hardware(key: str, pattern: str, thing: str) -> _Need:
    problem = f"needs {thing}, which a TPU host lacks, so slurmd or its steps may fail there"
    return _Need(key, pattern, problem, f"try a TPU job, and remove {key} if it fails")


def _namespaces(key: str) -> _Need:
    problem = "needs its BasePath on every worker, or no job starts there"
    fix = "set AutoBasePath=true, or give the TPU nodes BasePath=none, in the plugin's own file"
    return _Need(key, _any_except("none"), problem, fix)


_SLURM_CONF = (
    _hardware("AcctGatherEnergyType", _any_except("none"), "that power sensor and its library"),
    _hardware("AcctGatherFilesystemType", _any_except("none"), "a Lustre client"),
    _hardware("AcctGatherInterconnectType", _any_except("none"), "the network card that it counts"),
    _hardware("SwitchType", _any_except("none"), "that interconnect"),
    _hardware("CoreSpecPlugin", _any_except("none"), "a Cray system"),
    _built_with("AcctGatherProfileType", r"(\w+/)?hdf5", "HDF5"),
    _in_image("AcctGatherProfileType", r"(\w+/)?hdf5", "the ProfileHDF5Dir of acct_gather.conf"),
    _built_with("AcctGatherProfileType", r"(\w+/)?influxdb", "libcurl"),
    _built_with("CliFilterPlugins", r"(\w+/)?lua", "Lua"),
    _in_image(
        "CliFilterPlugins", _any_except("none", "lua", "syslog", "user_defaults"), "that plugin"
    ),
    _built_with("TLSType", _any_except("none"), "s2n"),
    _in_image("TLSType", _any_except("none"), "a certificate"),
    _built_with("UsePAM", "1|yes|true", "PAM"),
    _namespaces("JobContainerType"),
    _namespaces("NamespaceType"),
    _in_image("NodeFeaturesPlugins", ".+", "each of that plugin's helper programs"),
    _in_image("DefRuntimePlugin", _any_except("none", "oci"), "that plugin"),
    _in_image("RelayIOPlugin", _any_except("none"), "a program that reads its socket"),
    _hardware("TaskPlugin", r"(\w+/)?resctrl", "resctrl's groups"),
    _in_image("PrEpPlugins", _any_except("script"), "that plugin"),
    _in_image("HealthCheckProgram", ".+", "that program, with checks that a TPU host passes,"),
    _in_image("UnkillableStepProgram", ".+", "that program"),
    _in_image("TmpFS", "(?!/tmp/?$).+", "that folder"),
    _Need(
        "PluginDir",
        ".+",
        "is where workers will look for Slurm's plugins",
        "keep them there in the image, or remove PluginDir",
    ),
    _Need(
        "PlugStackConfig",
        "/.+",
        "is not sent to workers, so their jobs run without those plugins",
        "put that file and its plugins in the image, if TPU jobs need them",
    ),
    _Need(
        "MpiDefault",
        ".*pmix.*",
        "makes every step need PMIx, which etc/Dockerfile leaves out",
        "build the image with PMIx, or use srun --mpi=none",
    ),
    _Need(
        "CommunicationParameters",
        "NoInAddrAny",
        "makes slurmd listen only on the address of its own name, which TPU hosts may not resolve",
        "remove NoInAddrAny",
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
    yield from _required_plugins(target)


def _unmet_needs(conf: SiteConf, needs: tuple[_Need, ...]) -> Iterator[Finding]:
    for need in needs:
        line = conf.line(need.key)
        for word in conf.words(need.key):
            if line and re.fullmatch(need.pattern, word, re.IGNORECASE):
                message = f"{line.where}: {need.key}={word} {need.problem}"
                yield Finding(need.level, SLURM, message, need.fix)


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


def _required_plugins(target: Target) -> Iterator[Finding]:
    path = target.site.path.with_name("plugstack.conf")
    for number, text in enumerate((target.files.plugstack or "").split("\n"), start=1):
        if plugin := _REQUIRED_PLUGIN.match(text):
            message = f"plugstack.conf requires {plugin[1]}, so slurmd will not start without it"
            fix = "put it in the image, or make it optional"
            yield warning(SLURM, f"{path}:{number}: {message}", fix)
