"""Decides whether a render may be written, and finds the jobs that restarting on it would cost."""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from slurm_tpu.checks import pools, topology
from slurm_tpu.checks.config import check_config
from slurm_tpu.checks.finding import SLURM, Finding, Level, error, warning
from slurm_tpu.checks.slurm_conf import file_hazards, refusals
from slurm_tpu.config import load
from slurm_tpu.config.model import Config
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.core.model.pools import LICENSE_PREFIX
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.slurm import hostlist, site_conf, version
from slurm_tpu.slurm.answers import SlurmError, parse_node_count
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.render import guard, install
from slurm_tpu.slurm.render.install import ManualStep, render
from slurm_tpu.slurm.render.nodes import node_record
from slurm_tpu.slurm.render.target import Programs, Target
from slurm_tpu.slurm.site_conf import find_slurm_conf
from slurm_tpu.words import printable

_JOBS_NAMED = 10
_NODESET_FIELDS = ("Size", "Sockets", "Cores", "Features", "NodeList", "PartitionName")


@dataclass(frozen=True)
class RenderPlan:
    """What `render` is to do: write `files`, and then report `findings` or raise `refusal`."""

    target: Target  # with its topology chosen
    files: dict[str, str]  # under a refusal, only a file that the admin needs to resolve it
    findings: tuple[Finding, ...] = ()
    refusal: Error | None = None
    copies_munge_key: bool = False
    needs_munge_key: bool = False  # for hosts to boot, and not only to ask them about their chips
    in_place: bool = False  # the files go where slurmctld reads them


@dataclass(frozen=True)
class _LiveNodeset:
    """The nodes of one of our partitions that sinfo shows on one line."""

    name: str
    nodes: frozenset[str]
    min_nodes: int
    cores: int  # of one node


@dataclass(frozen=True)
class _Change:
    """A change to a nodeset that costs the jobs which run on `nodes` or wait in `partition`.

    It spares those of at most `spared_size` nodes. It also costs the jobs that wait for a `removed`
    node by name.
    """

    text: str
    nodes: frozenset[str]
    partition: str | None = None
    removed: frozenset[str] = frozenset()
    spared_size: int = -1

    def affects(self, job: Job | PendingJob) -> bool:
        if isinstance(job, Job):
            return len(job.hosts) > self.spared_size and not self.nodes.isdisjoint(job.hosts)
        waits_here = self.partition in job.partitions and job.size > self.spared_size
        return waits_here or not self.removed.isdisjoint(job.required)


def plan_render(
    target: Target,
    config_path: Path,
    out: Path,
    client: SlurmClient | None,
    *,
    force: bool,
    edits_site: bool = False,
) -> RenderPlan:
    """Returns the files that a render to `out` may write, with its findings or its refusal.

    `client` is None if there is no slurmctld to ask. A render that leaves the installed
    slurm-tpu.conf as it is can cost no job or daemon, so it only warns of them. With `edits_site`,
    the caller takes the manual steps along with the render, so none of them is due first.
    """
    target, daemon_risks = topology.choose_for_daemons(target, client)
    hazards = [*_config_errors(target.config), *file_hazards(target)]
    errors = [] if force else [each for each in hazards if each.level is Level.ERROR]
    if refusal := _refusal_for_errors(refusals(target), errors):
        return RenderPlan(target, {}, refusal=refusal)
    files = render(target)
    job_risks, job_warnings = _job_risks(target, client)
    replaces = _installs(target, out) and target.files.last_render != files[site_conf.CONF_FILE]
    if replaces and not force:
        if not edits_site and (step := topology.step_due_first(target)):
            return _topology_only(target, files, step)
        if refusal := _refusal_for_risks(daemon_risks if target.blocks else [], job_risks):
            return RenderPlan(target, {}, refusal=refusal)
    level = Level.WARNING if target.blocks else Level.NOTE
    findings = (
        *(Finding(level, SLURM, f"with blocks, {risk}", "upgrade it") for risk in daemon_risks),
        *topology.topology_notes(target),
        *job_warnings,
        *_site_warnings(target, config_path),
        *_access_warnings(target),
        *_jobs_with_no_switch_count(target),
        *_first_job_images(target),
        *hazards,
    )
    copies_key = _installs(target, out) and "slurm" not in target.site.plugins("AuthType")
    needs_key = copies_key and _needs_munge_key(target, client)
    return RenderPlan(target, files, findings, None, copies_key, needs_key, _installs(target, out))


def check_jobs(config: Config) -> list[Finding]:
    """Reports the jobs that a render and a restart would cost. Call it once slurmctld answers."""
    slurm_conf, client = find_slurm_conf(), SlurmClient(config.slurm.bin_dir)
    try:
        files = install.read_site_files(slurm_conf)
        programs = Programs("", "", "")  # no node or partition depends on them
        target = Target(config, files, _running_version(client), programs, slurm_conf.parent)
        risks = jobs_at_risk(topology.choose_topology(target), client)
    except Error as failure:
        return [warning("jobs", f"cannot tell whether a restart would end any: {failure}")]
    fix = "do not restart slurmctld yet: undo the edit until those jobs end, or cancel them"
    return [error("jobs", risk, fix) for risk in risks]


def jobs_at_risk(target: Target, client: SlurmClient) -> list[str]:
    """Returns a sentence for each change that would cost jobs, naming them. Raises SlurmError.

    It asks slurmctld for the old nodes, because the files may already have been replaced.
    """
    client.run("scontrol", "ping")  # fails at once, where sinfo would retry for 10 s
    changes = [each for live in _live_nodesets(target, client) for each in _changes(target, live)]
    pending = sorted(client.queue()[1], key=lambda job: job.id)
    started = [job for job in client.jobs() if not job.finished] if changes else []
    jobs: dict[int, Job | PendingJob] = {job.id: job for job in pending}
    jobs |= {job.id: job for job in started}  # a COMPLETING job is in both lists
    by_change: dict[str, list[str]] = defaultdict(list)
    for _, job in sorted(jobs.items()):
        if change := next((each for each in changes if each.affects(job)), None):
            by_change[change.text].append(job.squeue_id)
    for name, text in _license_losses(target, pending, client):
        by_change[text].append(name)
    return [f"{text}: {_job_list(names)}" for text, names in by_change.items()]


def _config_errors(config: Config) -> Iterator[Finding]:
    """Yields the config's errors with their subjects in their messages, as `render` shows none."""
    for finding in check_config(config):
        if finding.level is Level.ERROR:
            yield error(finding.subject, f"{finding.subject}: {finding.message}", finding.fix)


def _refusal_for_errors(refused: list[Finding], errors: list[Finding]) -> Error | None:
    """Returns one refusal that lists every fault, so that one round of edits can fix them all."""
    if not (refused or errors):
        return None
    lines = _indented(f"{each.message}; {each.fix}" for each in (*refused, *errors))
    way_out = "" if refused else ", or pass --force"
    return UsageError(
        f"nothing was written, because of these errors:\n{lines}Fix them and try again{way_out}."
    )


def _refusal_for_risks(daemon_risks: list[str], job_risks: list[str]) -> Error | None:
    if daemon_risks:
        return Error(
            "nothing was written, as slurm.topology: block would stop daemons:\n"
            f"{_indented(daemon_risks)}"
            "Upgrade them first, set slurm.topology: tree, or pass --force."
        )
    if job_risks:
        return Error(
            "nothing was written, as restarting slurmctld on this render would cost jobs:\n"
            f"{_indented(job_risks)}"
            "Undo the edit until those jobs end, cancel them, or pass --force."
        )
    return None


def _indented(lines: Iterable[str]) -> str:
    return "".join(f"  {printable(line)}\n" for line in lines)


def _topology_only(target: Target, files: dict[str, str], step: ManualStep) -> RenderPlan:
    """Returns a plan to write only our topology file, which the site must first take in."""
    yaml_file = site_conf.TOPOLOGY_YAML_FILE
    name = yaml_file if yaml_file in files else site_conf.TOPOLOGY_FILE
    refusal = Error(
        f"only {name} was written, as slurmctld cannot take the rest while {step.lack}.\n"
        f"In {step.file}, {step.action}:\n  {step.line}\nThen render again."
    )
    return RenderPlan(target, {name: files[name]}, refusal=refusal)


def _installs(target: Target, out: Path) -> bool:
    """Returns whether `out` is the folder that slurmctld reads."""
    return os.path.realpath(out) == os.path.realpath(target.site.path.parent)


def _needs_munge_key(target: Target, client: SlurmClient | None) -> bool:
    """Returns whether the controller needs a copy of munged's key for hosts to boot.

    With `auth` set, that is so only if the site has private files to hand to them.
    """
    if target.config.auth.handed_over:
        return True
    try:
        return client is not None and client.site().needs_link(target.config.auth)
    except SlurmError:
        return False


def _site_warnings(target: Target, config_path: Path) -> Iterator[Finding]:
    slurm_conf = target.site.path
    if not slurm_conf.exists():
        message = (
            f"there is no {slurm_conf}, so none of your settings is merged "
            "and none of your nodes has a switch"
        )
        yield warning(SLURM, message, "pass --slurm-conf before using these files")
    if os.path.realpath(target.folder) != os.path.realpath(slurm_conf.parent):
        message = f"Slurm looks for included files in {slurm_conf.parent}"
        yield warning(SLURM, message, f"render with --out {slurm_conf.parent} to install them")
    if not install.is_found_by_programs(config_path, slurm_conf):
        beside = slurm_conf.with_name(load.FILE_NAME)
        message = f"slurmctld's programs will not find the config at {config_path}"
        yield warning(SLURM, message, f"move it to {beside}, or link it there")


def _access_warnings(target: Target) -> Iterator[Finding]:
    """Warns of paths that SlurmUser cannot reach, as slurmctld would then turn power saving off."""
    user = target.site.get("SlurmUser") or "root"
    for path in (Path(target.programs.resume), target.folder):
        if closed := install.barrier(path, user):
            message = f"{closed} is closed to the SlurmUser {user}, who needs {path}"
            yield warning(SLURM, message, "install it where that user can reach it")


def _jobs_with_no_switch_count(target: Target) -> Iterator[Finding]:
    """Warns that queued jobs could split a slice, as only new jobs get --switches=1."""
    installed = target.files.last_render
    turns_optional = target.topology_is_optional and installed and "TopoOptional" not in installed
    if turns_optional and target.has_multi_host and not target.blocks:
        message = "under TopoOptional, a TPU job that is already queued could split a slice"
        fix = "before the restart, run `scontrol update jobid=JOB switches=1` on each"
        yield warning(SLURM, message, fix)


def _first_job_images(target: Target) -> Iterator[Finding]:
    """Warns when this render allows --container on a nodeset whose TPUs may already be up."""
    installed = install.text_if_any(target.folder / site_conf.GUARD_FILE)
    if installed and (names := guard.gaining_job_images(target, installed)):
        message = f"any TPU of {', '.join(names)} that is already up fails jobs with --container"
        yield warning(SLURM, message, "restart slurmctld once `status` shows no rollout")


def _job_risks(target: Target, client: SlurmClient | None) -> tuple[list[str], list[Finding]]:
    """Returns the result of `jobs_at_risk`, and the warnings to give if the render goes ahead."""
    if client is None or target.site.our_include is None:
        return [], []  # Slurm has none of our nodes yet
    try:
        risks = jobs_at_risk(target, client)
    except SlurmError as failure:
        return [], list(_unchecked_removals(target, failure))
    return risks, [
        warning(SLURM, risk, "let them end before restarting slurmctld") for risk in risks
    ]


def _unchecked_removals(target: Target, failure: SlurmError) -> Iterator[Finding]:
    """Warns of the nodes that this render removes, when Slurm could not be asked for their jobs.

    A stopped slurmctld keeps its jobs, and ends those on removed nodes when it starts.
    """
    installed = site_conf.read_rendered(target.site.path)
    if installed and (removed := installed.nodes.difference(target.nodes)):
        names = _folded(removed)
        message = f"this removes {names}, and Slurm did not say whether they have jobs ({failure})"
        yield warning(SLURM, message, "any that they have will end as NODE_FAIL")


def _live_nodesets(target: Target, client: SlurmClient) -> Iterator[_LiveNodeset]:
    """Yields the nodesets that slurmctld has now, whatever cluster_name they were rendered with.

    A nodeset is known by the feature `tpu`, and by nodes that are named after their partition.
    """
    sites = {line.value for line in target.site.records("PartitionName")}
    rows = client.node_rows(_NODESET_FIELDS, "--noconvert", "--exact")
    for size, sockets, cores, features, names, partition in rows:
        if "tpu" not in features.split(",") or partition in sites:
            continue
        ours = re.compile(rf".+-{re.escape(partition)}-[0-9]+")
        if nodes := frozenset(filter(ours.fullmatch, hostlist.expand(names))):
            yield _LiveNodeset(partition, nodes, parse_node_count(size), int(sockets) * int(cores))


def _changes(target: Target, live: _LiveNodeset) -> Iterator[_Change]:
    """Yields the changes that this render makes to a live nodeset, if they could cost jobs.

    When slurmctld starts, it checks the partition, nodes and cores of every job, even a pending
    one.
    """
    nodeset = next((each for each in target.nodesets if each.name == live.name), None)
    if nodeset is None:
        text = f"removing the partition {live.name} ends its jobs as NODE_FAIL"
        yield _Change(text, live.nodes, live.name)
    if removed := live.nodes.difference(target.nodes, target.site_nodes):
        text = f"removing {_folded(removed)} ends jobs as NODE_FAIL"
        yield _Change(text, removed, removed=removed)
    if nodeset is None:
        return
    if _cores(node_record(target, nodeset)) != live.cores:
        yield _Change(f"changing the cores of {live.name} aborts the jobs on it", live.nodes)
    if nodeset.accelerator.hosts != live.min_nodes:
        text = f"resizing the slices of {live.name} leaves none that fits its jobs"
        yield _Change(text, live.nodes, live.name)
    elif live.min_nodes > 1 and topology.is_switching(target) and not target.blocks:
        text = f"without blocks, {live.name} cannot start a job of several slices, or requeue it"
        yield _Change(text, live.nodes, live.name, spared_size=live.min_nodes)


def _license_losses(
    target: Target, pending: list[PendingJob], client: SlurmClient
) -> Iterator[tuple[str, str]]:
    """Yields each pending job that wants more of a pool's licenses than will be left, and why."""
    counts = pools.license_counts(target)
    requests = [
        (job.squeue_id, name, wanted)
        for job in pending
        for name, wanted in job.licenses
        if name.startswith(LICENSE_PREFIX) and not job.completing
    ]
    removes = any(name not in counts for _, name, _ in requests)
    holds = removes and _running_version(client) >= version.HOLDS_FOR_LICENSES
    for job, name, wanted in requests:
        if wanted > counts.get(name, wanted):
            yield job, f"with {counts[name]} of {name} left, larger jobs would never start"
        elif holds and name not in counts:
            yield job, f"removing the license {name} holds the jobs that wait with it"


def _cores(node: dict[str, str]) -> int:
    """Returns a node's cores, from the sockets that are given or that its CPUs fill exactly."""
    per_socket = int(node.get("CoresPerSocket", 1))
    if "SocketsPerBoard" in node:
        return int(node.get("Boards", 1)) * int(node["SocketsPerBoard"]) * per_socket
    sockets, left_over = divmod(int(node["CPUs"]), per_socket * int(node.get("ThreadsPerCore", 1)))
    return int(node.get("Sockets", 1 if left_over else sockets)) * per_socket


def _job_list(names: list[str]) -> str:
    more = f" and {len(names) - _JOBS_NAMED} more" if len(names) > _JOBS_NAMED else ""
    return f"{'job' if len(names) == 1 else 'jobs'} {', '.join(names[:_JOBS_NAMED])}{more}"


def _running_version(client: SlurmClient) -> version.Version:
    return version.parse_version(client.run("scontrol", "--version"))


def _folded(nodes: Iterable[str]) -> str:
    return hostlist.fold(sorted(nodes, key=lambda name: (len(name), name)))
