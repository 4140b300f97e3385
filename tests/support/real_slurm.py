"""Fixtures for tests against a real Slurm. Each such test runs once for each suite in --slurm."""

import os
from functools import partial
from pathlib import Path

import pytest

from slurm_tpu.sandbox.cluster import Cluster

CHECKOUT = Path(__file__).resolve().parents[2]
SCRIPTS = CHECKOUT / "scripts"


def pytest_addoption(parser):
    parser.addoption(
        "--slurm",
        default="system",
        metavar="SUITE[,SUITE]",
        help="whose Slurm to test: system (the default), bookworm, trixie or sid",
    )


def pytest_configure(config):
    config.addinivalue_line("markers", "slurm: runs a real Slurm, so needs root (set by fixtures)")
    os.umask(0o022)  # other users read what the tests write


def pytest_generate_tests(metafunc):
    if "slurm_suite" in metafunc.fixturenames:
        names = metafunc.config.getoption("slurm").split(",")
        suites = [pytest.param(name, marks=pytest.mark.slurm) for name in names]
        metafunc.parametrize("slurm_suite", suites, indirect=True, scope="session")


@pytest.fixture(scope="session")
def slurm_suite(request):
    return request.param


@pytest.fixture(scope="session")
def new_cluster(slurm_suite):
    """`with new_cluster() as cluster:` serves fixtures of any scope."""
    return partial(Cluster, slurm_suite, expose=[SCRIPTS])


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
                for log in sorted(value.log.rglob("*.log")):
                    lines = log.read_text(errors="replace").splitlines()[-40:]
                    report.sections.append((str(log.relative_to(value.log)), "\n".join(lines)))
    return report
