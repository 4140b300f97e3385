"""A model of how slurmctld chooses the jobs to start. SlurmModel has the jobs and the nodes.

tests/slurm/test_queue.py holds it to the behaviour of real Slurm.
"""

from collections import Counter
from dataclasses import dataclass
from math import inf

ACTIVE = ("CONFIGURING", "RUNNING", "COMPLETING")
BETWEEN_PREEMPTIONS = 40  # for one job: KillWait and MessageTimeout


@dataclass(frozen=True)
class Reservation:
    name: str
    hosts: tuple
    starts_at: float
    ends_at: float


class Scheduler:
    def __init__(self, slurm):
        self._slurm = slurm
        self.reservations = []
        self.preempts = False  # PreemptType=preempt/partition_prio, PreemptMode=REQUEUE
        self.exempt_time = 0
        self.parameters = {}  # of SchedulerParameters and PreemptParameters, by name
        self._preempted_at = {}  # by the job that it was for

    def run(self, backfill):
        """With no time limits, later jobs overtake one that lacks nodes or licenses.

        Only backfill starts a heterogeneous job, and only after the later jobs that fit beside it.
        Several victims of a preemption end one by one, so later jobs get their licenses.
        """
        used, planned = self.licenses_in_use(), []
        depth = int(self.parameters.get("default_queue_depth", 100)) + 1
        for job, partition in self._queue()[:depth]:
            if job.state != "PENDING" or any(job in plan for plan in planned):
                continue
            if job.het and (not backfill or self._slurm.lacks_a_component(job)):
                continue
            taken = [hosts for plan in planned for slices in plan.values() for hosts in slices]
            if (plan := self._plan(job, partition, taken, used)) and job.het:
                planned.append(plan)
            elif plan:
                self._start(plan, partition, used)
            elif victims := self._preempt_for(job, partition, taken):
                ends_apart = victims > 1 and self.lacks_licenses(job, used)
                used = self.licenses_in_use()
                if ends_apart:
                    backfill = False  # which seldom runs in that second
                else:
                    self._start(self._plan(job, partition, taken, used), partition, used)
            elif "bf_licenses" in self.parameters and self.lacks_licenses(job, used):
                break
        for plan in planned:
            if not any(self.lacks_licenses(part, used) for part in plan):
                self._start(plan, "", used)

    def licenses_of(self, job):
        """As from 24.11, where only the leader of a heterogeneous job may have any."""
        if job.het and job.id != job.het[0]:
            return {}
        each = [self._slurm.partitions[name].licenses for name in job.partitions]
        alike = all(one.keys() == each[0].keys() for one in each)
        ours = {name: max(e[name] for e in each) * job.slices for name in each[0] if alike}
        return job.licenses | (dict.fromkeys(ours, 1) if job.one_chip else ours)

    def licenses_in_use(self):
        used = Counter()
        for job in self._slurm.all_jobs.values():
            used.update(self.licenses_of(job) if job.state in ACTIVE else ())
        return used

    def lacks_licenses(self, job, used):
        wanted = self.licenses_of(job).items()
        return any(count + used[name] > self._slurm.licenses[name] for name, count in wanted)

    def awaits_licenses(self, job, used):
        return self.lacks_licenses(job, used) and not self._has_just_preempted(job)

    def _has_just_preempted(self, job):
        return self._slurm.clock() < self._preempted_at.get(job, -inf) + BETWEEN_PREEMPTIONS

    def is_reserved(self, host):
        now = self._slurm.clock()
        return any(host in r.hosts and r.starts_at <= now < r.ends_at for r in self.reservations)

    def _queue(self):
        slurm = self._slurm
        jobs = (job for job in slurm.all_jobs.values() if job.state == "PENDING" and not job.held)
        pairs = [(j, name) for j in jobs if j.eligible_at <= slurm.clock() for name in j.partitions]
        return sorted(pairs, key=lambda p: (not p[0].reservation, -slurm.partitions[p[1]].tier))

    def _plan(self, job, partition, taken, used, gone=()):
        """The slices of each pending component, or nothing if one cannot start."""
        plan, taken = {}, list(taken)
        for part in (each for each in self._slurm._components(job) if each.state == "PENDING"):
            if self.lacks_licenses(part, used):
                return {}
            name = part.partition if part.het else partition
            plan[part] = self._slices_for(part, name, taken, gone)[: part.slices]
            taken += plan[part]
            if len(plan[part]) < part.slices:
                return {}
        return plan

    def _start(self, plan, partition, used):
        for part, slices in plan.items():
            self._slurm.start(part, partition or part.partition, sum(sorted(slices), ()))
            used.update(self.licenses_of(part))

    def _preempt_for(self, job, partition, taken):
        """Requeues the fewest of the newest jobs of lower tiers that will do, and counts them."""
        slurm, used = self._slurm, self.licenses_in_use()
        reclaims = "reclaim_licenses" in self.parameters
        if not self.preempts or job.het or (self.lacks_licenses(job, used) and not reclaims):
            return 0
        tier = slurm.partitions[partition].tier
        active = (j for j in slurm.all_jobs.values() if j.state in ("CONFIGURING", "RUNNING"))
        lower = [j for j in active if not j.het and slurm.partitions[j.ran_in].tier < tier]
        lower = [j for j in lower if j.started_at + self.exempt_time <= slurm.clock()]

        def fits_without(gone):
            left = used - sum((Counter(self.licenses_of(each)) for each in gone), Counter())
            return bool(self._plan(job, partition, taken, left, gone))

        if not lower or self._has_just_preempted(job) or not fits_without(lower):
            return 0
        for spared in list(lower):
            if fits_without([each for each in lower if each is not spared]):
                lower.remove(spared)
        for each in lower:
            slurm._fail(each)
        self._preempted_at[job] = slurm.clock()
        return len(lower)

    def _slices_for(self, job, partition, taken, gone):
        """Those that are up come first, and a waking one counts as up."""
        nodes, chips = self._slurm.nodes, self._slurm.partitions[partition].chips
        free = [hosts for hosts in self._slurm.partitions[partition].slices if hosts not in taken]
        free = [hosts for hosts in free if all(_is_free(nodes[h], job, gone, chips) for h in hosts)]
        fitting = (h for h in free if set(job.required) <= set(h) and self._allows(job, h))
        return sorted(
            fitting, key=lambda h: "powered_down" in nodes[h[0]].flags and not nodes[h[0]].jobs
        )

    def _allows(self, job, hosts):
        now = self._slurm.clock()
        here = [r for r in self.reservations if now < r.ends_at and set(hosts) & set(r.hosts)]
        if job.reservation:
            return any(r.name == job.reservation and r.starts_at <= now for r in here)
        barred = any(each.starts_at < now + job.time_limit for each in here)
        return not barred and set(hosts).isdisjoint(job.excluded)


def _is_free(node, job, gone, chips):
    staying = [each for each in node.jobs if each not in gone]
    may_share = all(each.one_chip and each.user == job.user for each in (job, *staying))
    if (staying and not (may_share and len(staying) < chips)) or node.flags & {
        "drain",
        "powering_down",
    }:
        return False
    if node.down or node.passed_over or (job.het and node.was_down):
        return False
    asleep = not node.flags.isdisjoint(("powered_down", "powering_up"))
    return asleep or "not_responding" not in node.flags
