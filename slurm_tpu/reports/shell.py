"""The gcloud command that opens a shell on one host of a TPU."""

import shlex

from slurm_tpu.config.model import Api
from slurm_tpu.core.values.view import SliceView


def ssh_command(view: SliceView, node: str) -> str:
    """Empty unless the node's TPU is up. Without a public address it works from inside the VPC."""
    if not view.live or node not in view.host_names:
        return ""
    assert view.cloud_slice
    found, worker = view.cloud_slice, view.host_names.index(node)
    public = view.slice is not None and view.nodeset.enable_public_ip
    place = [f"--project={found.ref.project}", f"--zone={found.ref.zone}"]
    if found.ref.api is Api.TPU:
        words = ["tpus", "tpu-vm", "ssh", found.ref.name, *place, f"--worker={worker}"]
    elif worker < len(found.addresses):
        words = ["ssh", found.vms[found.addresses[worker]], *place]
    else:
        return ""
    return shlex.join(["gcloud", "compute", *words, *([] if public else ["--internal-ip"])])
