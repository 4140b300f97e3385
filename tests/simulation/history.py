"""One history of a small cluster: the things that can happen to it, and how it must end."""

from concurrent.futures import Future
from contextlib import closing, contextmanager, suppress
from dataclasses import replace
from functools import partial

from msgspec import structs

from slurm_tpu.config.model import Api
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Program
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.core.slice.destroy import REASON, DestroyScope
from slurm_tpu.core.slice.keep import drain_until, why_not_keep
from slurm_tpu.driver import adoption, processes, unused
from slurm_tpu.driver.destroy import Destroyer
from slurm_tpu.driver.processes import Client
from slurm_tpu.driver.read_only import ReadOnlyObserver
from slurm_tpu.driver.standby import Priority
from slurm_tpu.errors import Error
from slurm_tpu.sandbox.emulator.status import ApiError
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state.lease import Lease
from tests.simulation import pool_rules, queue_rules, rules
from tests.simulation.watched import Killed, QuickFolder, watched_ports
from tests.support.direct_compute import ON_COMPUTE
from tests.support.own_site import CPU_NODE, OwnSite
from tests.support.world import (
    BROKEN_IMAGE,
    OTHER_ZONE,
    PROJECT,
    ZONE,
    Process,
    World,
    make_config,
    nodeset,
)

RESERVED = {"kind": "reservation", "reservation": "projects/owner-project/reservations/big"}
SPOT = {"kind": "spot", "zones": [ZONE, OTHER_ZONE], "max_slices": 1}
ON_DEMAND = {"kind": "on_demand", "max_slices": 1}
IDLE_JOBS = {"idle_jobs": {"cancel_after": rules.CANCEL_AFTER}}
ONE = nodeset("one", "v6e-8", 1, node_count_static=1) | IDLE_JOBS
POD = nodeset("pod", "v5p-16", 4, capacity=[SPOT, RESERVED | {"max_slices": 1}, ON_DEMAND])
POD |= IDLE_JOBS

COMPUTE = {"api": "compute"}


def _configs(one, pod, spot, **top):
    """What an admin may edit the usual config into."""
    image, broken = {"docker_image": "registry.example/w:2"}, {"docker_image": BROKEN_IMAGE}
    both_zones = {"capacity": [spot | {"max_slices": 2}]}
    edits = {
        "usual": (one, pod),
        "new image": (one | image, pod | image),
        "broken image": (one, pod | broken),
        "broken and kept": (one, pod | broken | {"keep_failed": 300}),
        "other zone": (one | {"zone": OTHER_ZONE}, pod),
        "spot only": (one | both_zones, pod | both_zones),
        "queued": (one, pod | {"capacity": [spot | {"queued": True}, ON_DEMAND]}),
        "bigger slices": (one, pod | {"node_type": "v5p-32"}),
        "no pods": (one,),
        "warm": (one | {"keep_warm": 1}, pod | {"keep_warm": 1}),
    }
    configs = {name: make_config(*nodesets, **top) for name, nodesets in edits.items()}
    return configs | {"switched off": make_config(one, pod, tpu=False, **top)}


def _pooled(entry, *others, **keys):
    """Slices of 4 and 8 chips, 32 in all, share 20. With the static one, both pods just fit."""
    one = ONE | {"node_type": "v6e-4", "node_count_dynamic_max": 3, "capacity": [entry], **keys}
    pod = POD | {"capacity": [entry, *others]}
    return _configs(one, pod, SPOT, pools={"big": POOL_CHIPS})


POOL_CHIPS = 20
_MIXED = [SPOT | COMPUTE, SPOT | {"zones": [ZONE]}, RESERVED | COMPUTE | {"max_slices": 1}]
CONFIGS = {
    "tpu": _configs(ONE, POD, SPOT),
    "compute": _configs(ONE | COMPUTE, POD | COMPUTE, SPOT),
    "mixed": _configs(
        ONE | {"capacity": [ON_DEMAND | COMPUTE, "on_demand"]}, POD | {"capacity": _MIXED}, SPOT
    ),
    "one pool": _pooled({"kind": "on_demand", "pool": "big"}),
    "pool first": _pooled(RESERVED | {"pool": "big"}, SPOT),
    "shared": _configs(ONE | {"share_hosts": True}, POD, SPOT),
    "shared pool": _pooled({"kind": "on_demand", "pool": "big"}, share_hosts=True),
}
FIRST_CONFIGS = ("usual", "usual", "spot only", "queued")
POOLED_FIRST = {"spot only": "warm", "queued": "warm"}  # those two would take the pods out
SLICES = ("lab-one-0", "lab-one-1", "lab-pod-0", "lab-pod-2")
HOSTS = ("lab-one-0", "lab-one-1", "lab-pod-0", "lab-pod-1", "lab-pod-3")
ALL_HOSTS = [f"lab-{name}-{number}" for name in ("one", "pod") for number in range(4)]
API_FAULTS = (
    *((fault, "CreateNode") for fault in ("lost_reply", "internal", "internal_created")),
    *((fault, "CreateNode") for fault in ("stockout", "rate_limit", "denied", "unavailable")),
    *((fault, "ListNodes") for fault in ("stale", "empty", "unavailable", "rate_limit")),
    *((fault, "DeleteNode") for fault in ("lost_reply", "internal", "denied")),
    *((fault, "StartNode") for fault in ("lost_reply", "stockout")),
    *((fault, "CreateNode") for fault in ("late_stockout", "no_reservation", "type_denied")),
    *(("stuck", method) for method in ("CreateNode", "DeleteNode", "StopNode")),
    ("late_stockout", "StartNode"),
    ("internal", "StopNode"),
    ("lost_reply", "CreateQueuedResource"),
    ("stale", "ListQueuedResources"),
    ("unavailable", "GetNode"),
    ("unavailable", "GetOperation"),
    ("unavailable", ""),
)

OWN_SITE = OwnSite({"urgent": ("pod", 5), "quick": ("one", 5)}, True, {"matlab": 1})
REQUESTS = (
    {"partition": "urgent"},
    {"partition": "urgent", "slices": 2},
    {"partition": "quick"},
    {"partition": "quick", "slices": 3},
    {"partition": "pod,urgent"},
    {"partition": "one,cpu"},
    {"partition": "pod", "licenses": {"matlab": 1}},
    {"partition": "pod", "time_limit": 600},
    {"partition": "one", "excluded": ("lab-one-0",)},
    {"partition": "cpu", "licenses": {"matlab": 1}},
    {"partition": "cpu"},
)

# Each move: how often it is chosen, and the values that each argument can take.
MOVES = {}


def move(weight, **choices):
    def register(method):
        MOVES[method.__name__] = (weight, choices)
        return method

    return register


class History(World):
    def __init__(self, state_dir, keeps_reasons, config, early_hosts, family="tpu"):
        self.configs, self.uses_compute = CONFIGS[family], family in ("compute", "mixed")
        config = POOLED_FIRST.get(config, config) if self.configs[config].pools else config
        own_site = replace(OWN_SITE, preempts=early_hosts)
        super().__init__(state_dir, self.configs[config], keeps_reasons, own_site)
        self.control.set_latency(power_on=2 if early_hosts else 10)
        chips = POOL_CHIPS if self.config.pools else 8
        self.control.add_reservation("owner-project", ZONE, "big", chips, [PROJECT])
        if self.config.pools:  # a static slice that an edit moves has no other entry
            self.control.add_reservation("owner-project", OTHER_ZONE, "big", chips, [PROJECT])
        self.chips.set("busy", *ALL_HOSTS)
        self.watch = rules.Watch(self)
        self.armed = None  # [side effects to go, what then happens]
        self.slurm_faults = []
        self.inside = []  # the processes that are in the middle of something
        self.drained, self.forfeit = set(), set()
        self.cursed = None
        self.calls_lost = 0
        self.disk_full = False
        self.call_seconds = self.late_creates = 0
        self.late_answers = []  # (when, what delivers the answer)
        self.on_the_way = []  # (when, a call that takes effect then)
        self.answers_take = 0  # seconds until the caller hears how a call went
        self.former_owners = set()
        self.last_read = None  # the cache's bytes, and what they decode to
        self.service = None
        self.long_queue = []
        self.shares_hosts = self.config.nodesets[0].share_hosts

    def lease(self, name):
        return Lease(QuickFolder(self.folder.path), name, self.clock)

    def ports(self):
        return watched_ports(self)

    def call(self, program, hosts, wait=False):
        self.watch.called(program, hosts)
        if program is Program.RESUME:
            self.forfeit |= {
                n for n in self.drained.intersection(hosts) if not self.host(n).drained
            }
        if self.calls_lost:
            self.calls_lost -= 1
            return None
        with suppress(Killed):
            return super().call(program, hosts, wait)
        return None

    def run(self, process):
        if process in self.inside:
            return
        self.inside.append(process)
        try:
            super().run(process)
        except Killed:
            self.kill(process)
        finally:
            self.inside.remove(process)

    def run_task(self, task):
        """A call to the cloud may take effect long before its answer comes."""
        done = super().run_task(task)
        if not self.answers_take or getattr(task, "func", task).__name__ != "call_cloud":
            return done
        if done.exception():
            return done
        late = Future()
        self.late_answers.append(
            (self.clock() + self.answers_take, partial(late.set_result, done.result()))
        )
        return late

    def wait_for_others(self, seconds):
        if any(process.drives for process in self.inside):
            raise Killed  # that driver cannot go on, or give way, until this process is done
        super().wait_for_others(max(seconds, 1))

    def catch_up(self):
        for entry in [each for each in self.late_answers if each[0] <= self.clock()]:
            self.late_answers.remove(entry)
            entry[1]()
        while self.on_the_way and self.on_the_way[0][0] <= self.clock():
            self.on_the_way.pop(0)[1]()
        super().catch_up()

    def step(self, seconds=1):
        exposed = {name for name in self.drained if not self.host(name).drained}
        cpu_jobs = queue_rules.cpu_jobs_that_can_start(self)
        super().step(seconds)
        self.watch.jobs_start_in_one_zone()
        queue_rules.the_sites_jobs_do_not_wait(self, cpu_jobs)
        # Slurm cleared these drains, and put the hosts to use before any process of ours had run.
        self.forfeit |= {n for n in exposed if self.host(n).registered or self.host(n).allocated}

    def side_effect(self, actor, on_its_way=False):
        """Called before and after each thing that a process does to the world."""
        if self.armed is None:
            return
        self.armed[0] -= 1
        # Nothing can hold back a call that is on its way.
        if self.armed[0] >= 0 or (on_its_way and self.armed[1] == "stop"):
            return
        (_, what), self.armed = self.armed, None
        if what == "death":
            raise Killed
        self.watch.races += 1
        if what == "stop":
            self._stop_for_a_while(actor)
        if what == "cache loss":
            self.spoil_cache("delete")
        if what in ("one", "pod"):
            self.slurm.submit(what, 30)
        self.step(1)
        if what == "reconcile":
            self.make_a_pass(watching=False)

    def _stop_for_a_while(self, actor):
        """The driver is stopped in the middle of its work, is replaced, and then goes on."""
        if actor.lease.is_held() and any(each.runtime is actor.runtime for each in self.inside):
            actor.runtime.stopped = True
            self._see_that_the_service_runs()
            for seconds in (1, 16, 2, 30):
                self.step(seconds)
            actor.runtime.stopped, actor.replaced = False, not actor.lease.is_held()

    def _see_that_the_service_runs(self):
        if self.service not in self.processes:
            self.service = self.start_service(on_pass=rules.is_well_planned)

    def _pass(self):
        races = self.watch.races
        with self._command(Priority.SINGLE_PASS, tolerated=()) as driver:
            result = processes.single_pass(driver)
        rules.is_well_planned(result)
        if not result.errors and races == self.watch.races and not self.inside:
            pool_rules.no_job_waits_for_idle_chips(self)
        return result

    @contextmanager
    def _command(self, priority=Priority.PROGRAM, tolerated=(Killed, Error)):
        """An admin's, during which the world goes on. It may fail, or be killed."""
        driver = self.driver(priority)
        runtime = driver.ports.runtime
        process = Process(self, None, runtime, lambda: [driver.ports.lease], driver)
        self.inside.append(process)
        if priority is Priority.PROGRAM:
            sleep = runtime.sleep
            runtime.sleep = lambda s, until=None: sleep(s, until) if until else self.step(5 * s)
        try:
            with suppress(*tolerated):
                yield driver
        finally:
            self.inside.remove(process)
            if process in self.processes:
                self.kill(process)

    def use_chips(self, state, hosts, then):
        """Passes are made meanwhile, as it takes two to cancel a job."""
        self.chips.set(state, *hosts)
        for seconds in then:
            self.step(seconds)
            self.make_a_pass(watching=False)

    @move(7, seconds=(1, 1, 3, 11, 11, 30, 65, 210))
    def pass_time(self, seconds):
        self.step(seconds)

    @move(3, partition=("one", "pod", "pod"), seconds=(1, 500), wait=(False, True))
    def submit(self, partition, seconds, wait):
        self.slurm.submit(partition, seconds)
        self._submit_sweep(seconds)
        self.step(1)
        if wait:
            self._boot()

    def _submit_sweep(self, seconds):
        """Where hosts are shared, two users' jobs of one chip come with every other job."""
        for user, longer in (("ada", 0), ("bob", 7), ("ada", 40)) if self.shares_hosts else ():
            self.slurm.submit("one", seconds + longer, one_chip=True, user=user)

    @move(1, batch=(True, False), wait=(False, True))
    def submit_multislice(self, batch, wait):
        self._submit_pods(500, 2, batch)
        self.step(1)
        if wait:
            self._boot()

    @move(1, partition=("one", "pod", "pod"), idle=(1, 2), batch=(True, True, False))
    def scatter_and_submit(self, partition, idle, batch):
        """Short jobs leave slices idle, the first zone fills up, and a job asks for two slices."""
        for _ in range(idle):
            self.slurm.submit(partition, 20)
            self.step(1)
            self.step(3)
            self._boot()
            self.trouble_zone(ZONE, "stockout")
        self.step(20)
        self._submit_pods(30, 2, batch, partition)
        self.step(1)

    @move(1, hook=("Prolog", "Epilog"))
    def break_site_hook(self, hook):
        self.slurm.failing_hook = lambda _: hook

    @move(1)
    def stop_idle_timer(self):
        """For good, so only we can bring the cluster to rest."""
        self.slurm.has_idle_timer = False

    @move(1, then=(1, 2))
    def crowd_the_pool(self, then):
        """Short jobs leave small slices idle, and pods are then asked for."""
        if self.config.pools:
            for _ in range(3):
                self.slurm.submit("one", 1)
            self.step(1)
            self._boot()
            self.step(2)
            self._submit_pods(30, then)
            self.step(1)

    @move(3, request=REQUESTS, seconds=(30, 500))
    def submit_as_on_any_site(self, request, seconds):
        """Only a pool's nodesets have room for several slices, and only the newer Slurm blocks."""
        if "slices" not in request or (self.config.pools and self.slurm.keeps_reasons):
            self.slurm.submit(seconds=seconds, **request)
            self._submit_sweep(seconds)
            self.step(1)

    @move(1, host=HOSTS, starts_in=(0, 100, 3000))
    def reserve_host(self, host, starts_in):
        self.reserve(host, host, starts_in=starts_in, seconds=400)

    @move(1)
    def queue_up(self):
        """More jobs wait for the pool than Slurm looks at by default, and a CPU job follows."""
        if self.config.pools and not self.long_queue:
            self.long_queue = [self.slurm.submit("one", 500) for _ in range(110)]
            self.slurm.submit("cpu", 1)
            self.step(1)

    @move(1, nodeset=("one", "pod"), paused=(True, True, False))
    def pause_nodeset(self, nodeset, paused):
        self.pause(nodeset) if paused else self.unpause(nodeset)

    def _submit_pods(self, seconds, count, batch=True, partition="pod"):
        """As a heterogeneous job, or on the newer Slurm two times in three by -N."""
        by_nodes = self.slurm.keeps_reasons and len(self.slurm.all_jobs) % 3
        size = {"slices" if by_nodes else "components": count}
        self.slurm.submit(partition, seconds, batch, **size)

    def _boot(self):
        self.clock.advance(11)
        self.cloud.api.timeline.catch_up()
        self.step(2)

    @move(1, which=(0, -1))
    def cancel(self, which):
        if self.slurm.all_jobs:
            self.slurm.cancel(list(self.slurm.all_jobs)[which])

    @move(1)
    def cancel_a_component(self):
        for job in self.slurm.all_jobs.values():
            if job.het and job.id != job.het[0]:
                self.slurm.cancel_component(job.id)

    @move(5, watching=(False, True))
    def make_a_pass(self, watching):
        if watching:
            self._see_that_the_service_runs()
            self.run(self.service)
        else:
            with suppress(Killed, Error):
                self._pass()

    @move(1, program=tuple(Program), host=HOSTS, wait=(False, True))
    def call_by_hand(self, program, host, wait):
        process = self.call(program, [host], wait)
        if process in self.processes:
            self.run(process)

    @move(2, effects=tuple(range(24)))
    def die_soon(self, effects):
        self.armed = [effects, "death"]

    @move(2, effects=tuple(range(16)), what=("others", "reconcile", "cache loss", "one", "pod"))
    def race_soon(self, effects, what):
        self.armed = [effects, what]

    @move(2, effects=tuple(range(24)))
    def stop_soon(self, effects):
        self.armed = [effects, "stop"]

    @move(2, which=(0, 1, -1), how=("kill", "stop"))
    def strike_process(self, which, how):
        if process := next(iter(self.processes[which:]), None):
            self.kill(process) if how == "kill" else process.stop()

    @move(1, passes=(True, False))
    def let_programs_make_passes(self, passes):
        self.programs_make_passes = passes

    @move(1, calls=(1, 3, 10))
    def break_programs(self, calls):
        """They die before they have recorded anything."""
        self.calls_lost = calls

    @move(1)
    def run_out_of_spot(self):
        for zone in (ZONE, OTHER_ZONE):
            self.control.set_capacity(zone, 0, "spot")

    @move(1)
    def go_unwatched(self):
        """Long enough for an idle slice to power down, with no pass meanwhile."""
        for _ in range(3):
            self.step(65)

    @move(1)
    def reboot_controller(self):
        self.kill_all()
        self.slurm.restart()

    @move(1, stopped=(True, True, False))
    def press_ctrl_z(self, stopped):
        """Or the whole machine dies, and NFS keeps its locks."""
        for process in self.processes:
            process.stop() if stopped else process.go_on()

    @move(1, full=(True, True, False))
    def fill_disk(self, full):
        self.disk_full = full

    @move(1, seconds=(-3600, -100))
    def step_clock(self, seconds):
        self.clock_error += seconds

    @move(1, seconds=(0, 3, 11), late_creates=(0, 1), answers_take=(0, 4, 25))
    def slow_calls(self, seconds, late_creates, answers_take=0):
        self.answers_take = answers_take
        self.call_seconds, self.late_creates = seconds, late_creates

    @move(1, host=HOSTS, asap=(False, True), reason=(None, "new kernel"))
    def reboot_host(self, host, asap, reason):
        if host not in self.drained:
            self.slurm.reboot(host, asap, reason)

    @move(1, nodeset=(None, "one", "pod"), force=(False, True))
    def destroy(self, nodeset, force):
        self.watch.forced = force
        with self._command() as driver:
            ports = replace(self.ports(), runtime=driver.ports.runtime)  # for its own calls
            destroyer = Destroyer(
                ReadOnlyObserver(self.config, self.site, ports),
                DestroyScope(nodeset),
                force,
            )
            plan = destroyer.plan()
            if (force or not plan.busy) and not plan.observed.missing:
                with closing(Client(driver)) as client:
                    outcome = destroyer.run(plan, client, 60, lambda _: None)
                rules.destroy_tells_the_truth(self, nodeset, outcome)
        self.watch.forced = False
        self._lift_drains()

    def _lift_drains(self):
        """Those that the admin no longer wants. One that Slurm has just cleared takes two tries."""
        reasons = (REASON, rules.ADMINS_REASON)
        for host in self.slurm.hosts().values():
            # After an unwatched reboot and a ResumeTimeout, a reboot's Reason reads as a drain's.
            mistaken = host.reason == "new kernel" and host.drained and host.asleep
            if (host.reason in reasons or mistaken) and host.name not in self.drained:
                with suppress(SlurmError):
                    self.scontrol("resume", host.name)

    @move(1, name=SLICES, seconds=(0, 100, 400))
    def keep(self, name, seconds):
        with self._command() as driver:
            ports = replace(self.ports(), runtime=driver.ports.runtime)  # for its own calls
            observed = ReadOnlyObserver(self.config, self.site, ports).observe()
            view = next((view for view in observed.views if name in view.host_names), None)
            if view and not observed.missing and (not why_not_keep(view) if seconds else view.kept):
                ports.slurm.apply(drain_until(view, int(view.now) + seconds))

    @move(1, pass_first=(False, True))
    def rename_controller(self, pass_first):
        self.reboot_controller()
        self.former_owners.add(self.site.owner)
        self.site = structs.replace(self.site, primary=f"{self.site.primary}x")
        if pass_first:
            self.make_a_pass(watching=False)
        self._adopt()

    def _adopt(self):
        with self._command() as driver:
            ports = replace(self.ports(), runtime=driver.ports.runtime)  # for its own calls
            found = adoption.candidates(self.config, self.site, ports)
            found = [each for each in found if each.labels[labels.OWNER] in self.former_owners]
            with closing(Client(driver)) as client:
                adoption.adopt(found, self.site, client)
            unused.delete(ports, adoption.unused_candidates(self.config, self.site, ports))

    @move(1, how=("delete", "cut short"))
    def spoil_cache(self, how):
        if self._leaves_compute(self.config):
            return
        self.watch.cache_losses += 1
        self.watch.create_was_forgotten |= bool(self.on_the_way)
        path = self.folder.path / "cache.json"
        if how == "delete":
            self.lose_cache()
        elif path.exists():
            path.write_bytes(path.read_bytes()[:40])

    @move(3, fault=API_FAULTS, times=(1, 1, 3, 10))
    def fail_api(self, fault, times):
        self.watch.listing_lied |= fault[0] in ("stale", "empty")
        self.control.inject(*fault, times=times)
        for method in ON_COMPUTE.get(fault[1], ()) if self.uses_compute else ():
            self.control.inject(fault[0], method, times=times)

    @move(1, fault=("read", "write"), times=(1, 3))
    def fail_slurm(self, fault, times):
        self.slurm_faults += [fault] * times

    @move(1, zone=(ZONE, OTHER_ZONE), what=("stockout", "stockout", "unreachable", "quota", "mend"))
    def trouble_zone(self, zone, what):
        self.control.set_capacity(zone, 0 if what == "stockout" else None, "spot")
        for where in (zone, zone.rpartition("-")[0]):
            self.control.set_quota(PROJECT, where, 0 if what == "quota" else None)
        self.watch.zone_was_silent |= what == "unreachable"
        self.control.set_unreachable([zone] if what == "unreachable" else [])

    @move(2, blow=("preempt", "preempt", "vanish", "repair", "fail_link", "end_run"), name=SLICES)
    def strike_tpu(self, blow, name):
        if name not in self.watch.foreign:
            with suppress(ApiError):
                getattr(self.control, blow)(name)

    @move(1, name=SLICES[2:], job_ends=(True, False))
    def preempt_with_notice(self, name, job_ends):
        tiers = {tpu["tier"] for tpu in self.control.tpus() if tpu["name"] == name}
        if name not in self.watch.foreign and tiers == {"spot"}:
            with suppress(ApiError):
                self.give_notice(name)
                if job_ends and name in self.serving and (job := self.slurm.nodes[name].job):
                    self.end_after_notice(job)

    @move(1, host=HOSTS, what=("mute", "down"))
    def break_host(self, host, what):
        if what == "mute":
            self.mute.add(host)
        elif self.host(host).registered:
            self.slurm.set_down(host, "Not responding")

    @move(1, name=SLICES, owner=("", "0ther"))
    def plant_foreign(self, name, owner):
        labels = {"slurm_tpu_cluster": "lab", "slurm_tpu_owner": owner} if owner else {}
        if name not in self.watch.foreign and not self.watch.holdings().get(name):
            if self.uses_compute and labels:
                self.control.plant_vm(PROJECT, ZONE, name, labels)
            else:
                self.control.plant(PROJECT, ZONE, name, "v6e-8", labels)
            self.watch.foreign.add(name)

    @move(1, name=SLICES)
    def curse(self, name):
        """This slice never gets a TPU again, which must not hold the others up."""
        if self.cursed is None:
            self.cursed = name
            self._keep_curse()

    @move(2, name=tuple(CONFIGS["tpu"]), render=(False, True, True))
    def edit_config(self, name, render):
        if self.watch.cache_losses and self._leaves_compute(self.configs[name]):
            return
        self.edit(self.configs[name])
        if render and name != "no pods":  # the model's users go on submitting to that partition
            self.render()

    @move(1, host=HOSTS, change=("drain", "drain", "power_down", "power_up"))
    def be_admin(self, host, change):
        if change == "drain" and not self.host(host).rebooting:
            self.drained.add(host)
            self.scontrol(change, host, reason=rules.ADMINS_REASON)
        elif change != "drain" and host not in self.drained:
            self.scontrol(change, host)

    def _leaves_compute(self, config):
        """Under such a config, only the cache says that VMs may be left on Compute Engine."""
        return self.uses_compute and not config.projects_on(Api.COMPUTE)

    def _keep_curse(self):
        creates = ("CreateNode", "CreateQueuedResource", *ON_COMPUTE["CreateNode"])
        for method in creates if self.cursed else ():
            self.control.inject("denied", method, self.cursed, times=None)

    def _stop_faults(self):
        self.armed, self.slurm_faults, self.calls_lost = None, [], 0
        self.disk_full, self.call_seconds, self.late_creates = False, 0, 0
        self.answers_take = 0
        self.mute.clear()
        self.slurm.failing_hook = lambda _: ""
        self.control.clear_faults()
        self._keep_curse()
        for zone in (ZONE, OTHER_ZONE):
            self.trouble_zone(zone, "mend")

    def _mend_all(self):
        """What an admin must do for every slice to be usable: no more than messages ask for."""
        self.cursed = None
        self.control.clear_faults()
        api = self.cloud.api
        for node in (node for node in rules.all_nodes(api) if node.planted):
            (api.nodes if node in api.nodes.by_key.values() else api.compute.slices).remove(node)
        self.watch.foreign.clear()
        self.drained.clear()
        self.slurm.scheduler.reservations.clear()
        if self.host(CPU_NODE).drained:
            self.scontrol("resume", CPU_NODE)
        for job in self.long_queue:
            self.slurm.cancel(job.id)
        self.press_ctrl_z(stopped=False)
        self.unpause("one")
        self.unpause("pod")
        self.edit(self.configs["warm" if self.config.nodesets[0].keep_warm.slices else "usual"])
        if self.site.slice_size("pod") != 2 or self.slurm.partitions != self.partitions():
            self.render()
        self.reset()

    def _run_jobs_to_their_end(self):
        """Each job must finish, with no help but a release of those that we held and told so.

        In a pool and on shared hosts, later small jobs keep coming meanwhile.
        """
        left, passes, stream = None, 0, queue_rules.Stream(self.slurm, self.shares_hosts)
        while jobs := [job for job in rules.unfinished_jobs(self) if job not in stream.jobs]:
            if self.config.pools or self.shares_hosts:
                stream.top_up()
            passes = passes + 1 if len(jobs) == left else 0
            left = len(jobs)
            rules.require(passes < rules.PASSES_TO_A_JOBS_END, f"every job finishes: {jobs[0]}")
            for job in jobs:
                job.seconds = 1
                if job.held and "scontrol release" in job.comment:
                    self.slurm.release(job.id)
            self._let_time_pass()
        stream.cancel()

    def _keep_a_later_slice_busy(self):
        """Short jobs keep coming for a slice on a later entry, and must end up on the first."""
        first = self.config.nodesets[1].capacity[0].kind
        later = self._pods_off(first)
        hosts = all_slices(self.config)[later[0]].hosts if later else ()
        for _ in range(rules.PASSES_TO_REST if later else 0):
            for _ in range(2):
                self.slurm.submit("pod", 30, required=hosts)
            self._let_time_pass()
            if later[0] not in self._pods_off(first):
                break
        back = not later or later[0] not in self._pods_off(first)
        rules.require(back, "work goes back to an earlier capacity entry")

    def _pods_off(self, tier):
        found = ((n, tpu) for n, tpus in self.watch.holdings().items() for tpu in tpus.values())
        pods = ((name, rules.labels_of(tpu)) for name, tpu in found if "pod" in name)
        return [name for name, marks in pods if labels.tier_of(marks["slurm_tpu_rung"]) != tier]

    def _let_time_pass(self):
        self.step(70)
        self._boot()
        self._lift_drains()
        for host in self.slurm.hosts().values() if self.clock_error else ():
            if host.kept_until:  # it would last longer by as much as the clock was put back
                self.keep(host.name, 0)
        if self.former_owners:
            self._adopt()
        try:
            return self._pass()
        except Error as error:
            raise rules.Broken(f"a pass can be made once faults have stopped: {error}") from None

    def settle(self, users_stay):
        """Faults stop. Then it must come to rest, with nothing leaked.

        Either the users go home, and the admin leaves all as it is. Or the admin undoes their own
        doings, and every job must finish, and then one more on each slice.
        """
        self._stop_faults()
        if self.service in self.processes:  # so that each pass's steps are all that happens
            self.kill(self.service)
        # Only Slurm still knows how long a slice that has left the config may idle.
        in_cloud = (each for each in self.slurm.partitions.values() if each.cloud)
        rendered = {hosts for each in in_cloud for hosts in each.slices}
        self.slurm.has_idle_timer |= not rendered <= {
            s.hosts for s in all_slices(self.config).values()
        }
        if users_stay:
            self._mend_all()
            self._run_jobs_to_their_end()
            for slice_ in all_slices(self.config).values():
                self.slurm.submit(slice_.nodeset.name, 1).required = slice_.hosts
            self._run_jobs_to_their_end()
            if not self.config.nodesets[0].keep_warm.slices:  # warm slices would have the room
                self._keep_a_later_slice_busy()
        for number in self.slurm.all_jobs:
            self.slurm.cancel(number)
        if self.config.nodesets[0].keep_warm.slices:
            self.edit(self.configs["usual"])
        for _ in range(rules.PASSES_TO_REST):
            result = self._let_time_pass()
            if not rules.unrest(self, result):
                break
        rules.require(not (why := rules.unrest(self, result)), why)
        rules.drains_are_kept(self)
        self.watch.creates_are_bounded()
