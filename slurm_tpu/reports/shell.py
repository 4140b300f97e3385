"""The gcloud command that opens a shell on one host of a TPU."""

import shlex

from slurm_tpu.core.values.view import SliceView


def ssh_command(view: SliceView, node: str) -> str:
    """Empty unless the node's TPU is up. Without a public address it works from inside the VPC."""
    if not view.live or node not in view.host_names:
        return ""
    assert view.cloud_slice
    ref, public = view.cloud_slice.ref, view.slice is not None and view.nodeset.enable_public_ip
    options = [
        f"--project={ref.project}",
        f"--zone={ref.zone}",
        f"--worker={view.host_names.index(node)}",
        *([] if public else ["--internal-ip"]),
    ]
    return shlex.join(["gcloud", "compute", "tpus", "tpu-vm", "ssh", ref.name, *options])
