"""The texts and paths that the controller, the agent, the shell scripts and the Lua must agree on.

Python imports them. A script writes `@NAME@`, which `fill` replaces before the script is installed.
A TPU keeps the scripts that it was created with, so the texts that reach Slurm must never change.
"""

import re
from enum import Enum

# Reasons, comments and messages

PREFIX = "slurm-tpu:"
# A slice's first host drains the slice with this Reason when Google gives notice of a preemption.
PREEMPTING = f"{PREFIX} preempting:"
PREEMPTION_NOTICE = f"{PREEMPTING} Google has given notice"
# Or with this one, ahead of the TPU's maintenance or the end of its flex-start or reservation.
DEADLINE_NOTICE = f"{PREEMPTING} maintenance or the end of its term is near"
# The Reason ends with this for each running job, because a requeue erases the run from Slurm.
RUN_AT_NOTICE = "(job={job} start={start} user={user} account={account})"
# A host drains itself with this Reason while its Prolog holds a job back.
AWAITING_ZONE = PREFIX + " job {job} waits for its slices to be in one zone"
# A Reason ends with this if the site's HealthCheckProgram has drained the host.
BY_HEALTH_CHECK = f" : {PREFIX} by the health check"
# The controller adds this and a time in UTC to the Reason of a host whose TPU is kept.
KEPT_UNTIL = f"{PREFIX} kept until "
KEEP_PATTERN = re.compile(rf"{KEPT_UNTIL}(2\d{{3}}-\d\d-\d\dT\d\d:\d\d:\d\d)Z")
# A job's AdminComment starts with this while a host pulls the job's image, and if that fails.
IMAGE = f"{PREFIX} image "
IMAGE_WARNING = f"{IMAGE}warning:"

# Nodes

# The name of both the GRES and the feature that every TPU node has.
TPU = "tpu"
# This pattern, for Python and for `grep -E`, finds a request for one chip in a job's tres-per-node.
ONE_CHIP = f"(^|,)gres[:/]{TPU}(:[a-z][^:=,]*)?([:=]0*1)?(,|$)"
# A node's Extra field is this, its zone and `"}`: JSON, as extra_constraints demands.
ZONE_OPENING = '{"zone":"'
# An allocated node that has either flag is still booting. It has the second until resume is called.
BOOTING_FLAGS = (_POWERING_UP, _POWERED_DOWN) = ("powering_up", "powered_down")
# The same rule as a shell's `case` pattern, for the output of `scontrol show node`.
BOOTING_PATTERN = (
    f"*{_POWERING_UP.upper()}*"
    f" | *State=ALLOCATED*{_POWERED_DOWN.upper()}* | *State=MIXED*{_POWERED_DOWN.upper()}*"
)

# The keys of slurm.conf that name a file which hosts get from the controller

HEALTH_CHECK = "HealthCheckProgram"
CLI_FILTER = "cli_filter_lua_path"  # within CliFilterParameters
PROLOGS_AND_EPILOGS = ("Prolog", "Epilog", "TaskProlog", "TaskEpilog", "SrunProlog", "SrunEpilog")
# A host boots without these, and prefers a file that its image or a mount has at that path.
OTHER_HOOKS = (HEALTH_CHECK, "UnkillableStepProgram", CLI_FILTER)
NO_HOOK = ("/bin/true", "/usr/bin/true")  # what slurm.conf names where the site has no script
RUN_BY_ROOT = ("Prolog", "Epilog", HEALTH_CHECK, "UnkillableStepProgram")

# Licenses, as in `matlab:2,tpu-pool-main=8`

LICENSE_SEPARATORS = ",;|"
LICENSE_COUNT_MARKS = ":="

# Boot reports, which each host writes to one guest attribute

REPORT_NAMESPACE = "slurm-tpu"
REPORT_KEY = "boot"
REPORT_ATTRIBUTE = f"{REPORT_NAMESPACE}/{REPORT_KEY}"
REPORT_ERROR_LIMIT = 2000  # characters


class Stage(Enum):
    """The stages of a host's boot."""

    INSTALL = "install"
    KEY = "key"
    MOUNTS = "mounts"
    PULL = "pull"
    CHIPS = "chips"  # reported only if it fails
    SERVICES = "services"
    SLURMD = "slurmd"
    DONE = "done"


# Paths in the slurmd container

KIT = "/opt/slurm-tpu"  # our scripts and their data
PRIVATE = "/run/slurm-tpu"  # the agent's private folder, which only root can enter
NOTICES = "/run/slurm-tpu-notices"  # preemption notices, which any user can read
JOBS = "/run/slurm-tpu-jobs"  # a folder for each job, where jobs may have their own images
USERS = "/run/slurm-tpu-users"  # a file for each uid whose jobs may have left files on the host
JOB_RECORD = f"{USERS}/.job-"  # before a job's id; holds its restart count, until its Epilog
CLAIMS = "/run/slurm-tpu-chips"  # on a shared host, which job has each chip
PATH_FILE = "/run/slurm/path"  # holds the PATH for hooks, because Slurm gives them none
SLURM_CONF = "/run/slurm/conf/slurm.conf"  # exists once slurmd has fetched its configuration

# Names in PRIVATE
STARTED = "started"  # exists once slurmd has been up in this boot of the VM
NOTICE_FIFO = "notice.fifo"  # the agent writes a line to make the container run notice.sh
DEADLINE = "deadline"  # on a slice's first host: when Google will take the TPU, if that is known
CLEANUP_FIFO = "cleanup.fifo"  # the Prolog writes "UID PID" to ask for a clean-up
CLEANUP_ANSWER = "cleanup.{pid}"  # the agent writes CLEANED, or why it has failed
CLEANED = "done"
NEW_KEY = "new.key"  # the agent puts a rotated key here, and entrypoint.sh puts it in force
PLUGINS = "plugins"  # holds the folder of Slurm's plugins

# Names in NOTICES
OWN_NOTICE = "own"  # this TPU is being preempted
# Some slice of the running job has notice. Its second line is "FIRST_HOST EXPIRY JOB [SIGNAL]".
# A job that shares its host has a file of its own, with ".JOB" after this name.
RELAYED_NOTICE = "relayed/job"
NOTICE_SECONDS = "30"  # between Google's notice and the preemption

_PLACEHOLDER = re.compile(r"@([A-Z_]+)(?:\(([^()]*)\))?@")
_LICENSE = re.compile(
    rf"([^{LICENSE_SEPARATORS}{LICENSE_COUNT_MARKS}]+)(?:[{LICENSE_COUNT_MARKS}]([0-9]{{1,10}}))?"
)
_FIELD = re.compile(r"{(\w+)}")
_RUN_AT_NOTICE_PATTERN = re.compile(
    re.sub(r"[()]", r"\\\g<0>", RUN_AT_NOTICE).format(
        job="(?P<job>[0-9]+)",
        start="(?P<start>[0-9]+)",
        user=r"(?P<user>\S+)",
        account="(?P<account>.*?)",
    )
    + r"(?= \(job=|$)"
)


def split_licenses(text: str) -> "list[tuple[str, int]]":
    """Returns the name and count of each item in a Licenses value, or in a job's request."""
    return [(name, int(count or 1)) for name, count in _LICENSE.findall(text)]


def find_runs_at_notice(reason: str) -> "list[tuple[int, int, str, str]]":
    """Returns the job, start, user and account of each RUN_AT_NOTICE that the Reason ends with."""
    found = _RUN_AT_NOTICE_PATTERN.findall(reason)
    return [(int(job), int(start), user, account) for job, start, user, account in found]


def fill(script: str) -> str:
    """Returns a shell or Lua script with each `@NAME@` replaced by this module's text of that name.

    A text that has fields takes their values in order, as in `@AWAITING_ZONE($job)@`.
    """

    def text_for(placeholder: "re.Match[str]") -> str:
        text: str = globals()[placeholder[1]]
        if placeholder[2] is None:
            return text
        return text.format(**dict(zip(_FIELD.findall(text), placeholder[2].split(", "))))

    return _PLACEHOLDER.sub(text_for, script)
