"""What a host's chips are taken to be doing, from a made-up /proc and what libtpu says."""

import os
import shutil

import pytest

from slurm_tpu.worker import chips, libtpu, sharing
from slurm_tpu.worker.chips import Sampler
from slurm_tpu.worker.libtpu import DEFAULT_PORT, Metrics


class Host:
    def __init__(self, proc):
        self.proc, self.services = proc, {}

    def run(self, pid, *devices, environment=b"", root="", parent=1):
        (folder := self.proc / str(pid) / "fd").mkdir(parents=True)
        (folder.parent / "stat").write_text(f"{pid} (a) b) S {parent} 1 1 0 -1 4194304")
        (folder.parent / "environ").write_bytes(b"HOME=/\0" + environment)
        for number, name in enumerate(("null", "vfio/vfio", *(f"vfio/{n}" for n in devices))):
            (folder / str(number)).symlink_to(f"{root}/dev/{name}")

    def end(self, pid):
        shutil.rmtree(self.proc / str(pid))

    def serve(self, *duty_cycles, port=DEFAULT_PORT):
        count = len(duty_cycles)
        self.services[port] = Metrics(list(duty_cycles), [*range(count)], [32] * count, [])


@pytest.fixture
def host(tmp_path, monkeypatch):
    made = Host(tmp_path)
    monkeypatch.setattr(chips, "PROC", tmp_path)
    monkeypatch.setattr(libtpu, "read", lambda port, **_: made.services.get(port))
    made.run(1)
    return made


def states(sampler=None):
    found = (sampler or Sampler(4)).sample()
    counts = {name: getattr(found, name) for name in ("unopened", "idle", "busy", "unknown")}
    return {name: count for name, count in counts.items() if count}


def test_chips_that_no_process_holds_are_unopened(host):
    assert states() == {"unopened": 4}


@pytest.mark.parametrize("root", ["", "/var/lib/images/3f/root"])
def test_held_chips_are_what_libtpu_says(host, root):
    host.run(7, 0, 1, 2, 3, root=root)
    host.serve(0, 0.01, 50, 100)
    sample = Sampler(4).sample()
    assert (states(), sample.duty) == ({"idle": 1, "busy": 3}, pytest.approx(1.5001))
    assert (sample.hbm_used, sample.hbm_total) == (3, 32)


@pytest.mark.parametrize(
    ("answer", "expected"),
    [(None, {"unknown": 4}), ((), {"unknown": 4}), ((0,), {"idle": 1, "unknown": 3})],
)
def test_a_held_chip_with_no_answer_is_never_idle(host, answer, expected):
    host.run(7, 0, 1, 2, 3)
    if answer is not None:
        host.serve(*answer)
    assert states() == expected


@pytest.mark.parametrize(
    "environment",
    [b"TPU_RUNTIME_METRICS_PORTS=9000,9001", b"A=--runtime_metric_service_port=9000 --b"],
)
def test_each_process_is_asked_on_its_own_port(host, environment):
    host.run(7, 0)
    host.run(8, 1, environment=environment)
    host.serve(0)
    assert states() == {"unopened": 2, "idle": 1, "unknown": 1}
    host.serve(70, port=9000)
    assert states() == {"unopened": 2, "idle": 1, "busy": 1}


def test_of_processes_that_share_a_port_only_the_one_that_answers_is_known(host):
    for pid in range(4):
        host.run(10 + pid, pid)
    host.serve(0)
    assert states() == {"idle": 1, "unknown": 3}


def test_a_runtime_that_answers_has_its_chips_however_it_holds_them(host):
    host.serve(90, 90, 90, 90)
    assert states() == {"busy": 4}


def test_two_device_files_of_one_chip_count_once(host, dev):
    for number in range(4, 8):
        (dev / f"vfio/{number}").touch()
    host.run(7, *range(8))
    host.serve(0, 0, 0, 80, 0, 0, 40, 40)
    assert (states(), Sampler(4).sample().duty) == ({"idle": 2, "busy": 2}, pytest.approx(0.8))


def test_a_host_that_has_lost_a_device_file_knows_nothing(host, dev):
    (dev / "vfio/3").unlink()
    assert states() == {"unknown": 4}


def test_a_process_that_cannot_be_looked_into_may_hold_any_chip(host):
    os.symlink("fd", host.proc / "fd")
    (host.proc / "9").mkdir()
    (host.proc / "9/fd").symlink_to(host.proc / "fd")
    assert states() == {"unknown": 4}


def test_one_sampler_follows_chips_from_process_to_process(host):
    sampler = Sampler(4)
    host.run(7, 0, 1, 2, 3)
    assert states(sampler) == {"unknown": 4}
    host.end(7)
    host.run(8, 2)
    assert states(sampler) == {"unopened": 3, "unknown": 1}
    host.end(8)
    assert states(sampler) == {"unopened": 4}


def of_job(job, port):
    return f"SLURM_JOB_ID={job}\0TPU_RUNTIME_METRICS_PORTS={port}\0".encode()


def states_of_jobs(claims):
    names = ("unopened", "idle", "busy", "unknown")
    samples = Sampler(4).sample_jobs(claims).values()
    return [name for sample in samples for name in names if getattr(sample, name)]


def test_a_job_on_a_shared_host_is_judged_by_the_chip_that_it_holds_and_not_by_its_claim(host):
    host.run(7, 3, environment=of_job(11, 9000))
    host.run(8, 0, environment=of_job(12, 9001))
    host.serve(80, port=9000)
    host.serve(0, port=9001)
    assert states_of_jobs({11: 0, 12: 1, 13: 3}) == ["busy", "idle", "unopened"]


def test_a_process_that_has_lost_its_environment_belongs_to_its_parents_job(host):
    host.run(7, environment=of_job(11, 9000))
    host.run(8, 0, parent=7)
    host.serve(80, port=9000)
    assert states_of_jobs({11: 0, 12: 1}) == ["busy", "unopened"]


def test_no_job_is_called_unopened_beside_a_holder_whose_job_is_not_known(host):
    host.run(8, 0)
    host.serve(80, port=sharing.metrics_port(1))
    assert states_of_jobs({11: 0, 12: 1}) == ["unknown", "busy"]


def test_a_chips_device_files_go_by_number_and_by_pci_address(tmp_path, monkeypatch):
    monkeypatch.setattr(sharing, "IOMMU_GROUPS", tmp_path)
    for group, function in {9: "04.0", 10: "05.0", 11: "04.1", 12: "05.1"}.items():
        (tmp_path / f"{group}/devices/0000:00:{function}").mkdir(parents=True)
    files = [f"/dev/vfio/{name}" for name in (10, 11, 12, 9, "vfio")]
    assert sharing.devices_by_chip(files, 4) == [[files[n]] for n in (3, 0, 1, 2)]
    assert sharing.devices_by_chip(files, 2) == [[files[3], files[1]], [files[0], files[2]]]
