"""Decides all that `uninstall` will do, and finds what must go before it can."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
from msgspec import Struct, structs

from slurm_tpu import words
from slurm_tpu.checks.render import jobs_at_risk
from slurm_tpu.core.model.cache_state import Phase
from slurm_tpu.driver.destroy import DestroyPlan
from slurm_tpu.errors import Error
from slurm_tpu.install import site_lines, slurm_files, systemd, units
from slurm_tpu.install.edits import Edit
from slurm_tpu.install.plan import Controller
from slurm_tpu.reports.partial_snapshot import CLOUD
from slurm_tpu.slurm import hostlist, site_conf
from slurm_tpu.slurm.answers import SlurmError, parse_settings
from slurm_tpu.slurm.render import install, settings
from slurm_tpu.slurm.render.target import Target, hosts
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.folder import Folder, StateError

_OUR_PROGRAM = re.compile(r".*/slurm-tpu-(resume|suspend|resume-fail|prolog\.sh)")
_PROGRAM_KEYS = (*settings.PROGRAM_KEYS, "PrologSlurmctld", "EpilogSlurmctld")
_NODE_LIST_KEYS = ("Nodes", "DownNodes", "SuspendExcNodes")
_DESTROY = "run `sudo slurm-tpu destroy`"


@dataclass(frozen=True)
class UninstallPlan:
    line_edits: list[Edit]  # before slurmctld restarts
    file_edits: list[Edit]  # once no slurmctld uses those files
    restarts_slurmctld: bool

    @property
    def edits(self) -> list[Edit]:
        return [*self.line_edits, *self.file_edits]


class _DryDestroy(Struct):
    plan: DestroyPlan


def plan_uninstall(controller: Controller) -> UninstallPlan:
    target, slurmctld = controller.target, controller.slurmctld
    line_edits = slurm_files.to_remove_lines(target.files)
    file_edits = slurm_files.to_remove_files(target.folder)
    file_edits += units.to_remove() if systemd.is_running() else []
    # Another controller that shares these files, or a run that was killed, may have edited them.
    is_behind = bool(file_edits) and slurmctld.needs_restart(
        slurm_files.read_at_start(target.files)
    )
    restarts = slurmctld.is_systemds and (bool(line_edits) or is_behind)
    return UninstallPlan(line_edits, file_edits, restarts)


def refuse_if_in_use(controller: Controller, *, force: bool) -> None:
    """Raises Error, with what to do, while a TPU, a job or a setting depends on slurm-tpu.

    `force` passes over what cannot be read, but never over what is known to be there.
    """
    known, unknown = list(_site_references(controller.target)), []
    for look in (_tpus(controller), _jobs(controller)):
        try:
            known.extend(look)
        except Error as failure:
            unknown.append(f"{failure}. If you know that nothing is left, pass --force")
    if obstacles := known if force else [*known, *unknown]:
        lines = "".join(f"\n  {words.printable(each)}" for each in obstacles)
        raise Error(f"nothing was removed, because:{lines}")


def verify_no_lines(target: Target) -> None:
    """Raises Error if job_submit.lua still loads our guard, in some way that we do not know."""
    text = install.read_site_files(target.site.path).job_submit or ""
    if site_conf.GUARD_FILE in install.lua_code(text):
        path = target.site.path.with_name("job_submit.lua")
        raise Error(f"{path} loads {site_conf.GUARD_FILE} in a way of its own; remove that code")


def is_still_loaded(controller: Controller) -> bool:
    """Returns whether the slurmctld that is in control still runs our programs."""
    try:
        live = parse_settings(controller.slurmctld.client.run("scontrol", "show", "config"))
    except SlurmError:
        return False  # it will read the files when it starts
    programs = (path for key in _PROGRAM_KEYS for path in live.get(key.lower(), ()))
    return any(map(_OUR_PROGRAM.fullmatch, programs))


def _tpus(controller: Controller) -> Iterator[str]:
    """Yields the TPUs that are left. It looks as SlurmUser, who has the Google credentials."""
    done = controller.user.slurm_tpu("destroy", "--dry-run", "--force", "--json")
    try:
        plan = msgspec.json.decode(done.stdout, type=_DryDestroy).plan
    except msgspec.DecodeError:
        raise Error(f"cannot look for TPUs: {done.stderr.strip()[-300:]}") from None
    if plan.remove:
        names = words.first_of([each.name for each in plan.remove])
        yield f"TPUs are left ({names}), which nothing would release; {_DESTROY}"
        return
    if plan.not_ours:
        raise Error(
            f"TPUs with this cluster_name have another owner ({words.first_of(plan.not_ours)}). "
            f"If they are from before a renaming, run `sudo slurm-tpu adopt`, and {_DESTROY}"
        )
    if CLOUD in plan.missing:
        raise Error(f"TPUs may be left, as the cloud cannot be read: {plan.missing[CLOUD]}")
    _refuse_calls_under_way(controller)


def _refuse_calls_under_way(controller: Controller) -> None:
    """Raises Error if a TPU has been asked for, as it may not be listed yet."""
    try:
        state = Cache(Folder(Path(controller.config.state_dir))).read(time.time())
    except StateError as error:
        raise Error(f"cannot tell whether a TPU has been asked for: {error}") from None
    records = state.records.items()
    if names := [name for name, each in records if each.tpu.ref or each.phase is not Phase.ASLEEP]:
        raise Error(f"{words.first_of(names)} may be about to get a TPU; {_DESTROY}")


def _jobs(controller: Controller) -> Iterator[str]:
    """Yields the jobs and reservations that slurmctld would drop along with our nodes."""
    target, client = controller.target, controller.slurmctld.client
    if not target.site.our_include:
        return
    try:
        without = replace(target, config=structs.replace(target.config, nodesets=(), pools={}))
        yield from (
            f"{risk}; wait for them, or use `scancel`" for risk in jobs_at_risk(without, client)
        )
        ours = _our_nodes(target)
        for reservation in client.reservations():
            if not ours.isdisjoint(reservation.nodes):
                yield (
                    f"Slurm may drop the reservation {reservation.name}, which has TPU nodes; "
                    "take them out with `scontrol update`, or delete it"
                )
    except SlurmError as error:
        raise Error(f"cannot ask slurmctld which jobs need the TPU nodes: {error}") from None


def _site_references(target: Target) -> Iterator[str]:
    """Yields the site's own settings that would fail without our nodes and programs."""
    ours = _our_nodes(target)
    for line in (*target.site.lines, *(target.files.topology or ())):
        lists = (re.sub(":[0-9]+", "", line.get(key) or "") for key in _NODE_LIST_KEYS)
        if named := ours.intersection(name for text in lists for name in hosts(line, text)):
            yield f"{line.where} names {hostlist.fold(sorted(named))}; take those out"
        elif site_lines.OUR_TOPOLOGY.fullmatch(line.get("Topology") or ""):
            yield f"{line.where} names our topology; take that out"
        elif any(_OUR_PROGRAM.fullmatch(line.get(key) or "") for key in _PROGRAM_KEYS):
            yield f"{line.where} names one of our programs; take that out"
    if target.files.prolog_calls_ours:
        yield f"your PrologSlurmctld runs {site_conf.PROLOG_FILE}; take that line out"


def _our_nodes(target: Target) -> set[str]:
    rendered = site_conf.read_rendered(target.site.path)
    return set(rendered.nodes if rendered else target.nodes).difference(target.site_nodes)
