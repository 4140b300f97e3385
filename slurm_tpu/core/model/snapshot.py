"""Everything that the planner may know, at one moment."""

from functools import cached_property

from msgspec import Struct

from slurm_tpu.config.model import Config
from slurm_tpu.core.model.cache_state import CacheState
from slurm_tpu.core.model.chips import Readings
from slurm_tpu.core.model.cloud import BootReport, CloudSlice, Fault, Location, Operation, Ref
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job, JobIndex, PendingJob
from slurm_tpu.core.model.scheduling import Constraints
from slurm_tpu.core.model.site import Site
from slurm_tpu.core.model.slices import Slice


class CloudSnapshot(Struct, frozen=True):
    slices: dict[Ref, CloudSlice] = {}
    listed: frozenset[Location] = frozenset()
    unreadable: dict[Location, Fault] = {}  # asked, and no whole answer came
    operations: dict[str, Operation] = {}
    reports: dict[str, tuple[BootReport, ...]] = {}  # by slice
    rechecked: frozenset[str] = frozenset()  # slices that were read a second time, by name

    def knows(self, location: Location) -> bool:
        """Returns whether a TPU that is missing in that location is absent, and not unknown."""
        asked = location in self.listed or location.project_wide in self.listed
        return asked and location not in self.unreadable

    def unreadable_places(self) -> list[str]:
        """Returns each place that could not be read, with the cause."""
        return [f"{location}: {fault.message}" for location, fault in self.unreadable.items()]

    def fault_at(self, location: Location) -> Fault | None:
        return self.unreadable.get(location) or self.unreadable.get(location.project_wide)


class SlurmSnapshot(Struct, frozen=True, dict=True):
    hosts: dict[str, Host]
    jobs: tuple[Job, ...] = ()
    pending: tuple[PendingJob, ...] | None = None  # None: not read, as no slice in scope needs it
    last_busy: dict[str, float] = {}  # by host; read only for slices that seem idle for too long
    constraints: Constraints = Constraints()  # read only where the whole queue is judged

    @cached_property
    def index(self) -> JobIndex:
        return JobIndex(self.jobs, self.pending or ())


class Destroy(Struct, frozen=True):
    """An admin wants these slices' TPUs deleted, once their hosts are closed to jobs."""

    slices: frozenset[str]
    force: bool = False  # under a job too
    without_slurm: bool = False  # which does not answer; only with force


class Adopt(Struct, frozen=True):
    """An admin has claimed these TPUs from another owner. Useless ones are to be deleted."""

    labels: dict[Ref, dict[str, str]]  # as they were when the admin agreed


class Policy(Struct, frozen=True):
    """What the caller allows this plan."""

    slices: frozenset[str] | None = None  # None: all, and any TPU of ours outside the config
    busy: frozenset[str] = frozenset()  # slices that get no step, as a call or `destroy` is at work
    no_creating: str = ""  # why not, where that is not the config's doing
    inferred_so_far: int = 0  # in this pass
    uncapped: bool = False
    intent: Destroy | Adopt | None = None  # in place of what Slurm wants
    unsaved: bool = False  # no later pass will know what this one notes
    paused: dict[str, str] = {}  # nodeset -> the notice for its jobs


class Snapshot(Struct, frozen=True):
    now: float
    utc_offset: int  # seconds, for times shown to people
    config: Config
    slices: dict[str, Slice]
    site: Site
    slurm: SlurmSnapshot
    cloud: CloudSnapshot
    cache_state: CacheState
    policy: Policy = Policy()
    readings: Readings = {}
