"""Checks the pools against the reservations that they stand for, and Slurm's licenses for them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from slurm_tpu.checks.finding import SLURM, Finding, error_at, note, ok, warning, warning_at
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute.api import ComputeApi
from slurm_tpu.config.model import CapacityEntry, Config, Nodeset, Reservation, Tier
from slurm_tpu.config.resources import ANY_RESERVATION, pool_name_for
from slurm_tpu.core.model.pools import licenses
from slurm_tpu.slurm import version
from slurm_tpu.slurm.render.settings import RECLAIM_LICENSES, preempts
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.worker.protocol import split_licenses


class _Source(Struct, frozen=True):
    """The reserved chips that a capacity entry draws on in one zone."""

    reservation: Reservation
    zone: str
    generation: str  # set only if the entry names no reservation, and so takes any that matches

    def __str__(self) -> str:
        named = self.reservation
        name = "/".join(filter(None, (named.name, named.block)))
        what = f"the {self.generation} reservations" if self.generation else f"reservation {name}"
        return f"{what} in {named.project}, {self.zone}"


class _Use(Struct, frozen=True):
    """One zone of one capacity entry."""

    nodeset: Nodeset
    entry: CapacityEntry
    source: _Source | None  # None if the entry is not of kind reservation


def check_pools(config: Config, cloud: ComputeApi | None) -> Iterator[Finding]:
    """Checks the pools. Given a `cloud`, it also compares their sizes with the reservations'."""
    uses = list(_uses(config))
    by_source: dict[_Source, list[_Use]] = defaultdict(list)
    for use in uses:
        if use.source:
            by_source[use.source].append(use)
    shared = {
        source: users
        for source, users in by_source.items()
        if len(_nodeset_names(users)) > 1 or any(user.entry.pool for user in users)
    }
    sizes = {source: _reserved_chips(cloud, source) for source in shared} if cloud else {}
    for name in config.pools:
        yield from _pool_membership(config, name, [use for use in uses if use.entry.pool == name])
    for source, users in shared.items():
        yield from _uses_outside_pool(config, source, users, sizes.get(source))
    for sources, names in _pools_by_sources(uses).items() if cloud else ():
        yield _compare_sizes(
            config, names, {each: sizes[each] for each in sorted(sources, key=str)}
        )


def parse_licenses(text: str) -> Counter[str]:
    """Returns the count of each license in a value of Licenses."""
    counts: Counter[str] = Counter()
    for name, count in split_licenses(text):
        counts[name] += count
    return counts


def license_counts(target: Target) -> dict[str, int]:
    """Returns the count of each license that Slurm has after this render, the site's included."""
    ours = {each.name: each.count for each in licenses(target.config)}
    return {**parse_licenses(target.site.get("Licenses") or ""), **ours}


def taken_licenses(target: Target) -> Iterator[Finding]:
    """Refuses a license of the site's that has the name of one of ours."""
    line = target.site.line("Licenses")
    theirs = parse_licenses(target.site.get("Licenses") or "")
    for each in licenses(target.config):
        if line and each.name in theirs:
            message = f"the license {each.name} stands for the chips of the pool {each.pool}"
            yield error_at(line, message, "remove it from this line, as slurm-tpu writes its own")


def pool_hazards(target: Target) -> Iterator[Finding]:
    """Reports the site's settings that do not go with a pool's licenses."""
    yield from _too_few_licenses(target)
    site = target.site
    if not licenses(target.config):
        return
    if (line := site.line("SchedulerParameters")) and site.has(
        "SchedulerParameters", "bf_licenses"
    ):
        message = "under bf_licenses, a job that waits for a pool delays every job behind it"
        yield warning_at(line, message, "remove it, unless your own licenses need it")
    reclaims = site.has("PreemptParameters", RECLAIM_LICENSES)
    if (line := site.line("PreemptType")) and preempts(site) and not reclaims:
        message = "no job can preempt another while their pool is full"
        if target.version < version.RECLAIMS_LICENSES:
            yield warning_at(
                line, message, "upgrade Slurm to 23.02 or later, and run `slurm-tpu install`"
            )
        elif site.words("Licenses"):
            fix = f"set PreemptParameters={RECLAIM_LICENSES}, which holds for your licenses too"
            yield warning_at(line, message, fix)


def _uses(config: Config) -> Iterator[_Use]:
    for nodeset in config.nodesets:
        for entry in nodeset.active_capacity:
            yield from (_Use(nodeset, entry, _source(nodeset, entry, zone)) for zone in entry.zones)


def _source(nodeset: Nodeset, entry: CapacityEntry, zone: str) -> _Source | None:
    if entry.kind is not Tier.RESERVATION:
        return None
    named = entry.reservation or Reservation(project=nodeset.project_id, name=ANY_RESERVATION)
    generation = nodeset.accelerator.generation if named.name == ANY_RESERVATION else ""
    return _Source(named, zone, generation)


def _nodeset_names(uses: Iterable[_Use]) -> list[str]:
    return list(dict.fromkeys(use.nodeset.name for use in uses))


def _reserved_chips(cloud: ComputeApi, source: _Source) -> int | None:
    """Returns the size of a reservation, or None. `check_cloud` reports why a look-up fails."""
    named = source.reservation
    if named.name == ANY_RESERVATION or named.block:
        return None
    try:
        return cloud.reservation(named.project, source.zone, named.name).chips or None
    except CloudError:
        return None


def _pool_membership(config: Config, name: str, uses: list[_Use]) -> Iterator[Finding]:
    if not any(entry.pool == name for each in config.nodesets for entry in each.capacity):
        fix = f"add pool: {name} to the entries that draw on it, or remove it"
        yield warning(f"pool {name}", "no capacity entry names it, so it limits nothing", fix)
    generations = sorted({use.nodeset.accelerator.generation for use in uses})
    if len(generations) > 1:
        yield warning(
            f"pool {name}",
            f"it counts {' and '.join(generations)} chips alike, though a reservation or quota "
            "is for one generation",
            "give each generation a pool of its own, unless this one is only a limit",
        )


def _uses_outside_pool(
    config: Config, source: _Source, users: list[_Use], size: int | None
) -> Iterator[Finding]:
    pool = next((user.entry.pool for user in users if user.entry.pool), None)
    if pool is None:
        yield _suggest_pool(config, source, users, size)
        return
    for name in _nodeset_names(user for user in users if not user.entry.pool):
        yield warning(
            name,
            f"it draws on {source} outside pool {pool}, which may then count chips as free "
            "that are not",
            f"add pool: {pool} to its capacity entry for that reservation",
        )


def _suggest_pool(config: Config, source: _Source, users: list[_Use], size: int | None) -> Finding:
    name, entry = pool_name_for(source.reservation.name), users[0].entry
    while name in config.pools:
        name += "-2"
    pool = f"{name}: {{chips: {size or 'N'}}}"
    top = f"`{pool}` under pools" if config.pools else f"`pools: {{{pool}}}` at the top"
    unknown = "" if size else ", where N is the reservation's chips"
    named = (
        f"reservation: {_reservation_text(entry.reservation, users)}, " if entry.reservation else ""
    )
    return note(
        "pools",
        f"{', '.join(_nodeset_names(users))} share {source} with no pool, "
        "so idle slices of one can keep another's jobs waiting",
        f"add {top}{unknown}; then name it in each one's entry, as in "
        f"`capacity: [{{kind: reservation, {named}pool: {name}}}]`",
    )


def _reservation_text(named: Reservation, users: list[_Use]) -> str:
    """Returns the shortest name of the reservation that all these nodesets could write."""
    own = all(user.nodeset.project_id == named.project for user in users)
    short = own and named.name != ANY_RESERVATION
    owner = "" if short else f"projects/{named.project}/reservations"
    return "/".join(filter(None, (owner, named.name, named.block)))


def _pools_by_sources(uses: list[_Use]) -> dict[frozenset[_Source], list[str]]:
    """Groups the pools that draw only on reservations by those reservations.

    Several pools may divide the same reservations, so their chips are compared as a sum.
    """
    found: dict[frozenset[_Source], list[str]] = defaultdict(list)
    for name in dict.fromkeys(use.entry.pool for use in uses if use.entry.pool):
        sources = [use.source for use in uses if use.entry.pool == name]
        if all(sources):
            found[frozenset(filter(None, sources))].append(name)
    return found


def _compare_sizes(
    config: Config, names: list[str], sizes: Mapping[_Source, int | None]
) -> Finding:
    subject, what = f"pool {' + '.join(names)}", " and ".join(map(str, sizes))
    chips = sum(config.pools[name].chips for name in names)
    if None in sizes.values():
        return note(subject, f"its {chips} chips are unchecked, as the size of {what} is unknown")
    reserved = sum(filter(None, sizes.values()))
    if chips > reserved:
        message = f"its {chips} chips are more than the {reserved} of {what}"
        fix = f"lower its chips to {reserved}, or Google will refuse slices that fit the pool"
        return warning(subject, message, fix)
    if chips < reserved:
        message = f"it has {chips} of the {reserved} chips of {what}"
        return note(subject, message, f"raise its chips to {reserved}, unless others use the rest")
    return ok(subject, f"it has the {reserved} chips of {what}")


def _too_few_licenses(target: Target) -> Iterator[Finding]:
    for each in licenses(target.config):
        for nodeset in each.nodesets:
            if nodeset.accelerator.chips > each.count:
                message = (
                    f"static slices leave {each.count} chips of the pool {each.pool}, so every job "
                    f"on {nodeset.name}, which needs {nodeset.accelerator.chips}, is refused"
                )
                fix = f"raise pools.{each.pool}.chips, or keep fewer static slices"
                yield warning(SLURM, message, fix)
