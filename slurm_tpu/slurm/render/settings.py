"""The cluster-wide settings that we need, and the waiting prolog that two of them name.

Slurm keeps only the last value of a repeated key, so each of ours includes the site's value.
"""

import math
import shlex
from collections.abc import Iterator
from dataclasses import dataclass
from importlib import resources
from pathlib import PurePath

from slurm_tpu.core.model.pools import licenses
from slurm_tpu.slurm import hostlist, version
from slurm_tpu.slurm.render import stepmgr
from slurm_tpu.slurm.render.target import Target, hosts
from slurm_tpu.slurm.site_conf import PROLOG_FILE, SiteConf
from slurm_tpu.slurm.version import HOOKS_ACCUMULATE
from slurm_tpu.worker import protocol

_MESSAGE_TIMEOUT = 10  # Slurm's default, in seconds
_RESUME_TIMEOUT = "60"  # Slurm's default
_QUESTIONS = 3  # that the script asks Slurm in one round
_SPARE = 8  # seconds between the script's last round and the site's limit
# Seconds. It is well over any SlurmdTimeout, after which Slurm itself sets a silent node DOWN.
_LONGEST_COMPLETING = 7200

PROGRAM_KEYS = ("ResumeProgram", "SuspendProgram", "ResumeFailProgram")
NODE_HOOKS = ("Prolog", "Epilog", "TaskProlog", "TaskEpilog")
_ACCUMULATING = ("Prolog", "Epilog", "PrologSlurmctld", "EpilogSlurmctld")
NO_OP = "/bin/true"
RECLAIM_LICENSES = "reclaim_licenses"

# Seconds. By default Slurm waits for a credential's lifetime, 120 s, which we leave to the site.
_REQUEUE_DELAY = 5
# The jobs that each of Slurm's schedulers looks at. This is its default MaxJobCount.
_QUEUE_DEPTH = 10_000
_USUAL_BACKFILL_DEPTH = 500  # Slurm's default for the whole queue, which each partition now gets
_MOST_NODES = 65536  # that Slurm allows


@dataclass(frozen=True)
class Setting:
    key: str
    value: str
    why: str
    default: str | None = None  # Slurm's own, where it has one


def cluster_settings(target: Target) -> list[Setting]:
    parts = (_programs, _power, _suspending, _topology, _scheduling, _licenses, _billing, _hooks)
    return [setting for part in parts for setting in part(target)]


def prolog_script(target: Target) -> str:
    """Returns templates/prolog.sh with this site's values above it."""
    scripts = site_scripts(target.site)
    epilogs = site_scripts(target.site, "EpilogSlurmctld")
    values = {
        "site_epilog": epilogs[-1] if epilogs and target.version < HOOKS_ACCUMULATE else "",
        "site_prolog": scripts[-1] if scripts and is_slurms_prolog(target) else "",
        "bin_dir": target.config.slurm.bin_dir,
        "slurm_conf": str(target.folder / target.site.path.name),
        "room": f"{target.config.state_dir}/waiting",
        "answer_timeout": str(_answer_timeout(target)),
        "patience": str(_patience(target)),
        "epilog_patience": str(_within_script_limit(target, "EpilogTimeout", _LONGEST_COMPLETING)),
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    prefixes = " ".join(shlex.quote(target.prefix(nodeset)) for nodeset in target.nodesets)
    template = resources.files(__package__).joinpath("templates/prolog.sh").read_text("utf-8")
    return "\n".join([*lines, f"prefixes=({prefixes})", "", protocol.fill(template)])


def site_scripts(site: SiteConf, key: str = "PrologSlurmctld") -> list[str]:
    """Returns the site's own scripts under a key, without our waiting prolog."""
    paths = site.get_all(key)
    return [path for path in paths if path and PurePath(path).name != PROLOG_FILE]


def is_slurms_prolog(target: Target) -> bool:
    """Returns whether our script should be the PrologSlurmctld.

    Where a second line adds a script, Slurm starts the job when the first of the two ends. Ours
    ends at once for most jobs, which would then no longer wait for the site's.
    """
    return target.version < HOOKS_ACCUMULATE or not target.site.get("PrologSlurmctld")


def preempts(site: SiteConf) -> bool:
    return (site.get("PreemptType") or "none").removeprefix("preempt/").lower() != "none"


def excludes_cloud(conf: SiteConf) -> bool:
    return any(map(is_cloud, conf.words("SuspendExcStates")))


def is_cloud(state: str) -> bool:
    """Returns whether a state's name means CLOUD. Slurm accepts any prefix of a name."""
    return "CLOUD".startswith(state.upper())


def lists_cloud_nodes(target: Target) -> bool:
    """Returns whether to name the site's cloud nodes in place of SuspendExcStates=CLOUD.

    That setting would keep every TPU up too.
    """
    return excludes_cloud(target.site) and not target.has_dynamic_nodes


def accumulates(key: str, slurm: version.Version) -> bool:
    """Returns whether a second line with this key adds to the first, instead of replacing it."""
    return slurm >= version.HOOKS_ACCUMULATE and key in _ACCUMULATING


def _patience(target: Target) -> int:
    """Returns the prolog's longest wait in seconds. Reaching the site's limit fails the job."""
    return _within_script_limit(target, "PrologTimeout", _longest_wake(target))


def _longest_wake(target: Target) -> int:
    return max((nodeset.timeouts.resume_timeout for nodeset in target.nodesets), default=0)


def _answer_timeout(target: Target) -> int:
    """Returns how many seconds one of the script's Slurm commands may take.

    That is the site's MessageTimeout, or less if a round of such waits would take over a fifth of
    the site's limit on the script.
    """
    written = target.site.get("MessageTimeout") or ""
    seconds = int(written) if written.isdecimal() else _MESSAGE_TIMEOUT
    limits = filter(
        None, (_script_limit(target, key) for key in ("PrologTimeout", "EpilogTimeout"))
    )
    return max(1, min([seconds, *(limit // (5 * _QUESTIONS) for limit in limits)]))


def _within_script_limit(target: Target, key: str, seconds: int) -> int:
    """Returns `seconds`, or less, so that a last round of questions ends within the limit."""
    limit = _script_limit(target, key)
    last_round = _QUESTIONS * _answer_timeout(target) + _SPARE
    return seconds if limit is None else min(seconds, max(0, limit - last_round))


def _script_limit(target: Target, key: str) -> int | None:
    limit = target.site.get(key) or target.site.get("PrologEpilogTimeout") or ""
    return int(limit) if limit.isdecimal() else None


def _has_power_saving(site: SiteConf) -> bool:
    """Returns whether the site sets both power-save programs, which SuspendTime needs."""
    return bool(site.get("SuspendProgram") and site.get("ResumeProgram"))


def _site_nodes_kept_up(target: Target) -> list[str]:
    """Returns the site's nodes that Slurm never suspends, but would with our settings."""
    kept = set(target.site_cloud_nodes if lists_cloud_nodes(target) else ())
    if not _has_power_saving(target.site):
        kept.update(_nodes_with_a_timer(target))
    return [name for name in target.site_nodes if name in kept]


def _nodes_with_a_timer(target: Target) -> Iterator[str]:
    for line, values in target.site.resolved("PartitionName").items():
        if values.get("suspendtime", "").isdecimal():
            yield from target.site_partitions[line]
    for line, values in target.site.resolved("NodeName").items():
        if values.get("suspendtime", "").isdecimal():
            yield from hosts(line, line.value)


def _programs(target: Target) -> Iterator[Setting]:
    why = "slurm-tpu takes its own nodes, and hands any others to the site's program"
    yield Setting("ResumeProgram", target.programs.resume, why)
    yield Setting("SuspendProgram", target.programs.suspend, why)
    yield Setting("ResumeFailProgram", target.programs.resume_fail, why)


def _power(target: Target) -> Iterator[Setting]:
    site = target.site
    yield Setting("ResumeRate", "0", "any limit splits a slice over several calls", default="300")
    yield Setting("SuspendRate", "0", "any limit splits a slice over several calls", default="60")
    yield Setting(
        "ReturnToService",
        "2",
        "a host that registers after a boot must not stay DOWN; this holds for every node",
        default="0",
    )
    width = "50" if target.version < version.NARROWER_TREE else "16"
    why = "cloud nodes cannot pass messages on to one another, so no node does"
    yield Setting("TreeWidth", "65533", why, default=width)
    wanted = ["enable_configless", "idle_on_node_suspend", "power_save_interval=1"]
    if target.version < version.LEARNS_ADDRESSES:
        wanted.append("cloud_reg_addrs")
    why = "workers fetch slurm.conf; a failed slice is idle again once off; no wait to power down"
    dropped = stepmgr.PARAMETER if stepmgr.is_set_by_guard(target) else ""
    if dropped:
        why += f"; the guard applies {dropped} to your own jobs, as it would delay TPU jobs' steps"
    yield _merged(site, "SlurmctldParameters", wanted, why, dropped)
    if target.version < version.LISTS_SLEEPING_NODES:
        yield _merged(site, "PrivateData", ["cloud"], "sinfo would hide sleeping nodes")
    if target.version < version.SRUN_WAITS_FOR_BOOT:
        yield from _srun_patience(target)


def _srun_patience(target: Target) -> Iterator[Setting]:
    """Yields a ResumeTimeout with which srun and salloc outlast any wake, if the site's is less.

    They wait five times the cluster's own timeouts, whatever the partition's are. An srun that
    gives up leaves its job behind, which would hold the slice with nothing to run.
    """
    needed = math.ceil(_longest_wake(target) / 4)
    written = target.site.get("ResumeTimeout") or _RESUME_TIMEOUT
    if written.isdecimal() and int(written) < needed:
        why = "srun waits only five times this for a boot; your own nodes may now take this long"
        yield Setting("ResumeTimeout", str(needed), why, default=_RESUME_TIMEOUT)


def _suspending(target: Target) -> Iterator[Setting]:
    site = target.site
    own = _site_nodes_kept_up(target)
    if kept := hostlist.fold([*own, *target.static_nodes]):
        value = ",".join(filter(None, [site.get("SuspendExcNodes"), kept]))
        why = "nodes that never slept, and static nodes, stay up" if own else "static nodes stay up"
        yield Setting("SuspendExcNodes", value, why)
    if lists_cloud_nodes(target):
        states = [word for word in site.words("SuspendExcStates") if not is_cloud(word)]
        why = "CLOUD would keep every TPU up; your own cloud nodes are in SuspendExcNodes instead"
        yield Setting("SuspendExcStates", ",".join(states), why)
    if (site.get("SuspendTime") or "").isdecimal() and not _has_power_saving(site):
        why = "it did nothing without power programs; with ours it would power down your own nodes"
        yield Setting("SuspendTime", "INFINITE", why)


def _topology(target: Target) -> Iterator[Setting]:
    site = target.site
    if target.uses_topology_conf:
        why = "a job stays within one slice's switch"
        yield Setting("TopologyPlugin", "topology/tree", why, default="none")
    if target.topology_is_optional:
        why = "only TPU jobs heed switches, so nodes that have none still run jobs"
        yield _merged(site, "TopologyParam", ["TopoOptional"], why)
    if target.has_dynamic_nodes:
        limit = min(int(site.get("MaxNodeCount") or 0) + len(target.nodes), _MOST_NODES)
        yield Setting("MaxNodeCount", str(limit), "TPU hosts take no room from your dynamic nodes")


def _scheduling(target: Target) -> Iterator[Setting]:
    site = target.site
    has_lua = site.has("JobSubmitPlugins", "job_submit/lua")
    yield _merged(site, "JobSubmitPlugins", [] if has_lua else ["lua"], "runs the slice guard")
    why = "a host's chips; without gpu, sbatch refuses --gpus before the guard can advise"
    yield _merged(site, "GresTypes", [protocol.TPU, "gpu"], why)
    chosen = {_name(word) for word in site.words("SchedulerParameters")}
    reasons = dict(_scheduler_parameters(target, chosen))
    if wanted := [word for word in reasons if _name(word) not in chosen]:
        why = "; ".join(dict.fromkeys(reasons[word] for word in wanted))
        yield _merged(site, "SchedulerParameters", wanted, why)


def _scheduler_parameters(target: Target, chosen: set[str]) -> Iterator[tuple[str, str]]:
    """Yields each parameter that we want, with its reason. The site has set those of `chosen`."""
    if target.version >= version.REQUEUE_DELAY:
        yield f"requeue_delay={_REQUEUE_DELAY}", "a requeued job may start again soon"
    why = "Slurm looks past a long queue for TPUs, so that it delays no job of yours"
    yield f"default_queue_depth={_QUEUE_DEPTH}", why
    if target.has_backfill and "bf_max_job_test" not in chosen:
        yield f"bf_max_job_test={_QUEUE_DEPTH}", why
        yield f"bf_max_job_part={_USUAL_BACKFILL_DEPTH}", why


def _licenses(target: Target) -> Iterator[Setting]:
    site = target.site
    if ours := [f"{each.name}:{each.count}" for each in licenses(target.config)]:
        why = "one for each chip of a pool, which only TPU jobs take; your own licenses stay"
        yield Setting("Licenses", ",".join([*site.words("Licenses"), *ours]), why)
    # With licenses of its own, the site's jobs would begin to be preempted for those too.
    can_reclaim = target.version >= version.RECLAIMS_LICENSES and not site.words("Licenses")
    if ours and preempts(site) and can_reclaim:
        why = "a job may preempt others for a pool's chips, and so for any license in slurmdbd"
        # Before Slurm 24.11.7, slurmctld dies if anything follows the site's min_exempt_priority.
        own = (word for word in site.words("PreemptParameters") if _name(word) != RECLAIM_LICENSES)
        yield Setting("PreemptParameters", ",".join([RECLAIM_LICENSES, *own]), why)


def _billing(target: Target) -> Iterator[Setting]:
    if target.config.slurm.billing:
        why = (
            "accounting counts chips, and bills TPU jobs in cents an hour; "
            "that shares fair-share and billing limits with your own jobs, whose weights stay"
        )
        yield _merged(target.site, "AccountingStorageTRES", [f"gres/{protocol.TPU}"], why)


def _hooks(target: Target) -> Iterator[Setting]:
    for key in NODE_HOOKS:
        paths = [path for path in target.site.get_all(key) if path]
        absolute = any(path.startswith("/") for path in paths)
        if not paths or (accumulates(key, target.version) and not absolute):
            yield Setting(key, NO_OP, "does nothing, but in TPU containers, where it is our hook")
    if not target.site.has("LaunchParameters", "disable_send_gids"):
        why = "a job's credential names its user's groups, which TPU hosts cannot look up"
        yield _merged(target.site, "LaunchParameters", ["enable_nss_slurm"], why)
    if is_slurms_prolog(target):
        why = "starts a job as soon as its slice is up, after running the site's own script"
        yield Setting("PrologSlurmctld", str(target.folder / PROLOG_FILE), why)
    if target.version < version.RELEASES_GRES:
        why = "keeps a requeued job from leaving its chips in use; the site's own script still runs"
        yield Setting("EpilogSlurmctld", str(target.folder / PROLOG_FILE), why)


def _merged(site: SiteConf, key: str, wanted: list[str], why: str, dropped: str = "") -> Setting:
    """Returns a setting with the site's items and then ours. If both give a name, ours counts."""
    items = {_name(word): word for word in [*site.words(key), *wanted] if word != dropped}
    return Setting(key, ",".join(items.values()), why)


def _name(word: str) -> str:
    return word.partition("=")[0].lower()
