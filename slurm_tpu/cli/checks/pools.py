"""Do the pools match the reservations that the nodesets draw on?"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from slurm_tpu.cli.checks.findings import Finding, note, ok, warning
from slurm_tpu.cli.new_config import pool_name_for
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.tpu.calls import TpuCalls
from slurm_tpu.config.model import CapacityEntry, Config, Nodeset, Reservation, Tier
from slurm_tpu.config.resources import ANY_RESERVATION


class ReservedChips(Struct, frozen=True):
    """What a reservation entry draws on in one zone."""

    reservation: Reservation
    zone: str
    generation: str  # where no reservation is named, as any that matches will do

    def __str__(self) -> str:
        named = self.reservation
        name = "/".join(filter(None, (named.name, named.block)))
        what = f"the {self.generation} reservations" if self.generation else f"reservation {name}"
        return f"{what} in {named.project}, {self.zone}"


class _Draw(Struct, frozen=True):
    nodeset: Nodeset
    entry: CapacityEntry
    source: ReservedChips | None  # None: the entry is of another kind


def check_pools(config: Config, cloud: TpuCalls | None) -> Iterator[Finding]:
    """Check the pools. With a `cloud`, also read the size of each reservation that matters."""
    draws = list(_draws(config))
    by_source: dict[ReservedChips, list[_Draw]] = defaultdict(list)
    for draw in draws:
        if draw.source:
            by_source[draw.source].append(draw)
    shared = {
        source: users
        for source, users in by_source.items()
        if len(_names(users)) > 1 or any(user.entry.pool for user in users)
    }
    sizes = {source: _size(cloud, source) for source in shared} if cloud else {}
    for name in config.pools:
        yield from _members(config, name, [draw for draw in draws if draw.entry.pool == name])
    for source, users in shared.items():
        yield from _sharing(config, source, users, sizes.get(source))
    for sources, names in _reserved_pools(draws).items() if cloud else ():
        yield _compared(config, names, {each: sizes[each] for each in sorted(sources, key=str)})


def _draws(config: Config) -> Iterator[_Draw]:
    for nodeset in config.nodesets:
        for entry in (entry for entry in nodeset.capacity if entry.max_slices != 0):
            yield from (
                _Draw(nodeset, entry, _source(nodeset, entry, zone)) for zone in entry.zones
            )


def _source(nodeset: Nodeset, entry: CapacityEntry, zone: str) -> ReservedChips | None:
    if entry.kind is not Tier.RESERVATION:
        return None
    named = entry.reservation or Reservation(project=nodeset.project_id, name=ANY_RESERVATION)
    generation = nodeset.accelerator.generation if named.name == ANY_RESERVATION else ""
    return ReservedChips(named, zone, generation)


def _names(draws: Iterable[_Draw]) -> list[str]:
    return list(dict.fromkeys(draw.nodeset.name for draw in draws))


def _size(cloud: TpuCalls, source: ReservedChips) -> int | None:
    """Its chips, if they can be read. Each nodeset's own check says why a look-up fails."""
    named = source.reservation
    if named.name == ANY_RESERVATION or named.block:
        return None
    try:
        return cloud.reservation(named.project, source.zone, named.name).chips or None
    except CloudError:
        return None


def _members(config: Config, name: str, draws: list[_Draw]) -> Iterator[Finding]:
    if not any(entry.pool == name for each in config.nodesets for entry in each.capacity):
        fix = f"add pool: {name} to the entries that draw on it, or remove it"
        yield warning(f"pool {name}", "no capacity entry names it, so it limits nothing", fix)
    generations = sorted({draw.nodeset.accelerator.generation for draw in draws})
    if len(generations) > 1:
        yield warning(
            f"pool {name}",
            f"it counts {' and '.join(generations)} chips alike, though a reservation or quota "
            "is for one generation",
            "give each generation a pool of its own, unless this one is only a limit",
        )


def _sharing(
    config: Config, source: ReservedChips, users: list[_Draw], size: int | None
) -> Iterator[Finding]:
    pool = next((user.entry.pool for user in users if user.entry.pool), None)
    if pool is None:
        yield _suggestion(config, source, users, size)
        return
    for name in _names(user for user in users if not user.entry.pool):
        yield warning(
            name,
            f"it draws on {source} outside pool {pool}, which may then count chips as free "
            "that are not",
            f"add pool: {pool} to its capacity entry for that reservation",
        )


def _suggestion(
    config: Config, source: ReservedChips, users: list[_Draw], size: int | None
) -> Finding:
    name, entry = pool_name_for(source.reservation.name), users[0].entry
    while name in config.pools:
        name += "-2"
    pool = f"{name}: {{chips: {size or 'N'}}}"
    top = f"`{pool}` under pools" if config.pools else f"`pools: {{{pool}}}` at the top"
    unknown = "" if size else ", where N is the reservation's chips"
    named = f"reservation: {_written(entry.reservation, users)}, " if entry.reservation else ""
    return note(
        "pools",
        f"{', '.join(_names(users))} share {source} with no pool, so idle slices of one can keep "
        "another's jobs waiting",
        f"add {top}{unknown}; then name it in each one's entry, as in "
        f"`capacity: [{{kind: reservation, {named}pool: {name}}}]`",
    )


def _written(named: Reservation, users: list[_Draw]) -> str:
    """The reservation as each of these nodesets could write it."""
    own = all(user.nodeset.project_id == named.project for user in users)
    short = own and named.name != ANY_RESERVATION
    owner = "" if short else f"projects/{named.project}/reservations"
    return "/".join(filter(None, (owner, named.name, named.block)))


def _reserved_pools(draws: list[_Draw]) -> dict[frozenset[ReservedChips], list[str]]:
    """The pools that draw on reservations alone, by those. Several may divide the same ones."""
    found: dict[frozenset[ReservedChips], list[str]] = defaultdict(list)
    for name in dict.fromkeys(draw.entry.pool for draw in draws if draw.entry.pool):
        sources = [draw.source for draw in draws if draw.entry.pool == name]
        if all(sources):
            found[frozenset(filter(None, sources))].append(name)
    return found


def _compared(
    config: Config, names: list[str], sizes: Mapping[ReservedChips, int | None]
) -> Finding:
    subject, what = f"pool {' + '.join(names)}", " and ".join(map(str, sizes))
    chips = sum(config.pools[name].chips for name in names)
    if None in sizes.values():
        return note(subject, f"its {chips} chips are unchecked, as the size of {what} is unknown")
    reserved = sum(filter(None, sizes.values()))
    if chips > reserved:
        message = f"its {chips} chips are more than the {reserved} of {what}"
        fix = f"lower its chips to {reserved}, or Google will refuse slices that it has room for"
        return warning(subject, message, fix)
    if chips < reserved:
        message = f"it has {chips} of the {reserved} chips of {what}"
        return note(subject, message, f"raise its chips to {reserved}, unless others use the rest")
    return ok(subject, f"it has the {reserved} chips of {what}")
