"""Fixtures for tests against a real Slurm. Each such test runs once for each suite in --slurm."""

import signal
import zlib
from functools import partial
from pathlib import Path

import pytest

from slurm_tpu.sandbox.cluster import Cluster
from slurm_tpu.sandbox.sandbox import Sandbox

CHECKOUT = Path(__file__).resolve().parents[2]
SCRIPTS = CHECKOUT / "scripts"
LONGEST = (
    *("test_blocks", "test_contract", "test_in_sandbox", "test_job_images", "test_notices"),
    *("test_node_settings", "test_parity", "test_requeues", "test_restart", "test_sharing"),
    *("test_check_controller", "test_command", "test_multislice", "test_shared_hosts"),
    "test_worker",
)


class ShowsLogs:
    """A failure inside `with` shows the logs, which are gone by the time that pytest reports it."""

    def __exit__(self, failure, *more):
        for name, end in log_ends(self) if failure else ():
            print(f"--- {name}\n{end}")
        super().__exit__(failure, *more)


class ClusterWithLogs(ShowsLogs, Cluster):
    pass


class SandboxWithLogs(ShowsLogs, Sandbox):
    pass


def log_ends(cluster):
    for log in sorted(cluster.log.rglob("*.log")):
        lines = log.read_text(errors="replace").splitlines()[-40:]
        yield str(log.relative_to(cluster.log)), "\n".join(lines)


def pytest_addoption(parser):
    parser.addoption(
        "--slurm",
        default="system",
        metavar="SUITE[,SUITE]",
        help="whose Slurm to test: system (the default), bookworm, trixie or sid",
    )
    parser.addoption(
        "--clock",
        choices=["fake", "real", "qemu"],
        help="qemu: only tests marked qemu; real: only the others that are marked slurm",
    )
    parser.addoption("--long", action="store_true", help="only the long proofs")


def pytest_configure(config):
    # A shell's `&` and nohup leave these ignored, which every daemon and job would inherit.
    for ignorable in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
        if signal.getsignal(ignorable) is signal.SIG_IGN:
            signal.signal(ignorable, lambda *_: None)
    config.addinivalue_line("markers", "slurm: runs a real Slurm, so needs root")
    config.addinivalue_line("markers", "qemu: boots virtual machines, so runs alone")
    config.addinivalue_line("markers", "long: runs only under --long")
    config.addinivalue_line("markers", "suites(*names): runs on those in --slurm, or the first")
    config.addinivalue_line("markers", "one_suite([parameter]): by its value, or else by file")


def pytest_generate_tests(metafunc):
    if "slurm_suite" in metafunc.fixturenames:
        names = metafunc.config.getoption("slurm").split(",")
        if able := metafunc.definition.get_closest_marker("suites"):
            names = [name for name in names if name in able.args] or able.args[:1]
        suites = [pytest.param(name, marks=pytest.mark.slurm) for name in names]
        metafunc.parametrize("slurm_suite", suites, indirect=True, scope="session")


@pytest.hookimpl(wrapper=True)
def pytest_collection_modifyitems(config, items):
    """Under `--dist loadgroup`, tests that may share a cluster run in one process.

    The longest go first, so that no run ends with one process at work and the others idle.
    """
    items[:] = [item for item in items if _is_chosen(item, config.option)]
    items[:] = _without_repeats(items, config.getoption("slurm").split(","))
    for item in items:
        if "slurm_suite" in item.fixturenames and "cluster" not in item.fixturenames:
            suite = item.callspec.params["slurm_suite"]
            item.add_marker(pytest.mark.xdist_group(f"{item.path.stem}-{suite}"))
    yield  # to pytest, which sorts the tests by their Slurm
    items.sort(key=_longest_first)


def _longest_first(item):
    has_no_hosts = item.path.parent.name == "slurm"
    return item.path.stem not in LONGEST, has_no_hosts, not item.get_closest_marker("xdist_group")


def _is_chosen(item, options):
    clock = "real" if item.get_closest_marker("slurm") else "fake"
    clock = "qemu" if item.get_closest_marker("qemu") else clock
    return options.clock in (None, clock) and options.long == bool(item.get_closest_marker("long"))


def _without_repeats(items, suites):
    """Tests that are marked `one_suite` run on one each, which keeps CI within its time."""

    def is_its_turn(item):
        spec, by = item.callspec, item.get_closest_marker("one_suite").args
        turn = spec.indices[by[0]] if by else zlib.crc32(item.path.name.encode())
        return spec.params["slurm_suite"] == suites[turn % len(suites)]

    def is_shared_out(item):
        return item.get_closest_marker("one_suite") and "slurm_suite" in item.fixturenames

    return [item for item in items if not is_shared_out(item) or is_its_turn(item)]


@pytest.fixture(scope="session")
def slurm_suite(request):
    return request.param


@pytest.fixture(scope="session")
def new_cluster(slurm_suite):
    """`with new_cluster() as cluster:` serves fixtures of any scope."""
    return partial(ClusterWithLogs, slurm_suite, expose=[SCRIPTS])


@pytest.fixture(scope="session")
def new_sandbox(slurm_suite):
    """`with new_sandbox(config, **options) as sandbox:` takes Sandbox's keyword options."""
    return partial(SandboxWithLogs, suite=slurm_suite)


@pytest.fixture
def cluster(new_cluster):
    """A controller with munged running, waiting for a slurm.conf and start_slurmctld()."""
    with new_cluster() as cluster:
        yield cluster


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """A failure shows the end of each log of the clusters that the test used."""
    report = yield
    if report.failed:
        for value in getattr(item, "funcargs", {}).values():
            if isinstance(value, Cluster):
                report.sections += log_ends(value)
    return report
