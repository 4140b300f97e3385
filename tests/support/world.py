"""The real planner, driver and cache, between a model of Slurm and the emulator's cloud.

Time moves only when told to, so a test can play out an hour in milliseconds.
"""

import json
from concurrent.futures import Future
from contextlib import closing
from functools import cache, partial

from msgspec import structs

from slurm_tpu.cloud.tpu.backend import TpuBackend
from slurm_tpu.config.load import parse_config
from slurm_tpu.config.model import Api
from slurm_tpu.core.model import scheduling
from slurm_tpu.core.model.actions import ChangeJob, ChangeNodes, JobChange, NodeChange
from slurm_tpu.core.model.cache_state import Request
from slurm_tpu.core.model.pools import licenses
from slurm_tpu.core.model.scheduling import Preemption
from slurm_tpu.core.model.site import Site, Trust
from slurm_tpu.core.model.slices import all_slices, host_run, nodeset_slices
from slurm_tpu.driver import adoption, processes, schedule
from slurm_tpu.driver.loop import Driver
from slurm_tpu.driver.ports import Ports
from slurm_tpu.driver.processes import Client, ProgramDriver, Reconciler, Waiter
from slurm_tpu.driver.standby import Priority, Standby
from slurm_tpu.state.cache import Cache, PassTask
from slurm_tpu.state.chip_use import ChipUseFile
from slurm_tpu.state.event_log import EventLog
from slurm_tpu.state.files import ConfigInForce, Heartbeat, Pauses, PoolChips
from slurm_tpu.state.folder import Folder, StateError
from slurm_tpu.state.host_logs import HostLogStore
from slurm_tpu.state.lease import DRIVER, STANDBY, Lease
from slurm_tpu.worker.protocol import PREEMPTION_NOTICE, REPORT_ATTRIBUTE, RUN_AT_NOTICE
from slurm_tpu.worker.questions import Question
from tests.support import zone_prolog
from tests.support.chips_model import ChipsModel
from tests.support.direct_backend import DirectBackend, FakeClock
from tests.support.direct_compute import DirectTransport, direct_compute
from tests.support.own_site import OwnSite, rendered_parameters
from tests.support.scheduler_model import Reservation
from tests.support.slurm_model import Partition, SlurmModel

PROJECT = "lab-project"
ZONE, OTHER_ZONE = "us-east5-a", "us-east5-b"
SITE = Site("lab", "ctl", "slurm", 64030, (24, 11), trust=Trust("certificate", "ticket"))
BROKEN_IMAGE = "registry.example/broken:1"  # its workers report a failed pull
BOOT_SECONDS = 2
TIMEOUTS = {
    "suspend_time": 60,
    "resume_timeout": 200,
    "suspend_timeout": 60,
    "cooldown": 100,
    "orphan_grace": 50,
    "repair_limit": 100,
}


def nodeset(name="pod", node_type="v6e-16", hosts=8, **more):
    return {
        "nodeset_name": name,
        "zone": ZONE,
        "node_type": node_type,
        "node_count_dynamic_max": hosts,
        "docker_image": "registry.example/worker:1",
        **more,
    }


def make_config(*nodesets, **top):
    document = {
        "cluster_name": "lab",
        "project_id": PROJECT,
        "tpu": True,
        "slurm": {"controller": "ctl:6817"},
        "timeouts": TIMEOUTS,
        "nodesets": nodesets or [nodeset()],
        **top,
    }
    return _parsed(json.dumps(document))


_parsed = cache(parse_config)


def partitions_of(config):
    return {
        each.name: Partition(
            [slice_.hosts for slice_ in slices],
            frozenset(host for slice_ in slices if slice_.static for host in slice_.hosts),
            each.timeouts.suspend_time,
            each.timeouts.resume_timeout,
            each.timeouts.suspend_timeout,
            {one.name: each.accelerator.chips for one in licenses(config) if each in one.nodesets},
            chips=each.accelerator.chips if each.share_hosts else 0,
        )
        for each in config.nodesets
        for slices in [nodeset_slices(config.cluster_name, each)]
    }


def _as_shown(partition):
    nodes = tuple(host for hosts in partition.slices for host in hosts)
    size = len(partition.slices[0]) if partition.slices else 1
    return scheduling.Partition(nodes, size, partition.tier, preemptible=True)


def steps_of(result):
    """Each step of a pass with its slice, in the order taken."""
    return [item for plan in result.plans for item in plan.steps.items()]


class FakeRuntime:
    def __init__(self, world):
        self._world = world
        self.stopped = False

    def now(self):
        return self._world.clock() + self._world.clock_error

    def monotonic(self):
        return self._world.clock()

    def utc_offset(self):
        return 0

    def sleep(self, seconds, until=None):
        """Other processes run while this one waits for one of them."""
        self._world.wait_for_others(seconds) if until else self._world.clock.advance(seconds)

    def start(self, tasks):
        return [self._world.run_task(task) for task in tasks]

    def wait(self, started, seconds):
        if not all(future.done() for future in started):
            self._world.clock.advance(seconds)
            self._world.catch_up()

    def repeat(self, _seconds, task):
        entry = (self, task)
        self._world.repeated.append(entry)
        return lambda: self._world.repeated.remove(entry)


class WorldHeartbeat(Heartbeat):
    """A recent heartbeat keeps programs from making passes, which most tests make themselves."""

    def __init__(self, world):
        super().__init__(world.folder)
        object.__setattr__(self, "world", world)

    def lately(self, now):
        return not self.world.programs_make_passes or super().lately(now)


class Process:
    """One process on a controller: a standby, a program's driver, a `--wait` or the service."""

    def __init__(self, world, tick, runtime, leases, driver=None):
        self._world, self._tick, self._leases = world, tick, leases
        self.runtime, self.driver = runtime, driver
        self.failures = {}
        world.processes.append(self)

    @property
    def stopped(self):
        return self.runtime.stopped

    @property
    def drives(self):
        return self.driver is not None and self.driver.ports.lease.is_held()

    def tick(self):
        """False once it has ended. It goes on at once after acting, as the real one does."""
        for _ in range(10):
            if (pause := self._tick()) is None:
                if self.driver:
                    self.driver.close()
                return False
            if pause >= 0.5:
                break
        return True

    def stop(self):
        """As by SIGSTOP, or by its machine's death where NFS keeps its locks."""
        self.runtime.stopped = True

    def go_on(self):
        self.runtime.stopped = False

    def end(self):
        self._world.drop(self.runtime, *self._leases())


class World:
    def __init__(self, state_dir, config=None, keeps_reasons=False, own_site=None):
        self.own_site = own_site or OwnSite()  # `render` takes up a change
        self.clock = FakeClock()
        self.clock_error = 0  # of our processes' clock
        self.folder = Folder(state_dir)
        self.config = structs.replace(config or make_config(), state_dir=str(state_dir))
        self.site = SITE
        self.cloud = DirectBackend(self.clock, hosts=self)
        self.control = self.cloud.control
        self.control.set_latency(create=10, start=5, stop=5, delete=5, refuse=2, update=1, queue=1)
        self.slurm = SlurmModel(
            self.clock, partitions_of(self.config), self.call, keeps_reasons, slurmd_timeout=60
        )
        self.slurm.prolog = zone_prolog.lets_start
        self.render()
        self.processes = []
        self.repeated = []
        self.programs_make_passes = False
        self.mute = set()  # hosts whose slurmd never starts
        self.firewalled = set()  # hosts that the controller cannot dial
        self.reconciles = False  # a pass every 15 s
        self.serving = {}  # node -> the Host whose slurmd Slurm last accepted
        self.chips = ChipsModel(self)
        self._booting = {}
        self._keyless = {}  # by address: the hosts that wait for the controller to dial
        self._reconciled_at = 0

    def ports(self, _config=None):
        compute = direct_compute(DirectTransport(self.cloud.api), self.clock)
        return Ports(
            cloud={Api.TPU: TpuBackend(self.cloud), Api.COMPUTE: compute},
            slurm=self.slurm,
            site=lambda _: self.site,
            link=self,
            cache=Cache(self.folder),
            lease=self.lease(DRIVER),
            event_log=EventLog(self.folder),
            chip_use=ChipUseFile(self.folder),
            host_logs=HostLogStore(self.folder),
            pool_chips=PoolChips(self.folder),
            pauses=Pauses(self.folder),
            heartbeat=WorldHeartbeat(self),
            runtime=FakeRuntime(self),
        )

    def lease(self, name):
        return Lease(self.folder, name, self.clock)

    def settings(self):
        return ConfigInForce(self.config)

    def close(self):
        self.kill_all()

    # Processes.

    def driver(self, priority=Priority.PROGRAM, ports=None):
        ports = ports or self.ports()
        return Driver(self.settings, lambda _: ports, priority)

    def call(self, program, hosts, wait=False):
        """Does as resume, suspend or resume-fail does, up to its first sleep."""
        slices = all_slices(self.config).values()
        named = [slice_.name for slice_ in slices if set(slice_.hosts) & set(hosts)]
        self.clock.advance(0.001)  # no two calls share an instant
        requests = dict.fromkeys(named, Request(program, self.clock() + self.clock_error))
        ports, own = self.ports(), self.lease(STANDBY)
        clocks = ports.runtime.now, self.clock
        standby = Standby(
            lambda: self.config, ports.cache, (own, ports.lease), clocks, self.start_driver
        )
        try:
            standby.post(requests)
        except StateError:
            return self._wait_for(requests) if wait else self.start_driver(requests)

        def stand_by():
            try:
                return standby.tick()
            except StateError:
                self.start_driver(standby.requests)
                return None

        process = Process(self, stand_by, ports.runtime, lambda: (own, ports.lease))
        if wait:
            standby.expect_driver()
        return self._wait_for(requests) if wait else process

    def _wait_for(self, requests):
        waiter = Waiter(driver := self.driver(), requests)
        process = self._with_driver(waiter.tick, driver)
        process.failures = waiter.failures
        return process

    def start_driver(self, unposted=None):
        driver = self.driver()
        if unposted:
            driver.post(unposted, {})
        return self._with_driver(ProgramDriver(driver).tick, driver)

    def start_service(self, ports=None, on_pass=None):
        """`reconcile --watch`. Its passes' results gather in `passes`."""
        passes, driver = [], self.driver(Priority.SERVICE, ports)
        process = self._with_driver(Reconciler(driver, on_pass or passes.append, 15).tick, driver)
        process.passes = passes
        return process

    def _with_driver(self, tick, driver):
        return Process(self, tick, driver.ports.runtime, lambda: [driver.ports.lease], driver)

    def drivers(self):
        return [process for process in self.processes if process.drives]

    def run(self, process):
        self.renew_leases()
        if not process.stopped and not process.tick():
            self.kill(process)

    def run_all(self):
        """Each process has a turn, and so has any that is started meanwhile."""
        done = []
        while due := [process for process in self.processes if process not in done]:
            done.append(due[0])
            self.run(due[0])
        if len(done) > len(self.processes) == 1 and not self.processes[0].driver:
            self.run(self.processes[0])  # the standby sees that the last driver's work is done

    def renew_leases(self):
        for runtime, renew in self.repeated:
            if not runtime.stopped:
                renew()

    def run_task(self, task):
        future = Future()
        try:
            future.set_result(task())
        except Exception as error:  # noqa: BLE001 - as a thread pool does
            future.set_exception(error)
        return future

    def wait_for_others(self, seconds):
        self.clock.advance(seconds)
        self.catch_up()
        self.run_all()
        self.renew_leases()

    def drop(self, runtime, *leases):
        """The kernel's part when a process ends."""
        self.repeated[:] = [entry for entry in self.repeated if entry[0] is not runtime]
        for lease in leases:
            lease.release()

    def kill(self, process):
        process.end()
        self.processes.remove(process)

    def kill_all(self):
        for process in list(self.processes):
            self.kill(process)

    def is_quiet(self):
        """Whether no process has a slice in progress, though one may stay for a later pass."""
        found = Cache(self.folder).contents(self.clock())
        due = schedule.slices_to_follow(found.memory, self.config, self.clock() + self.clock_error)
        busy = any(process.driver and process.driver.moving for process in self.processes)
        return not self.processes or not (found.requests or due or busy)

    def reconcile(self, uncapped=False):
        with closing(self.driver(Priority.SINGLE_PASS)) as driver:
            return processes.single_pass(driver, uncapped)

    def dry_run(self):
        return self.driver().dry_pass()

    def adopt(self, found):
        with closing(Client(self.driver())) as client:
            return adoption.adopt(found, self.site, client)

    def reset(self):
        with closing(Client(self.driver())) as client:
            client.ask(PassTask(reset=tuple(each.name for each in self.config.nodesets)))

    # Time.

    def step(self, seconds=1):
        self.clock.advance(seconds)
        self.renew_leases()
        self.chips.sample()
        self.catch_up()
        self._start_slurmds()
        self.slurm.tick()
        self.run_all()
        if self.reconciles and self.clock() >= self._reconciled_at + 15:
            self._reconciled_at = self.clock()
            self.reconcile()

    def catch_up(self):
        self.cloud.api.timeline.catch_up()

    def advance(self, seconds):
        for _ in range(seconds):
            self.step()

    def until(self, condition, limit=1000):
        """Returns how many seconds it took."""
        for waited in range(limit):
            if condition():
                return waited
            self.step()
        raise AssertionError(f"still not so after {limit} s:\n{self.describe()}")

    def start_job(self, partition="pod", seconds=10_000, **options):
        """It runs on a ready TPU, and for that many seconds from now."""
        job = self.slurm.submit(partition, 10_000, **options)
        self.until(lambda: job.state == "RUNNING" and self.is_quiet())
        for number in job.het or [job.id]:
            self.slurm.all_jobs[number].seconds = self.clock() - job.started_at + seconds
        return job

    def give_notice(self, name):
        """Google will preempt the TPU in 30 s, and its first host drains the slice."""
        self.control.preempt(name, notice=30)
        if name in self.serving:
            hosts = [node for node, host in self.serving.items() if host.tpu == name]
            up = (h for h in self.slurm.hosts(hosts).values() if not (h.off or h.closing))
            due = (h.name for h in up if not (h.drained or h.down))
            jobs = (j for j in self.slurm.jobs() if j.state == "RUNNING" and hosts[0] in j.hosts)
            runs = (
                RUN_AT_NOTICE.format(
                    job=j.id, start=int(j.started_at), user=j.user, account=j.account
                )
                for j in jobs
            )
            self.scontrol("drain", *due, reason=" ".join([PREEMPTION_NOTICE, *runs]))

    def end_after_notice(self, job):
        """Its batch script ends, and the host requeues it."""
        if job.batch and job.state == "RUNNING":
            self.slurm.do(ChangeJob(JobChange.REQUEUE, (job.het or [job.id])[0]))

    # What admins do.

    def edit(self, config):
        """Slurm's side stays as it was rendered."""
        self.config = structs.replace(config, state_dir=self.config.state_dir)

    def render(self):
        """And restart slurmctld."""
        partitions, own = self.partitions(), self.own_site
        self.slurm.configure(partitions)
        self.slurm.licenses = own.licenses | {one.name: one.count for one in licenses(self.config)}
        parameters = rendered_parameters(self.config.pools != {}, own.slurm_conf)
        self.slurm.scheduler.parameters, self.slurm.scheduler.preempts = parameters, own.preempts
        self.slurm.scheduler.exempt_time = own.exempt_time
        reclaims = own.preempts and "reclaim_licenses" in parameters
        self.slurm.restart()
        self.site = structs.replace(
            self.site,
            never_suspended=frozenset().union(*(each.static for each in partitions.values())),
            partitions={name: _as_shown(each) for name, each in partitions.items()},
            preemption=Preemption.BY_PARTITION if reclaims else Preemption.NONE,
            exempt_time=own.exempt_time,
        )

    def partitions(self):
        """Ours as they would be rendered now, and then the site's own."""
        ours = partitions_of(self.config)
        return ours | self.own_site.partitions(ours)

    def reserve(self, name, *hosts, starts_in=0, seconds=10**6):
        begins = self.clock() + starts_in
        self.slurm.scheduler.reservations.append(Reservation(name, hosts, begins, begins + seconds))

    def scontrol(self, change, *hosts, reason=None):
        self.slurm.do(ChangeNodes(NodeChange(change), hosts, reason))

    def pause(self, name="pod"):
        Pauses(self.folder).begin(name, f"{name} is paused")

    def unpause(self, name="pod"):
        Pauses(self.folder).end(name)

    def lose_cache(self):
        (self.folder.path / "cache.json").unlink(missing_ok=True)

    # What there is to see.

    def tpus(self):
        """State by name."""
        return {tpu["name"]: tpu["state"] for tpu in self.control.tpus()}

    def calls(self, method):
        return [call for call in self.control.calls() if call["method"] == method]

    def paused(self):
        return Pauses(self.folder).read(self.config)

    def host(self, name):
        return self.slurm.hosts([name])[name]

    def events(self):
        return list(EventLog(self.folder).read())

    def describe(self):
        parts = (
            *self.slurm.hosts().values(),
            *self.slurm.all_jobs.values(),
            *self.control.tpus(),
            *self.control.queued(),
            *Cache(self.folder).read(self.clock()).records.items(),
            *(
                (round(e.time % 10_000), e.slice, e.event.value, e.cause)
                for e in self.events()[-40:]
            ),
        )
        return "\n".join(map(str, parts))

    # The emulator's hook for hosts.

    def boot(self, host):
        self._booting[host.id] = (host, self.clock())
        self.chips.boot(_node_name(host), host)
        if _link(host):
            self._keyless[host.address] = host

    def halt(self, host):
        self._booting.pop(host.id, None)
        self.chips.halt(host)
        self._keyless.pop(host.address, None)
        node = _node_name(host)
        if self.serving.get(node) == host:
            del self.serving[node]
            if node in self.slurm.nodes:
                self.slurm.fall_silent(node)

    def discard(self, host):
        pass

    def _start_slurmds(self):
        for host, since in list(self._booting.values()):
            if self.clock() < since + BOOT_SECONDS:
                continue
            node = _node_name(host)
            if host.metadata["slurm_docker_image"] == BROKEN_IMAGE:
                self.report(host, "pull", "manifest unknown")
            elif host.address in self._keyless:
                continue
            elif node in self.slurm.nodes.keys() - self.mute:
                self._register(node, host, since + BOOT_SECONDS)  # as `slurmd -b` reports
            del self._booting[host.id]

    def report(self, host, stage, error=""):
        text = json.dumps(
            {"worker": host.worker, "at": self.clock(), "stage": stage, "error": error}
        )
        self.control.write_guest_attribute(host.tpu, host.worker, REPORT_ATTRIBUTE, text)

    def waiting_for_key(self):
        return {_node_name(host): host for host in self._keyless.values()}

    def most_at_once(self):
        return 6

    def dial(self, addresses, site, on_outcome):
        """The link. A host listens from the start of its boot until its slurmd is up."""
        listening = {host.address: host for host, _ in self._booting.values() if _link(host)}
        for address in addresses:
            host = listening.get(address)
            if host is None or _node_name(host) in self.firewalled:
                on_outcome(address, "no answer; open the firewall")
            elif not site.trust or _link(host)["certificate"] != site.trust.certificate:
                on_outcome(address, "another key")
            else:
                self._keyless.pop(address, None)
                on_outcome(address, "")

    def ask(self, periods, site):
        self.dial([address for address in periods if address in self._keyless], site, lambda *_: 0)
        now = self.clock() + self.clock_error
        return {
            address: self.run_task(partial(self.chips.answer, address, Question(now, asked)))
            for address, asked in periods.items()
        }

    def _register(self, node, host, booted_at):
        if self.slurm.register(node, host.address, booted_at):
            self.serving[node] = host


def _link(host):
    return _link_in(host.metadata.get("slurm_tpu_settings", "{}"))


@cache
def _link_in(settings):
    """The link of a host that cannot boot until the controller has dialled it."""
    link = json.loads(settings).get("link")
    return link if link and (link["key"] or link["files"]) else None


def _node_name(host):
    return host_run(host.tpu, host.worker + 1)[-1]
