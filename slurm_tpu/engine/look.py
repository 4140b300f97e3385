"""Looking at the whole cluster, and making do with whichever sources answer. It writes nothing."""

from collections.abc import Iterable
from pathlib import Path

from msgspec import structs

from slurm_tpu.config.model import Config
from slurm_tpu.core.cloud import EVERY_ZONE, Ref
from slurm_tpu.core.memory import Memory
from slurm_tpu.core.site import Site
from slurm_tpu.core.slices import all_slices
from slurm_tpu.core.snapshot import CloudView, SlurmView, Snapshot
from slurm_tpu.engine import survey
from slurm_tpu.engine.ports import Ports
from slurm_tpu.reports.sight import CACHE, CLOUD, SLURM, Sight
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state import cache
from slurm_tpu.state.folder import StateError


class Lookout:
    def __init__(self, config: Config, site: Site, ports: Ports, no_slurm: str = "") -> None:
        """`no_slurm`: why Slurm is not worth asking. Its commands are slow to give up."""
        self.config = config
        self.site = site
        self.ports = ports
        self._no_slurm = no_slurm
        self._slices = all_slices(config)

    def look(self, expected: Iterable[Ref] = ()) -> Sight:
        """What the cache or the caller expects, and the listing lacks, is asked for by name."""
        runtime = self.ports.runtime
        memory, no_cache = self._read_cache()
        recorded = {record.ref for record in memory.records.values() if record.ref}
        cloud, no_cloud = self._read_cloud(memory, recorded.union(expected))
        slurm, no_slurm = self._read_slurm()
        snapshot = Snapshot(
            now=runtime.now(),
            utc_offset=runtime.utc_offset(),
            config=self.config,
            slices=self._slices,
            site=self.site,
            slurm=slurm,
            cloud=cloud,
            memory=memory,
        )
        causes = {SLURM: no_slurm, CACHE: no_cache, CLOUD: no_cloud}
        return Sight(snapshot, {source: why for source, why in causes.items() if why})

    def look_by_name(self, cloud: CloudView, refs: Iterable[Ref]) -> CloudView:
        """A zone in which that fails counts as unread."""
        by_slice: dict[str, list[Ref]] = {}
        for ref in sorted(refs):
            by_slice.setdefault(ref.name, []).append(ref)
        ports = self.ports
        cloud, faults = survey.look_by_name(
            ports.cloud, ports.runtime, cloud, by_slice, may_queue=lambda _: True
        )
        blind = {(r.project, r.zone): faults[name] for name in faults for r in by_slice[name]}
        return structs.replace(cloud, blind=cloud.blind | blind)

    def _read_cache(self) -> tuple[Memory, str]:
        now = self.ports.runtime.now()
        blank, path = Memory(born_at=now), Path(self.config.state_dir, cache.FILE)
        try:
            memory = self.ports.cache.read(now)
        except StateError as error:
            return blank, str(error)
        damaged = memory == blank and path.exists()
        return memory, f"{path} is damaged; `slurm-tpu reconcile` rebuilds it" if damaged else ""

    def _read_cloud(self, memory: Memory, expected: set[Ref]) -> tuple[CloudView, str]:
        projects = {*self.config.projects, *memory.projects, *(ref.project for ref in expected)}
        everywhere = [(project, EVERY_ZONE) for project in sorted(projects)]
        cloud = survey.list_locations(self.ports.cloud, self.ports.runtime, everywhere)
        cloud = self.look_by_name(cloud, expected.difference(cloud.tpus, cloud.queues))
        return cloud, "; ".join(cloud.blind_spots())

    def _read_slurm(self) -> tuple[SlurmView, str]:
        if self._no_slurm:
            return SlurmView({}), self._no_slurm
        try:
            slurm = self.ports.slurm
            return SlurmView(slurm.hosts(), slurm.jobs(), slurm.pending()), ""
        except SlurmError as error:
            return SlurmView({}), str(error)
