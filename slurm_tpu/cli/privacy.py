"""What this site's Slurm hides from ordinary users, which we must hide too."""

import os
import time
from functools import lru_cache
from pathlib import Path

from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.conf.site_conf import SiteConf, find_slurm_conf, read_site_conf
from slurm_tpu.state.privacy import Privacy

# Slurm searches the value of PrivateData for these, so `job` means the same as `jobs`.
_HIDE_THE_QUEUE = ("all", "job", "node")
_HIDE_THE_PAST = (*_HIDE_THE_QUEUE, "account", "event", "usage", "user")
# Seconds after which a lasting process reads the files again, as an included one may have changed.
_LIFE = 10


def site_privacy() -> Privacy:
    """Returns what slurm.conf, and a slurmdbd.conf beside it, hide."""
    path = find_slurm_conf()
    try:
        edited_at = path.stat().st_mtime_ns
    except OSError:
        edited_at = 0
    return _recent_privacy(path, edited_at, time.monotonic() // _LIFE)


@lru_cache(maxsize=1)
def _recent_privacy(slurm_conf: Path, _edited_at: int, _period: float) -> Privacy:
    try:
        conf = read_site_conf(slurm_conf)
    except UsageError:
        return Privacy(queue=None, past=None)
    past = _lists(conf, _HIDE_THE_PAST) or _slurmdbd_hides_the_past(conf)
    return Privacy(queue=_lists(conf, _HIDE_THE_QUEUE), past=past)


def _slurmdbd_hides_the_past(conf: SiteConf) -> bool | None:
    path = conf.path.with_name("slurmdbd.conf")
    if conf.plugins("AccountingStorageType") != ["slurmdbd"] or not os.path.exists(path):
        return False
    try:
        return _lists(read_site_conf(path), _HIDE_THE_PAST)
    except UsageError:
        return None


def _lists(conf: SiteConf, words: tuple[str, ...]) -> bool:
    value = (conf.get("PrivateData") or "").lower()
    return any(word in value for word in words)
