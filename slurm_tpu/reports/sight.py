"""A snapshot in which any of the three sources may be missing."""

from functools import cached_property

from msgspec import Struct, structs

from slurm_tpu.core.fleet import Fleet
from slurm_tpu.core.plan import Plan, plan
from slurm_tpu.core.rollout import take_turns
from slurm_tpu.core.snapshot import Snapshot
from slurm_tpu.core.stalls import Stall, review_queue
from slurm_tpu.core.view import Inventory, View, build_views, take_inventory, view_of_stranger

SLURM, CACHE, CLOUD = "slurm", "cache", "cloud"


class Sight(Struct, frozen=True, dict=True):
    snapshot: Snapshot  # empty where a source is missing
    missing: dict[str, str] = {}  # source -> why; of the cloud, perhaps only some zones

    @cached_property
    def inventory(self) -> Inventory:
        snapshot = self.snapshot
        return take_inventory(snapshot.cloud, snapshot.config, snapshot.site.owner)

    @cached_property
    def views(self) -> list[View]:
        views = build_views(self.snapshot, self.inventory)
        return views if SLURM in self.missing else take_turns(views, self.fleet)

    @cached_property
    def unmanaged(self) -> list[View]:
        """TPUs that this controller made, and that the config no longer claims."""
        found = self.inventory.unmanaged(self.snapshot.site.owner)
        return [view_of_stranger(self.snapshot, each) for each in found]

    @cached_property
    def stalls(self) -> tuple[Stall, ...]:
        return review_queue(self.snapshot, self.views).stalls

    @cached_property
    def fleet(self) -> Fleet:
        return Fleet(self.snapshot, self.inventory)

    @cached_property
    def forecast(self) -> Plan | None:
        """What the planner would do now, if a second look changed nothing."""
        if SLURM in self.missing:
            return None
        names = frozenset(view.name for view in self.views)
        cloud = structs.replace(self.snapshot.cloud, confirmed=names)
        return plan(structs.replace(self.snapshot, cloud=cloud))
