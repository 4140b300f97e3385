"""One history of a small cluster: the things that can happen to it, and how it must end."""

from contextlib import contextmanager, suppress

from slurm_tpu.core.memory import Program
from slurm_tpu.engine.sweep import sweep_alone
from slurm_tpu.sandbox.emulator.status import ApiError
from slurm_tpu.slurm.answers import SlurmError
from tests.simulation import rules
from tests.simulation.watched import Killed, watched_ports
from tests.support.world import (
    BROKEN_IMAGE,
    OTHER_ZONE,
    PROJECT,
    ZONE,
    Process,
    World,
    make_config,
    nodeset,
    partitions_of,
)

RESERVED = {"kind": "reservation", "reservation": "projects/owner-project/reservations/big"}
SPOT = {"kind": "spot", "zones": [ZONE, OTHER_ZONE], "max_slices": 1}
ON_DEMAND = {"kind": "on_demand", "max_slices": 1}
ONE = nodeset("one", "v6e-8", 1, node_count_static=1)
POD = nodeset("pod", "v5p-16", 4, capacity=[SPOT, RESERVED | {"max_slices": 1}, ON_DEMAND])

CONFIGS = {
    "usual": make_config(ONE, POD),
    "new image": make_config(*(n | {"docker_image": "registry.example/w:2"} for n in (ONE, POD))),
    "broken image": make_config(ONE, POD | {"docker_image": BROKEN_IMAGE}),
    "other zone": make_config(ONE | {"zone": OTHER_ZONE}, POD),
    "spot only": make_config(ONE, POD | {"capacity": [SPOT | {"max_slices": 2}]}),
    "queued": make_config(ONE, POD | {"capacity": [SPOT | {"queued": True}, ON_DEMAND]}),
    "bigger slices": make_config(ONE, POD | {"node_type": "v5p-32"}),
    "no pods": make_config(ONE),
    "switched off": make_config(ONE, POD, tpu=False),
}
FIRST_CONFIGS = ("usual", "usual", "spot only", "queued")
SLICES = ("lab-one-0", "lab-one-1", "lab-pod-0", "lab-pod-2")
HOSTS = ("lab-one-0", "lab-one-1", "lab-pod-0", "lab-pod-1", "lab-pod-3")
API_FAULTS = (
    *((fault, "CreateNode") for fault in ("lost_reply", "internal", "internal_created")),
    *((fault, "CreateNode") for fault in ("stockout", "rate_limit", "denied", "unavailable")),
    *((fault, "ListNodes") for fault in ("stale", "empty", "unavailable", "rate_limit")),
    *((fault, "DeleteNode") for fault in ("lost_reply", "internal", "denied")),
    *((fault, "StartNode") for fault in ("lost_reply", "stockout")),
    ("internal", "StopNode"),
    ("lost_reply", "CreateQueuedResource"),
    ("stale", "ListQueuedResources"),
    ("unavailable", "GetNode"),
    ("unavailable", "GetOperation"),
    ("unavailable", ""),
)

# Each move: how often it is chosen, and the values that each argument can take.
MOVES = {}


def move(weight, **choices):
    def register(method):
        MOVES[method.__name__] = (weight, choices)
        return method

    return register


class History(World):
    def __init__(self, state_dir, keeps_reasons, config):
        super().__init__(state_dir, CONFIGS[config], keeps_reasons)
        self.control.add_reservation("owner-project", ZONE, "big", 8, [PROJECT])
        self.watch = rules.Watch(self)
        self.armed = None  # [side effects to go, what then happens]
        self.slurm_faults = []
        self.inside = []  # the processes that are in the middle of something
        self.drained, self.forfeit = set(), set()
        self.cursed = None
        self.calls_lost = 0

    def ports(self):
        return watched_ports(self)

    def call(self, program, hosts, patient=True):
        self.watch.called(program, hosts)
        if program is Program.RESUME:
            self.forfeit |= {
                n for n in self.drained.intersection(hosts) if not self.host(n).drained
            }
        if self.calls_lost:
            self.calls_lost -= 1
            return None
        process = Process(self, program, hosts, patient)
        self.processes.append(process)
        with self._mortal(process):
            process.post()
        return process

    def run(self, process):
        if process not in self.inside:
            with self._mortal(process):
                super().run(process)

    def step(self, seconds=1):
        exposed = {name for name in self.drained if not self.host(name).drained}
        super().step(seconds)
        # Slurm cleared these drains, and put the hosts to use before any process of ours had run.
        self.forfeit |= {n for n in exposed if self.host(n).registered or self.host(n).allocated}

    def side_effect(self):
        """Called before and after each thing that a process does to the world."""
        if self.armed is None:
            return
        self.armed[0] -= 1
        if self.armed[0] >= 0:
            return
        (_, what), self.armed = self.armed, None
        if what == "death":
            raise Killed
        self.watch.races += 1
        if what == "cache loss":
            self.spoil_cache("delete")
        if what in ("one", "pod"):
            self.slurm.submit(what, 30)
        self.step(1)
        if what == "reconcile":
            self.make_a_pass()

    @contextmanager
    def _mortal(self, process):
        self.inside.append(process)
        try:
            yield
        except Killed:
            self.kill(process)
        finally:
            self.inside.remove(process)

    def _pass(self):
        engine = self.engine()
        try:
            result = sweep_alone(engine)
        finally:
            engine.ports.claims.close()
        rules.nothing_is_unplannable(result)
        return result

    @move(7, seconds=(1, 1, 3, 11, 11, 30, 65, 210))
    def pass_time(self, seconds):
        self.step(seconds)

    @move(3, partition=("one", "pod", "pod"), seconds=(1, 500), wait=(False, True))
    def submit(self, partition, seconds, wait):
        self.slurm.submit(partition, seconds)
        self.step(1)
        if wait:
            self._boot()

    @move(1, batch=(True, False), wait=(False, True))
    def submit_multislice(self, batch, wait):
        self.slurm.submit("pod", 500, batch, components=2)
        self.step(1)
        if wait:
            self._boot()

    def _boot(self):
        self.clock.advance(11)
        self.cloud.api.timeline.catch_up()
        self.step(2)

    @move(1, which=(0, -1))
    def cancel(self, which):
        if self.slurm.all_jobs:
            self.slurm.cancel(list(self.slurm.all_jobs)[which])

    @move(4)
    def make_a_pass(self):
        with suppress(Killed, SlurmError):
            self._pass()

    @move(1, program=tuple(Program), host=HOSTS)
    def call_by_hand(self, program, host):
        process = self.call(program, [host])
        if process in self.processes:
            self.run(process)

    @move(2, effects=tuple(range(24)))
    def die_soon(self, effects):
        self.armed = [effects, "death"]

    @move(2, effects=tuple(range(16)), what=("others", "reconcile", "cache loss", "one", "pod"))
    def race_soon(self, effects, what):
        self.armed = [effects, what]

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

    @move(1, how=("delete", "cut short"))
    def spoil_cache(self, how):
        self.watch.cache_losses += 1
        path = self.folder.path / "cache.json"
        if how == "delete":
            self.lose_cache()
        elif path.exists():
            path.write_bytes(path.read_bytes()[:40])

    @move(3, fault=API_FAULTS, times=(1, 1, 3, 10))
    def fail_api(self, fault, times):
        self.watch.listing_lied |= fault[0] in ("stale", "empty")
        self.control.inject(*fault, times=times)

    @move(1, fault=("read", "write"), times=(1, 3))
    def fail_slurm(self, fault, times):
        self.slurm_faults += [fault] * times

    @move(1, zone=(ZONE, OTHER_ZONE), what=("stockout", "stockout", "unreachable", "quota", "mend"))
    def trouble_zone(self, zone, what):
        self.control.set_capacity(zone, 0 if what == "stockout" else None, "spot")
        self.control.set_quota(PROJECT, zone, 0 if what == "quota" else None)
        self.control.set_unreachable([zone] if what == "unreachable" else [])

    @move(2, blow=("preempt", "preempt", "vanish", "repair"), name=SLICES)
    def strike_tpu(self, blow, name):
        if name not in self.watch.strangers:
            with suppress(ApiError):
                getattr(self.control, blow)(name)

    @move(1, host=HOSTS, what=("mute", "down"))
    def break_host(self, host, what):
        if what == "mute":
            self.mute.add(host)
        elif self.host(host).registered:
            self.slurm.set_down(host, "Not responding")

    @move(1, name=SLICES, owner=("", "0ther"))
    def plant_stranger(self, name, owner):
        labels = {"slurm_tpu_cluster": "lab", "slurm_tpu_owner": owner} if owner else {}
        if name not in self.watch.strangers and not self.watch.holdings().get(name):
            self.control.plant(PROJECT, ZONE, name, "v6e-8", labels)
            self.watch.strangers.add(name)

    @move(1, name=SLICES)
    def curse(self, name):
        """This slice never gets a TPU again, which must not hold the others up."""
        if self.cursed is None:
            self.cursed = name
            self._keep_curse()

    @move(2, name=tuple(CONFIGS))
    def edit_config(self, name):
        self.edit(CONFIGS[name])
        self.slurm.partitions |= partitions_of(self.config)

    @move(1, host=HOSTS, change=("drain", "drain", "power_down", "power_up"))
    def be_admin(self, host, change):
        if change == "drain":
            self.drained.add(host)
            self.scontrol(change, host, reason=rules.ADMINS_REASON)
        elif host not in self.drained:
            self.scontrol(change, host)

    def _keep_curse(self):
        for method in ("CreateNode", "CreateQueuedResource") if self.cursed else ():
            self.control.inject("denied", method, self.cursed, times=None)

    def _stop_faults(self):
        self.armed, self.slurm_faults, self.calls_lost = None, [], 0
        self.mute.clear()
        self.control.clear_faults()
        self._keep_curse()
        for zone in (ZONE, OTHER_ZONE):
            self.trouble_zone(zone, "mend")

    def settle(self):
        """Faults stop and users go home. Then it must come to rest, with nothing leaked."""
        self._stop_faults()
        for number in self.slurm.all_jobs:
            self.slurm.cancel(number)
        for _ in range(rules.PASSES_TO_REST):
            self.step(70)
            self._boot()
            result = self._pass()
            if not rules.unrest(self, result):
                break
        rules.require(not (why := rules.unrest(self, result)), why)
        rules.drains_are_kept(self)
        self.watch.creates_are_bounded()
