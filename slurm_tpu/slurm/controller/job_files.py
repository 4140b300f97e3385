"""The files that a batch job opens at its launch, from the patterns that squeue shows."""

import posixpath
import re

from slurm_tpu.core.values.jobs import Job

_SYMBOL = re.compile(r"%(10|0?[0-9])?([%jAau])")


def paths(job: Job, folder: str, *shown: str) -> tuple[str, ...]:
    """Each once, the output first. Only a newer squeue can expand patterns, and only if asked."""
    # 22.05's squeue shows this for a job that names no file, even for an array's task.
    made_up = f"{folder}/slurm-{job.id}.out"
    stdout, *others = ("" if each == made_up else each for each in shown)
    default = "slurm-%A_%a.out" if "_" in job.name else "slurm-%j.out"
    patterns = (each for each in (stdout or default, *others) if each not in ("", "/dev/null"))
    return tuple(dict.fromkeys(posixpath.join(folder, _expand(each, job)) for each in patterns))


def _expand(pattern: str, job: Job) -> str:
    """A symbol whose value we lack, such as the job's name, stays as it was typed."""
    if "\\" in pattern:  # which turns all symbols off
        return re.sub(r"\\(\\?)", r"\1", pattern)
    array, _, task = job.name.partition("_")
    numbers = {"j": str(job.id), "A": array if task else str(job.id), "a": task}
    words = {"%": "%", "u": job.user}

    def value(symbol: re.Match[str]) -> str:
        width, letter = symbol.groups("0")
        if letter in words:
            return words[letter]
        return numbers[letter].zfill(int(width)) if numbers[letter] else symbol[0]

    return _SYMBOL.sub(value, pattern)
