"""What the line for a pool has decided for one waking slice."""

from enum import Enum

from msgspec import Struct

from slurm_tpu.core.values.hosts import Host


class Chips(Enum):
    """Where the chips are that its job needs."""

    FREE = "free"
    COMING = "coming"  # idle or leaving slices have them, so it waits rather than go elsewhere
    TAKEN = "taken"  # it tries its other rungs, and waits only if it has none
    TOO_FEW = "too_few"  # in the whole pool
    BARRED = "barred"  # by max_slices, whatever the pool has


class Turn(Struct, frozen=True):
    chips: Chips
    needed: int  # by all of its job's slices
    making_way: tuple[Host, ...] = ()  # of the idle slices that are to be released for it
    deadlocked: bool = False  # its job has chips that an earlier job waits for, and waits too

    @property
    def passes_on(self) -> bool:
        """Whether it leaves this pool for the next rung."""
        return self.chips not in (Chips.FREE, Chips.COMING)
