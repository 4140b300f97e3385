"""The waiting PrologSlurmctld and EpilogSlurmctld: templates/prolog.sh, with this site's values."""

import shlex
from importlib import resources
from pathlib import PurePath

from slurm_tpu.slurm.conf.rendered import PROLOG_FILE
from slurm_tpu.slurm.conf.site_conf import SiteConf
from slurm_tpu.slurm.conf.target import Target
from slurm_tpu.slurm.version import HOOKS_ACCUMULATE

_MESSAGE_TIMEOUT = 10  # Slurm's default, in seconds
_QUESTIONS = 3  # that the script asks Slurm in one round
_SPARE = 8  # seconds
# Well over any SlurmdTimeout, after which Slurm itself sets a silent node DOWN.
_LONGEST_COMPLETING = 7200


def prolog_script(target: Target) -> str:
    scripts = site_scripts(target.site)
    epilogs = site_scripts(target.site, "EpilogSlurmctld")
    values = {
        "site_epilog": epilogs[-1] if epilogs and target.version < HOOKS_ACCUMULATE else "",
        "site_prolog": scripts[-1] if scripts and is_slurms_prolog(target) else "",
        "bin_dir": target.config.slurm.bin_dir,
        "slurm_conf": str(target.folder / target.site.path.name),
        "room": f"{target.config.state_dir}/waiting",
        "answer_timeout": str(_answer_timeout(target)),
        "patience": str(patience(target)),
        "epilog_patience": str(_within_limit(target, "EpilogTimeout", _LONGEST_COMPLETING)),
    }
    lines = [f"{name}={shlex.quote(value)}" for name, value in values.items()]
    prefixes = " ".join(shlex.quote(target.prefix(nodeset)) for nodeset in target.nodesets)
    template = resources.files(__package__).joinpath("templates/prolog.sh").read_text("utf-8")
    return "\n".join([*lines, f"prefixes=({prefixes})", "", template])


def site_scripts(site: SiteConf, key: str = "PrologSlurmctld") -> list[str]:
    paths = site.get_all(key)
    return [path for path in paths if path and PurePath(path).name != PROLOG_FILE]


def is_slurms_prolog(target: Target) -> bool:
    """Whether slurmctld itself should run our script.

    Where a second line adds a script, Slurm starts the job when the first of the two ends. Ours
    ends at once for most jobs, which would then no longer wait for the site's.
    """
    return target.version < HOOKS_ACCUMULATE or not target.site.get("PrologSlurmctld")


def patience(target: Target) -> int:
    """Seconds to wait at most. A prolog that runs into the site's time limit fails its job."""
    longest = max((nodeset.timeouts.resume_timeout for nodeset in target.nodesets), default=0)
    return _within_limit(target, "PrologTimeout", longest)


def _answer_timeout(target: Target) -> int:
    """Returns how many seconds one of Slurm's commands may take: as long as the site allows a
    message, unless a round of such waits would take over a fifth of the site's limit on the script.
    """
    written = target.site.get("MessageTimeout") or ""
    seconds = int(written) if written.isdecimal() else _MESSAGE_TIMEOUT
    limits = filter(None, (_limit(target, key) for key in ("PrologTimeout", "EpilogTimeout")))
    return max(1, min([seconds, *(limit // (5 * _QUESTIONS) for limit in limits)]))


def _within_limit(target: Target, key: str, seconds: int) -> int:
    """Returns `seconds`, or less, so that a last round of questions ends within the limit."""
    limit = _limit(target, key)
    last_round = _QUESTIONS * _answer_timeout(target) + _SPARE
    return seconds if limit is None else min(seconds, max(0, limit - last_round))


def _limit(target: Target, key: str) -> int | None:
    limit = target.site.get(key) or target.site.get("PrologEpilogTimeout") or ""
    return int(limit) if limit.isdecimal() else None
