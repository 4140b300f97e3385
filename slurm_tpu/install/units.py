"""Writes our systemd units for this site, and keeps the reconciler on the installed code."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import slurm_tpu
from slurm_tpu import share
from slurm_tpu.errors import Error, UsageError
from slurm_tpu.install import edits, systemd
from slurm_tpu.install.edits import Edit
from slurm_tpu.install.slurm_user import SlurmUser
from slurm_tpu.state.files import Heartbeat

RECONCILER = share.UNIT.name
_SHIPPED = (share.UNIT, share.KEY_UNIT)
_FIRST_PASS = 30  # seconds to wait for it; `check` reports one that takes longer
_POLL = 0.25
_PLAIN = re.compile(r"[\w@+=:,./%-]+", re.ASCII)
_SECTION = re.compile(r"^(?=\[)", re.MULTILINE)
_DIRECTIVE = re.compile(r"^(Environment=\"?\w+|\w+) *=(?:.*\\\n)*.*", re.MULTILINE)


@dataclass(frozen=True)
class Units:
    user: SlurmUser
    config_path: Path
    uses_munge: bool

    @property
    def shipped(self) -> tuple[Path, ...]:
        return _SHIPPED if self.uses_munge else (share.UNIT,)

    def to_install(self) -> list[Edit]:
        found = []
        for shipped in self.shipped:
            path = systemd.UNIT_FOLDER / shipped.name
            found += edits.to_text(path, self.text(shipped.read_text(), edits.text_of(path) or ""))
        return found

    def text(self, shipped: str, installed: str = "") -> str:
        """Returns a unit for this site, with any directives that the admin has added to it."""
        command = f"{_word(str(self.user.program))} --config {_argument(str(self.config_path))}"
        environment = _word(f"SLURM_CONF={self.user.slurm_conf}")
        start = f"Environment={environment}\nExecStart={command}"
        text = re.sub(r"(?m)^ExecStart=\S+", lambda _: start, shipped)
        text = re.sub(r"(?m)^User=.*", lambda _: f"User={self.user.name}", text)
        return "".join(_with_additions(section, installed) for section in _SECTION.split(text))

    def needs_restart(self) -> bool:
        """Returns whether the reconciler is down, or is older than its unit or this package."""
        service = systemd.show(RECONCILER)
        code = Path(slurm_tpu.__file__).parent.rglob("*.py")
        return not service.active or service.predates([systemd.UNIT_FOLDER / RECONCILER, *code])

    def enable(self) -> None:
        systemd.systemctl("daemon-reload")
        systemd.systemctl("enable", *(each.name for each in self.shipped))
        if str(self.user.program) not in systemd.show(RECONCILER).command:
            raise Error(
                f"a drop-in makes {RECONCILER} run another program than {self.user.program}; "
                f"remove its ExecStart with `systemctl edit {RECONCILER}`, and install again"
            )


def restart_reconciler(heartbeat: Heartbeat) -> None:
    """Restarts the reconciler, and waits for its first pass. Raises Error if it exits."""
    systemd.restart(RECONCILER)
    before, deadline = heartbeat.last(), time.monotonic() + _FIRST_PASS
    while heartbeat.last() == before and time.monotonic() < deadline:
        if not systemd.show(RECONCILER).active:
            raise Error(f"the reconciler exited; `journalctl -u {RECONCILER}` says why")
        time.sleep(_POLL)


def to_remove() -> list[Edit]:
    """Returns the edits that delete our units. `disable` removes one that is only a link."""
    paths = (systemd.UNIT_FOLDER / each.name for each in _SHIPPED)
    return [edit for path in paths if not path.is_symlink() for edit in edits.to_text(path, None)]


def disable() -> None:
    for name in (each.name for each in _SHIPPED):
        service = systemd.show(name)
        if service.active or service.enabled:
            systemd.systemctl("disable", "--now", name)


def _with_additions(section: str, installed: str) -> str:
    """Returns a section of ours, followed by the installed one's directives that ours lacks."""
    ours = {directive[1].replace('"', "") for directive in _DIRECTIVE.finditer(section)}
    added = [
        directive[0]
        for directive in _directives(installed, heading=section.partition("\n")[0])
        if directive[1].replace('"', "") not in ours
    ]
    body = section.rstrip("\n")
    return "\n".join([body, *added]) + section[len(body) :]


def _directives(unit: str, heading: str) -> Iterator[re.Match[str]]:
    for section in _SECTION.split(unit.replace("\r\n", "\n")):
        if section.partition("\n")[0].strip() == heading:
            yield from _DIRECTIVE.finditer(section)


def _argument(text: str) -> str:
    """Returns a word for a command's arguments, in which systemd also expands variables."""
    return _word(text.replace("$", "$$"))


def _word(text: str) -> str:
    """Returns the text quoted so that systemd reads it back unchanged."""
    if not text.isprintable():
        raise UsageError(f"a systemd unit has no way to hold {text!r}")
    escaped = re.sub(r'[\\"]', r"\\\g<0>", text).replace("%", "%%")
    return escaped if _PLAIN.fullmatch(text) else f'"{escaped}"'
