"""The state that all slices share within one plan, and the questions that they ask of it."""

from collections.abc import Iterable
from contextlib import nullcontext
from functools import cached_property, partial

from msgspec import structs

from slurm_tpu.config.model import Api, CapacityEntry, Config, Nodeset
from slurm_tpu.core.fleet import breakers, projects
from slurm_tpu.core.fleet.breakers import Breakers
from slurm_tpu.core.fleet.capacity import Cooldowns, Limits, Place, capacity_list
from slurm_tpu.core.fleet.throttles import Throttles
from slurm_tpu.core.model import calls, labels
from slurm_tpu.core.model.actions import JobDecision
from slurm_tpu.core.model.cache_state import (
    CacheState,
    Failback,
    Phase,
    Precedence,
    Refusal,
    Regrouping,
    RolloutProgress,
    SliceRecord,
)
from slurm_tpu.core.model.cloud import CloudSlice, Ref
from slurm_tpu.core.model.hosts import RENDER_AGAIN
from slurm_tpu.core.model.inventory import Inventory
from slurm_tpu.core.model.jobs import Job
from slurm_tpu.core.model.pools import PoolAnswer
from slurm_tpu.core.model.problems import Guard
from slurm_tpu.core.model.scheduling import TpuPartitions
from slurm_tpu.core.model.slices import Slice, nodeset_name
from slurm_tpu.core.model.snapshot import Snapshot
from slurm_tpu.core.model.step import (
    BadHostJudged,
    Booted,
    BootFailed,
    Exhausted,
    FailedAfterBoot,
    FailedBack,
    FellShort,
    FleetEffect,
    JobServed,
    PoolFull,
    PreemptedEarly,
    RateLimited,
    Regrouped,
    RolloutAdvanced,
    Step,
)
from slurm_tpu.core.model.view import Placement, SliceView

_SHORTFALL_LIFE = _BAD_HOST_LIFE = _FAILBACK_LIFE = 24 * 3600
_LAST_PLACE_COOLDOWN = 60  # with nowhere else to go, a longer one would only keep the job waiting
_BLANK = SliceRecord()


class JobSlices:
    """Finds the slices that a job has, whether it is an ordinary job or a heterogeneous one."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._by_group: dict[int, list[Slice]] = {}

    def of(self, group: int) -> list[Slice]:
        """Returns every slice that the job holds in any of its components, sorted by name."""
        if group not in self._by_group:
            self._by_group[group] = self.held_by(self._snapshot.slurm.index.components(group))
        return self._by_group[group]

    def held_by(self, jobs: Iterable[Job]) -> list[Slice]:
        """Returns the slices that these jobs hold or held, sorted by name."""
        found = (self.with_host(host) for job in jobs for host in job.hosts)
        by_name = {slice_.name: slice_ for slice_ in found if slice_}
        return [by_name[name] for name in sorted(by_name)]

    def with_host(self, host: str) -> Slice | None:
        return self._by_host.get(host)

    @cached_property
    def _by_host(self) -> dict[str, Slice]:
        return {host: slice_ for slice_ in self._snapshot.slices.values() for host in slice_.hosts}


class Fleet:
    """Holds the counts and cool-downs. `accept` adds each step before the next slice is decided."""

    def __init__(
        self, snapshot: Snapshot, inventory: Inventory, guard: Guard = nullcontext
    ) -> None:
        cached, config = snapshot.cache_state, snapshot.config
        self.snapshot = snapshot
        self.inventory = inventory
        self.guard = guard
        self.capacity_lists: dict[str, list[Place]] = {}
        self.breakers = Breakers(cached, config)
        for nodeset in config.nodesets:
            with guard(f"nodeset {nodeset.name}"):
                self.capacity_lists[nodeset.name] = capacity_list(nodeset)
                self.breakers.reset_if_edited(nodeset)
        self.limits = Limits(snapshot, inventory, self.capacity_lists, guard)
        self.cooldowns = Cooldowns(snapshot, self.capacity_lists)
        self.throttles = Throttles(cached, snapshot.now)
        self.job_slices = JobSlices(snapshot)

        # The first stage of a plan fills these in. A slice that lacks its entry creates nothing.
        self.pool_answers: dict[tuple[str, str], PoolAnswer] = {}  # by slice and pool
        self.available_chips: dict[str, int] = {}  # by pool, if the plan sees all of its slices
        self.placements: dict[int, Placement | None] = {}  # by job; None if any zone will do
        self.awaited_pools: set[str] = set()  # in which a slice waits for chips to be freed
        # The nodesets whose slices are closed, because the chips of their pool are for other jobs.
        self.closed_for_pool = dict(cached.precedence)
        self.preemptors = dict(cached.preemptors)
        self.closed_slices = dict(cached.closed_slices)
        self.failbacks = {
            name: each
            for name, each in cached.failbacks.items()
            if snapshot.now < each.at + _FAILBACK_LIFE
        }
        self.pool_requeues: list[JobDecision] = []  # of jobs that took a preempting job's chips

        self._regroupings = dict(cached.regroupings)
        with guard("waiting jobs"):
            self._regroupings = {
                group: _up_to_date(each, group, snapshot)
                for group, each in cached.regroupings.items()
                if snapshot.now < max(each.until, each.set_aside_until)
            }
        self.bad_hosts = {
            user: each
            for user, each in cached.bad_hosts.items()
            if snapshot.now < each.at + _BAD_HOST_LIFE
        }
        self._shortfalls = dict(cached.shortfalls)
        self._records = dict(cached.records)
        self._requests = dict(cached.requests)
        self._exhausted = dict(cached.exhausted)
        self._rollouts = dict(cached.rollouts)
        self._projects = {Api.TPU: set(cached.projects), Api.COMPUTE: set(cached.compute_projects)}
        self._outdated: dict[object, str] = {}
        self._targets: dict[str, str] = {}  # by nodeset

    @cached_property
    def partitions(self) -> TpuPartitions:
        snapshot = self.snapshot
        cluster_name = snapshot.config.cluster_name
        return TpuPartitions(cluster_name, snapshot.site.partitions, snapshot.slices)

    def is_awaited(self, nodeset: Nodeset) -> bool:
        """Returns whether some job is pending for a partition that has slices of the nodeset."""
        return nodeset.name in self._awaited

    def open_places(
        self, nodeset: Nodeset, name: str = "", record: SliceRecord = _BLANK
    ) -> list[Place]:
        """Returns the places where a TPU may be asked for, in the admin's order.

        A place is open if it is not cooled down and max_slices leaves room. For a named slice, its
        pool must not have turned the slice away, and with the slice's record, nothing in the wake
        under way may have ruled the place out.
        """
        places, refused = self.capacity_lists[nodeset.name], self.refusals(nodeset, record)
        dearer = _after_rejection(places, refused) if record.phase is Phase.WAKING else ()
        return [
            place
            for place in places
            if place.key not in refused and place.label not in dearer
            if not (answer := self.pool_answers.get((name, place.entry.pool))) or answer.granted
            if self.limits.room(place.max_slices, name) > 0
        ]

    def room_by_entry(self, places: Iterable[Place], name: str = "") -> dict[CapacityEntry, float]:
        """Returns how many slices max_slices lets each entry take, the named one among them."""
        return {place.entry: self.limits.room(place.max_slices, name) for place in places}

    def refusals(self, nodeset: Nodeset, record: SliceRecord) -> dict[str, Refusal]:
        """Returns the cool-downs and the refusals of the record's wake, by place, in list order."""
        own = {each.place: each for each in record.wake.refusals if record.phase is Phase.WAKING}
        places = self.capacity_lists[nodeset.name]
        return {p.key: found for p in places if (found := own.get(p.key) or self.cooldowns.of(p))}

    def place_of(self, nodeset: Nodeset, ref: Ref, entry: str, queued: bool) -> Place | None:
        """Returns the place on today's capacity list that a TPU is in, if it is in any."""
        places = self.capacity_lists[nodeset.name] if ref.project == nodeset.project_id else ()
        matches = (place for place in places if (place.label, place.zone) == (entry, ref.zone))
        return min(matches, key=lambda place: place.entry.queued != queued, default=None)

    def room_is_coming(self, nodeset: Nodeset) -> bool:
        """Returns whether a TPU is leaving an entry that only its max_slices may keep closed."""
        places = (p for p in self.capacity_lists[nodeset.name] if not self.cooldowns.of(p))
        limits = (place.max_slices for place in places if place.max_slices)
        return any(limit.size and self.limits.releasing_from(limit) for limit in limits)

    def why_not_create(self, nodeset: Nodeset) -> str:
        """Returns why no TPU may be created for the nodeset, if none may."""
        snapshot = self.snapshot
        if cause := snapshot.policy.no_creating:
            return cause
        if not snapshot.config.tpu:
            return "TPUs are switched off; set `tpu: true` in the config"
        if nodeset.name in snapshot.policy.paused:
            return self.pause_notice(nodeset)
        if not snapshot.site.fits(nodeset):
            return f"Slurm's slices of {nodeset.name} have another size; {RENDER_AGAIN}"
        return self.breakers.cause(nodeset)

    def pause_notice(self, nodeset: Nodeset) -> str:
        paused = self.snapshot.policy.paused
        return (
            (paused[nodeset.name] or f"{nodeset.name} is paused") if nodeset.name in paused else ""
        )

    def why_out_of_service(self, nodeset: Nodeset) -> str:
        """Returns why no slice of the nodeset may wake, however many chips its pool has."""
        if cause := self.pause_notice(nodeset) or self.breakers.cause(nodeset):
            return cause
        cause = self._exhausted.get(nodeset.name, "")
        return cause if cause and not self.open_places(nodeset) else ""

    def bench_cause(self, view: SliceView) -> str:
        """Returns why the slice is drained while it sleeps, and so shown as `benched`."""
        closure = self._closure_of(view)
        held = self.closed_slices.get(view.name, "") if view.is_shared else ""
        return self.why_out_of_service(view.nodeset) or (closure.cause if closure else held)

    def closed_cause(self, view: SliceView) -> str:
        """Returns why the slice may get no new job, even while it is up."""
        closure = self._closure_of(view)
        return self.pause_notice(view.nodeset) or (closure.cause if closure and closure.job else "")

    def set_aside_cause(self, name: str) -> str:
        """Returns why this one slice takes no new job, though its nodeset does."""
        found = self._regroupings.items()
        causes = (each.cause(group) for group, each in found if name in each.set_aside)
        return next(causes, self.closed_slices.get(name, ""))

    def zone_chosen(self, job: Job) -> str:
        """Returns the zone for the job's next try, which outlasts the cool-down of the last one."""
        regrouping = self._regroupings.get(job.group)
        return regrouping.zone if regrouping else ""

    def zone_awaited(self, view: SliceView) -> str:
        """Returns the zone in which a requeued job expects this slice's next TPU, if any."""
        nodeset_of = partial(nodeset_name, self.snapshot.config.cluster_name)
        for each in reversed(self._regroupings.values()):
            # Any slice of the nodeset may become the warm one in place of one that has moved.
            replaces = view.record.warm and nodeset_of(view.name) in map(nodeset_of, each.moved)
            if view.name in each.moved or replaces:
                return each.zone
        return ""

    def rounds_lost(self, job: Job) -> int:
        """Returns how many of the job's earlier tries got only some of its slices."""
        last = self._shortfalls.get(job.group)
        return last.rounds - (last.started_at == job.started_at) if last else 0

    def why_outdated(self, nodeset: Nodeset, found: CloudSlice) -> str:
        """Returns how the TPU differs from any that the nodeset would create now, if it does."""
        marks = found.entry, found.labels.get(labels.KEY), found.labels.get(labels.SPEC)
        alike = nodeset.name, found.ref.location, marks
        if alike not in self._outdated:
            self._outdated[alike] = self._compare_with_config(nodeset, found)
        return self._outdated[alike]

    def rollout(self, nodeset: Nodeset) -> RolloutProgress | None:
        """Returns how far the nodeset's rollout to today's config has come, if one has begun."""
        progress = self._rollouts.get(nodeset.name)
        return progress if progress and progress.target == self._rollout_target(nodeset) else None

    def accept(self, view: SliceView, step: Step) -> None:
        """Takes a step into the counts and the cache. If this raises, the record is unchanged."""
        record, request = step.record, self._requests.get(view.name)
        if _has_released(view.record, record) and not self._has_moved(view.name):
            self.cooldowns.end_for(view)
        if record.phase is Phase.RUNNING and view.record.phase is Phase.WAKING:
            self._note_success(view.nodeset, record)
        kept = record if view.slice or record.tpu.ref else _BLANK
        self.limits.update(view.name, kept)
        for effect in step.effects if view.slice else ():
            with self.guard(view.name):
                self._apply(view, effect)
        if record.tpu.ref:
            self._projects[record.tpu.ref.api].add(record.tpu.ref.project)
        if request and request.at <= record.last_request_at:
            del self._requests[view.name]
        self._records[view.name] = kept

    def cache_state(self) -> CacheState:
        """Returns the cache as the accepted steps leave it."""
        state = structs.replace(
            self.snapshot.cache_state,
            requests=self._requests,
            records={name: kept for name, kept in self._records.items() if kept != _BLANK},
            cooldowns=self.cooldowns.by_place,
            preemptions=self.cooldowns.preemptions,
            exhausted=self._exhausted,
            breakers=self.breakers.by_nodeset,
            throttles=self.throttles.paces(),
            projects=frozenset(self._projects[Api.TPU]),
            compute_projects=frozenset(self._projects[Api.COMPUTE]),
            shortfalls=self._shortfalls,
            rollouts=self._rollouts,
            precedence=self.closed_for_pool,
            preemptors=self.preemptors,
            regroupings=self._regroupings,
            bad_hosts=self.bad_hosts,
            closed_slices=self.closed_slices,
            last_refusals=self.cooldowns.last_refusals,
            failbacks=self.failbacks,
        )
        with self.guard("the cache's old entries"):
            return self._without_old_entries(state)
        return state

    @cached_property
    def _awaited(self) -> set[str]:
        return self.partitions.nodesets(self.snapshot.slurm.index.awaited_partitions)

    def _without_old_entries(self, state: CacheState) -> CacheState:
        snapshot = self.snapshot
        nodesets = {nodeset.name: nodeset for nodeset in snapshot.config.nodesets}
        return structs.replace(
            state,
            exhausted={
                name: cause
                for name, cause in state.exhausted.items()
                if name in nodesets and not self.open_places(nodesets[name])
            },
            projects=state.projects - projects.emptied(snapshot, Api.TPU, state.records),
            shortfalls={
                group: shortfall
                for group, shortfall in state.shortfalls.items()
                if snapshot.now < shortfall.started_at + _SHORTFALL_LIFE
                and (group in state.regroupings or not _is_running(group, snapshot))
            },
            rollouts={name: kept for name, kept in state.rollouts.items() if name in nodesets},
        )

    def _closure_of(self, view: SliceView) -> Precedence | None:
        """Returns what closes the slice. One with other capacity is closed only on the pool's."""
        closure = self.closed_for_pool.get(view.nodeset.name)
        if closure is None or view.name in closure.spared or closure.pool not in self.limits.pools:
            return None
        has_chips = view.name in self.limits.users(self.limits.pools[closure.pool])
        return closure if has_chips or view.nodeset.only_pool else None

    def _note_success(self, nodeset: Nodeset, record: SliceRecord) -> None:
        """Forgets the last refusal of the place in which a TPU has come up, if that was earlier."""
        tpu = record.tpu
        place = self.place_of(nodeset, tpu.ref, tpu.entry, tpu.queued) if tpu.ref else None
        if place and not self.cooldowns.of(place):
            self.cooldowns.last_refusals.pop(place.key, None)

    def _has_moved(self, name: str) -> bool:
        """Returns whether the slice was released for a job that must not return to its zone."""
        return any(name in each.moved for each in self._regroupings.values())

    def _apply(self, view: SliceView, effect: FleetEffect) -> None:  # noqa: C901 - a flat table
        nodeset = view.nodeset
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
                self._shortfalls[job] = shortfall
            case RolloutAdvanced(proven):
                last = self.rollout(nodeset)
                proven |= last is not None and last.proven
                self._rollouts[nodeset.name] = RolloutProgress(
                    self._rollout_target(nodeset), proven
                )
            case BadHostJudged(user, None):
                self.bad_hosts.pop(user, None)
            case BadHostJudged(user, bad_host) if bad_host:
                self.bad_hosts[user] = bad_host
            case FailedBack():
                self.closed_slices.pop(view.name, None)
                self._note_failback(nodeset)
            case Exhausted(cause):
                self._exhausted[nodeset.name] = cause
            case PoolFull(pool):
                self._close_sleeping_slices(nodeset, pool)

    def _note_failback(self, nodeset: Nodeset) -> None:
        """Notes the time of a move. The count of misses ends with a move that has worked."""
        now, last = self.snapshot.now, self.failbacks.get(nodeset.name, Failback(0))
        has_worked = not last.missed_at and now >= last.at + nodeset.timeouts.cooldown
        self.failbacks[nodeset.name] = Failback(now, misses=0 if has_worked else last.misses)

    def _close_sleeping_slices(self, nodeset: Nodeset, pool: str) -> None:
        last = self.closed_for_pool.get(nodeset.name)
        first = last.job if last else 0
        self.closed_for_pool[nodeset.name] = Precedence(first, pool, self.snapshot.now)

    def _count_preemption(self, nodeset: Nodeset, key: str) -> None:
        last_place = all(place.key == key for place in self.open_places(nodeset))
        seconds = nodeset.timeouts.cooldown
        seconds = min(seconds, _LAST_PLACE_COOLDOWN) if last_place else seconds
        if (cooldown := self.cooldowns.count_preemption(key, seconds)) and last_place:
            self._exhausted[nodeset.name] = f"{cooldown.fault.message}; next try in {seconds} s"

    def _compare_with_config(self, nodeset: Nodeset, found: CloudSlice) -> str:
        if not self.place_of(nodeset, found.ref, found.entry, found.queued):
            return "its zone or tier has left the config"
        if labels.has_other_key(found.labels, self.snapshot.site):
            return "the cluster's key has changed"
        config, site = self.snapshot.config, self.snapshot.site
        differs = labels.has_other_spec(found.labels, config, nodeset, found.ref.api, site)
        return "its image or spec has changed" if differs else ""

    def _rollout_target(self, nodeset: Nodeset) -> str:
        """Returns a hash of what a rollout leads to: a TPU's spec and key, and its places."""
        if nodeset.name not in self._targets:
            config, site = self.snapshot.config, self.snapshot.site
            places = [place.key for place in self.capacity_lists[nodeset.name]]
            apis = [api for api in Api if api in nodeset.apis]
            specs = [labels.spec_label(config, nodeset, api, site) for api in apis]
            key = labels.key_hash(site)
            self._targets[nodeset.name] = labels.target_hash("".join(specs) + key, places)
        return self._targets[nodeset.name]


def benched_nodesets(cached: CacheState, config: Config) -> set[str]:
    """Returns the nodesets with no open place, an open breaker, or no chips of their pool."""
    tripped = (name for name, each in cached.breakers.items() if breakers.is_open(each, config))
    return {*cached.exhausted, *tripped, *cached.precedence}


def reset_nodesets(cached: CacheState, nodesets: list[Nodeset]) -> CacheState:
    """Returns the cache without the nodesets' breakers and cool-downs."""
    names = {nodeset.name for nodeset in nodesets}
    places = {place.key for nodeset in nodesets for place in capacity_list(nodeset)}
    return structs.replace(
        cached,
        breakers={name: kept for name, kept in cached.breakers.items() if name not in names},
        exhausted={name: kept for name, kept in cached.exhausted.items() if name not in names},
        cooldowns={key: kept for key, kept in cached.cooldowns.items() if key not in places},
        last_refusals={k: kept for k, kept in cached.last_refusals.items() if k not in places},
    )


def _after_rejection(places: list[Place], refused: dict[str, Refusal]) -> set[str]:
    """Returns the labels of the kinds of entry that follow one which Google rejected as invalid.

    They may cost more, and using them would hide the admin's mistake.
    """
    for index, place in enumerate(places):
        if place.key in refused and refused[place.key].fault.kind in calls.REJECTIONS:
            paid_for = {(p.entry.kind, p.entry.reservation) for p in places[: index + 1]}
            return {p.label for p in places if (p.entry.kind, p.entry.reservation) not in paid_for}
    return set()


def _is_running(group: int, snapshot: Snapshot) -> bool:
    return any(job.state == "RUNNING" for job in snapshot.slurm.index.components(group))


def _up_to_date(regrouping: Regrouping, group: int, snapshot: Snapshot) -> Regrouping:
    """Returns the regrouping with no slice set aside, once the job has others or time is up."""
    parts = (job for job in snapshot.slurm.index.components(group) if job.state != "COMPLETING")
    placed = any(job.started_at > regrouping.started_at for job in parts)
    if placed or snapshot.now >= regrouping.set_aside_until:
        return structs.replace(regrouping, set_aside=(), set_aside_until=0)
    return regrouping


def _has_released(before: SliceRecord, after: SliceRecord) -> bool:
    """Returns whether a TPU that had hosts is now gone by our own delete."""
    deleted = before.tpu.call is not None and before.tpu.call.verb.deletes and after.tpu.ref is None
    return deleted and before.phase is Phase.RELEASING and before.tpu.seen is not None
