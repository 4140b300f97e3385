"""What a site has in slurm.conf beside our lines, for the model of Slurm."""

from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

from slurm_tpu.slurm.render.settings import cluster_settings
from tests.slurm.sites import make_target, nodeset
from tests.support.slurm_model import Partition

CPU_NODE = "cpu1"


@dataclass(frozen=True)
class OwnSite:
    over: dict = field(default_factory=dict)  # by partition: its nodeset and its tier
    has_cpus: bool = False  # the partition `cpu`
    licenses: dict = field(default_factory=dict)
    preempts: bool = False
    exempt_time: int = 0  # PreemptExemptTime, in seconds
    settings: str = ""

    @property
    def slurm_conf(self):
        lines = [self.settings, *(f"Licenses={name}:{n}" for name, n in self.licenses.items())]
        lines += ["PreemptType=preempt/partition_prio"] if self.preempts else []
        return "\n".join(lines)

    def partitions(self, ours):
        over = self.over.items()
        found = {name: replace(ours[of], tier=tier) for name, (of, tier) in over if of in ours}
        cpu = Partition([(CPU_NODE,)], static=frozenset([CPU_NODE]), cloud=False)
        return found | ({"cpu": cpu} if self.has_cpus else {})


@cache
def rendered_parameters(has_pool, slurm_conf):
    """The scheduler's and the preemption's parameters, as the real `render` leaves them."""
    pooled = nodeset(capacity=[{"kind": "on_demand", "pool": "big"}])
    more = {"pools": {"big": 16}} if has_pool else {}
    with TemporaryDirectory() as folder:
        target = make_target(Path(folder), slurm_conf, pooled if has_pool else nodeset(), **more)
        ours = {each.key: each.value for each in cluster_settings(target)}
    keys = ("SchedulerParameters", "PreemptParameters")
    words = ",".join(ours.get(key) or target.site.get(key) or "" for key in keys).split(",")
    return dict(word.partition("=")[::2] for word in words)
