"""What must hold in every history. Judged from the truth, never from what the driver believes."""

from collections import Counter, defaultdict
from contextlib import contextmanager
from dataclasses import dataclass, field

from slurm_tpu.config.model import Api
from slurm_tpu.core.model import inventory
from slurm_tpu.core.model.actions import ChangeJob, ChangeNodes, JobChange, NodeChange
from slurm_tpu.core.model.cache_state import CacheState, Program
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.errors import Error
from slurm_tpu.sandbox.emulator.compute.slices import ComputeSlice
from slurm_tpu.state.cache import Cache
from slurm_tpu.state.lease import Lease
from tests.support.slurm_model import ACTIVE
from tests.support.world import steps_of

ADMINS_REASON = "bad HBM"
# Of 83 s each: enough for a resume_timeout, a cool-down, a grace and a replacement, in a row.
PASSES_TO_REST = 16
# Of 83 s each, with no job ending: an operation's limit, a cool-down and a requeue, in a row.
PASSES_TO_A_JOBS_END = 14
# The longest capacity list has four places, and a wake may try each four times.
CREATES_A_WAKE = 16
CANCEL_AFTER = 40  # of `idle_jobs`


class Broken(BaseException):
    """A rule does not hold. No boundary in the driver may swallow this."""


def require(condition, rule):
    if not condition:
        raise Broken(rule)


@dataclass
class Actor:
    """What one process knew when it acted."""

    lease: Lease
    runtime: object
    saved: CacheState | None = field(default_factory=CacheState)  # None: it could not save
    cache_losses: int = 0  # when it last saved
    read_at: float = 0  # when it last read Slurm
    races: int = 0  # by then
    replaced: bool = False  # while it was stopped, and it has not had the lease since


class Watch:
    def __init__(self, world):
        self._world = world
        self._locked = False
        self._wakes, self._creates = Counter(), Counter()
        self._started = set()  # each run of each job
        self.foreign = set()
        self.cache_losses = 0
        self.races = 0
        self.listing_lied = self.zone_was_silent = False
        self.create_was_forgotten = False
        self.forced = False  # `destroy --force` is at work

    def holdings(self):
        """Name -> zone and API -> the emulator's resource, for all that is not another owner's."""
        api = self._world.cloud.api
        api.timeline.catch_up()
        found = defaultdict(dict)
        for each in (*api.queues.by_key.values(), *all_nodes(api)):
            if not getattr(each, "planted", False):
                found[each.key.name][_place(each)] = each
        return found

    @contextmanager
    def cache_locked(self):
        self._locked = True
        try:
            yield
        finally:
            self._locked = False

    def called(self, program, hosts):
        self._wakes.update(hosts if program is Program.RESUME else ())

    def before_network_call(self):
        require(not self._locked, "the cache's lock is never held across a network call")
        self._world.catch_up()

    def before_change(self, verb, subject, actor):
        world, ref = self._world, subject.ref if verb == "create" else subject
        self._may_act(actor)
        require(actor.lease.is_held() or verb not in ("create", "start"), "only the driver creates")
        require(actor.saved or verb not in ("create", "start"), "intent is on disk before a create")
        if actor.saved and self.cache_losses == actor.cache_losses:
            on_disk = Cache(world.folder).read(0).records.get(ref.name)
            intended = verb != "create" or (on_disk is not None and on_disk.tpu.ref == ref)
            require(intended, "intent is on disk before a create")
        if verb == "create":
            self._only_what_is_listed(subject, world.config)
            require(subject.nodeset.name not in world.paused(), "nothing is created in a pause")
            return
        named = [each for each in all_nodes(world.cloud.api) if each.key.name == ref.name]
        node = next((each for each in named if _place(each) == (ref.zone, ref.api)), None)
        require(not (node and node.planted), "another owner's TPU is never touched")
        # Of two TPUs under one name, jobs go to the one at Slurm's address.
        twins = [each for each in named if each is not node]
        elsewhere = {vm.addresses[0] for n in twins if n.state == "READY" for vm in n.vms}
        for name, host in world.serving.items():
            here = node and any(vm.addresses[:1] == (host.address,) for vm in node.vms)
            if (
                verb != "start"
                and here
                and not self.forced
                and world.host(name).address not in elsewhere
            ):
                jobs = world.slurm.nodes[name].jobs
                require(not any(map(self._runs_well, jobs)), "no TPU is taken from under a job")
                # A slurmd may call, and open a powered-down host, while this process is held up.
                raced = self.races > actor.races
                require(raced or not world.host(name).open, "no job could land on a TPU that goes")

    def after_change(self, verb, subject):
        if verb not in ("create", "start"):
            return
        ref = subject.ref if verb == "create" else subject
        holdings = self.holdings()
        # With neither a cache nor a whole listing, only configured zones can be asked by name.
        unknowable = self.cache_losses and (self.listing_lied or self.zone_was_silent)
        capacity_list = (
            inventory.locations_of(subject.nodeset) if verb == "create" else [ref.location]
        )
        zones = {(location.zone, location.api) for location in capacity_list}
        counted = [
            zone
            for zone, each in holdings[ref.name].items()
            if (zone in zones or not unknowable)
            and labels_of(each)["slurm_tpu_owner"] == self._world.site.owner
        ]
        # No read shows a create that is still on its way, so only the cache knows of it.
        require(len(counted) <= 1 or self.create_was_forgotten, "a slice has at most one TPU")
        if verb == "create" and (ref.zone, ref.api) in holdings[ref.name]:
            self._creates[ref.name] += 1
            self._within_limit(subject, holdings)

    def before_slurm_change(self, action, actor):
        self._may_act(actor)
        if isinstance(action, ChangeNodes) and action.change is NodeChange.DOWN and not self.forced:
            for job in (
                job for name in action.hosts for job in self._world.slurm.jobs_tied_to(name)
            ):
                # scontrol has no "unless it has booted since I looked".
                healthy = self._runs_well(job) and job.started_at <= actor.read_at
                require(not healthy, "no healthy job is thrown off its hosts")
        if isinstance(action, ChangeJob) and action.change is JobChange.CANCEL and not self.forced:
            self._only_an_idle_job_is_cancelled(self._world.slurm.addressed(action), actor)

    def _only_an_idle_job_is_cancelled(self, parts, actor):
        world = self._world
        if all(self._runs_well(job) and job.started_at <= actor.read_at for job in parts):
            used_at = max(world.chips.used_at[host] for job in parts for host in job.hosts)
            unused_for = world.clock() - max(used_at, *(job.started_at for job in parts))
            require(unused_for >= CANCEL_AFTER, "no job that was busy or unknown is cancelled")

    def jobs_start_in_one_zone(self):
        world, vms = self._world, self._world.cloud.api.machines.by_address
        jobs = world.slurm.all_jobs
        running = {
            (n, j.started_at) for n, j in jobs.items() if j.state == "RUNNING" and j.launched
        }
        for number, _ in running - self._started:
            parts = (jobs[n] for n in jobs[number].het or [number] if jobs[n].state == "RUNNING")
            hosts = (world.serving.get(name) for part in parts for name in part.hosts)
            zones = {vms[host.address].node.key.zone for host in hosts if host}
            require(len(zones) <= 1, "a job's slices are in one zone")
        self._started = running

    def creates_are_bounded(self):
        for name, count in self._creates.items():
            require(count <= CREATES_A_WAKE * max(1, self._wakes[name]), "creates are bounded")

    def _may_act(self, actor):
        require(not actor.replaced or actor.lease.is_held(), "a replaced driver does nothing more")

    def _runs_well(self, job):
        serving, vms = self._world.serving, self._world.cloud.api.machines.by_address
        return job.state == "RUNNING" and all(
            host in serving and self._works(vms[serving[host].address]) for host in job.hosts
        )

    def _works(self, vm):
        # A group is FAILED from the notice on, and only a listing of its VMs says why.
        return vm.node.state != "FAILED" and not (vm.preempted and self.listing_lied)

    def _only_what_is_listed(self, order, config):
        require(config.tpu, "nothing is created without `tpu: true`")
        capacity_list = all_slices(config)[order.ref.name].nodeset.capacity
        listed = any(
            (r.kind, r.api) == (order.entry.kind, order.ref.api) and order.ref.zone in r.zones
            for r in capacity_list
        )
        require(listed, "no unlisted entry is used")

    def _within_limit(self, order, holdings):
        # With neither a record nor a true listing, nothing says what is in use.
        unrecorded = self.cache_losses or self._world.former_owners
        unlisted = self.listing_lied or self.zone_was_silent
        if order.entry.max_slices is None or (unrecorded and unlisted) or self.create_was_forgotten:
            return
        using = [
            name
            for name, zones in holdings.items()
            for each in zones.values()
            if name.startswith(f"lab-{order.nodeset.name}-")
            and labels_of(each)["slurm_tpu_rung"] == order.labels["slurm_tpu_rung"]
            and labels_of(each)["slurm_tpu_owner"] == order.labels["slurm_tpu_owner"]
            and each.state != "STOPPED"
        ]
        require(len(using) <= order.entry.max_slices, "max_slices is never exceeded")


def all_nodes(api):
    return (*api.nodes.by_key.values(), *api.compute.slices.by_path.values())


def _place(each):
    return each.key.zone, Api.COMPUTE if isinstance(each, ComputeSlice) else Api.TPU


def labels_of(each):
    if getattr(each, "instances", None):
        return min(each.instances, key=lambda vm: vm.name).labels
    return spec_of(each).labels


def spec_of(each):
    return each.spec if hasattr(each, "vms") else each.spec.tpu.node_spec[0].node


def is_well_planned(result):
    if isinstance(result, Error):
        return
    for error in result.errors:
        require("cannot be planned" not in error, error)
    for plan in result.plans:
        require(all(each.why for each in plan.jobs.values()), "each action has its reason")
    for _, step in steps_of(result):
        require(step.why or step.routine or not step.actions, "each action has its reason")


def unfinished_jobs(world):
    return [job for job in world.slurm.all_jobs.values() if job.state in (*ACTIVE, "PENDING")]


def unrest(world, result):
    """Why the cluster is not yet at rest, with no jobs and no faults. Empty once it is."""
    slices = all_slices(world.config)
    # This one is woken and refused for ever, if it is static.
    restless = {world.cursed} & {name for name, slice_ in slices.items() if slice_.static}
    if any(name not in restless for name, _ in steps_of(result)):
        return "a further pass does nothing"
    holdings = world.watch.holdings()
    for name, zones in holdings.items():
        for each in zones.values():
            slice_ = slices.get(name)
            preserved = slice_ and len(slice_.hosts) == 1 and each.state == "STOPPED"
            if not preserved and not (name == "lab-one-0" and not world.host(name).asleep):
                return f"no TPU is leaked: {name} is {each.state}"
    for path in world.control.leftovers():
        if not world.cloud.api.compute.slices.user_of(path):
            return f"nothing unused is left: {path}"
    for name, slice_ in slices.items():
        if name not in restless and (why := _hosts_unrest(world, slice_, holdings)):
            return why
    return ""


def _hosts_unrest(world, slice_, holdings):
    hosts = world.slurm.hosts(slice_.hosts).values()
    if world.drained.intersection(slice_.hosts):
        return ""
    if slice_.nodeset.name in world.paused():
        return "" if all(host.drained for host in hosts) else "a paused slice is closed to jobs"
    if any("failed in a row" in host.reason for host in hosts):
        return ""  # it waits for the admin
    if slice_.name in world.watch.foreign and all(host.asleep for host in hosts):
        return ""  # and so does this
    if slice_.static and slice_.name not in world.watch.foreign and world.config.tpu:
        up = all(host.open and host.name in world.serving for host in hosts)
        return "" if up else "a static slice is kept up"
    if slice_.static and holdings.get(slice_.name):
        return ""
    for host in hosts:
        if not host.asleep or host.down or host.drained:
            return f"nodes return by themselves: {host}"
    return ""


def drains_are_kept(world):
    configured = {host for slice_ in all_slices(world.config).values() for host in slice_.hosts}
    for name in (world.drained - world.forfeit) & configured:
        host = world.host(name)
        kept = (host.drained or host.down) and host.reason == ADMINS_REASON
        require(kept, f"an admin's drain is kept: {host}")


def destroy_tells_the_truth(world, nodeset, outcome):
    # With neither a cache nor a true listing, only configured zones can be asked by name.
    if not outcome.proven or world.watch.listing_lied:
        return
    for name, zones in world.watch.holdings().items():
        ours = any(
            labels_of(each)["slurm_tpu_owner"] == world.site.owner for each in zones.values()
        )
        covered = nodeset is None or name.startswith(f"lab-{nodeset}-")
        require(not (ours and covered), f"destroy leaves nothing when it says so: {name}")
