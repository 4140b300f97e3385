"""Runs one job on the site's node, on a TPU node and in a job's own image, and compares them.

To try another style of site, add it to SITES.
"""

import re
import subprocess
from collections.abc import Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import count
from pathlib import Path

from slurm_tpu.sandbox.images import REGISTRY
from slurm_tpu.slurm.version import JOB_IMAGES
from tests.support import scenes
from tests.support.real_slurm import CHECKOUT

IMAGE = f"{REGISTRY}/team/own:1"
PROBE = "/home/probe.sh"
SLOW_PULL = re.compile(r"^.*is being pulled and unpacked\n", re.MULTILINE)

# Slurm's own values for a job, its partition and its node, and two that a shell sets anew.
NODES_OWN_VARIABLES = """
    HOSTNAME SLURMD_NODENAME SLURM_*JOB_ID* SLURM_JOBID SLURM_*SLUID SLURM_*NODELIST*
    SLURM_JOB_PARTITION* SLURM_*CPUS_ON_NODE SLURM_JOB_CPUS_PER_NODE* SLURM_TASKS_PER_NODE*
    SLURM_TASK_PID SLURM_TOPOLOGY_ADDR* SLURM_NODE_ALIASES* SLURM_*_PORT SLURM_JOB_*_TIME
    SLURM_CONF SLURM_MEM_PER_* SLURM_CONTAINER* SRUN_CONTAINER SLURM_CPU_BIND* SLURM_STEPMGR
    SLURM_LAUNCH_NODE_IPADDR SLURM_SRUN_COMM_HOST SLURM_SUBMIT_HOST SLURM_*SEGMENT_SIZE*
    SLURM_JOB_EXCLUSIVE* _ SHLVL"""
# Slurm sets the first from the job's memory. docs/workers.md gives the container's for the rest.
NODES_OWN_LIMITS = ("resident set", "locked memory", "open files", "core file size")


@dataclass(frozen=True)
class Account:
    name: str
    uid: int
    gid: int
    gecos: str
    home: str
    shell: str


BOB = Account("bob", 5001, 5001, "Bob O'Neil,Room 7,,", "/home/lab/bob", "/bin/bash")
# As a directory service has them: large ids, a shared group and no group of the user's own name.
EVA = Account("Eva.Li@corp", 1234567890, 1234500513, "Éva $(Li) %s", "/home/corp/e/eva", "/bin/sh")
GROUPS = f"""\
bob:x:5001:
lab:x:6000:bob,{EVA.name}
domain users:x:{EVA.gid}:
tpu admins:x:6001:{EVA.name}
"""
PROFILE = """\
echo Welcome
export FROM_THE_PROFILE="$HOME $SHELL $(cat /home/lab/for-the-lab)" MINE=profile
PATH=$HOME/bin:$PATH
if [ -n "$BASH" ]; then
    greet() {
        local whom='a\\b'
        echo "it's $1 $whom"
    }
    export -f greet
fi
"""


@dataclass(frozen=True)
class Site:
    slurm_conf: str = ""
    files: Mapping[str, str] = field(default_factory=dict)
    since: tuple[int, int] = (0, 0)  # the oldest Slurm that has its settings


_PAM = "".join(f"{kind} required pam_permit.so\n" for kind in ("auth", "account", "session"))
_TASK_PROLOG = """\
#!/bin/sh
/bin/true
echo "export PATH=/site/bin:$PATH"
echo "export SCRATCH=$HOME/scratch $status$kit"
echo "export  SPACED = a b "
echo unset UNWANTED
echo print Welcome to the lab
echo junk, and export NOT=this
printf 'export LAST=no newline'
"""
_TASK_EPILOG = """\
#!/bin/sh
echo print Goodbye
echo "$HOME $USER $FROM_THE_PROFILE $MINE $kit" >>/home/seen/latest/task_epilog
"""
_NOISY = "#!/bin/sh\necho export NOT=this\necho print nor this\n/bin/true\n"
SITES = {
    "hooks": Site(
        "PropagateResourceLimits=ALL\nTaskProlog=/etc/slurm/task-prolog\n"
        "Prolog=/etc/slurm/noisy\nTaskEpilog=/etc/slurm/task-epilog\nEpilog=/etc/slurm/noisy\n",
        {"task-prolog": _TASK_PROLOG, "task-epilog": _TASK_EPILOG, "noisy": _NOISY},
    ),
    "plain": Site(),
    # With task/affinity, a job that a step submits may fail on the site's own node too.
    "contained": Site(
        "ProctrackType=proctrack/cgroup\nTaskPlugin=task/cgroup\n"
        "JobAcctGatherType=jobacct_gather/cgroup\nPrologFlags=Contain\nPropagatePrioProcess=1\n"
        "SlurmctldParameters=enable_stepmgr\nTmpFS=/scratch\n"
        "HealthCheckProgram=/etc/slurm/noisy\nHealthCheckInterval=5\nEpilog=/etc/slurm/noisy\n",
        {"cgroup.conf": "ConstrainCores=yes\nConstrainRAMSpace=yes\n", "noisy": _NOISY},
    ),
    "memory_by_cpu": Site("DefMemPerCPU=50\nMaxMemPerCPU=400\nPrologFlags=Alloc\n"),
    "memory_by_node": Site("DefMemPerNode=300\nMaxMemPerNode=800\nPrivateData=jobs,nodes\n"),
}
# `cpu` counts memory by CPU, and `unset` takes the cluster's default.
_PARTITIONS = """\
PartitionName=bynode Nodes=cpu0 DefMemPerNode=200
PartitionName=unset Nodes=cpu0
LaunchParameters=use_interactive_step
"""


def documented_variables():
    """Returns the names and patterns in the docs' table of a job's variables."""
    page = (CHECKOUT / "docs/workers.md").read_text()
    section = page.partition("## A job's environment")[2].partition("\n## ")[0]
    cells = re.findall(r"^\| (.*?) \|", section, re.MULTILINE)
    return [name for cell in cells for name in re.findall(r"`(\S+)`", cell)]


def matching(names, patterns):
    return {name for name in names if any(fnmatchcase(name, each) for each in patterns)}


@contextmanager
def open_lab(new_sandbox, site, *nodesets):
    """Starts a site with its own users. `solo` and any other nodeset are woken."""
    solo = scenes.nodeset("solo", job_images=[IMAGE])
    conf = _PARTITIONS + site.slurm_conf
    with new_sandbox(scenes.config(solo, *nodesets), slurm_conf=conf, files=site.files) as sandbox:
        nodes = ",".join(sandbox.run("sinfo", "-hN", "-tpowered_down", "-o%N").stdout.split())
        sandbox.run("scontrol", "update", f"nodename={nodes}", "state=power_up")
        lab = Lab(sandbox)
        scenes.until(
            lambda: set(scenes.node_field(sandbox, nodes, "StateCompact")) == {"idle"}, "the boots"
        )
        yield lab


class Lab:
    def __init__(self, sandbox):
        self.sandbox = sandbox
        self.places = {"cpu": "-pcpu", "tpu": "-psolo"}
        self._numbers = count()
        if sandbox.version >= JOB_IMAGES:
            sandbox.registry.add_image(IMAGE.removeprefix(f"{REGISTRY}/"), slurm=False)
            self.places["image"] = f"-psolo --container={IMAGE}"
        self._add_accounts()
        self.path(PROBE).write_bytes(Path(__file__).with_name("probe.sh").read_bytes())
        self.path(PROBE).chmod(0o755)

    def path(self, inside):
        return self.sandbox.home / Path(inside).relative_to("/home")

    def start(self, script, user=BOB, **variables):
        """Starts a user's bash script on the controller. The variables are not exported."""
        become = (f"--reuid={user.uid}", f"--regid={user.gid}", "--init-groups")
        login = ("env", f"HOME={user.home}", f"USER={user.name}", f"LOGNAME={user.name}")
        given = "".join(f"{name}='{value}'; " for name, value in variables.items())
        command = ("setpriv", *become, *login, "bash", "-c", f"cd; {given}{script}")
        return subprocess.Popen(
            self.sandbox.argv(*command),
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="backslashreplace",
        )

    def finish(self, process):
        """Returns what the script printed, once it and all of its jobs have ended."""
        said = process.communicate(timeout=scenes.PATIENCE)[0]
        scenes.until(lambda: not self.sandbox.run("squeue", "-ah").stdout, "the jobs to end")
        return SLOW_PULL.sub("", said)

    def new_folder(self):
        folder = f"/home/seen/{next(self._numbers)}"
        self.path(folder).mkdir(parents=True)
        self.path(folder).chmod(0o777)
        self.sandbox.run("ln", "-sfn", folder, "/home/seen/latest")
        return folder

    def run(self, script, user=BOB, **variables):
        """Returns what a script printed, and then the files that its jobs left in $out."""
        out = self.new_folder()
        said = self.finish(self.start(script, user, out=out, **variables))
        return {"said": said, **self._files(out)}

    def everywhere(self, script, user=BOB):
        """Does as `run` in each place, which $at names. Each place has the same $out."""
        out, seen = self.new_folder(), {}
        for place, at in self.places.items():
            said = self.finish(self.start(script, user, at=at, out=out, probe=f"{PROBE} {out}"))
            seen[place] = {"said": said, **self._files(out)}
        return seen

    def _files(self, folder):
        found = {}
        for path in sorted(self.path(folder).iterdir()):
            found[path.name] = SLOW_PULL.sub("", path.read_text(errors="backslashreplace"))
            path.unlink()
        return found

    def _add_accounts(self):
        run = self.sandbox.run
        run("tee", "--append", "/etc/group", stdin=GROUPS)
        run("install", "-d", "-m750", "-g6000", "/home/lab")
        run("install", "-m640", "-g6000", "/dev/stdin", "/home/lab/for-the-lab", stdin="shared")
        for user in (BOB, EVA):
            entry = f"{user.name}:*:{user.uid}:{user.gid}:{user.gecos}:{user.home}:{user.shell}\n"
            run("tee", "--append", "/etc/passwd", stdin=entry)
            run("install", "-d", "-m700", f"-o{user.uid}", f"-g{user.gid}", user.home)
            self.path(user.home).joinpath(".profile").write_text(PROFILE)
        # This machine's own login files would be the site's.
        run("truncate", "--size=0", "/etc/profile", "/etc/environment", "/etc/default/locale")
        run("tee", "/etc/pam.d/su-l", stdin=_PAM)


def environment(seen):
    entries = (entry.partition("=") for entry in seen["environment"].split("\0") if entry)
    return {name: value for name, _, value in entries}


def differences(seen):
    """Returns a line for each thing in which a place should not differ from the site's node."""
    expected, found = _comparable(seen["cpu"]), []
    for place in sorted(seen.keys() - {"cpu"}):
        got = _comparable(seen[place])
        if place == "image":
            got["groups"] = expected.get("groups")  # a user namespace shows the others as nobody
        if _has_folders(got.get("$PATH", ""), expected.get("$PATH", ""), place):
            got["$PATH"] = expected.get("$PATH")
        for key in sorted(expected.keys() | got.keys()):
            if expected.get(key) != got.get(key):
                has, wanted = (f"{each.get(key)!r:.600}" for each in (got, expected))
                found.append(f"{place} has {key} {has}, not {wanted}")
    return "\n".join(found)


def _comparable(seen):
    facts = {name: text for name, text in seen.items() if name not in ("environment", "limits")}
    for line in seen.get("limits", "").splitlines():
        if not any(name in line for name in NODES_OWN_LIMITS):
            facts[line[:25].strip()] = line[25:].split()
    variables = environment(seen) if "environment" in seen else {}
    own = matching(variables, [*NODES_OWN_VARIABLES.split(), *documented_variables()])
    for name in variables.keys() - own:
        # A function may be written otherwise, so jobs call it.
        facts[f"${name}"] = "a function" if name.startswith("BASH_FUNC_") else variables[name]
    return facts


def _has_folders(path, wanted, place):
    """Returns whether a PATH has the wanted folders. The system's are each machine's own."""
    found, own = _own_folders(path), _own_folders(wanted)
    if place == "image":  # whose own folders go first
        return set(found) == set(own)
    return found == own and _own_folders(path.split(":")[0]) == _own_folders(wanted.split(":")[0])


def _own_folders(path):
    system = r"(/usr|/usr/local)?/(s?bin|games)|/run/slurm-tpu-worker/commands|"
    return [folder for folder in path.split(":") if not re.fullmatch(system, folder)]
