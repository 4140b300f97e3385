"""The cluster-wide keys that we need, each merged with the site's value.

Slurm keeps only the last of a repeated key, so ours must carry the site's part too.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from slurm_tpu.core.values.licenses import licenses
from slurm_tpu.slurm import hostlist, version
from slurm_tpu.slurm.conf.render import prolog, suspending
from slurm_tpu.slurm.conf.rendered import PROLOG_FILE
from slurm_tpu.slurm.conf.site_conf import SiteConf
from slurm_tpu.slurm.conf.target import Target

PROGRAM_KEYS = ("ResumeProgram", "SuspendProgram", "ResumeFailProgram")
NODE_HOOKS = ("Prolog", "Epilog", "TaskProlog", "TaskEpilog")
_ACCUMULATING = ("Prolog", "Epilog", "PrologSlurmctld", "EpilogSlurmctld")
NO_OP = "/bin/true"

# Slurm's default is the credential lifetime, 120 s, which is the site's to choose.
_REQUEUE_DELAY = 5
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


def accumulates(key: str, slurm: version.Version) -> bool:
    """Whether a second line adds to the first."""
    return slurm >= version.HOOKS_ACCUMULATE and key in _ACCUMULATING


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
    yield _merged(site, "SlurmctldParameters", wanted, why)
    if target.version < version.LISTS_SLEEPING_NODES:
        yield _merged(site, "PrivateData", ["cloud"], "sinfo would hide sleeping nodes")


def _suspending(target: Target) -> Iterator[Setting]:
    site = target.site
    own = suspending.site_nodes_kept_up(target)
    if kept := hostlist.fold([*own, *target.static_nodes]):
        value = ",".join(filter(None, [site.get("SuspendExcNodes"), kept]))
        why = "nodes that never slept, and static nodes, stay up" if own else "static nodes stay up"
        yield Setting("SuspendExcNodes", value, why)
    if suspending.lists_cloud_nodes(target):
        states = [word for word in site.words("SuspendExcStates") if not suspending.is_cloud(word)]
        why = "CLOUD would keep every TPU up; your own cloud nodes are in SuspendExcNodes instead"
        yield Setting("SuspendExcStates", ",".join(states), why)
    if (site.get("SuspendTime") or "").isdecimal() and not suspending.has_power_saving(site):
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
    yield _merged(site, "GresTypes", ["tpu"], "a host's chips")
    if reasons := dict(_scheduler_parameters(target)):
        chosen = {_name(word) for word in site.words("SchedulerParameters")}
        wanted = [word for word in reasons if _name(word) not in chosen]
        yield _merged(site, "SchedulerParameters", wanted, "; ".join(reasons.values()))


def _scheduler_parameters(target: Target) -> Iterator[tuple[str, str]]:
    """Each of ours, and why. Where the site has set one, its value stands."""
    if target.version >= version.REQUEUE_DELAY:
        yield f"requeue_delay={_REQUEUE_DELAY}", "a requeued job may start again soon"
    if licenses(target.config) and target.has_backfill:
        why = (
            "a job that waits for a pool keeps its place. While any job waits for any license, "
            "those of lower priority, yours too, start only by backfill, every bf_interval"
        )
        yield "bf_licenses", why


def _licenses(target: Target) -> Iterator[Setting]:
    if ours := [f"{each.name}:{each.count}" for each in licenses(target.config)]:
        why = "one for each chip of a pool, which only TPU jobs take; your own licenses stay"
        yield Setting("Licenses", ",".join([*target.site.words("Licenses"), *ours]), why)


def _billing(target: Target) -> Iterator[Setting]:
    if target.config.slurm.billing:
        why = (
            "accounting counts chips, and bills TPU jobs in cents an hour; "
            "that shares fair-share and billing limits with your own jobs, whose weights stay"
        )
        yield _merged(target.site, "AccountingStorageTRES", ["gres/tpu"], why)


def _hooks(target: Target) -> Iterator[Setting]:
    for key in NODE_HOOKS:
        paths = [path for path in target.site.get_all(key) if path]
        absolute = any(path.startswith("/") for path in paths)
        if not paths or (accumulates(key, target.version) and not absolute):
            yield Setting(key, NO_OP, "does nothing, but in TPU containers, where it is our hook")
    if prolog.is_slurms_prolog(target):
        why = "starts a job as soon as its slice is up, after running the site's own script"
        yield Setting("PrologSlurmctld", str(target.folder / PROLOG_FILE), why)
    if target.version < version.RELEASES_GRES:
        why = "keeps a requeued job from leaving its chips in use; the site's own script still runs"
        yield Setting("EpilogSlurmctld", str(target.folder / PROLOG_FILE), why)


def _merged(site: SiteConf, key: str, wanted: list[str], why: str) -> Setting:
    """The site's items in its order, then ours. Where both give `name=value`, ours stands."""
    items = {_name(word): word for word in [*site.words(key), *wanted]}
    return Setting(key, ",".join(items.values()), why)


def _name(word: str) -> str:
    return word.partition("=")[0].lower()
