"""Shows what `install` or `uninstall` will do, and asks for consent."""

import os
import sys
from collections.abc import Iterable
from pathlib import Path

from rich.text import Text

from slurm_tpu.cli import output
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.install import slurm_files
from slurm_tpu.install.edits import Edit
from slurm_tpu.install.journal import Journal
from slurm_tpu.install.plan import Controller

RESTART = "restart slurmctld, which also loads any edits of your own since its last start"
_COLOURS = {"+": "green", "-": "red", "@": "cyan"}


def require_root(command: str) -> None:
    if os.geteuid():
        raise UsageError(f"this needs root: run `sudo slurm-tpu {command}`")


def print_edits(edits: Iterable[Edit]) -> None:
    for edit in edits:
        output.print_line(Text(f"{edit.verb} {edit.path}", "bold"))
        if edit.after and Path(edit.path).name not in slurm_files.UNSHOWN:
            lines = (Text(f"    {line}", _COLOURS.get(line[0], "")) for line in edit.diff())
            output.print_line(Text("\n").join(lines))


def ask() -> None:
    """Raises Error unless a person at a terminal agrees."""
    if not sys.stdin.isatty():
        raise UsageError("nothing was changed, as there is no terminal to ask on; pass --yes")
    if not output.confirm("Go ahead?"):
        raise Error("nothing was changed")


def print_done(record: Journal) -> None:
    kept = f" Copies of the old files are in {record.copies}." if record.copies.exists() else ""
    print(f"\nDone.{kept}")


def steps_on_other_machines(controller: Controller, edits: list[Edit], command: str) -> list[str]:
    """Returns what an edit of Slurm's files leaves to do on the cluster's other machines."""
    steps = [
        f"run `sudo slurm-tpu {command}` on the controller {name} too"
        for name in controller.slurmctld.others
    ]
    names = [
        Path(edit.path).name + ("" if edit.after else " (removed)")
        for edit in edits
        if edit.path.endswith((".conf", ".yaml"))
    ]
    if names and controller.target.site_nodes:
        steps.append(
            f"if your own nodes keep copies of Slurm's files, do the same to {', '.join(names)}; "
            "in any case restart their slurmd, which ends no job"
        )
    return steps if edits else []


def print_steps(steps: Iterable[str]) -> None:
    for step in steps:
        print(f"To do: {step}.")
