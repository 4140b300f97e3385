"""Each nodeset's breaker, which stops its creates once new TPUs keep failing.

A job can break a host, so what fails under one user's jobs stops the creates for that user alone.
"""

from msgspec import structs

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cache_state import Breaker, CacheState, Streak
from slurm_tpu.core.model.step import NO_JOB, UNSEEN_JOB, FailedAfterBoot


def is_open(breaker: Breaker, config: Config) -> bool:
    """Returns whether the breaker stops the creates for all users."""
    limit = config.limits.boot_failures
    one_users = len(breaker.after_boot) == 1 and NO_JOB not in breaker.after_boot
    return breaker.failures >= limit or (_failures_after_boot(breaker) >= limit and not one_users)


def _failures_after_boot(breaker: Breaker) -> int:
    """Returns the count that is held against the nodeset. The user with most counts only once."""
    counts = {user: streak.count for user, streak in breaker.after_boot.items()}
    most = max((count for user, count in counts.items() if user != NO_JOB), default=1)
    return sum(counts.values()) - (most - 1)


class Breakers:
    """Counts each nodeset's failed TPUs, and says when they stop its creates."""

    def __init__(self, cached: CacheState, config: Config) -> None:
        self._config = config
        names = (nodeset.name for nodeset in config.nodesets)
        self.by_nodeset = {name: cached.breakers[name] for name in names if name in cached.breakers}

    def reset_if_edited(self, nodeset: Nodeset) -> None:
        """Starts the counts afresh after any edit of the config that could mend the TPUs."""
        breaker = self.by_nodeset.get(nodeset.name)
        if breaker and breaker.config != labels.fingerprint(self._config, nodeset):
            del self.by_nodeset[nodeset.name]

    def cause(self, nodeset: Nodeset) -> str:
        """Returns why the nodeset's breaker is open, if it is."""
        breaker = self.by_nodeset.get(nodeset.name)
        if not breaker or not is_open(breaker, self._config):
            return ""
        if breaker.failures >= self._config.limits.boot_failures:
            what = f"{breaker.failures} boots"
        else:
            what = f"{sum(streak.count for streak in breaker.after_boot.values())} new TPUs"
        return f"{what} failed in a row; {_remedy(nodeset, breaker.cause)}"

    def cause_for_user(self, nodeset: Nodeset, user: str) -> str:
        """Returns why the nodeset creates no TPU for this user's jobs, or nothing if it does."""
        breaker = self.by_nodeset.get(nodeset.name)
        if not breaker or user not in breaker.refused_users:
            return ""
        what = f"{self._config.limits.boot_failures} new TPUs failed in a row under {user}'s jobs"
        return f"{what}; an admin must {_remedy(nodeset, breaker.refused_users[user])}"

    def refused_users(self, nodeset: Nodeset) -> list[str]:
        breaker = self.by_nodeset.get(nodeset.name)
        return sorted(breaker.refused_users) if breaker else []

    def count_failed_boot(self, nodeset: Nodeset, cause: str) -> None:
        breaker = self._breaker(nodeset)
        self._store(nodeset, structs.replace(breaker, failures=breaker.failures + 1, cause=cause))

    def count_good_boot(self, nodeset: Nodeset) -> None:
        """Ends the run of failed boots. The TPU may still fail as those before it did."""
        if breaker := self.by_nodeset.get(nodeset.name):
            self._store(nodeset, structs.replace(breaker, failures=0))

    def count_failure_after_boot(
        self, nodeset: Nodeset, failure: FailedAfterBoot, now: float
    ) -> None:
        """Counts a TPU that was asked for after the last one failed.

        TPUs that fail together, as in an outage or under one large job, show nothing that recurs.
        """
        breaker = self._breaker(nodeset)
        if any(failure.asked_at < streak.last_at for streak in breaker.after_boot.values()):
            return
        user, refused = failure.user, breaker.refused_users
        count = breaker.after_boot.get(user, Streak(0, 0)).count + 1
        if count >= self._config.limits.boot_failures and user not in (NO_JOB, UNSEEN_JOB):
            refused = refused | {user: failure.cause}
        streaks = breaker.after_boot | {user: Streak(count, now)}
        self._store(
            nodeset, Breaker(breaker.failures, breaker.config, failure.cause, streaks, refused)
        )

    def count_job_served(self, nodeset: Nodeset, user: str) -> None:
        """Ends the run of failures after a boot. Any other user who is refused stays so."""
        if breaker := self.by_nodeset.get(nodeset.name):
            refused = {name: why for name, why in breaker.refused_users.items() if name != user}
            self._store(nodeset, structs.replace(breaker, after_boot={}, refused_users=refused))

    def _breaker(self, nodeset: Nodeset) -> Breaker:
        found = self.by_nodeset.get(nodeset.name)
        return found or Breaker(0, labels.fingerprint(self._config, nodeset), "")

    def _store(self, nodeset: Nodeset, breaker: Breaker) -> None:
        if breaker.failures or breaker.after_boot or breaker.refused_users:
            self.by_nodeset[nodeset.name] = breaker
        else:
            del self.by_nodeset[nodeset.name]


def _remedy(nodeset: Nodeset, cause: str) -> str:
    return f"change the config or run `slurm-tpu reset {nodeset.name}`. The last: {cause}"
