"""Nodes and jobs as Slurm shows them, with names for the flag combinations that matter."""

import re
from datetime import datetime, timezone

from msgspec import Struct

from slurm_tpu.core.text import printable

PREFIX = "slurm-tpu:"
# An orderly release. Under any other Reason, POWERING_DOWN runs its full time as a cool-down.
RELEASING = f"{PREFIX} releasing:"
# What sinfo shows for none. Slurm 24.11 cannot erase a Reason, but it can be set to this.
NO_REASON = "none"
_REASON_LIMIT = 400
_JOINT = " : "

_REBOOT_TIMED_OUT = "reboot timed out"
# Not "reboot complete": Slurm leaves that on a node which the admin asked to stay down.
_REBOOT_STAGES = ("Reboot ASAP", "reboot requested", "reboot issued", _REBOOT_TIMED_OUT)
_BAD_REGISTRATION = (
    r"(Low (RealMemory|CPUs|TmpDisk|socket\*core\*thread count)( \(reported:[^)]*\))?"
    r"|gres/\S+ count (reported lower than configured|too low) \([^)]*\)"
    r"|CoreSpec differ|Could not unpack gres data)"
)
# Slurm records no author that tells these from an admin's, who may be SlurmUser too. So they are
# matched to the letter: an admin's words often begin with Slurm's.
_WRITTEN_BY_SLURM = re.compile(
    r"Not responding|ResumeTimeout reached|NO NETWORK ADDRESS FOUND|POWER_DOWN_ASAP"
    r"|Node unexpectedly rebooted( boot_time=\d+ last response=\d+)?"
    r"|Kill task failed( \(JobId=[^)]*\))?|(Prolog|Epilog) (error|not responding)"
    r"|Prolog/Epilog failure|Job env setup error|Duplicate jobid|batch job complete failure"
    rf"|SlurmdSpoolDir is full|{_BAD_REGISTRATION}(, {_BAD_REGISTRATION})*"
    rf"|{'|'.join(_REBOOT_STAGES)}"
)
_KEPT_UNTIL = f"{PREFIX} kept until "
_KEEP = re.compile(rf"{_JOINT}{_KEPT_UNTIL}(2\d{{3}}-\d\d-\d\dT\d\d:\d\d:\d\d)Z(?={_JOINT}|$)")
_NUMERIC_ADDRESS = re.compile(r"\d+(\.\d+){3}|.*:.*")


def our_reason(text: str) -> str:
    """scontrol strips quotes from the ends of a value, so we send none."""
    return printable(f"{PREFIX} {text}", _REASON_LIMIT).replace('"', "'").replace(_JOINT, ": ")


def with_keep(reason: str, until: float) -> str:
    """The Reason of a host whose TPU is kept. Slurm holds it, so a keep outlasts a lost cache."""
    return f"{reason}{_JOINT}{_KEPT_UNTIL}{utc_text(until)}"


def utc_text(time: float) -> str:
    return f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%dT%H:%M:%S}Z"


def read_reason(text: str) -> tuple[str, str, float]:
    """The two parts that `split_reason` gives, and when any keep ends."""
    keep = _KEEP.search(text)
    try:
        until = datetime.fromisoformat(f"{keep[1]}+00:00").timestamp() if keep else 0
    except ValueError:
        until = 0
    return *split_reason(_KEEP.sub("", text) if until else text), until


def split_reason(text: str) -> tuple[str, str]:
    """What a person or we wrote, and the last thing that Slurm added to it."""
    parts, verdict = text.split(_JOINT), ""
    while parts and _WRITTEN_BY_SLURM.fullmatch(parts[-1]):
        last = parts.pop()
        verdict = verdict or last
    reason = _JOINT.join(parts)
    return "" if reason == NO_REASON else reason, verdict


class Host(Struct, frozen=True):
    name: str
    flags: frozenset[str]  # the base state too, in lower case
    address: str
    reason: str = ""  # an admin's or ours
    verdict: str = ""  # Slurm's own part of the Reason
    kept_until: float = 0  # also from the Reason

    @property
    def down(self) -> bool:
        return "down" in self.flags

    @property
    def drained(self) -> bool:
        return "drain" in self.flags or "fail" in self.flags

    @property
    def allocated(self) -> bool:
        return not self.flags.isdisjoint(("allocated", "mixed", "completing"))

    @property
    def powering_down(self) -> bool:
        return "powering_down" in self.flags

    @property
    def power_down_pending(self) -> bool:
        return "power_down" in self.flags

    @property
    def rebooting(self) -> bool:
        """`scontrol reboot` waits for the host to be idle, or has it DOWN until it registers."""
        return "reboot_requested" in self.flags or "reboot_issued" in self.flags

    @property
    def rebooted(self) -> bool:
        """A reboot is over, well or badly, and its words are still in the Reason."""
        return self.verdict in _REBOOT_STAGES and not self.rebooting

    @property
    def reboot_timed_out(self) -> bool:
        return self.verdict == _REBOOT_TIMED_OUT

    @property
    def waking(self) -> bool:
        """Slurm waits for its slurmd, or will as soon as it has called resume."""
        flags = self.flags
        if "down" in flags or "powering_down" in flags:
            return False
        if self.allocated:
            return "powering_up" in flags or "powered_down" in flags
        return ("powering_up" in flags or "power_up" in flags) and "power_down" not in flags

    @property
    def closing(self) -> bool:
        """On its way to POWERED_DOWN, or left halfway by a take-down that was cut short."""
        if self.powering_down or self.power_down_pending:
            return not self.waking
        if not self.down or "powered_down" in self.flags or self.verdict in _REBOOT_STAGES:
            return False
        return not self.broken and (self.marked_by_us or "powering_up" in self.flags)

    @property
    def asleep(self) -> bool:
        return "powered_down" in self.flags and not self.waking and not self.closing

    @property
    def off(self) -> bool:
        return self.powering_down or self.asleep

    @property
    def registered(self) -> bool:
        """Slurm has heard from its slurmd since it last powered up."""
        return self.flags.isdisjoint(("powered_down", "powering_down", "powering_up", "down"))

    @property
    def open(self) -> bool:
        """A job could start on it at any moment."""
        return self.registered and not self.drained

    @property
    def has_address(self) -> bool:
        """Power-down resets the address to the node's name."""
        return _NUMERIC_ADDRESS.fullmatch(self.address) is not None

    @property
    def marked_by_us(self) -> bool:
        return self.reason.startswith(PREFIX)

    @property
    def marked_by_admin(self) -> bool:
        """The reason that an admin gives for a reboot asks for no drain."""
        for_reboot = self.rebooting or self.rebooted
        return bool(self.reason) and not (self.marked_by_us or self.reason_is_spent or for_reboot)

    @property
    def reason_is_spent(self) -> bool:
        """Slurm 24.11 keeps a Reason after `state=resume`, and it must not pass for a drain.

        Resuming a node that is off marks it not responding, which a power-down never does.
        """
        if (
            not self.reason
            or self.down
            or self.drained
            or self.power_down_pending
            or self.rebooting
        ):
            return False
        return not self.off or "not_responding" in self.flags

    @property
    def broken(self) -> bool:
        """Slurm itself took it out of service. Merely not responding is not enough."""
        by_slurm = (self.down or self.drained) and bool(self.verdict)
        return by_slurm and not self.power_down_pending and self.verdict not in _REBOOT_STAGES


class Job(Struct, frozen=True):
    id: int
    state: str  # as squeue spells it
    user: str
    account: str
    hosts: tuple[str, ...]
    started_at: float
    ended_at: float = 0  # its time limit, while it runs
    het_leader: int = 0
    het_size: int = 0
    requeueable: bool = True
    comment: str = ""  # AdminComment
    name: str = ""  # 17_3 for an array's task and 17+1 for a component; otherwise empty

    @property
    def group(self) -> int:
        """The same for all components of a heterogeneous job."""
        return self.het_leader or self.id

    @property
    def waiting(self) -> bool:
        """It has its nodes, and waits for them to boot."""
        return self.state == "CONFIGURING"

    @property
    def finished(self) -> bool:
        return self.state in _FINISHED

    @property
    def running(self) -> bool:
        """Any state that we do not know counts, to be safe."""
        return not self.waiting and not self.finished


_FINISHED = frozenset(
    "BOOT_FAIL CANCELLED COMPLETED DEADLINE FAILED NODE_FAIL OUT_OF_MEMORY PREEMPTED TIMEOUT"  # noqa: SIM905
    " PENDING REQUEUED REQUEUE_HOLD REQUEUE_FED SPECIAL_EXIT REVOKED RESV_DEL_HOLD".split()
)
