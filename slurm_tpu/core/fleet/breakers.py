"""Each nodeset's breaker, which stops its creates after too many failed boots in a row."""

from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.core.values import labels
from slurm_tpu.core.values.cache_state import Breaker, CacheState


def is_open(breaker: Breaker, config: Config) -> bool:
    return breaker.failures >= config.limits.boot_failures


class Breakers:
    """An edit that could mend a nodeset's boots starts its count afresh."""

    def __init__(self, cached: CacheState, config: Config) -> None:
        self._config = config
        self.by_nodeset = {
            nodeset.name: breaker
            for nodeset in config.nodesets
            if (breaker := cached.breakers.get(nodeset.name))
            if breaker.config == labels.fingerprint(config, nodeset)
        }

    def cause(self, nodeset: Nodeset) -> str:
        """Why its breaker is open, if it is."""
        breaker = self.by_nodeset.get(nodeset.name)
        if not breaker or not is_open(breaker, self._config):
            return ""
        return (
            f"{breaker.failures} boots failed in a row; change the config or run"
            f" `slurm-tpu reset {nodeset.name}`. The last: {breaker.cause}"
        )

    def count_failure(self, nodeset: Nodeset, cause: str) -> None:
        last = self.by_nodeset.get(nodeset.name)
        fingerprint = labels.fingerprint(self._config, nodeset)
        self.by_nodeset[nodeset.name] = Breaker(
            last.failures + 1 if last else 1, fingerprint, cause
        )

    def close(self, nodeset: Nodeset) -> None:
        self.by_nodeset.pop(nodeset.name, None)
