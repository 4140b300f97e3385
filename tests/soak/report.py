"""What a soak prints at its end."""

from collections import Counter

from slurm_tpu.core.model.events import EventKind
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.folder import Folder
from tests.soak import logs

_QUEUE = "JobArrayID:10,Name:14,State:12,Reason:32 ,NodeList:16,Admin_Comment:"
_NODES = "NodeList:14,StateComplete:60 ,GresUsed:10,Reason:"


def summary(cluster, seed, jobs, faults):
    year, month = cluster.version
    kinds = Counter(name.partition("-")[0] for name in jobs.submissions)
    cancelled = sum(None in each.cancelled for each in jobs.submissions.values())
    runs = jobs.runs()
    events = list(EventLog(Folder(cluster.spool / "slurm-tpu")).read())
    shared = sum(e.event is EventKind.JOB_STARTED and bool(e.beside) for e in events)
    moved = sum(e.event is EventKind.RELEASING and "spot is tried again" in e.cause for e in events)
    return (
        f"Slurm {year}.{month:02}, seed {seed}\n"
        f"  {kinds.total()} jobs ({_counts(kinds)}); {cancelled} cancelled, "
        f"{len(jobs.released)} released from a hold\n"
        f"  {len(runs)} runs, of which {sum(not run.finished for run in runs)} were cut short\n"
        f"  {faults.total()} faults ({_counts(faults)})\n"
        f"  {shared} runs beside another on their host; {moved} slices released for an earlier tier"
    )


def failure(cluster, breaches, folder):
    """What failed, the time line of faults, the cluster as it is now, and where the logs are."""
    tpus = [f"{tpu['name']} {tpu['zone']} {tpu['state']}" for tpu in cluster.cloud.tpus()]
    sections = {
        "What failed": breaches,
        "Faults": (cluster.log / "faults.log").read_text().splitlines(),
        "squeue": _output(cluster, "squeue", "-O", _QUEUE),
        "sinfo": _output(cluster, "sinfo", "-N", "-O", _NODES),
        "TPUs": tpus or ["none"],
        "slurm-tpu reconcile --dry-run": _output(cluster, "slurm-tpu", "reconcile", "--dry-run"),
        "Logs": [f"{folder}: begin with {logs.MERGED}"],
    }
    return "\n\n".join("\n  ".join([title, *lines]) for title, lines in sections.items())


def _output(cluster, *command):
    result = cluster.run(*command, user="slurm", check=False)
    return (result.stdout + result.stderr).splitlines()


def _counts(counter):
    return ", ".join(f"{count} {name}" for name, count in sorted(counter.items()))
