"""One suite for the model of Slurm and the real one, so that the simulation cannot drift."""

import time

import pytest

from slurm_tpu.core.model.actions import (
    ChangeJob,
    ChangeNodes,
    JobChange,
    NodeChange,
    SetAddresses,
    SetZone,
)
from slurm_tpu.core.model.hosts import NO_REASON, our_reason
from slurm_tpu.core.slice import node_changes
from slurm_tpu.sandbox.cluster import BASE_CONF, USER
from slurm_tpu.sandbox.namespace import PLACEHOLDER_ADDRESS
from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.client import SlurmClient
from tests.support.direct_backend import FakeClock
from tests.support.slurm_model import Partition, SlurmModel

# Each case has a partition of its own, with two slices of one host, so all share one slurmctld.
CASES = []
SLOW, QUICK = 600, 3
# For a timer that must not fire while a case takes a few steps, however busy the machine is.
ROOMY = 20


def case(**timeouts):
    def register(function):
        CASES.append(
            (
                function,
                {"suspend_time": SLOW, "resume_timeout": SLOW, "suspend_timeout": SLOW} | timeouts,
            )
        )
        return function

    return register


def hosts_of(function):
    number = [each for each, _ in CASES].index(function)
    return f"p{number}", (f"p{number}-0", f"p{number}-1")


class Rig:
    def __init__(self, function):
        self.partition, (self.a, self.b) = hosts_of(function)

    def host(self, name=None):
        return self.slurm.hosts([name or self.a])[name or self.a]

    def job(self, number):
        found = self.slurm.jobs([number])
        return next((job for job in found if job.id == number and not job.finished), None)

    def pending(self, number):
        _, pending = self.slurm.queue([self.a])
        return next((job for job in pending if job.id == number and not job.completing), None)

    def do(self, *actions):
        assert self.slurm.apply(actions) == []

    def change(self, how, reason=None, name=None):
        self.do(ChangeNodes(NodeChange(how), (name or self.a,), reason))

    def until(self, condition):
        for _ in range(300):
            if condition():
                return
            self.pause()
        raise AssertionError(f"never so: {self.host()}, {self.host(self.b)}, {self.calls()}")

    def rest(self, seconds):
        for _ in range(seconds * 5):
            self.pause()

    def wake(self, name=None):
        name = name or self.a
        self.do(*node_changes.placeholders([self.host(name)], PLACEHOLDER_ADDRESS))
        self.change("power_up", name=name)
        self.until(lambda: "powering_up" in self.host(name).flags)

    def bring_up(self, *names):
        for name in names or (self.a,):
            self.wake(name)
        self.boot(*(names or (self.a,)))
        self.until(lambda: all(self.host(name).open for name in names or (self.a,)))

    def run_on_both_hosts(self):
        self.bring_up(self.a, self.b)
        leader = self.submit(components=2)
        self.until(lambda: all(self.job(n) and self.job(n).running for n in (leader, leader + 1)))
        return leader

    def take_down(self, reason="slurm-tpu: test"):
        self.do(*node_changes.take_down([self.host()], reason, PLACEHOLDER_ADDRESS))


class Model(Rig):
    def __init__(self, function, keeps_reasons, keeps_drains):
        super().__init__(function)
        self.clock, self._calls = FakeClock(), []
        partition = Partition([(self.a,), (self.b,)], **dict(CASES)[function])
        self.slurm = SlurmModel(
            self.clock, {self.partition: partition}, self._called, keeps_reasons
        )
        self.slurm.keeps_drains = self.may_keep_drains = keeps_drains

    def _called(self, program, hosts):
        self._calls += [program.value] if self.a in hosts else []

    def calls(self):
        return self._calls

    def pause(self):
        self.clock.advance(0.2)
        self.slurm.tick()

    def boot(self, *names):
        for name in names:
            self.slurm.register(name, self.address(name), self.clock())

    def address(self, name):
        return f"10.0.1.{name[-1]}"

    def submit(self, requeue=True, components=1):
        return self.slurm.submit(self.partition, 600, requeue, components).id

    def cancel(self, number):
        self.slurm.cancel(number)

    def is_held(self, number):
        return self.slurm.all_jobs[number].held

    def submit_array(self):
        return self.slurm.submit_array(self.partition, 600, tasks=2)[0].id

    def cancel_second_component(self, leader):
        self.slurm.cancel_component(leader + 1)

    def restart(self):
        self.slurm.restart()

    def reboot(self, name, asap=False, reason=None):
        self.slurm.reboot(name, asap, reason)


class Real(Rig):
    def __init__(self, function, cluster):
        super().__init__(function)
        self.cluster, self.slurm = cluster, SlurmClient(str(cluster.bin_dir))
        self.address, self.clock, self.version = cluster.address, time.time, cluster.version
        self.may_keep_drains = cluster.version >= (26, 11)

    def calls(self):
        lines = (line.split() for line in (self.cluster.home / "calls").read_text().splitlines())
        return [program for program, names in lines if self.a in hostlist.expand(names)]

    def pause(self):
        time.sleep(0.2)

    def boot(self, *names):
        time.sleep(1.1)  # Slurm compares boot times in whole seconds
        for name in names:
            self.cluster.start_slurmd(name, "-b")

    def submit(self, requeue=True, components=1):
        for host in (self.host(), self.host(self.b)):
            self.do(*node_changes.placeholders([host], PLACEHOLDER_ADDRESS))
        parts = ["-p", self.partition, "-w", self.a]
        parts += [":", "-p", self.partition, "-w", self.b] if components > 1 else []
        options = ["--parsable", "--requeue" if requeue else "--no-requeue", "--wrap", "sleep 600"]
        return int(self.cluster.run("sbatch", *options, *parts, user=USER).stdout)

    def cancel(self, number):
        self.cluster.run("scancel", str(number))

    def is_held(self, number):
        priorities = self.cluster.run("squeue", "-h", f"-j{number}", "-o%Q").stdout.split()
        return set(priorities) == {"0"}

    def submit_array(self):
        self.do(*node_changes.placeholders([self.host(), self.host(self.b)], PLACEHOLDER_ADDRESS))
        options = ["--parsable", "-p", self.partition, "--array=0-1", "--wrap", "sleep 600"]
        return int(self.cluster.run("sbatch", *options, user=USER).stdout)

    def cancel_second_component(self, leader):
        self.cluster.run("scancel", f"{leader}+1")

    def restart(self):
        self.cluster.stop_slurmctld()
        self.cluster.start_slurmctld()

    def reboot(self, name, asap=False, reason=None):
        options = ["ASAP"] * asap + [f"reason={reason}"] * bool(reason)
        self.cluster.run("scontrol", "reboot", *options, name)


@case()
def a_job_wakes_its_host_and_waits(rig):
    assert rig.host().asleep
    assert not rig.host().has_address
    number = rig.submit()
    rig.until(lambda: rig.calls() == ["resume"])
    assert (rig.host().waking, rig.host().allocated, rig.host().registered) == (True, True, False)
    job = rig.job(number)
    assert (job.waiting, job.hosts, job.user, job.requeueable) == (True, (rig.a,), USER, True)

    rig.do(ChangeJob(JobChange.COMMENT, number, "slurm-tpu: it's $HOME; `x` | y"))
    assert rig.job(number).comment == "slurm-tpu: it's $HOME; `x` | y"
    rig.cancel(number)
    rig.until(lambda: not rig.host().allocated)
    assert rig.host().waking
    assert rig.calls() == ["resume"]


@case()
def addresses_go_by_position(rig):
    rig.do(SetAddresses((rig.b, rig.a), ("10.0.9.2", "10.0.9.1")))
    assert (rig.host().address, rig.host(rig.b).address) == ("10.0.9.1", "10.0.9.2")


@case()
def a_zone_and_the_time_of_the_last_job_can_be_read_back(rig):
    rig.do(SetZone((rig.a,), "us-east5-a"))
    rig.bring_up()
    assert (rig.host().zone, rig.host(rig.b).zone) == ("us-east5-a", "")
    number = rig.submit()
    rig.until(lambda: rig.job(number) and rig.job(number).running)
    rig.rest(1)
    cancelled_at = int(rig.clock())
    rig.cancel(number)
    rig.until(lambda: not rig.host().allocated)
    last_busy = rig.slurm.last_busy([rig.a])
    assert cancelled_at <= last_busy[rig.a] <= rig.clock()
    rig.rest(2)
    assert rig.slurm.last_busy([rig.a]) == last_busy


@case()
def a_take_down_requeues_a_waiting_job_and_calls_suspend(rig):
    number = rig.submit()
    rig.until(lambda: rig.calls() == ["resume"])
    reason = our_reason('no "capacity" : a|b State=DOWN\n$(x)')
    rig.take_down(reason)
    assert rig.host().closing
    rig.until(lambda: rig.calls() == ["resume", "suspend"])
    host = rig.host()
    assert (host.powering_down, host.down, host.reason) == (True, False, reason)
    assert not host.reason_is_spent
    assert not rig.job(number)

    rig.change("resume")
    assert (rig.host().asleep, rig.host().has_address) == (True, False)
    assert rig.slurm.apply([ChangeNodes(NodeChange.RESUME, (rig.a,))])


@case()
def down_alone_or_power_down_alone_does_not_end_a_boot(rig):
    rig.wake()
    rig.wake(rig.b)
    rig.change("down", "slurm-tpu: half done")
    rig.change("power_down_asap", "slurm-tpu: half done", rig.b)
    for _ in range(10):
        rig.pause()
    for host in (rig.host(), rig.host(rig.b)):
        assert "powering_up" in host.flags
        assert host.closing
    assert rig.calls() == ["resume"]


@case(resume_timeout=QUICK, suspend_timeout=QUICK)
def a_timeout_calls_resume_fail_and_not_suspend(rig):
    rig.wake()
    rig.until(lambda: rig.calls() == ["resume", "resume-fail"])
    assert (rig.host().asleep, rig.host().down, rig.host().broken) == (True, True, True)
    rig.take_down()
    rig.until(lambda: rig.calls()[-1] == "suspend")
    rig.until(lambda: rig.host().asleep)
    assert (rig.host().down, rig.host().drained, rig.host().marked_by_us) == (False, False, True)


@case(suspend_time=QUICK)
def an_idle_host_is_powered_down_which_may_clear_a_drain_but_not_its_reason(rig):
    rig.wake()
    rig.change("drain", "bad HBM")
    rig.boot(rig.a)
    rig.until(lambda: rig.host().registered)
    assert rig.host().address == rig.address(rig.a)
    rig.until(lambda: rig.host().powering_down)
    assert rig.host().marked_by_admin
    assert not rig.host().drained or rig.may_keep_drains

    rig.change("drain", "bad HBM")
    for _ in range(8):
        rig.pause()
    assert rig.host().drained
    rig.change("resume")
    assert (rig.host().drained, rig.host().marked_by_admin) == (False, False)
    rig.do(*node_changes.unmark([rig.host()]))
    assert rig.host().reason == ""


@case()
def retiring_waits_for_the_running_job_and_a_take_down_does_not(rig):
    rig.bring_up()
    number = rig.submit(requeue=False)
    rig.until(lambda: rig.job(number) and rig.job(number).running)
    assert not rig.job(number).requeueable
    rig.do(*node_changes.retire([rig.host()], "slurm-tpu: releasing: test"))
    for _ in range(8):
        rig.pause()
    assert (rig.host().closing, rig.host().open, rig.host().allocated) == (True, False, True)
    assert rig.job(number).running
    rig.take_down()
    rig.until(lambda: rig.host().powering_down and not rig.job(number))
    assert not rig.host().drained  # even from 26.11, as the power-down itself had set it


@case()
def a_slurmd_that_calls_makes_a_powered_down_host_idle(rig):
    rig.boot(rig.a)
    rig.until(lambda: rig.host().open)
    assert rig.calls() == []


@case()
def a_benched_host_gets_no_job_until_it_is_unmarked(rig):
    rig.change("drain", "slurm-tpu: no capacity")
    rig.change("drain", "slurm-tpu: no capacity", rig.b)
    number = rig.submit()
    for _ in range(10):
        rig.pause()
    assert not rig.job(number)
    for _ in range(2):
        rig.do(*node_changes.unmark([rig.host()]))
    host = rig.host()
    assert (host.drained, host.reason) == (False, "")
    assert "not_responding" not in host.flags or host.allocated  # the job may have it already
    rig.submit()  # makes Slurm schedule now
    rig.until(lambda: rig.job(number))


@case()
def requeueing_the_leader_frees_every_component(rig):
    leader = rig.run_on_both_hosts()
    second = rig.job(leader + 1)
    assert (second.group, second.het_size, second.hosts) == (leader, 2, (rig.b,))
    rig.do(ChangeJob(JobChange.REQUEUE, leader))
    rig.until(lambda: not rig.host().allocated and not rig.host(rig.b).allocated)


@case()
def a_job_that_is_held_as_it_waits_does_not_start_again(rig):
    leader = rig.submit(components=2)
    rig.until(lambda: rig.host().waking and rig.host(rig.b).waking)
    rig.do(ChangeJob(JobChange.HOLD, leader), ChangeJob(JobChange.REQUEUE, leader))
    rig.until(lambda: not rig.job(leader) and not rig.job(leader + 1))
    assert rig.is_held(leader)


@case()
def a_requeued_job_waits_two_minutes_unless_it_is_given_a_begin_time(rig):
    number = rig.submit()
    rig.until(lambda: rig.host().waking)
    rig.take_down()
    rig.until(lambda: rig.pending(number) and rig.host().powering_down)
    job = rig.pending(number)
    assert (job.partitions, job.requeueable) == ((rig.partition,), True)
    assert 110 < job.eligible_at - rig.clock() < 125
    assert not job.eligible(rig.clock())

    rig.change("resume")
    assert "not_responding" not in rig.host().flags
    rig.do(ChangeJob(JobChange.BEGIN, number, "0"))
    rig.until(lambda: rig.job(number))


@case()
def a_requeued_heterogeneous_job_is_given_its_begin_time_through_its_leader(rig):
    # It has to be running. With no accounting, 22.05 does not delay a job whose hosts all boot.
    leader = rig.run_on_both_hosts()
    rig.do(ChangeJob(JobChange.REQUEUE, leader))
    rig.until(lambda: rig.pending(leader) and rig.pending(leader + 1))
    second = rig.pending(leader + 1)
    assert (second.group, second.eligible(rig.clock() + 60)) == (leader, False)
    rig.do(ChangeJob(JobChange.BEGIN, leader, "3"))
    rig.until(lambda: rig.job(leader) or rig.pending(leader + 1).eligible(rig.clock() - 1))
    rig.do(ChangeJob(JobChange.TOUCH, leader))
    rig.until(lambda: rig.job(leader) and rig.job(leader + 1))


@case()
def an_arrays_id_stands_for_every_task_and_a_name_for_one(rig):
    array = rig.submit_array()

    def tasks():
        return {job.id: job for job in rig.slurm.jobs() if job.name.startswith(f"{array}_")}

    rig.until(lambda: len(tasks()) == 2)
    rig.do(ChangeJob(JobChange.COMMENT, array, "for all"))
    rig.do(ChangeJob(JobChange.COMMENT, array, "for one", tasks()[array].name))
    assert [job.comment for _, job in sorted(tasks().items())] == ["for one", "for all"]


@case()
def a_leaders_id_stands_for_every_component_and_a_name_for_one(rig):
    leader = rig.submit(components=2)
    rig.until(lambda: rig.job(leader) and rig.job(leader + 1))
    rig.do(ChangeJob(JobChange.COMMENT, leader, "for all"))
    rig.do(ChangeJob(JobChange.COMMENT, leader, "for one", rig.job(leader).name))
    assert [rig.job(n).comment for n in (leader, leader + 1)] == ["for one", "for all"]
    rig.do(
        *(ChangeJob(JobChange.COMMENT, n, "both", rig.job(n).name) for n in (leader, leader + 1))
    )
    assert [rig.job(n).comment for n in (leader, leader + 1)] == ["both", "both"]


@case(resume_timeout=ROOMY)
def a_host_stays_tied_to_the_heterogeneous_job_that_has_left_it(rig):
    leader = rig.run_on_both_hosts()
    rig.cancel_second_component(leader)
    rig.until(lambda: not rig.host(rig.b).allocated)
    (left,) = (job for job in rig.slurm.jobs() if job.id == leader + 1)
    assert (left.finished, left.hosts) == (True, (rig.b,))

    rig.change("power_down_asap", "slurm-tpu: test", rig.b)
    rig.until(lambda: rig.host(rig.b).powering_down)
    rig.change("resume", name=rig.b)
    rig.wake(rig.b)
    past_the_timer = rig.clock() + ROOMY + 3
    while rig.clock() < past_the_timer:
        rig.rest(1)
        rig.change("power_up", name=rig.b)  # restarts its ResumeTimeout
    assert rig.host(rig.b).waking
    assert rig.job(leader).state == "RUNNING"

    rig.change("down", "slurm-tpu: test", rig.b)
    rig.until(lambda: rig.pending(leader))

    rig.do(ChangeJob(JobChange.BEGIN, leader, "0", rig.pending(leader).name))
    rig.do(*node_changes.make_available([rig.host(rig.b)]))
    rig.rest(4)
    assert rig.pending(leader)  # for good, as one of its components has ended
    rig.slurm.apply([ChangeJob(JobChange.REQUEUE, leader)])  # refused for the pending one
    rig.until(lambda: rig.pending(leader + 1))
    rig.cancel(leader)


@case()
def requeueing_the_leader_brings_back_a_cancelled_component(rig):
    leader = rig.run_on_both_hosts()
    rig.cancel_second_component(leader)
    rig.until(lambda: not rig.host(rig.b).allocated)
    rig.do(ChangeJob(JobChange.REQUEUE, leader))
    rig.until(lambda: rig.pending(leader) and rig.pending(leader + 1))


@case(suspend_timeout=QUICK)
def backfill_passes_over_a_host_that_was_down_until_it_is_made_available(rig):
    rig.wake()
    rig.take_down()
    rig.until(lambda: rig.host().asleep and not rig.host().down)
    leader = rig.submit(components=2)
    rig.rest(4)
    assert rig.pending(leader)
    rig.do(*node_changes.make_available([rig.host()]))
    rig.until(lambda: rig.job(leader))


@case()
def draining_a_booting_host_requeues_its_job(rig):
    number = rig.submit()
    rig.until(lambda: rig.calls() == ["resume"])
    rig.change("drain", "bad HBM")
    rig.until(lambda: rig.pending(number))


@case()
def a_restart_passes_over_a_resumed_host_until_it_is_made_available(rig):
    rig.change("drain", "bad HBM", rig.b)
    rig.change("drain", "bad HBM")
    rig.change("resume")
    assert rig.host().asleep
    if "not_responding" not in rig.host().flags:
        assert rig.version >= (25, 5)
        return
    rig.restart()
    number = rig.submit()
    rig.rest(3)
    assert rig.pending(number).eligible(rig.clock())
    rig.do(*node_changes.make_available([rig.host()]))
    rig.until(lambda: rig.job(number))


@case()
def a_bench_ends_at_once_for_a_host_that_is_powering_down(rig):
    rig.wake()
    rig.take_down()
    rig.until(lambda: rig.host().powering_down)
    rig.change("drain", "slurm-tpu: no capacity")
    rig.do(*node_changes.unmark([rig.host()]))
    assert (rig.host().flags, rig.host().reason) == ({"idle", "cloud", "powered_down"}, "")


@case(resume_timeout=ROOMY)
def a_reboot_is_no_failure_and_its_reason_is_no_drain(rig):
    rig.bring_up(rig.a, rig.b)
    rig.rest(2)  # a boot in the second of the request would pass for the reboot
    rig.reboot(rig.a, asap=True)
    rig.reboot(rig.b, reason="new kernel")

    def hosts():
        found = rig.host(), rig.host(rig.b)
        assert not any(host.broken or host.closing or host.marked_by_admin for host in found)
        return found

    rig.until(lambda: all(host.rebooting and host.down for host in hosts()))
    rig.until(lambda: all(host.reboot_timed_out for host in hosts()))
    assert all(host.down and not host.rebooting for host in hosts())
    rig.do(ChangeNodes(NodeChange.RESUME, (rig.a, rig.b), NO_REASON))
    rig.until(lambda: all(host.open and not host.reason + host.verdict for host in hosts()))


@case(suspend_time=15)
def setting_a_host_idle_restarts_its_idle_timer(rig):
    rig.bring_up()
    past_the_timer = rig.clock() + 18
    while rig.clock() < past_the_timer:
        rig.change("idle")
        rig.rest(1)
    assert (rig.host().open, rig.calls()) == (True, ["resume"])
    rig.until(lambda: rig.host().powering_down)


@case()
def a_job_waits_for_drained_hosts_and_its_comment_can_be_taken_off(rig):
    rig.change("drain", "slurm-tpu: paused")
    number = rig.submit()
    rig.do(ChangeJob(JobChange.COMMENT, number, "slurm-tpu: closed: paused"))
    assert rig.pending(number).comment == "slurm-tpu: closed: paused"
    rig.do(ChangeJob(JobChange.COMMENT, number, ""))
    assert (rig.pending(number).comment, rig.calls()) == ("", [])
    rig.cancel(number)


def slurm_conf(cluster):
    old = cluster.version < (23, 11)
    lines = [
        "SelectType=select/cons_tres\nResumeRate=0\nSuspendRate=0\nReturnToService=2",
        "SlurmctldParameters=idle_on_node_suspend,power_save_interval=1" + ",cloud_reg_addrs" * old,
        "SchedulerParameters=batch_sched_delay=0,bf_interval=1,sched_interval=1",
        "PrivateData=cloud" * old,
        f"RebootProgram=/bin/true\nResumeTimeout={QUICK}\nSuspendExcNodes=p0-[0-1]",
    ]
    (cluster.home / "calls").touch()
    (cluster.home / "calls").chmod(0o666)
    for key, name in (("Resume", "resume"), ("Suspend", "suspend"), ("ResumeFail", "resume-fail")):
        cluster.write(name, f'#!/bin/sh\necho {name} "$1" >>/home/calls\n', 0o755)
        lines.append(f"{key}Program=/etc/slurm/{name}")
    for function, timeouts in CASES:
        partition, names = hosts_of(function)
        settings = " ".join(f"{key.replace('_', '')}={value}" for key, value in timeouts.items())
        lines.append(f"NodeName={','.join(names)} State=CLOUD CPUs=1")
        lines.append(f"PartitionName={partition} Nodes={','.join(names)} {settings}")
    return BASE_CONF + "\n".join(lines) + "\n"


@pytest.fixture(scope="module")
def controller(new_cluster):
    with new_cluster() as cluster:
        cluster.write("slurm.conf", slurm_conf(cluster))
        cluster.start_slurmctld()
        yield cluster


each_case = pytest.mark.parametrize("check", [f for f, _ in CASES], ids=lambda f: f.__name__)


@each_case
@pytest.mark.parametrize("keeps_reasons", [False, True])
@pytest.mark.parametrize("keeps_drains", [False, True])
def test_the_model(check, keeps_reasons, keeps_drains):
    check(Model(check, keeps_reasons, keeps_drains))


@each_case
def test_real_slurm(check, controller):
    check(Real(check, controller))


def test_a_comment_on_a_job_that_has_just_ended_is_no_error(controller):
    rig = Real(a_job_wakes_its_host_and_waits, controller)
    number = rig.submit()
    rig.cancel(number)
    assert rig.slurm.apply([ChangeJob(JobChange.COMMENT, number, "late")]) == []
    assert rig.slurm.apply([ChangeJob(JobChange.BEGIN, number, "0")]) != []


def test_the_controller_says_who_it_is(controller):
    site = SlurmClient(str(controller.bin_dir)).site()
    assert (site.cluster_name, site.primary, site.version) == ("lab", "ctl", controller.version)
    assert (site.slurm_user, site.slurm_uid) == ("slurm", 64030)
    assert (site.never_suspended, site.slice_size("p0")) == ({"p0-0", "p0-1"}, 1)
    assert site.reboot_program == "/bin/true"
