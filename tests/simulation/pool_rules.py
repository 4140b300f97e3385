"""What must hold of a pool in every history, judged from the truth."""

from slurm_tpu.config import accelerators
from slurm_tpu.core.model.actions import ChangeNodes, NodeChange
from slurm_tpu.core.model.labels import entry_label
from slurm_tpu.core.model.slices import all_slices
from tests.simulation.rules import labels_of, require, spec_of


def chips_held(world):
    """By slice. Each history's config has one kind of entry in its pool, in any zone."""
    entries = {
        n.name: {entry_label(r) for r in n.capacity if r.pool} for n in world.config.nodesets
    }
    held = {}
    for name, places in world.watch.holdings().items():
        for each in places.values():
            marks = labels_of(each)
            ours = marks["slurm_tpu_owner"] == world.site.owner
            if ours and marks["slurm_tpu_rung"] in entries.get(marks["slurm_tpu_nodeset"], ()):
                chips = accelerators.find(spec_of(each).accelerator_type).chips
                held[name] = held.get(name, 0) + chips
    return held


def is_not_exceeded(world, order):
    # With neither a record nor a true listing, nothing says what is in use.
    watch = world.watch
    unknowable = (watch.cache_losses or world.former_owners) and watch.listing_lied
    if order.entry.pool and not unknowable:
        within = sum(chips_held(world).values()) <= world.config.pools[order.entry.pool].chips
        require(within, "no pool is exceeded")


def only_idle_slices_make_way(world, action, actor):
    asap = isinstance(action, ChangeNodes) and action.change is NodeChange.POWER_DOWN_ASAP
    # scontrol has no "unless a job has started since I looked". Such a job runs to its end.
    if not asap or "chips of pool" not in action.reason or world.watch.races > actor.races:
        return
    static = {host for s in all_slices(world.config).values() if s.static for host in s.hosts}
    for host in world.slurm.hosts(action.hosts).values():
        kept = host.kept_until > world.clock() and host.name in world.serving
        needed = host.allocated or host.name in static or kept
        require(not needed, "no busy, static or kept slice makes way")


def no_job_waits_for_idle_chips(world):
    """After a pass that met no fault, idle slices are left only if every waiting job has enough."""
    if not world.config.pools or not world.config.tpu:
        return
    slices, held = all_slices(world.config).values(), chips_held(world)
    hosts = {each.name: list(world.slurm.hosts(each.hosts).values()) for each in slices}
    if any(host.reason and not host.closing for some in hosts.values() for host in some):
        return  # drains, keeps and benches change what can be had
    tpus, paused = world.watch.holdings(), world.paused()
    waiting = [
        each
        for each in slices
        if each.nodeset.only_pool and each.nodeset.name not in paused and each.name not in tpus
        if all(host.waking and host.allocated for host in hosts[each.name])
        if "chips of pool" in world.slurm.nodes[each.name].job.comment
    ]
    staying = [each for each in slices if _keeps_its_chips(each, hosts[each.name])]
    idle = [e for e in staying if not e.static and not any(h.allocated for h in hosts[e.name])]
    supply = world.config.pools["big"].chips - sum(held.get(each.name, 0) for each in staying)
    short = waiting and sum(each.nodeset.accelerator.chips for each in waiting) > supply
    require(not (short and any(e.name in held for e in idle)), "no job waits for idle chips")


def _keeps_its_chips(slice_, hosts):
    """One that boots with no job will make way once it is up."""
    return slice_.static or any(h.allocated for h in hosts) or all(h.open for h in hosts)
