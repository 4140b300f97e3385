"""What `check` says of the key and the private files that hosts are handed."""

import pytest
from msgspec import structs

from slurm_tpu.checks.controller import check_key
from slurm_tpu.core.model.site import Access, Hook
from slurm_tpu.hosts import link
from tests.support.world import SITE, make_config


@pytest.mark.parametrize(
    ("copy", "hook", "levels"),
    [
        (b"key", "Prolog", ["ok"]),
        (b"key", "TaskProlog", ["warning", "ok"]),
        (b"rotated", "Prolog", ["error"]),
        (None, "Prolog", ["error"]),
    ],
)
def test_the_copy_and_a_hook_that_is_closed_to_jobs(tmp_path, copy, hook, levels):
    (tmp_path / "munged.key").write_bytes(b"key")
    if copy:
        link.MUNGE_KEY_COPY.write_bytes(copy)
    config = make_config(slurm={"controller": "ctl", "munge_key": f"{tmp_path}/munged.key"})
    site = structs.replace(SITE, hooks=(Hook(hook, "/hook", b"", Access(0o750, 0, 0)),))
    assert [finding.level.value for finding in check_key(config, site)] == levels
