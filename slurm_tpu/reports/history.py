"""Putting the ledger in order. Many processes write it, and some events are dated back."""

from collections import defaultdict
from collections.abc import Iterable

from slurm_tpu.core.values.events import Event


def by_slice(events: Iterable[Event]) -> dict[str, list[Event]]:
    """Oldest first, without repeats. Events of one instant stay in the order written."""
    found: dict[str, dict[Event, None]] = defaultdict(dict)
    for event in events:
        found[event.slice][event] = None
    return {name: sorted(group, key=lambda event: event.time) for name, group in found.items()}
