"""An idle slice whose controller is gone, by a fake clock. Its other hosts are on loopback."""

import socket
from dataclasses import replace
from threading import Thread

import pytest

from slurm_tpu.core.model.hosts import with_keep
from slurm_tpu.slurm import hostlist
from slurm_tpu.worker import expiry, readiness
from slurm_tpu.worker.metadata import ThisHost
from slurm_tpu.worker.system import Process

HOUR, START = 3600, 1_800_000_000
ALONE = ThisHost(0, {"lab-pod-4": "127.0.0.1"}, [], True)
PAIR = replace(ALONE, peers={"lab-pod-4": "127.0.0.1", "lab-pod-5": "127.0.0.1"})


class StillUpError(Exception):
    pass


class Clock:
    now = 0

    def monotonic(self):
        return self.now

    def time(self):
        return START + self.now

    def sleep(self, seconds):
        self.now += seconds
        if self.now > 10 * HOUR:
            raise StillUpError


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(expiry, "time", Clock())
    return expiry.time


@pytest.fixture(autouse=True)
def commands(monkeypatch):
    """In every test, so that none can power this machine off."""
    ran = []
    monkeypatch.setattr(expiry, "run", lambda *command: ran.append(command[-1]))
    return ran


@pytest.fixture
def hours_up(clock, commands, monkeypatch):
    """Gives the hour at which the host powers off, or None. The controller dies after two."""

    def run(host=ALONE, node="State=IDLE+CLOUD", static="(null)", dies=2, job_ends=0):
        config = f"SlurmdPort              = 6818\nSuspendExcNodes         = {static}\n"
        line = f"NodeName=lab-pod-4 {node}"
        monkeypatch.setattr(
            readiness, "show_node", lambda _: line if clock.now < dies * HOUR else ""
        )

        def scontrol(_container, _show, topic, names=""):
            if topic == "config":
                return config
            return names if names == "(null)" else "\n".join(hostlist.expand(names))

        monkeypatch.setattr(readiness, "scontrol", scontrol)
        try:
            expiry.power_off_when_idle(
                host, expiry.Idleness(lambda: clock.now < job_ends * HOUR, 0)
            )
        except StillUpError:
            assert commands == []
            return None
        assert commands == ["poweroff.target"]
        return round(clock.now / HOUR, 1)

    return run


KEPT = f"State=IDLE+DRAIN+POWERED_DOWN Reason={with_keep('why', START + 5 * HOUR)} [slurm@2027]"


@pytest.mark.parametrize(
    ("case", "hours"),
    [
        ({}, 3),
        ({"dies": 99}, None),
        ({"job_ends": 6}, 7),
        ({"node": KEPT}, 6),
        ({"node": "State=IDLE+CLOUD+POWERED_DOWN", "dies": 99}, 1),
        ({"static": "a[1-9]:2,lab-pod-[0-1,3-5]"}, None),
        ({"static": "lab-pod-4,b"}, None),
        ({"static": "lab-pod-[0-3,40],big-lab-pod-4,lab-pod-4-[0-7]"}, 3),
        ({"dies": 0}, None),  # it never learnt whether it is static
    ],
)
def test_a_dynamic_host_powers_off_an_hour_after_its_last_use(hours_up, case, hours):
    assert hours_up(**case) == hours


def test_the_admins_file_keeps_it_up(hours_up):
    expiry.JOINED.touch()
    assert hours_up() is None


def test_a_host_waits_for_the_job_on_another_host_of_its_slice(hours_up, clock, monkeypatch):
    peer = expiry.Idleness(lambda: clock.now < 5 * HOUR, 0)
    with socket.create_server(("127.0.0.1", 0)) as listener:
        monkeypatch.setattr(expiry, "PORT", listener.getsockname()[1])
        Thread(target=expiry.tell_peers, args=(listener, peer), daemon=True).start()
        assert hours_up(PAIR) == 6
        listener.shutdown(socket.SHUT_RDWR)


@pytest.mark.parametrize(
    ("agent", "slurmd", "hours"),
    [
        (socket.timeout, socket.timeout, 3),  # it has powered off
        (socket.timeout, ConnectionRefusedError, None),  # a firewall
        (ConnectionRefusedError, socket.timeout, None),  # its agent has died
    ],
)
def test_a_silent_host_is_idle_only_if_it_is_off(hours_up, monkeypatch, agent, slurmd, hours):
    def connect(place, timeout):
        raise agent if place[1] == expiry.PORT else slurmd

    monkeypatch.setattr(socket, "create_connection", connect)
    assert hours_up(PAIR) == hours


def test_a_host_whose_tpu_a_service_owns_stays_up(make_settings, hours_up, commands, tmp_path):
    hours_up()  # from which it knows that it is dynamic
    commands.clear()
    expiry.REGISTERED.touch()
    service = {"name": "a", "image": "a", "tpu": True}
    settings = make_settings(api="compute", node_type="v6e-8", services=[service])
    expiry.watch(replace(settings, tpu=replace(settings.tpu, name="lab-pod-4")), tmp_path, tmp_path)
    assert commands == []


DAEMONS = {
    1: Process("systemd", 0, 0),
    2: Process("chronyd", 1, 0, uid=110),
    10: Process("sh", 1, 0),  # the container's first
    11: Process("sleep", 10, 0),
    20: Process("slurmstepd", 10, 0),
    21: Process("sleep", 20, 0),
}


@pytest.mark.parametrize(
    ("more", "found"),
    [
        ({}, False),
        ({22: Process("sleep", 20, 0, uid=4242)}, True),
        ({22: Process("roots_script", 20, 0)}, True),
        ({22: Process("tmux", 10, 0, uid=4242)}, True),
    ],
)
def test_only_a_job_counts_as_a_users_process(more, found):
    assert expiry.has_user_process(DAEMONS | more, lambda pid: 10 <= pid < 22) is found
