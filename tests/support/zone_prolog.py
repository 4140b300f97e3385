"""What worker/inside/one_zone.sh does on a job's first host, for the model of Slurm."""

from slurm_tpu.core.model.actions import ChangeJob, ChangeNodes, JobChange, NodeChange
from slurm_tpu.worker.protocol import AWAITING_ZONE

PATIENCE = 40


def lets_start(slurm, parts):
    """Whether the job with these components starts now. If not, the prolog goes on waiting."""
    job, names = parts[0], [name for part in parts for name in part.hosts]
    own = next(s for s in slurm.partitions[job.ran_in].slices if names[0] in s)
    zones = {slurm.nodes[name].zone for name in names}
    if set(names) <= set(own) or (len(zones) == 1 and "" not in zones):
        return True
    first = slurm.nodes[names[0]]
    group = (job.het or [job.id])[0]
    if not (first.down or "drain" in first.flags):
        slurm.do(ChangeNodes(NodeChange.DRAIN, (first.name,), AWAITING_ZONE.format(job=group)))
    out_of_patience = slurm.clock() >= job.started_at + PATIENCE
    if job.batch and out_of_patience:
        slurm.do(ChangeJob(JobChange.REQUEUE, group, name="" if job.het else job.name))
    elif not job.batch and (out_of_patience or len(zones - {""}) > 1):
        for part in parts:
            slurm.fail_tasks(part)
    return False
