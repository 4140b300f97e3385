"""Our one model of Slurm's queue: which slices a pending job may have, and when its turn comes."""

import heapq
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from math import ceil, inf

from msgspec import Struct

from slurm_tpu.core.fleet.fleet import Fleet
from slurm_tpu.core.model import pools
from slurm_tpu.core.model.hosts import Host
from slurm_tpu.core.model.jobs import Job, PendingJob
from slurm_tpu.core.model.scheduling import Preemption, Qos, SlurmReservation
from slurm_tpu.core.model.slices import WaitingOn
from slurm_tpu.core.model.view import SliceView

_ByNodeset = dict[str, list[SliceView]]
# The components of one pending job. An ordinary job has one.
Parts = list[PendingJob]


class Turn(Struct, frozen=True):
    """Sorts jobs as Slurm does: before any job whose QOS they may preempt, and then by rank."""

    rank: tuple[float, ...]
    qos: str
    preempts: frozenset[str]

    def __lt__(self, other: "Turn") -> bool:
        preempts, is_preempted = other.qos in self.preempts, self.qos in other.preempts
        return self.rank < other.rank if preempts == is_preempted else preempts


class Queue:
    """Answers questions about the pending jobs. It needs a view of every slice.

    A slice is `allowed` for a job by the job's own request, `in_service` unless an admin or a fault
    has taken it out, and `free` if Slurm could give it to some job at this moment.
    """

    def __init__(self, fleet: Fleet, views: list[SliceView]) -> None:
        self.fleet = fleet
        self.snapshot = snapshot = fleet.snapshot
        self.views = {view.name: view for view in views}
        self.pending = snapshot.slurm.pending or ()
        self.members: _ByNodeset = {each.name: [] for each in snapshot.config.nodesets}
        for view in views:
            if view.slice:
                self.members[view.slice.nodeset.name].append(view)
        # A long queue has few different requests, so each answer is worked out once.
        self._asked: dict[object, _ByNodeset] = {}
        self._allowed: dict[object, _ByNodeset] = {}
        self._free: _ByNodeset = {}
        self._in_service: _ByNodeset = {}

    def nodesets_of(self, job: PendingJob) -> list[str]:
        """Returns the nodesets that the job's partitions and --exclude leave it a slice of."""
        return list(self._asked_for(job))

    def asks_for(self, job: PendingJob, nodeset: str) -> bool:
        return nodeset in self._asked_for(job)

    def may_run_elsewhere(self, job: PendingJob) -> bool:
        """Returns whether the job may also run on the site's own nodes."""
        return not all(map(self.fleet.partitions.slices, job.partitions))

    def allowed(self, job: PendingJob, nodeset: str) -> list[SliceView]:
        """Returns the nodeset's slices that the job could start on now, if they were free."""
        if (key := self._request(job)) not in self._allowed:
            self._allowed[key] = {
                name: [v for v in views if _fits_nodelist(job, v) and self._unreserved(job, v)]
                for name, views in self._asked_for(job).items()
            }
        return self._allowed[key].get(nodeset, [])

    def free(self, nodeset: str) -> list[SliceView]:
        if nodeset not in self._free:
            idle = (v for v in self.members[nodeset] if v.in_slurm and not v.active_jobs)
            self._free[nodeset] = [view for view in idle if all(map(_is_free, view.hosts))]
        return self._free[nodeset]

    def in_service(self, nodeset: str) -> list[SliceView]:
        if nodeset not in self._in_service:
            members = self.members[nodeset]
            is_open = members and not self.fleet.why_out_of_service(members[0].nodeset)
            self._in_service[nodeset] = list(filter(_is_in_service, members)) if is_open else []
        return self._in_service[nodeset]

    def slices_for(self, parts: Parts, nodeset: str, among: list[SliceView]) -> list[SliceView]:
        """Returns those slices of `among` that a job could have, or none if they are too few."""
        wanting = [job for job in parts if self.asks_for(job, nodeset)]
        names = {view.name for view in among}
        options = [[v for v in self.allowed(job, nodeset) if v.name in names] for job in wanting]
        found = {view.name: view for views in options for view in views}
        if not found or not all(map(_are_enough, options, wanting)):
            return []
        size = len(among[0].host_names)
        enough = len(found) >= sum(ceil(job.size / size) for job in wanting)
        return list(found.values()) if enough else []

    def has_reservation_ahead(self, view: SliceView) -> bool:
        """Returns whether a reservation has, or will have, any of the slice's hosts."""
        return any(host in self._reservations for host in view.host_names)

    def nodesets_for(self, jobs: Iterable[PendingJob]) -> set[str]:
        """Returns the nodesets that any of the jobs asks for."""
        unlike = {(job.partitions, job.excluded): job for job in jobs}
        return {name for job in unlike.values() for name in self._asked_for(job)}

    @cached_property
    def by_nodeset(self) -> dict[str, list[list[Parts]]]:
        """Returns the jobs in line for each nodeset that has pending jobs, in the config's order.

        Jobs that ask for the same are listed together, so that only the first need be looked at.
        """
        alike = defaultdict(list)
        ordered = sorted(filter(self.is_in_line, self.pending), key=_place_among_alike)
        for job in {job.group: job for job in ordered}.values():
            parts = self.snapshot.slurm.index.pending(job.group) if job.het_leader else [job]
            if not job.het_leader or all(map(self.is_in_line, parts)):
                alike[self.request(parts)].append(parts)
        awaited = self.nodesets_for(self.pending)
        found: dict[str, list[list[Parts]]] = {n: [] for n in self.members if n in awaited}
        for jobs in alike.values():
            for name in self.nodesets_for(jobs[0]):
                found[name].append(jobs)
        return found

    def line(self, nodesets: Iterable[str]) -> Iterator[Parts]:
        """Yields each job that is in line for the nodesets, in Slurm's order."""
        return heapq.merge(*self._alike(nodesets), key=self._place_of)

    def unlike(self, nodesets: Iterable[str]) -> list[Parts]:
        """Returns the jobs of `line` that ask for something which no earlier one does."""
        return sorted((jobs[0] for jobs in self._alike(nodesets)), key=self._place_of)

    def first_without_room(self, nodeset: str) -> tuple[Parts, list[SliceView]]:
        """Returns the first job and its slices, if the nodeset has nowhere to make a TPU for it."""
        for parts in (
            self.unlike([nodeset]) if nodeset in self.snapshot.cache_state.exhausted else ()
        ):
            if allowed := self.slices_for(parts, nodeset, self.members[nodeset]):
                return parts, allowed
        return [], []

    def request(self, parts: Parts) -> tuple[object, ...]:
        """Returns what jobs have in common if either could start in the other's place."""
        job = parts[0]
        sharer = job.user if job.one_chip else None
        licenses = job.awaits_licenses, job.licenses
        return job.het_leader, job.qos, licenses, sharer, self._request(job)

    @cached_property
    def with_unlicensed_jobs(self) -> set[str]:
        """Returns the nodesets with a pending job that licenses for all its chips do not hold."""
        jobs = (job for job in self.pending if job.het_leader or not pools.of_pools(job.licenses))
        return self.nodesets_for(jobs)

    def is_in_line(self, job: PendingJob) -> bool:
        """Returns whether the job waits only for nodes, for a pool's chips, or for the scheduler.

        Slurm's Reason does not say whose licenses a job lacks, so the site's own are counted.
        """
        if not job.eligible(self.snapshot.now):
            return False
        if job.awaits_licenses and not pools.of_pools(job.licenses):
            return False
        return not job.licenses or self._site_has_free(pools.of_site(job.licenses))

    def place(self, job: PendingJob) -> Turn:
        """Returns a key that sorts jobs as Slurm does. Priorities may all be equal."""
        preempts = self._qos(job.qos).preempts
        first = not job.reservation, -self._tier(job.partitions)
        return Turn((*first, *_place_among_alike(job)), job.qos, preempts)

    def lacks_licenses(self, job: PendingJob) -> bool:
        """Returns whether other jobs have the pool's licenses that this job needs."""
        ours = pools.of_pools(job.licenses)
        return any(count > self._free_licenses[name] for name, count in ours.items())

    def may_preempt(self, job: PendingJob, other: Job) -> bool:
        """Returns whether Slurm would end the other job to give its licenses to this one."""
        site = self.snapshot.site
        if job.het_leader or not pools.of_pools(job.licenses) or not pools.of_pools(other.licenses):
            return False
        if job.group in self._not_preempted_for or self.snapshot.now < self.preemptible_at(other):
            return False
        if site.preemption is Preemption.BY_QOS:
            return other.qos in self._qos(job.qos).preempts
        theirs = site.partitions.get(other.partition)
        if site.preemption is Preemption.NONE or theirs is None:
            return False
        return theirs.preemptible and theirs.tier < self._tier(job.partitions)

    def preemptible_at(self, job: Job) -> float:
        """Returns the end of the job's PreemptExemptTime, which is never if its QOS is unknown.

        A flag decides between its partition's QOS and its own. We take the longer time of the two.
        """
        site = self.snapshot.site
        if job.qos and job.qos not in self.snapshot.slurm.constraints.qoses:
            return inf
        partition = site.partitions.get(job.partition)
        names = job.qos, partition.qos if partition else ""
        times = (self._qos(name).exempt_time for name in names)
        return job.started_at + max((t for t in times if t is not None), default=site.exempt_time)

    @cached_property
    def _not_preempted_for(self) -> set[int]:
        """Returns the jobs that have waited in vain for Slurm to preempt others."""
        waits = self.snapshot.cache_state.preemptors.values()
        return {each.job for each in waits if each.is_late(self.snapshot.now)}

    def _site_has_free(self, licenses: dict[str, int]) -> bool:
        free = self.snapshot.slurm.constraints.free_licenses
        return all(count <= free.get(name, inf) for name, count in licenses.items())

    def _qos(self, name: str) -> Qos:
        return self.snapshot.slurm.constraints.qoses.get(name, Qos())

    @cached_property
    def _free_licenses(self) -> Counter[str]:
        """Returns what jobs leave of the pools' licenses, by the same read as the jobs."""
        free = Counter({each.name: each.count for each in pools.licenses(self.snapshot.config)})
        for job in self.snapshot.slurm.jobs:
            free.subtract({} if job.finished else pools.of_pools(job.licenses))
        return free

    @cached_property
    def _reservations(self) -> dict[str, list[SlurmReservation]]:
        by_host = defaultdict(list)
        for each in self.snapshot.slurm.constraints.reservations:
            for host in each.nodes if self.snapshot.now < each.ends_at else ():
                by_host[host].append(each)
        return dict(by_host)

    @cached_property
    def _starts(self) -> list[float]:
        return sorted({each.starts_at for found in self._reservations.values() for each in found})

    def _request(self, job: PendingJob) -> tuple[object, ...]:
        """Returns all that decides which slices the job may have."""
        runs_into = bisect_left(self._starts, self.snapshot.now + job.time_limit)
        return job.partitions, job.excluded, job.required, job.size, job.reservation, runs_into

    def _alike(self, nodesets: Iterable[str]) -> Iterable[list[Parts]]:
        found = (jobs for name in nodesets for jobs in self.by_nodeset.get(name, ()))
        return {jobs[0][0].group: jobs for jobs in found}.values()

    def _place_of(self, parts: Parts) -> Turn:
        return min(map(self.place, parts))

    def _tier(self, partitions: Sequence[str]) -> int:
        known = self.snapshot.site.partitions
        with_slices = filter(self.fleet.partitions.slices, partitions)
        return max((known[name].tier for name in with_slices if name in known), default=1)

    def _asked_for(self, job: PendingJob) -> _ByNodeset:
        key = job.partitions, job.excluded
        if key not in self._asked:
            slices = [
                each for name in job.partitions for each in self.fleet.partitions.slices(name)
            ]
            excluded = set(job.excluded if slices else ())
            names = {each.name for each in slices if excluded.isdisjoint(each.hosts)}
            nodesets = dict.fromkeys(each.nodeset.name for each in slices if each.name in names)
            self._asked[key] = {
                n: [v for v in self.members[n] if v.name in names] for n in nodesets
            }
        return self._asked[key]

    def _unreserved(self, job: PendingJob, view: SliceView) -> bool:
        """Returns whether reservations let the job have the slice from now until its time limit."""
        now, named = self.snapshot.now, job.reservation.split(",")
        own = [each for each in self.snapshot.slurm.constraints.reservations if each.name in named]
        needs_own = bool(job.reservation) and not any(each.flexible for each in own)
        for host in view.host_names:
            here = self._reservations.get(host, ())
            is_own = any(each.name in named and each.starts_at <= now for each in here)
            others = (each for each in here if each.name not in named)
            if not is_own and (
                needs_own or any(r.starts_at < now + job.time_limit for r in others)
            ):
                return False
        return True


def _place_among_alike(job: PendingJob) -> tuple[float, ...]:
    """Returns what orders jobs of one request, which share a QOS, partitions and a reservation."""
    return -job.priority, job.submitted_at, job.group


def _fits_nodelist(job: PendingJob, view: SliceView) -> bool:
    has_room = not job.required or len(job.required) < job.size
    return has_room or not set(view.host_names).isdisjoint(job.required)


def _are_enough(views: list[SliceView], job: PendingJob) -> bool:
    hosts = {name for view in views for name in view.host_names}
    return len(hosts) >= job.size and hosts.issuperset(job.required)


def _is_in_service(view: SliceView) -> bool:
    """Returns whether the slice will take a job again with no admin's help."""
    is_held = view.kept or view.record.wait.on is WaitingOn.ADMIN
    return view.in_slurm and not is_held and not any(h.marked_by_admin for h in view.hosts)


def _is_free(host: Host) -> bool:
    """Returns whether a job could have the host. A host that is off is not meant to respond."""
    if host.plainly_asleep:
        return True
    silent = host.registered and "not_responding" in host.flags
    busy = host.allocated or host.closing or host.rebooting
    return not (host.down or host.drained or host.marked_by_admin or busy or silent)
