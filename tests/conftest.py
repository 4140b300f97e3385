import hypothesis
import pytest

from slurm_tpu.hosts import link

pytest_plugins = ["tests.support.real_slurm"]

# Every property test is seeded, and none is timed.
hypothesis.settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def munge_key_copy(monkeypatch, tmp_path_factory):
    """In every test, so that no `render` in this process writes to this machine's /etc."""
    monkeypatch.setattr(link, "MUNGE_KEY_COPY", tmp_path_factory.getbasetemp() / "munge.key")
    for key in link.MUNGE_KEY_COPY.parent.glob("*.key"):
        key.unlink()
