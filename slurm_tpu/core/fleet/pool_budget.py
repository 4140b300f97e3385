"""What is left of one pool as its line is served, and which idle slices make way."""

from collections import defaultdict

from msgspec import structs

from slurm_tpu.core.fleet.pool_holders import Holder, Use
from slurm_tpu.core.values.hosts import Host
from slurm_tpu.core.values.turns import Chips, Turn


class Candidates:
    """Slices that could make way, by size."""

    def __init__(self, holders: list[Holder]) -> None:
        self.chips = sum(each.chips for each in holders)
        self._by_size: dict[int, list[Holder]] = defaultdict(list)
        for each in sorted(holders, key=_worth, reverse=True):
            self._by_size[each.chips].append(each)

    def take(self, chips: int) -> list[Holder]:
        """As few as free that many chips, with little to spare. All, if they are too few."""
        chosen = []
        while chips > 0 and self.chips:
            sizes = [size for size, left in self._by_size.items() if left]
            size = min((size for size in sizes if size >= chips), default=max(sizes))
            chosen.append(self._by_size[size].pop())
            chips, self.chips = chips - size, self.chips - size
        return chosen


class Budget:
    def __init__(self, size: int, static: int, free: int, held: list[Holder]) -> None:
        """`static`: the chips that static slices need, whether they have them now or not."""
        self.free = free  # less than 0 once leaving chips have been promised
        self._size, self._static = size, static
        self._pinned = sum(each.chips for each in held if each.use is Use.PINNED)
        self._leaving = sum(each.chips for each in held if each.use is Use.LEAVING)
        self._idle = Candidates([each for each in held if each.use is Use.IDLE])
        self._soon_idle = Candidates([each for each in held if each.use is Use.SOON_IDLE])
        self._place_is_held = False

    def ask(self, needed: int, held: int, may_wait: bool, static: bool) -> Turn:
        """Promises the chips to a job that has `held` of them, if they are free or soon can be."""
        if needed + held > self._size - self._static * (not static):
            return Turn(Chips.TOO_FEW, needed + held)
        if needed <= self.free:
            self.free -= needed
            return Turn(Chips.FREE, needed)
        if may_wait and self._lacking(needed) <= self._idle.chips + self._soon_idle.chips:
            return Turn(Chips.COMING, needed, self._promise(needed))
        return Turn(Chips.TAKEN, needed)

    def hold_place(self, turn: Turn, held: int) -> Turn:
        """Keeps all chips that fall idle for a job that waits, unless jobs' ends cannot help it."""
        if turn.needed + held > self._size - self._pinned:
            return turn
        deadlocked, self._place_is_held = self._place_is_held and held > 0, True
        return structs.replace(turn, making_way=self._promise(turn.needed), deadlocked=deadlocked)

    def _lacking(self, needed: int) -> int:
        return needed - self.free - self._leaving

    def _promise(self, needed: int) -> tuple[Host, ...]:
        """Returns the hosts to release now. It counts on others only where those are too few."""
        later = self._soon_idle.take(self._lacking(needed) - self._idle.chips)
        self._leaving += sum(each.chips for each in later)
        now = self._idle.take(self._lacking(needed))
        self._leaving += sum(each.chips for each in now)
        self.free -= needed
        return tuple(host for each in now for host in each.view.hosts)


def _worth(holder: Holder) -> tuple[bool, float, str]:
    """Sorts first what is not warm, and has been idle for longest."""
    record = holder.view.record
    return record.warm, max(record.since, record.jobs_until), holder.view.name
