"""The API's states in our terms. One that is not here is UNKNOWN, and no reason to act."""

from slurm_tpu.cloud.tpu.resources import QueueState
from slurm_tpu.core.values.cloud import TpuState

TPU_STATES = {
    "CREATING": TpuState.CREATING,
    "STARTING": TpuState.STARTING,
    "READY": TpuState.READY,
    "STOPPING": TpuState.STOPPING,
    "STOPPED": TpuState.STOPPED,
    "DELETING": TpuState.DELETING,
    "REPAIRING": TpuState.REPAIRING,
    "RESTARTING": TpuState.REPAIRING,
    "REIMAGING": TpuState.REPAIRING,
    "HIDING": TpuState.REPAIRING,
    "HIDDEN": TpuState.REPAIRING,
    "UNHIDING": TpuState.REPAIRING,
    "PREEMPTED": TpuState.PREEMPTED,
    "TERMINATED": TpuState.TERMINATED,
    "UNKNOWN": TpuState.BROKEN,  # Google's word for a failed repair
}

QUEUE_STATES = {
    "CREATING": QueueState.WAITING,
    "ACCEPTED": QueueState.WAITING,
    "WAITING_FOR_RESOURCES": QueueState.WAITING,
    "PROVISIONING": QueueState.PROVISIONING,
    "ACTIVE": QueueState.ACTIVE,
    "SUSPENDING": QueueState.SUSPENDING,
    "SUSPENDED": QueueState.SUSPENDED,
    "FAILED": QueueState.FAILED,
    "DELETING": QueueState.DELETING,
}
