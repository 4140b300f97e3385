"""Quotas, each zone's stock and reservations, all counted in chips."""

from collections import defaultdict

from slurm_tpu.sandbox.emulator import status
from slurm_tpu.sandbox.emulator.resources import Demand, Grant, Key, Reservation
from slurm_tpu.sandbox.emulator.status import ApiError, Code

Pool = tuple[str, str | None]  # a zone, and one tier or all of them
Quota = tuple[
    str, str, bool
]  # a project, a zone or a region, and whether it is the preemptible quota


class ShortageError(ApiError):
    """There is no room now. A queued request may wait for some."""


class Capacity:
    """Chips in use and their limits, unlimited if unset. A reservation needs no quota or stock."""

    def __init__(self) -> None:
        self.stock: dict[Pool, int] = {}
        self.quotas: dict[Quota, int] = {}
        self.reservations: dict[Key, Reservation] = {}
        self._taken: defaultdict[Pool, int] = defaultdict(int)
        self._charged: defaultdict[Quota, int] = defaultdict(int)

    def charge(self, demand: Demand) -> None:
        if demand.reservation:
            return
        quota = _quota(demand)
        limit = self.quotas.get(quota)
        if limit is not None and self._charged[quota] + demand.chips > limit:
            kind = "" if demand.tier == "on_demand" else "Preemptible"
            raise ApiError(
                Code.RESOURCE_EXHAUSTED,
                f"Quota limit 'TPU{demand.family.replace('_', '')}{kind}"
                f"PerProjectPerZoneForTPUAPI' has been exceeded. "
                f"Limit: {limit} in zone {demand.zone}.",
            )
        self._charged[quota] += demand.chips

    def refund(self, demand: Demand) -> None:
        if not demand.reservation:
            self._charged[_quota(demand)] -= demand.chips

    def take(self, demand: Demand) -> Grant:
        if demand.reservation:
            reservation = self._find_room(demand, demand.reservation)
            reservation.in_use += demand.chips
            return Grant(demand, reservation)
        for pool in _pools(demand):
            if pool in self.stock and self._taken[pool] + demand.chips > self.stock[pool]:
                error = status.stockout(demand.zone)
                raise ShortageError(error.code, error.message)
        for pool in _pools(demand):
            self._taken[pool] += demand.chips
        return Grant(demand, None)

    def give_back(self, grant: Grant) -> None:
        if grant.reservation:
            grant.reservation.in_use -= grant.demand.chips
            return
        for pool in _pools(grant.demand):
            self._taken[pool] -= grant.demand.chips

    def _find_room(self, demand: Demand, wanted: Key) -> Reservation:
        visible = [
            each
            for key, each in self.reservations.items()
            if (key.project, key.zone) == (wanted.project, demand.zone)
            and wanted.name in (key.name, "-")
            and demand.project in (key.project, *each.consumers)
            and demand.block in ("", *each.blocks)
        ]
        if not visible:
            raise ApiError(Code.NOT_FOUND, "Reservation not found")
        usable = [each for each in visible if wanted.name != "-" or not each.needs_name]
        if not usable:
            raise ApiError(Code.INVALID_ARGUMENT, "A target reservation must be specified")
        if not demand.bound and any(each.calendar for each in usable):
            raise status.bad_request(
                "A calendar-mode reservation needs the provisioning model RESERVATION_BOUND"
            )
        for each in usable:
            if each.in_use + demand.chips <= each.chips:
                return each
        refusal = ShortageError if any(each.queues for each in usable) else ApiError
        raise refusal(Code.FAILED_PRECONDITION, "Insufficient reserved capacity. Contact support.")


def _quota(demand: Demand) -> Quota:
    where = demand.zone.rpartition("-")[0] if demand.regional else demand.zone
    return demand.project, where, demand.tier != "on_demand"


def _pools(demand: Demand) -> tuple[Pool, Pool]:
    return (demand.zone, None), (demand.zone, demand.tier)
