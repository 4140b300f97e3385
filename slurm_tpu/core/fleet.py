"""What slices share within one plan: capacity, cool-downs, breakers and the rate limit."""

from collections import Counter, defaultdict
from functools import cached_property

from msgspec import Struct, structs

from slurm_tpu.config.model import Nodeset, Rung
from slurm_tpu.core import labels, throttle
from slurm_tpu.core.actions import CallCloud
from slurm_tpu.core.cloud import EVERY_ZONE, Fault, FaultKind, Ref, TpuState
from slurm_tpu.core.hosts import Job
from slurm_tpu.core.memory import (
    Breaker,
    Memory,
    Phase,
    Preemptions,
    Record,
    Refusal,
    RolloutProgress,
    Shortfall,
    Verb,
)
from slurm_tpu.core.slices import Slice
from slurm_tpu.core.snapshot import Snapshot
from slurm_tpu.core.step import (
    Booted,
    BootFailed,
    FellShort,
    Lesson,
    PreemptedEarly,
    RateLimited,
    RolloutAdvanced,
    Step,
)
from slurm_tpu.core.view import Inventory, View

# How long a listing may lag, and a live process take to write its records back to a lost cache.
SETTLE = 5
RENDER_AGAIN = "run `slurm-tpu render` and restart slurmctld"
_THROTTLE_LIFE = 120
_SHORTFALL_LIFE = 24 * 3600
# A place is cooled down after this many early preemptions, each within so long of the last.
_PREEMPTIONS, _PREEMPTIONS_LIFE = 3, 1800
_LAST_PLACE_COOLDOWN = 60  # with nowhere else to go, a longer one would only keep the job waiting


class Place(Struct, frozen=True):
    """One zone of one rung."""

    rung: Rung
    zone: str
    label: str
    key: str  # shared by nodesets that compete for the same capacity


def ladder(nodeset: Nodeset) -> list[Place]:
    places = []
    for rung in nodeset.capacity:
        label = labels.rung_label(rung)
        for zone in rung.zones:
            how = f"{label}/queued" if rung.queued else label
            key = f"{nodeset.project_id}/{zone}/{nodeset.accelerator.name}/{how}"
            places.append(Place(rung, zone, label, key))
    return places


class Fleet:
    """The plan's scratch pad. Each accepted step is folded in before the next slice is decided."""

    def __init__(self, snapshot: Snapshot, inventory: Inventory) -> None:
        memory, now = snapshot.memory, snapshot.now
        self.snapshot = snapshot
        self._inventory = inventory
        self.records = dict(memory.records)
        self._requests = dict(memory.requests)
        self._cooldowns = {k: c for k, c in memory.cooldowns.items() if c.until > now}
        self._benches = dict(memory.benches)
        self._breakers = dict(memory.breakers)
        self._throttles = dict(memory.throttles)
        self._projects = set(memory.projects)
        self._preemptions = {
            k: p for k, p in memory.preemptions.items() if now < p.last_at + _PREEMPTIONS_LIFE
        }
        self._shortfalls = dict(memory.shortfalls)
        self._rollouts = dict(memory.rollouts)
        self._sent: Counter[str] = Counter()
        self._ladders: dict[str, list[Place]] = {}
        self._specs: dict[str, str] = {}
        self._held: dict[str, dict[str, set[tuple[str, str]]]] = {}

    def ladder(self, nodeset: Nodeset) -> list[Place]:
        if nodeset.name not in self._ladders:
            self._ladders[nodeset.name] = ladder(nodeset)
        return self._ladders[nodeset.name]

    def spec(self, nodeset: Nodeset) -> str:
        if nodeset.name not in self._specs:
            self._specs[nodeset.name] = labels.spec_hash(self.snapshot.config, nodeset)
        return self._specs[nodeset.name]

    def cooldown(self, place: Place) -> Refusal | None:
        return self._cooldowns.get(place.key)

    def room(self, nodeset: Nodeset, place: Place, name: str = "") -> int | None:
        """How many more slices the rung may hold, leaving this one out. None: no limit."""
        if place.rung.max_slices is None:
            return None
        # A TPU in a zone that has left the ladder still counts against its kind of rung.
        elsewhere = {p.zone for p in self.ladder(nodeset) if p.label == place.label}
        elsewhere -= set(place.rung.zones)
        used = sum(
            label == place.label and zone not in elsewhere
            for other, held in self._holders(nodeset).items()
            if other != name
            for label, zone in held
        )
        return place.rung.max_slices - used

    def open_places(self, nodeset: Nodeset, name: str = "") -> list[Place]:
        return [
            place
            for place in self.ladder(nodeset)
            if not self.cooldown(place)
            and ((room := self.room(nodeset, place, name)) is None or room > 0)
        ]

    def holds(self, name: str) -> set[tuple[str, str]]:
        """The rungs and zones in which a slice has capacity, or has asked for it."""
        held = {
            (holding.rung, holding.ref.zone)
            for holding in self._inventory.ours.get(name, ())
            if holding.state is not TpuState.STOPPED
        }
        record = self.records.get(name, _BLANK)
        starting = record.call is not None and record.call.verb is Verb.START
        if record.ref and (starting or record.seen is not TpuState.STOPPED):
            held.add((record.rung, record.ref.zone))
        return held

    def freeing(self, nodeset: Nodeset) -> bool:
        """A slice is on its way out of a rung whose limit may be all that stands in the way."""
        places = self.ladder(nodeset)
        limited = {p.label for p in places if p.rung.max_slices and not self.cooldown(p)}
        return bool(limited) and any(
            record.rung in limited and record.phase is Phase.RELEASING and not record.parked
            for name in self._holders(nodeset)
            if (record := self.records.get(name)) and record.call and not record.call.verb.acquires
        )

    def releasing_beside(self, ref: Ref) -> bool:
        """Another slice's TPU is on its way out of that zone, and holds its quota until then."""
        return any(
            record.phase is Phase.RELEASING and record.seen and not record.parked
            for name, record in self.records.items()
            if record.ref == Ref(ref.project, ref.zone, name) and name != ref.name
        )

    def released_since(self, time: float) -> bool:
        return any(r.phase is Phase.ASLEEP and r.since > time for r in self.records.values())

    def unaccounted(self, nodeset: Nodeset, beside: str) -> int:
        """Slices that may hold a TPU of which a young cache and a lagging listing know nothing."""
        snapshot = self.snapshot
        if snapshot.now >= snapshot.memory.born_at + SETTLE:
            return 0
        hosts, held = snapshot.slurm.hosts, self._holders(nodeset)
        return sum(
            name != beside
            and not held.get(name)
            and name not in snapshot.cloud.confirmed
            and (name not in hosts or not hosts[name].asleep)
            for name, slice_ in snapshot.slices.items()
            if slice_.nodeset.name == nodeset.name
        )

    def may_send(self, verb: Verb) -> bool:
        pace = self._throttles.get(verb.value)
        return not pace or self._sent[verb.value] < throttle.allowance(pace, self.snapshot.now)

    def why_not_create(self, nodeset: Nodeset, name: str = "") -> str:
        if cause := self.stopped_holder(name):
            return cause
        if self.snapshot.policy.no_creating:
            return self.snapshot.policy.no_creating
        if not self.snapshot.config.tpu:
            return "TPUs are switched off; set `tpu: true` in the config"
        if self.snapshot.site.slice_size(nodeset.name) not in (None, 1, nodeset.accelerator.hosts):
            return f"Slurm's slices of {nodeset.name} have another size; {RENDER_AGAIN}"
        return self.breaker_cause(nodeset)

    def stopped_holder(self, name: str) -> str:
        """Words on a stopped process that has claimed the slice, if any has.

        Others may release such a slice, but not give it a new TPU, which that process could
        delete as it goes on.
        """
        pid = self.snapshot.policy.stopped_holders.get(name)
        return f"process {pid} is stopped, and has claimed it; `kill -CONT {pid}`" if pid else ""

    def shortfall(self, group: int) -> Shortfall:
        return self._shortfalls.get(group, Shortfall(0, 0))

    def rollout_begun(self, nodeset: Nodeset) -> bool:
        progress = self._rollouts.get(nodeset.name)
        return progress is not None and progress.target == self._target(nodeset)

    def rollout_proven(self, nodeset: Nodeset) -> bool:
        return self.rollout_begun(nodeset) and self._rollouts[nodeset.name].proven

    def awaited(self, nodeset: Nodeset) -> bool:
        """Some job is pending for it, so far as this snapshot shows."""
        return nodeset.name in self._awaited

    def breaker_cause(self, nodeset: Nodeset) -> str:
        breaker = self._breaker(nodeset)
        if not breaker or breaker.failures < self.snapshot.config.limits.boot_failures:
            return ""
        return (
            f"{breaker.failures} boots failed in a row; change the config or run"
            f" `slurm-tpu reset {nodeset.name}`. The last: {breaker.cause}"
        )

    def bench_cause(self, nodeset: Nodeset) -> str:
        """Why the nodeset's sleeping slices should get no jobs for now."""
        exhausted = nodeset.name in self._benches and not self.open_places(nodeset)
        return self.breaker_cause(nodeset) or (self._benches[nodeset.name] if exhausted else "")

    def mates(self, job: Job) -> list[Slice]:
        """Every slice that the job holds, in all its components."""
        names = {
            self._slice_of[host]
            for part in self.components(job.group)
            for host in part.hosts
            if host in self._slice_of
        }
        return [self.snapshot.slices[name] for name in sorted(names)]

    def slice_of(self, host: str) -> Slice | None:
        return self.snapshot.slices.get(self._slice_of.get(host, ""))

    def components(self, group: int) -> list[Job]:
        return self._groups.get(group, [])

    def reserve(self, step: Step) -> None:
        """Counts a step's calls against the rate limit, whether or not it is then taken."""
        self._sent.update(a.verb.value for a in step.actions if isinstance(a, CallCloud))

    def accept(self, view: View, step: Step) -> None:
        self.records[view.name] = step.record
        request = self._requests.get(view.name)
        if request and request.at <= step.record.heard:
            del self._requests[view.name]
        if step.record.ref:
            self._projects.add(step.record.ref.project)
        if view.slice:
            if view.nodeset.name in self._held:
                self._held[view.nodeset.name][view.name] = self.holds(view.name)
            for lesson in step.lessons:
                self.learn(view.nodeset, lesson)
        elif not step.record.ref:
            del self.records[view.name]

    def learn(self, nodeset: Nodeset, lesson: Lesson) -> None:
        if isinstance(lesson, Refusal):
            self._cooldowns[lesson.place] = lesson
        elif isinstance(lesson, RateLimited):
            self._throttles[lesson.verb.value] = throttle.tripped(self.snapshot.now)
            self._sent[lesson.verb.value] = 0
        elif isinstance(lesson, Booted):
            self._breakers.pop(nodeset.name, None)
        elif isinstance(lesson, BootFailed):
            last = self._breaker(nodeset)
            config = labels.fingerprint(self.snapshot.config, nodeset)
            failures = last.failures + 1 if last else 1
            self._breakers[nodeset.name] = Breaker(failures, config, lesson.cause)
        elif isinstance(lesson, PreemptedEarly):
            self._count_preemption(nodeset, lesson.place)
        elif isinstance(lesson, FellShort):
            self._shortfalls[lesson.job] = lesson.shortfall
        elif isinstance(lesson, RolloutAdvanced):
            proven = lesson.proven or self.rollout_proven(nodeset)
            self._rollouts[nodeset.name] = RolloutProgress(self._target(nodeset), proven)
        else:
            self._benches[nodeset.name] = lesson.cause

    def memory(self) -> Memory:
        """The cache as the accepted steps leave it."""
        snapshot = self.snapshot
        nodesets = {nodeset.name: nodeset for nodeset in snapshot.config.nodesets}
        paces = {
            verb: throttle.spent(pace, self._sent[verb], snapshot.now) if self._sent[verb] else pace
            for verb, pace in self._throttles.items()
            if snapshot.now < pace.next_at + _THROTTLE_LIFE
        }
        return structs.replace(
            snapshot.memory,
            requests=self._requests,
            records={name: kept for name, kept in self.records.items() if kept != _BLANK},
            cooldowns=self._cooldowns,
            benches={
                name: cause
                for name, cause in self._benches.items()
                if name in nodesets and not self.open_places(nodesets[name])
            },
            breakers={
                name: breaker
                for name, breaker in self._breakers.items()
                if name in nodesets and self._breaker(nodesets[name])
            },
            throttles={verb: pace for verb, pace in paces.items() if pace},
            projects=frozenset(self._projects - self._emptied_projects()),
            preemptions=self._preemptions,
            shortfalls={
                group: shortfall
                for group, shortfall in self._shortfalls.items()
                if snapshot.now < shortfall.started_at + _SHORTFALL_LIFE
                and not any(job.state == "RUNNING" for job in self.components(group))
            },
            rollouts={name: kept for name, kept in self._rollouts.items() if name in nodesets},
        )

    def _count_preemption(self, nodeset: Nodeset, key: str) -> None:
        now, last = self.snapshot.now, self._preemptions.pop(key, None)
        count = last.count + 1 if last else 1
        if count < _PREEMPTIONS:
            self._preemptions[key] = Preemptions(count, now)
            return
        seconds = nodeset.timeouts.cooldown
        cause = f"{count} TPUs in a row were preempted soon after they had come up"
        if all(place.key == key for place in self.open_places(nodeset)):
            seconds = min(seconds, _LAST_PLACE_COOLDOWN)
            self._benches[nodeset.name] = f"{cause}; next try in {seconds} s"
        self._cooldowns[key] = Refusal(key, Fault(FaultKind.STOCKOUT, cause), now + seconds)

    def _target(self, nodeset: Nodeset) -> str:
        """What a rollout leads to: a TPU's spec, and the places where it may be."""
        return labels.target_hash(self.spec(nodeset), [place.key for place in self.ladder(nodeset)])

    def _emptied_projects(self) -> set[str]:
        """Projects that have left the config, and in which we have seen nothing remain."""
        snapshot = self.snapshot
        left = self._projects.difference(snapshot.config.projects)
        if not left:
            return left
        blind = {project for project, _ in snapshot.cloud.blind}
        used = {h.ref.project for found in self._inventory.ours.values() for h in found}
        used |= {record.ref.project for record in self.records.values() if record.ref}
        return {p for p in left - blind - used if (p, EVERY_ZONE) in snapshot.cloud.listed}

    def _breaker(self, nodeset: Nodeset) -> Breaker | None:
        breaker = self._breakers.get(nodeset.name)
        current = breaker and breaker.config == labels.fingerprint(self.snapshot.config, nodeset)
        return breaker if current else None

    def _holders(self, nodeset: Nodeset) -> dict[str, set[tuple[str, str]]]:
        if nodeset.name not in self._held:
            prefix = f"{self.snapshot.config.cluster_name}-{nodeset.name}"
            names = self.records.keys() | self._inventory.ours.keys()
            self._held[nodeset.name] = {
                name: held
                for name in names
                if name.rpartition("-")[0] == prefix and (held := self.holds(name))
            }
        return self._held[nodeset.name]

    @cached_property
    def _slice_of(self) -> dict[str, str]:
        return {host: s.name for s in self.snapshot.slices.values() for host in s.hosts}

    @cached_property
    def _awaited(self) -> set[str]:
        return {name for job in self.snapshot.slurm.pending or () for name in job.partitions}

    @cached_property
    def _groups(self) -> dict[int, list[Job]]:
        groups = defaultdict(list)
        for job in self.snapshot.slurm.jobs:
            if not job.finished:
                groups[job.group].append(job)
        return groups


_BLANK = Record()
