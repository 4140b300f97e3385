"""Who may read our files: those who could learn the same from Slurm."""

from dataclasses import dataclass

PUBLIC = 0o644
PRIVATE = 0o600

# The names begin like this, as do those of their rotated, compressed and damaged copies.
_OF_THE_QUEUE = ("cache.json",)
_OF_THE_PAST = ("events.jsonl", "events-", "slurm-tpu.log")


@dataclass(frozen=True)
class Privacy:
    """What Slurm's PrivateData hides from ordinary users. None means that it could not be read."""

    queue: bool | None = False  # which jobs are on which nodes now
    past: bool | None = False  # who has run what, and how much

    def hides(self, name: str) -> bool | None:
        """Returns whether ordinary users must not read the file of that name."""
        if not tells_of_jobs(name):
            return False
        return self.queue if name.lstrip(".").startswith(_OF_THE_QUEUE) else self.past


def tells_of_jobs(name: str) -> bool:
    """Returns whether the file, or the one that it is a draft of, may name jobs and users."""
    return name.lstrip(".").startswith(_OF_THE_QUEUE + _OF_THE_PAST) and ".lock" not in name
