"""The places that are not asked for a while, after a refusal or a run of preemptions."""

from slurm_tpu.core.fleet.places import Place
from slurm_tpu.core.values.cache_state import CacheState, Preemptions, Refusal
from slurm_tpu.core.values.cloud import Fault, FaultKind

# A place is cooled down after this many early preemptions, each within so long of the last.
_PREEMPTIONS, _PREEMPTIONS_LIFE = 3, 1800


class Cooldowns:
    def __init__(self, cached: CacheState, now: float) -> None:
        self._now = now
        self.by_place = {key: each for key, each in cached.cooldowns.items() if each.until > now}
        self.preemptions = {
            key: each
            for key, each in cached.preemptions.items()
            if now < each.last_at + _PREEMPTIONS_LIFE
        }
        self.added = False  # in this plan, so after jobs were placed

    def of(self, place: Place) -> Refusal | None:
        return self.by_place.get(place.key)

    def add(self, refusal: Refusal) -> None:
        self.added |= refusal.place not in self.by_place
        self.by_place[refusal.place] = refusal

    def count_preemption(self, key: str, seconds: int) -> Refusal | None:
        """Returns the cool-down of that many seconds, if this preemption has begun one."""
        last = self.preemptions.pop(key, None)
        count = last.count + 1 if last else 1
        if count < _PREEMPTIONS:
            self.preemptions[key] = Preemptions(count, self._now)
            return None
        cause = f"{count} TPUs in a row were preempted soon after they had come up"
        self.add(Refusal(key, Fault(FaultKind.STOCKOUT, cause), self._now + seconds))
        return self.by_place[key]
