"""Checks the pools against the reservations that they stand for, and Slurm's licenses for them."""

import math
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping

from msgspec import Struct

from slurm_tpu.checks.finding import SLURM, Finding, error_at, note, ok, warning, warning_at
from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.cloud.compute.api import ComputeApi
from slurm_tpu.config.document import Invalid
from slurm_tpu.config.model import CapacityEntry, Config, Nodeset, Reservation, Tier
from slurm_tpu.config.resources import ANY_RESERVATION, pool_name_for
from slurm_tpu.config.slurm_options import time_limit
from slurm_tpu.core.model.pools import licenses
from slurm_tpu.slurm.render import guard, nodes
from slurm_tpu.slurm.render.target import Target
from slurm_tpu.worker.protocol import split_licenses

_BF_WINDOW = re.compile(r"bf_window=([0-9]{1,9})", re.IGNORECASE)
_DEFAULT_BF_WINDOW = 1440  # minutes
_LONGEST_BF_WINDOW = 43200  # that Slurm accepts
_HOLDS_BACK = "the reconciler then holds smaller jobs back until the large one has its chips"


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
    """Reports what keeps Slurm from handing out a pool's chips in order of priority."""
    yield from _too_few_licenses(target)
    if not (limits := _time_limits(target)):
        return
    if (line := target.site.line("SchedulerType")) and not target.has_backfill:
        message = "without backfill, small jobs can take a pool's licenses ahead of a large one"
        yield warning_at(line, message, "set SchedulerType=sched/backfill")
    else:
        yield from _unlimited_jobs(limits)
        yield from _short_window(target, limits)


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


def _unlimited_jobs(limits: dict[str, float]) -> Iterator[Finding]:
    if unlimited := [name for name, minutes in limits.items() if math.isinf(minutes)]:
        yield note(
            SLURM,
            f"jobs on {', '.join(unlimited)} have no time limit unless they give one, so Slurm "
            f"cannot plan a start for a large job that waits for their chips, and {_HOLDS_BACK}",
            "set DefaultTime or MaxTime on those partitions (partition_conf), which lets Slurm "
            "run short jobs in the gap instead",
        )


def _short_window(target: Target, limits: dict[str, float]) -> Iterator[Finding]:
    chosen = _BF_WINDOW.search(target.site.get("SchedulerParameters") or "")
    window = int(chosen[1]) if chosen else _DEFAULT_BF_WINDOW
    if longer := {name: each for name, each in limits.items() if window < each < math.inf}:
        wanted = math.ceil(max(longer.values()))
        fix = f"set bf_window={wanted} in SchedulerParameters, and render again"
        yield note(
            SLURM,
            f"jobs on {', '.join(longer)} may outlast bf_window ({window} minutes), beyond which "
            f"Slurm plans no start for a large job that waits for their chips, and {_HOLDS_BACK}",
            fix if wanted <= _LONGEST_BF_WINDOW else "lower their time limits to 30 days at most",
        )


def _time_limits(target: Target) -> dict[str, float]:
    """Returns the MaxTime of each pooled partition, or else its DefaultTime, in minutes."""
    values = {line.value: each for line, each in target.site.resolved("PartitionName").items()}
    for nodeset in target.nodesets:
        record = nodes.partition_record(target, nodeset)
        own = {key.lower(): value for key, value in record.items()}
        values[nodeset.name] = target.site.defaults("PartitionName") | own
    return {name: _time_limit(values[name]) for name in guard.partition_licenses(target)}


def _time_limit(partition: dict[str, str]) -> float:
    longest, usual = (_minutes(partition.get(key, "")) for key in ("maxtime", "defaulttime"))
    return usual if math.isinf(longest) else longest


def _minutes(text: str) -> float:
    try:
        return time_limit(text) / 60
    except Invalid:
        return math.inf
