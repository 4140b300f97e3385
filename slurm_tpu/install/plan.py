"""Decides all that `install` will do, and refuses before anything is changed."""

import os
import shlex
from dataclasses import dataclass, replace
from pathlib import Path

from slurm_tpu.checks.render import RenderPlan, plan_render
from slurm_tpu.config import load
from slurm_tpu.config.model import Config
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.install import slurm_files, systemd
from slurm_tpu.install.edits import Edit
from slurm_tpu.install.slurm_user import SlurmUser
from slurm_tpu.install.slurmctld import Slurmctld
from slurm_tpu.install.units import Units
from slurm_tpu.slurm import site_conf, version
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.words import printable

# Lines of slurm-tpu.conf that a job may depend on.
_RECORDS = ("NodeName=", "PartitionName=", "Licenses=")


@dataclass(frozen=True)
class Controller:
    """This machine, as `install` and `uninstall` find it."""

    config_path: Path
    target: Target
    user: SlurmUser
    slurmctld: Slurmctld

    @property
    def config(self) -> Config:
        return self.target.config


@dataclass(frozen=True)
class InstallPlan:
    render: RenderPlan
    folders: list[Path]  # to make
    slurm_edits: list[Edit]
    unit_edits: list[Edit]
    units: Units | None  # None on a machine with no systemd
    restarts_slurmctld: bool
    restarts_reconciler: bool

    @property
    def edits(self) -> list[Edit]:
        return [*self.slurm_edits, *self.unit_edits]

    @property
    def changes_anything(self) -> bool:
        restarts = self.restarts_slurmctld or self.restarts_reconciler
        return bool(self.folders or self.edits or restarts)


def find_controller(config_path: Path) -> Controller:
    config = load.load_config(config_path)
    slurm_conf = Path(os.path.abspath(site_conf.find_slurm_conf()))
    if not slurm_conf.exists():
        raise UsageError(
            f"there is no {slurm_conf}; run this on the controller, and if slurm.conf is "
            "elsewhere, as `sudo SLURM_CONF=FILE slurm-tpu ...`"
        )
    slurm = version.detect_version(config.slurm.bin_dir)
    if slurm is None:
        raise UsageError(
            "cannot run `slurmctld -V`; run this on the controller, or set slurm.bin_dir"
        )
    files, programs = install.read_site_files(slurm_conf), install.find_programs(None)
    return Controller(
        config_path,
        Target(config, files, slurm, programs, slurm_conf.parent),
        SlurmUser.of(files.conf, Path(programs.resume).with_name("slurm-tpu")),
        Slurmctld.find(SlurmClient(config.slurm.bin_dir, slurm_conf), slurm_conf),
    )


def plan_install(controller: Controller, *, force: bool) -> InstallPlan:
    """Returns the plan. Raises Error for whatever is known to keep it from working."""
    target, slurmctld = controller.target, controller.slurmctld
    _refuse_a_config_elsewhere(controller)
    if not force:
        slurmctld.refuse_if_silent()
    render = plan_render(
        target,
        controller.config_path,
        target.folder,
        slurmctld.client,
        force=force,
        edits_site=True,
    )
    if render.refusal:
        raise render.refusal
    slurm_edits = slurm_files.to_install(render.target, render.files)
    is_stale = bool(slurm_edits) or slurmctld.needs_restart(slurm_files.read_at_start(target.files))
    if slurmctld.is_systemds and not slurmctld.answered and not force:
        _refuse_unknown_losses(target, render.files[site_conf.CONF_FILE])
    units = None
    if systemd.is_running():
        units = Units(controller.user, controller.config_path, render.copies_munge_key)
    unit_edits = units.to_install() if units else []
    return InstallPlan(
        render=render,
        folders=[folder for folder in _folders(controller.config) if not folder.exists()],
        slurm_edits=slurm_edits,
        unit_edits=unit_edits,
        units=units,
        restarts_slurmctld=slurmctld.is_systemds and is_stale,
        restarts_reconciler=units is not None and (bool(unit_edits) or units.needs_restart()),
    )


def try_as_slurm_user(controller: Controller) -> None:
    """Raises Error unless SlurmUser can run our code, read the config and write in our folders.

    A folder that exists is never given to SlurmUser, as it may hold other programs' files.
    """
    user = controller.user
    tried = user.slurm_tpu("nodesets")
    if tried.returncode:
        fix = shlex.join(["chmod", "a+r", str(controller.config_path)])
        raise Error(
            f"the SlurmUser {user.name} cannot use {user.program}: {printable(tried.stderr[-300:])}"
            "\nThat user must be able to read the config, slurm-tpu and its Python. If a strict "
            f"umask has hidden them, run `{fix}`, and `chmod -R a+rX` on the virtual environment."
        )
    for folder in _folders(controller.config):
        if folder.exists() and not user.can_write_in(folder):
            fix = shlex.join(["chown", f"{user.name}:", str(folder)])
            raise Error(f"the SlurmUser {user.name} cannot write in {folder}; run `{fix}`")


def verify_lines(target: Target) -> None:
    """Raises Error if a step of `render` is still due, as when one of our lines has no effect."""
    edited = replace(target, files=install.read_site_files(target.site.path))
    for step in install.manual_steps(edited):
        raise Error(f"even after the edit, {step.lack}. In {step.file}, {step.action}: {step.line}")


def installed_lines(target: Target) -> list[str]:
    """Returns the lines of our slurm-tpu.conf, or none if slurm.conf does not include it."""
    return (target.files.last_render or "").splitlines() if target.site.our_include else []


def _folders(config: Config) -> list[Path]:
    return list(map(Path, dict.fromkeys((config.state_dir, config.log_dir))))


def _refuse_a_config_elsewhere(controller: Controller) -> None:
    slurm_conf, path = controller.target.site.path, controller.config_path
    if not install.is_found_by_programs(path, slurm_conf):
        link = shlex.join(["ln", "-s", str(path), str(slurm_conf.with_name(load.FILE_NAME))])
        raise UsageError(
            f"slurmctld's programs would not find the config at {path}; "
            f"move it beside slurm.conf, or run `{link}`"
        )


def _refuse_unknown_losses(target: Target, rendered: str) -> None:
    """Raises Error if a stopped slurmctld would be started without something that jobs may need."""
    lost = set(installed_lines(target)).difference(rendered.splitlines())
    if any(line.startswith(_RECORDS) for line in lost):
        raise Error(
            "nothing was changed, as this changes nodes, partitions or licenses, and slurmctld "
            "cannot be asked which jobs that would end. Start slurmctld first, or pass --force."
        )
