"""Finds out from a slice's events why the trial job has failed, and what to do about that."""

from slurm_tpu.checks.finding import Finding, error
from slurm_tpu.core.model.events import Event, EventKind
from slurm_tpu.core.model.slices import Failure, Slice
from slurm_tpu.worker.link import PORT
from slurm_tpu.worker.protocol import Stage

_NOT_YOURS = "nothing shows a fault in the set-up; run the check again"
_BY_FAILURE = {
    Failure.CAPACITY: "try later, raise the quota, or add a zone or a tier to the capacity list",
    Failure.PERMISSION: "grant the role that Google names; `slurm-tpu install` prints the commands",
    Failure.INVALID: "correct the setting that Google names, or meet the organisation's policy",
    Failure.NOT_FOUND: "correct the name of the resource that Google has not found",
    Failure.CONFLICT: "delete the TPU that has the slice's name, or change cluster_name",
    Failure.CONFIG: "fix that on the controller; nothing was asked of Google",
    Failure.BOOT: "no host has said why: check the firewall from the hosts to SlurmctldPort, and"
    " set keep_failed to look at a host",
    Failure.HOST: "`slurm-tpu explain {name} --logs` has slurmd's log; check the site's Prolog,"
    " node_conf, and the firewall from the controller to SlurmdPort",
    Failure.RELEASE: "give the controller's account the right to delete TPUs",
    **dict.fromkeys((Failure.PREEMPTED, Failure.LOST, Failure.REPAIR), _NOT_YOURS),
}
_BY_STAGE = {
    Stage.INSTALL: "give the hosts a route to Ubuntu's mirrors, or a boot_image that has Docker",
    Stage.KEY: f"open TCP port {PORT} from the controller to the hosts; with `auth` in the config,"
    " let them read that secret or file",
    Stage.MOUNTS: "check that the server exports that folder to the hosts' subnetwork and lets"
    " them through its firewall, or that their account may read that bucket",
    Stage.PULL: "check the image's name, the hosts' route to its registry, and that their account"
    " has roles/artifactregistry.reader",
    Stage.CHIPS: "check runtime_version or boot_image; if it is right, the TPU was faulty",
    Stage.SERVICES: "check that service's command, mounts and readiness probe",
    Stage.SLURMD: "`slurm-tpu explain {name} --logs` has slurmd's log; check the image's Slurm"
    " version, the key, and the firewall from the hosts to SlurmctldPort",
}
_NEVER_WOKEN = (
    "Slurm has not woken the slice: check that this user may run jobs in the partition {nodeset}"
    " (SLURM_ACCOUNT and SLURM_QOS are passed on), and look for ResumeProgram in slurmctld's log"
)
_STILL_WAKING = (
    "`slurm-tpu explain {name}` shows what it waited for; raise resume_timeout if need be"
)
_NOT_LAUNCHED = (
    "the hosts have joined, so check the firewall from this machine to SlurmdPort and from the"
    " hosts to SrunPortRange, and the site's TaskProlog"
)
_EXPLAIN = "slurm-tpu explain {name}"


def of_failed_job(slice_: Slice, trouble: str, events: list[Event]) -> Finding:
    """Returns the finding for a trial that has failed. `trouble` is how srun saw that."""
    kinds = {event.event for event in events}
    if failed := next((event for event in events if event.event is EventKind.FAILED), None):
        trouble, fix = f"the job failed: {failed.cause}", _fix_for(failed)
    elif EventKind.REGISTERED in kinds:
        fix = _NOT_LAUNCHED
    else:
        fix = _STILL_WAKING if EventKind.REQUESTED in kinds else _NEVER_WOKEN
    return error("live", trouble, fix.format(name=slice_.name, nodeset=slice_.nodeset.name))


def _fix_for(failed: Event) -> str:
    by_stage = {stage.value: fix for stage, fix in _BY_STAGE.items()}
    by_failure = {failure.value: fix for failure, fix in _BY_FAILURE.items()}
    return by_stage.get(failed.stage) or by_failure.get(failed.failure, _EXPLAIN)
