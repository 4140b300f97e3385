"""Holding back the render that first admits --container, until its nodesets' TPUs can honour it.

An outdated TPU takes jobs until its turn in the rollout. One that an earlier release made would
ignore the flag, and run the job in the wrong image.
"""

from slurm_tpu.cli import wiring
from slurm_tpu.core.values import labels
from slurm_tpu.errors import Error
from slurm_tpu.reports.partial_snapshot import CLOUD, PartialSnapshot
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.conf import rendered
from slurm_tpu.slurm.conf.findings import ConfFinding
from slurm_tpu.slurm.conf.target import Target

_HARM = "from before job_images was set fail jobs with --container, or ignore the flag"
_WAIT = "once `slurm-tpu status` shows no rollout"


def findings(target: Target, *, ask: bool, refuse: bool) -> list[ConfFinding]:
    """Warn of such TPUs, or with `refuse` raise Error. The cloud is read only with `ask`."""
    nodesets = _gaining_images(target)
    if not nodesets:
        return []
    observed = wiring.read_only_observer(target.config).observe() if ask else None
    if observed and (outdated := _outdated(nodesets, observed)):
        message = f"{hostlist.fold(outdated)} must be replaced first: TPUs {_HARM}"
        if refuse:
            raise Error(f"nothing was written, as {message}.\nRender {_WAIT}, or pass --force.")
    elif observed and CLOUD not in observed.missing:
        return []
    else:
        message = f"any TPUs of {', '.join(sorted(nodesets))} {_HARM}, and none could be listed"
    return [ConfFinding("warning", message, f"restart slurmctld {_WAIT}")]


def _gaining_images(target: Target) -> set[str]:
    """The nodesets that Slurm already has, and that this render opens to --container."""
    installed = rendered.read_rendered(target.site.path)
    if installed is None:
        return set()
    nodesets = (target.nodes[node] for node in installed.nodes if node in target.nodes)
    return {each.name for each in nodesets if each.job_images} - installed.job_images


def _outdated(nodesets: set[str], observed: PartialSnapshot) -> list[str]:
    """The slices whose TPU is up, and was built from another spec. A stopped one is not started."""
    return [
        view.name
        for view in observed.views
        if view.slice and view.nodeset.name in nodesets
        if (tpu := view.cloud_slice) and tpu.live
        if tpu.labels.get(labels.SPEC) != observed.fleet.spec(view.nodeset, tpu.ref.api)
    ]
