"""A node's Reason: writing ours, and telling it from an admin's and from Slurm's own."""

import re
from datetime import datetime, timezone

from slurm_tpu.words import printable
from slurm_tpu.worker.protocol import KEEP_PATTERN, KEPT_UNTIL, PREFIX

# An orderly release. Under any other Reason, POWERING_DOWN runs its full time as a cool-down.
RELEASING = f"{PREFIX} releasing:"
# On a pending job whose nodeset is closed. It is taken off again when that ends.
CLOSED = f"{PREFIX} closed:"
# What sinfo shows for none. Slurm 24.11 cannot erase a Reason, but it can be set to this.
NO_REASON = "none"
_REASON_LIMIT = 400
_JOINT = " : "
REBOOT_TIMED_OUT = "reboot timed out"
# Not "reboot complete": Slurm leaves that on a node which the admin asked to stay down.
REBOOT_STAGES = ("Reboot ASAP", "reboot requested", "reboot issued", REBOOT_TIMED_OUT)
_BAD_REGISTRATION = (
    r"(Low (RealMemory|CPUs|TmpDisk|socket\*core\*thread count)( \(reported:[^)]*\))?"
    r"|gres/\S+ count (reported lower than configured|too low) \([^)]*\)"
    r"|CoreSpec differ|Could not unpack gres data)"
)
FAILED_TO_REGISTER = re.compile(
    rf"ResumeTimeout reached|NO NETWORK ADDRESS FOUND|{_BAD_REGISTRATION}(, {_BAD_REGISTRATION})*"
)
FAILED_BY_JOB = re.compile(
    r"Kill task failed( \(JobId=[^)]*\))?|(Prolog|Epilog) (error|not responding)"
    r"|Prolog/Epilog failure|Job env setup error|Duplicate jobid|batch job complete failure"
    r"|SlurmdSpoolDir is full"
)
# Slurm records no author that tells these from an admin's, who may be SlurmUser too. So they are
# matched to the letter: an admin's words often begin with Slurm's.
_WRITTEN_BY_SLURM = re.compile(
    r"Not responding|POWER_DOWN_ASAP|Node unexpectedly rebooted( boot_time=\d+ last response=\d+)?"
    rf"|{FAILED_TO_REGISTER.pattern}|{FAILED_BY_JOB.pattern}"
    rf"|{'|'.join(REBOOT_STAGES)}"
)
_KEEP = re.compile(rf"{_JOINT}{KEEP_PATTERN.pattern}(?={_JOINT}|$)")


def our_reason(text: str) -> str:
    """Returns a Reason with our prefix and no double quotes, which scontrol strips at the ends."""
    return printable(f"{PREFIX} {text}", _REASON_LIMIT).replace('"', "'").replace(_JOINT, ": ")


def with_keep(reason: str, until: float) -> str:
    """Returns the Reason of a host whose TPU is kept. In Slurm, a keep outlasts a lost cache."""
    return f"{reason}{_JOINT}{KEPT_UNTIL}{utc_text(until)}"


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
    parts, verdict = text.split(_JOINT), ""
    while parts and _WRITTEN_BY_SLURM.fullmatch(parts[-1]):
        last = parts.pop()
        verdict = verdict or last
    reason = _JOINT.join(parts)
    return "" if reason == NO_REASON else reason, verdict


RENDER_AGAIN = "run `slurm-tpu render` and restart slurmctld"
