"""What slices share within one plan. Each part keeps its own rule, and this joins them."""

from collections.abc import Iterable
from functools import cached_property

from msgspec import structs

from slurm_tpu.config.model import Api, Config, Nodeset
from slurm_tpu.core.fleet import breakers, projects
from slurm_tpu.core.fleet.breakers import Breakers
from slurm_tpu.core.fleet.capacity import Cooldowns, Place, capacity_list
from slurm_tpu.core.fleet.limits import Limits, PoolCounts
from slurm_tpu.core.fleet.throttles import Throttles
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import (
    CacheState,
    Phase,
    Refusal,
    Regrouping,
    RolloutProgress,
    SliceRecord,
)
from slurm_tpu.core.model.cloud import Ref
from slurm_tpu.core.model.inventory import Inventory
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.pools import Turn
from slurm_tpu.core.model.reasons import RENDER_AGAIN
from slurm_tpu.core.model.slices import Slice
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.step import (
    Booted,
    BootFailed,
    Exhausted,
    FailedAfterBoot,
    FellShort,
    FleetEffect,
    JobServed,
    PreemptedEarly,
    RateLimited,
    Regrouped,
    RolloutAdvanced,
    Step,
)
from slurm_tpu.core.model.view import SliceView

# MERGED: Which slices each job has, whether it is an ordinary job or a heterogeneous one.


class JobSlices:
    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_group: dict[int, list[Slice]] = {}

    def of(self, group: int) -> list[Slice]:
        """Every slice that the job holds, in all its components, by name."""
        if group not in self._by_group:
            self._by_group[group] = self.held_by(self._snapshot.slurm.index.components(group))
        return self._by_group[group]

    def held_by(self, jobs: Iterable[Job]) -> list[Slice]:
        """Returns the slices that these jobs hold or held, by name."""
        found = (self.with_host(host) for job in jobs for host in job.hosts)
        by_name = {slice_.name: slice_ for slice_ in found if slice_}
        return [by_name[name] for name in sorted(by_name)]

    def with_host(self, host: str) -> Slice | None:
        return self._by_host.get(host)

    @cached_property
    def _by_host(self) -> dict[str, Slice]:
        return {host: slice_ for slice_ in self._snapshot.slices.values() for host in slice_.hosts}


_SHORTFALL_LIFE = 24 * 3600
_LAST_PLACE_COOLDOWN = 60  # with nowhere else to go, a longer one would only keep the job waiting
_BLANK = SliceRecord()


class Fleet:
    """Each step that is taken is folded in by `accept`, before the next slice is decided."""

    def __init__(self, snapshot: Snapshot, inventory: Inventory) -> None:
        cached, config, now = snapshot.cache_state, snapshot.config, snapshot.now
        self.snapshot = snapshot
        self.inventory = inventory
        self.capacity_lists = {nodeset.name: capacity_list(nodeset) for nodeset in config.nodesets}
        self.limits = Limits(snapshot, inventory, self.capacity_lists)
        self.pools = PoolCounts(snapshot, inventory)
        self.turns: dict[tuple[str, str], Turn] = {}  # by slice and pool
        self.precedence = {
            name: first
            for name, first in cached.precedence.items()
            if not snapshot.slurm.index.components(first.job)
        }
        self.cooldowns = Cooldowns(cached, now)
        self.breakers = Breakers(cached, config)
        self.throttles = Throttles(cached, now)
        self.job_slices = JobSlices(snapshot)
        self.shortfalls = dict(cached.shortfalls)
        self._regroupings = {
            group: _brought_up_to_date(each, group, snapshot)
            for group, each in cached.regroupings.items()
            if now < max(each.until, each.set_aside_until)
        }
        self._records = dict(cached.records)
        self._requests = dict(cached.requests)
        self._benches = dict(cached.exhausted)
        self._rollouts = dict(cached.rollouts)
        self._projects = {Api.TPU: set(cached.projects), Api.COMPUTE: set(cached.compute_projects)}
        self._specs: dict[tuple[str, Api], str] = {}

    def open_places(self, nodeset: Nodeset, name: str = "") -> list[Place]:
        """Those with no cool-down, and with room and chips for the named slice."""
        return [
            place
            for place in self.capacity_lists[nodeset.name]
            if not self.cooldowns.of(place)
            and not self.passes_on(name, place)
            and ((room := self.limits.room(nodeset, place, name)) is None or room > 0)
        ]

    def passes_on(self, name: str, place: Place) -> bool:
        """Whether the place is in a pool that has no chips for the slice."""
        turn = self.turns.get((name, place.entry.pool))
        return turn is not None and turn.passes_on

    def place_of(self, nodeset: Nodeset, ref: Ref, entry: str, queued: bool) -> Place | None:
        """Where on today's capacity list a TPU is, if anywhere."""
        places = self.capacity_lists[nodeset.name] if ref.project == nodeset.project_id else ()
        matches = (place for place in places if (place.label, place.zone) == (entry, ref.zone))
        return min(matches, key=lambda place: place.entry.queued != queued, default=None)

    def room_is_coming(self, nodeset: Nodeset) -> bool:
        """Whether a slice is leaving an entry whose limit may be all that stands in the way."""
        places = self.capacity_lists[nodeset.name]
        limited = {p.label for p in places if p.entry.max_slices and not self.cooldowns.of(p)}
        return self.limits.releasing_from(nodeset, limited)

    def why_not_create(self, nodeset: Nodeset, name: str = "") -> str:
        snapshot = self.snapshot
        if cause := snapshot.policy.no_creating:
            return cause
        if not snapshot.config.tpu:
            return "TPUs are switched off; set `tpu: true` in the config"
        if nodeset.name in snapshot.policy.paused:
            return self.closed_cause(nodeset)
        if not snapshot.site.fits(nodeset):
            return f"Slurm's slices of {nodeset.name} have another size; {RENDER_AGAIN}"
        return self.breakers.cause(nodeset)

    def bench_cause(self, nodeset: Nodeset) -> str:
        """Why the nodeset's sleeping slices should get no jobs for now."""
        exhausted = nodeset.name in self._benches and not self.open_places(nodeset)
        cause = self.closed_cause(nodeset) or self.breakers.cause(nodeset)
        return cause or (self._benches[nodeset.name] if exhausted else "")

    def closed_cause(self, nodeset: Nodeset) -> str:
        """Why none of its slices should get a new job for now, not even one that is up."""
        paused = self.snapshot.policy.paused
        if nodeset.name in paused:
            return paused[nodeset.name] or f"{nodeset.name} is paused"
        if first := self.precedence.get(nodeset.name):
            return f"job {first.job} is first in line for the chips of pool {first.pool}"
        return ""

    def set_aside_cause(self, name: str) -> str:
        """Returns why the slice is drained, if a job that needs another zone must not get it."""
        found = self._regroupings.items()
        return next((each.cause(group) for group, each in found if name in each.set_aside), "")

    def zone_chosen(self, job: Job) -> str:
        """Returns the zone for the job's next try, which outlasts the cool-down of the last one."""
        regrouping = self._regroupings.get(job.group)
        return regrouping.zone if regrouping else ""

    def zone_awaited(self, view: SliceView) -> str:
        """Returns the zone in which a requeued job expects this slice's next TPU, if any."""
        prefix = view.name.rpartition("-")[0]
        for each in reversed(self._regroupings.values()):
            # Any slice of the nodeset may become the warm one in place of one that has moved.
            replaces = view.record.warm and any(n.rpartition("-")[0] == prefix for n in each.moved)
            if view.name in each.moved or replaces:
                return each.zone
        return ""

    def rounds_lost(self, job: Job) -> int:
        """Returns how many of the job's earlier tries got only some of its slices."""
        last = self.shortfalls.get(job.group)
        return last.rounds - (last.started_at == job.started_at) if last else 0

    def spec(self, nodeset: Nodeset, api: Api) -> str:
        """The spec label that a new TPU would get on that API."""
        if (nodeset.name, api) not in self._specs:
            self._specs[nodeset.name, api] = labels.spec_hash(self.snapshot.config, nodeset, api)
        return self._specs[nodeset.name, api]

    def rollout(self, nodeset: Nodeset) -> RolloutProgress | None:
        """How far a rollout to today's config has come, if one has begun."""
        progress = self._rollouts.get(nodeset.name)
        return progress if progress and progress.target == self._target(nodeset) else None

    def accept(self, view: SliceView, step: Step) -> None:
        record, request = step.record, self._requests.get(view.name)
        self._records[view.name] = record if view.slice or record.tpu.ref else _BLANK
        self.limits.update(view.name, self._records[view.name])
        self.pools.update(view.name, self._records[view.name])
        if _has_released(view.record, record) and not self._has_moved(view.name):
            self.cooldowns.end_for(view, self.capacity_lists)
        if request and request.at <= record.last_request_at:
            del self._requests[view.name]
        if record.tpu.ref:
            self._projects[record.tpu.ref.api].add(record.tpu.ref.project)
        for effect in step.effects if view.slice else ():
            self._apply(view.nodeset, effect)

    def cache_state(self) -> CacheState:
        """The cache as the accepted steps leave it."""
        snapshot = self.snapshot
        nodesets = {nodeset.name: nodeset for nodeset in snapshot.config.nodesets}
        emptied = projects.emptied(snapshot, Api.TPU, self._records)
        return structs.replace(
            snapshot.cache_state,
            requests=self._requests,
            records={name: kept for name, kept in self._records.items() if kept != _BLANK},
            cooldowns=self.cooldowns.by_place,
            preemptions=self.cooldowns.preemptions,
            exhausted={
                name: cause
                for name, cause in self._benches.items()
                if name in nodesets and not self.open_places(nodesets[name])
            },
            breakers=self.breakers.by_nodeset,
            throttles=self.throttles.paces(),
            projects=frozenset(self._projects[Api.TPU] - emptied),
            compute_projects=frozenset(self._projects[Api.COMPUTE]),
            shortfalls={
                group: shortfall
                for group, shortfall in self.shortfalls.items()
                if snapshot.now < shortfall.started_at + _SHORTFALL_LIFE
                and (group in self._regroupings or not _is_running(group, snapshot))
            },
            rollouts={name: kept for name, kept in self._rollouts.items() if name in nodesets},
            precedence=self.precedence,
            regroupings=self._regroupings,
        )

    def _has_moved(self, name: str) -> bool:
        """Whether the slice made way for a job, whose next try must not return to its zone."""
        return any(name in each.moved for each in self._regroupings.values())

    def _apply(self, nodeset: Nodeset, effect: FleetEffect) -> None:
        match effect:
            case Refusal():
                self.cooldowns.add(effect)
            case RateLimited(verb, api):
                self.throttles.trip(verb, api)
            case Booted():
                self.breakers.count_good_boot(nodeset)
            case BootFailed(cause):
                self.breakers.count_failed_boot(nodeset, cause)
            case FailedAfterBoot():
                self.breakers.count_failure_after_boot(nodeset, effect, self.snapshot.now)
            case JobServed(user):
                self.breakers.count_job_served(nodeset, user)
            case Regrouped(job, regrouping):
                self._regroupings[job] = regrouping
            case PreemptedEarly(place):
                self._count_preemption(nodeset, place)
            case FellShort(job, shortfall):
                self.shortfalls[job] = shortfall
            case RolloutAdvanced(proven):
                last = self.rollout(nodeset)
                proven |= last is not None and last.proven
                self._rollouts[nodeset.name] = RolloutProgress(self._target(nodeset), proven)
            case Exhausted(cause):
                self._benches[nodeset.name] = cause

    def _count_preemption(self, nodeset: Nodeset, key: str) -> None:
        last_place = all(place.key == key for place in self.open_places(nodeset))
        seconds = nodeset.timeouts.cooldown
        seconds = min(seconds, _LAST_PLACE_COOLDOWN) if last_place else seconds
        if (cooldown := self.cooldowns.count_preemption(key, seconds)) and last_place:
            self._benches[nodeset.name] = f"{cooldown.fault.message}; next try in {seconds} s"

    def _target(self, nodeset: Nodeset) -> str:
        """What a rollout leads to: a TPU's spec and key, and the places where it may be."""
        places = [place.key for place in self.capacity_lists[nodeset.name]]
        specs = [self.spec(nodeset, api) for api in Api if api in nodeset.apis]
        site = self.snapshot.site
        key = labels.key_hash(site) if site.needs_link(self.snapshot.config.auth) else ""
        return labels.target_hash("".join(specs) + key, places)


def _is_running(group: int, snapshot: Snapshot) -> bool:
    return any(job.state == "RUNNING" for job in snapshot.slurm.index.components(group))


def _brought_up_to_date(regrouping: Regrouping, group: int, snapshot: Snapshot) -> Regrouping:
    """Returns it with no slice set aside, once the job has got others or has had its time to."""
    parts = (job for job in snapshot.slurm.index.components(group) if job.state != "COMPLETING")
    placed = any(job.started_at > regrouping.started_at for job in parts)
    if placed or snapshot.now >= regrouping.set_aside_until:
        return structs.replace(regrouping, set_aside=(), set_aside_until=0)
    return regrouping


def _has_released(before: SliceRecord, after: SliceRecord) -> bool:
    """Whether a TPU that had hosts is now gone by our own delete."""
    deleted = before.tpu.call is not None and before.tpu.call.verb.deletes and after.tpu.ref is None
    return deleted and before.phase is Phase.RELEASING and before.tpu.seen is not None


def benched_nodesets(cached: CacheState, config: Config) -> set[str]:
    """Those that the cache shows with no open place, an open breaker, or a job to let by."""
    tripped = (name for name, each in cached.breakers.items() if breakers.is_open(each, config))
    return {*cached.exhausted, *tripped, *cached.precedence}


def reset_nodesets(cached: CacheState, nodesets: list[Nodeset]) -> CacheState:
    """The cache without their breakers, benches and cool-downs."""
    names = {nodeset.name for nodeset in nodesets}
    places = {place.key for nodeset in nodesets for place in capacity_list(nodeset)}
    return structs.replace(
        cached,
        breakers={name: kept for name, kept in cached.breakers.items() if name not in names},
        exhausted={name: kept for name, kept in cached.exhausted.items() if name not in names},
        cooldowns={key: kept for key, kept in cached.cooldowns.items() if key not in places},
    )
