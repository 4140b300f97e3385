import pytest

from slurm_tpu.worker import hugepages


@pytest.mark.parametrize(
    ("node_type", "mode"), [("v3-8", "madvise"), ("v4-8", "madvise"), ("v5e-8", "always")]
)
def test_huge_pages_are_for_v5e_and_later(make_settings, huge_pages, node_type, mode):
    hugepages.turn_on(make_settings(node_type=node_type).tpu)
    assert huge_pages.read_text().strip() == mode


def test_a_kernel_without_them_still_boots(make_settings, huge_pages, caplog):
    huge_pages.unlink()
    huge_pages.parent.rmdir()
    hugepages.turn_on(make_settings().tpu)
    assert "cannot turn transparent huge pages on" in caplog.text
