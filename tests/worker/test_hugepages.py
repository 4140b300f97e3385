import pytest

from slurm_tpu.worker import system


@pytest.mark.parametrize(
    ("node_type", "mode"), [("v3-8", "madvise"), ("v4-8", "madvise"), ("v5e-8", "always")]
)
def test_huge_pages_are_for_v5e_and_later(make_settings, huge_pages, node_type, mode):
    system.turn_on_huge_pages(make_settings(node_type=node_type).tpu.accelerator_type)
    assert huge_pages.read_text().strip() == mode


def test_a_kernel_without_them_still_boots(make_settings, huge_pages, caplog):
    huge_pages.unlink()
    huge_pages.parent.rmdir()
    system.turn_on_huge_pages(make_settings().tpu.accelerator_type)
    assert "cannot turn transparent huge pages on" in caplog.text
