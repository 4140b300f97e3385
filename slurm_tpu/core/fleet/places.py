"""The places on a nodeset's capacity ladder."""

from msgspec import Struct

from slurm_tpu.config.model import Nodeset, Rung
from slurm_tpu.core.values import labels


class Place(Struct, frozen=True):
    """One zone of one rung."""

    rung: Rung
    zone: str
    label: str  # the rung's, as TPUs carry it
    key: str  # shared by nodesets that compete for the same capacity


def ladder(nodeset: Nodeset) -> list[Place]:
    """Its places, in the order in which they are tried."""
    places = []
    for rung in nodeset.capacity:
        label = labels.rung_label(rung)
        for zone in rung.zones:
            how = f"{label}/queued" if rung.queued else label
            key = f"{nodeset.project_id}/{zone}/{nodeset.accelerator.name}/{how}"
            places.append(Place(rung, zone, label, key))
    return places
