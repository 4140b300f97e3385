"""Nodes as Slurm shows them: what their flags mean together, and who wrote their Reason."""

import re
from datetime import datetime, timezone

from msgspec import Struct

from slurm_tpu.words import printable
from slurm_tpu.worker.protocol import (
    AWAITING_ZONE,
    BOOTING_FLAGS,
    BY_HEALTH_CHECK,
    KEEP_PATTERN,
    KEPT_UNTIL,
    PREEMPTING,
    PREFIX,
)

# Marks an orderly release. Under any other Reason, POWERING_DOWN runs its full time as a cool-down.
RELEASING = f"{PREFIX} releasing:"
# Begins the comment of a pending job for as long as its nodeset is closed.
CLOSED = f"{PREFIX} closed:"
# What sinfo shows for no Reason. Slurm 24.11 cannot erase a Reason, but it can be set to this.
NO_REASON = "none"
RENDER_AGAIN = "run `sudo slurm-tpu install`"

_REASON_LIMIT = 400
_SEPARATOR = " : "
_REBOOT_TIMED_OUT = "reboot timed out"
# Not "reboot complete": Slurm leaves that on a node which the admin asked to stay down.
_REBOOT_STAGES = ("Reboot ASAP", "reboot requested", "reboot issued", _REBOOT_TIMED_OUT)
_BAD_REGISTRATION = (
    r"(Low (RealMemory|CPUs|TmpDisk|socket\*core\*thread count)( \(reported:[^)]*\))?"
    r"|gres/\S+ count (reported lower than configured|too low) \([^)]*\)"
    r"|CoreSpec differ|Could not unpack gres data)"
)
_FAILED_TO_REGISTER = re.compile(
    rf"ResumeTimeout reached|NO NETWORK ADDRESS FOUND|{_BAD_REGISTRATION}(, {_BAD_REGISTRATION})*"
)
_FAILED_BY_JOB = re.compile(
    r"Kill task failed( \(JobId=[^)]*\))?|(Prolog|Epilog) (error|not responding)"
    r"|Prolog/Epilog failure|Job env setup error|Duplicate jobid|batch job complete failure"
    r"|SlurmdSpoolDir is full"
)
# Slurm records no author that tells these from an admin's, who may be SlurmUser too. So they are
# matched to the letter: an admin's words often begin with Slurm's.
_WRITTEN_BY_SLURM = re.compile(
    r"Not responding|POWER_DOWN_ASAP|Node unexpectedly rebooted( boot_time=\d+ last response=\d+)?"
    rf"|{_FAILED_TO_REGISTER.pattern}|{_FAILED_BY_JOB.pattern}"
    rf"|{'|'.join(_REBOOT_STAGES)}"
)
_KEEP = re.compile(rf"{_SEPARATOR}{KEEP_PATTERN.pattern}(?={_SEPARATOR}|$)")
_NUMERIC_ADDRESS = re.compile(r"\d+(\.\d+){3}|.*:.*")
_PLAINLY_ASLEEP = frozenset(("idle", "cloud", "powered_down"))


def our_reason(text: str) -> str:
    """Returns a Reason with our prefix and no double quotes, which scontrol strips at the ends."""
    return printable(f"{PREFIX} {text}", _REASON_LIMIT).replace('"', "'").replace(_SEPARATOR, ": ")


def with_keep(reason: str, until: float) -> str:
    """Returns the Reason of a host whose TPU is kept. In Slurm, a keep outlasts a lost cache."""
    return f"{reason}{_SEPARATOR}{KEPT_UNTIL}{utc_text(until)}"


def utc_text(time: float) -> str:
    return f"{datetime.fromtimestamp(time, timezone.utc):%Y-%m-%dT%H:%M:%S}Z"


def read_reason(text: str) -> tuple[str, str, float]:
    """Returns the two parts that `split_reason` gives, and when any keep ends."""
    keep = _KEEP.search(text)
    try:
        until = datetime.fromisoformat(f"{keep[1]}+00:00").timestamp() if keep else 0
    except ValueError:
        until = 0
    return *split_reason(_KEEP.sub("", text) if until else text), until


def split_reason(text: str) -> tuple[str, str]:
    """Returns what an admin or we wrote in a Reason, and the last thing that Slurm added."""
    parts, verdict = text.split(_SEPARATOR), ""
    while parts and _WRITTEN_BY_SLURM.fullmatch(parts[-1]):
        last = parts.pop()
        verdict = verdict or last
    reason = _SEPARATOR.join(parts)
    return "" if reason == NO_REASON else reason, verdict


class Host(Struct, frozen=True):
    name: str
    flags: frozenset[str]  # the base state too, in lower case
    address: str
    reason: str = ""  # an admin's or ours
    verdict: str = ""  # Slurm's own part of the Reason
    kept_until: float = 0  # also from the Reason
    zone: str = ""  # of its TPU or its last one, as we have told Slurm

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
    def reserved(self) -> bool:
        """Whether a Slurm reservation has the host now."""
        return not self.flags.isdisjoint(("reserved", "maintenance"))

    @property
    def powering_down(self) -> bool:
        return "powering_down" in self.flags

    @property
    def power_down_pending(self) -> bool:
        return "power_down" in self.flags

    @property
    def rebooting(self) -> bool:
        """Whether `scontrol reboot` waits for the host to be idle, or for it to register."""
        return "reboot_requested" in self.flags or "reboot_issued" in self.flags

    @property
    def rebooted(self) -> bool:
        """Whether a reboot has ended, well or badly, and its text is still in the Reason."""
        return self.verdict in _REBOOT_STAGES and not self.rebooting

    @property
    def reboot_timed_out(self) -> bool:
        return self.verdict == _REBOOT_TIMED_OUT

    @property
    def waking(self) -> bool:
        """Whether Slurm waits for the host's slurmd, or will as soon as it has called resume."""
        flags = self.flags
        if "down" in flags or "powering_down" in flags:
            return False
        if self.allocated:
            return not flags.isdisjoint(BOOTING_FLAGS)
        return ("powering_up" in flags or "power_up" in flags) and "power_down" not in flags

    @property
    def closing(self) -> bool:
        """Whether the host is going to POWERED_DOWN, or a power-down was cut off midway."""
        if self.powering_down or self.power_down_pending:
            return not self.waking
        if not self.down or "powered_down" in self.flags or self.verdict in _REBOOT_STAGES:
            return False
        return not self.broken and (self.marked_by_us or "powering_up" in self.flags)

    @property
    def asleep(self) -> bool:
        return "powered_down" in self.flags and not self.waking and not self.closing

    @property
    def plainly_asleep(self) -> bool:
        """Whether the node is powered down with no other flag and no Reason, as most nodes are."""
        return self.flags == _PLAINLY_ASLEEP and not (
            self.reason or self.verdict or self.kept_until
        )

    @property
    def off(self) -> bool:
        return self.powering_down or self.asleep

    @property
    def registered(self) -> bool:
        """Whether slurmd has registered since the host last powered up, and it is not DOWN."""
        return self.flags.isdisjoint(("powered_down", "powering_down", "powering_up", "down"))

    @property
    def open(self) -> bool:
        """Whether a job could start on the host at any moment."""
        return self.registered and not self.drained

    @property
    def has_address(self) -> bool:
        """Whether NodeAddr is an IP address. A power-down resets it to the node's name."""
        return _NUMERIC_ADDRESS.fullmatch(self.address) is not None

    @property
    def marked_by_us(self) -> bool:
        """Whether the Reason is ours to lift, as a health check's is once the host is off.

        No check runs on such a host, and its next boot runs the check again.
        """
        return self.reason.startswith(PREFIX) or (self.off and self.marked_by_health_check)

    @property
    def marked_by_health_check(self) -> bool:
        return self.reason.endswith(BY_HEALTH_CHECK)

    @property
    def has_preemption_notice(self) -> bool:
        return self.drained and self.reason.startswith(PREEMPTING)

    def holds_back(self, group: int) -> bool:
        """Returns whether the host's prolog has found that job's slices in different zones."""
        return self.drained and self.reason == AWAITING_ZONE.format(job=group)

    @property
    def marked_by_admin(self) -> bool:
        """Whether an admin's Reason is in force. One given for a reboot asks for no drain."""
        for_reboot = self.rebooting or self.rebooted
        return bool(self.reason) and not (self.marked_by_us or self.reason_is_spent or for_reboot)

    @property
    def reason_is_spent(self) -> bool:
        """Whether the Reason is left over from a state that has ended.

        Slurm 24.11 keeps a Reason after `state=resume`, and it must not pass for a drain. Resuming
        a node that is off marks it not responding, which a power-down never does.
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
    def failed_to_register(self) -> bool:
        """Whether slurmd never called, or reported less than slurm.conf gives the node."""
        return self.broken and _FAILED_TO_REGISTER.fullmatch(self.verdict) is not None

    @property
    def failed_by_job(self) -> bool:
        """Whether the Reason says that a job could not be started or cleaned up on the host."""
        return _FAILED_BY_JOB.fullmatch(self.verdict) is not None

    @property
    def broken(self) -> bool:
        """Whether Slurm itself took the host out of service. Not responding is not enough."""
        by_slurm = (self.down or self.drained) and bool(self.verdict)
        return by_slurm and not self.power_down_pending and self.verdict not in _REBOOT_STAGES
