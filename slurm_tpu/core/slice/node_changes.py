"""Moving nodes between states, as measured on Slurm. An admin's Reason survives every change."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from slurm_tpu.core.model.actions import (
    ChangeNodes,
    NodeChange,
    SetAddresses,
    SetZone,
    SlurmAction,
)
from slurm_tpu.core.model.hosts import NO_REASON, Host, our_reason
from slurm_tpu.core.model.view import SliceView

Actions = tuple[SlurmAction, ...]


def change(how: NodeChange, hosts: Iterable[Host], reason: str | None = None) -> Actions:
    names = tuple(host.name for host in hosts)
    return (ChangeNodes(how, names, reason),) if names else ()


def mark(how: NodeChange, hosts: Iterable[Host], reason: str) -> Actions:
    """Makes a change for which Slurm demands a Reason. A host with an admin's Reason keeps that."""
    by_reason = defaultdict(list)
    for host in hosts:
        by_reason[host.reason if host.marked_by_admin else reason].append(host.name)
    return tuple(ChangeNodes(how, tuple(names), text) for text, names in by_reason.items())


def take_down(hosts: Sequence[Host], reason: str, placeholder_address: str) -> Actions:
    """Sets the hosts DOWN, which requeues or fails their job, and has Slurm call suspend."""
    rest = [host for host in hosts if not host.powering_down]
    return (
        *set_placeholder(
            (h for h in rest if h.address != placeholder_address), placeholder_address
        ),
        # A slurmd that calls would end a mere DOWN, and erase the admin's Reason with it.
        *mark(NodeChange.DRAIN, (h for h in rest if h.marked_by_admin and not h.drained), ""),
        *mark(NodeChange.DOWN, rest, reason),
        *change(NodeChange.POWER_DOWN, rest),
    )


def retire(hosts: Iterable[Host], reason: str) -> Actions:
    """Lets no new job start, and powers the hosts down once the present one has ended."""
    due = [h for h in hosts if not (h.power_down_pending and (h.drained or h.down))]
    due = [h for h in due if not h.powering_down and not h.asleep]
    return mark(NodeChange.POWER_DOWN_ASAP, due, reason)


def close(hosts: Iterable[Host], cause: str) -> Actions:
    """Drains the hosts that are awake, so that a job goes on and no other starts."""
    reason = our_reason(cause)
    free = (h for h in hosts if not (h.off or h.down or h.rebooting or h.marked_by_admin))
    due = (h for h in free if not h.drained or (h.marked_by_us and h.reason != reason))
    return change(NodeChange.DRAIN, due, reason)


def unmark(hosts: Sequence[Host]) -> Actions:
    """Undoes our own drains, and clears left-over Reasons as most versions of Slurm do themselves.

    No host gets two commands. If only the clearing went through, nothing would show that the drain
    is ours.
    """
    ours = [h for h in hosts if h.marked_by_us and h.drained and not h.down and not h.broken]
    ours = [host for host in ours if not host.power_down_pending and not host.rebooting]
    # `undrain` bars a host until it has registered again, so a job would wake another slice.
    idle = {h.name for h in ours if h.off or (h.registered and not h.allocated)}
    return (
        *make_available([host for host in ours if host.name in idle]),
        *change(NodeChange.UNDRAIN, (host for host in ours if host.name not in idle)),
        *change(NodeChange.CLEAR_REASON, (host for host in hosts if host.reason_is_spent)),
    )


def make_available(hosts: Sequence[Host]) -> Actions:
    """Lets jobs wake these powered-down hosts at once.

    `undrain` or `resume` would flag a drained host as not responding, and after its next restart
    slurmctld would give that host no job.
    """
    return (
        *change(NodeChange.IDLE, hosts, NO_REASON),
        *change(NodeChange.RESUME, (host for host in hosts if host.powering_down)),
    )


def ask_to_register(hosts: Iterable[Host]) -> Actions:
    """Has the idle hosts register again, which is all that `undrain` does to an open host.

    Slurm can miscount a node's exclusive jobs: when --no-kill takes the node from a job, and before
    23.11 on a reconfigure during an EpilogSlurmctld. After every later job it then takes the node
    for busy, until it next hears from it.
    """
    idle = (h for h in hosts if h.open and not h.allocated and "not_responding" not in h.flags)
    return change(NodeChange.UNDRAIN, (h for h in idle if not (h.closing or h.rebooting)))


def placeholders(hosts: Iterable[Host], address: str) -> Actions:
    """Gives an address to the hosts that have none.

    Some builds of slurmctld freeze for 10 s on each failed node whose name does not resolve.
    """
    return set_placeholder((host for host in hosts if not host.has_address), address)


def set_placeholder(hosts: Iterable[Host], address: str) -> Actions:
    names = tuple(host.name for host in hosts)
    return (SetAddresses(names, (address,) * len(names)),) if names else ()


def forget_addresses(view: SliceView) -> Actions:
    """Takes a departed TPU's addresses off its hosts, as Google gives them to other machines."""
    if not view.known or view.live or view.foreign:
        return ()
    placeholder = view.snapshot.config.slurm.placeholder_address
    stale = [h for h in view.hosts if h.has_address and h.address != placeholder]
    # Any update erases the Reason of a host that is neither drained nor down.
    safe = [h for h in stale if h.drained or h.down or not h.reason]
    return set_placeholder((host for host in safe if not host.registered), placeholder)


def correct_addresses(view: SliceView) -> Actions:
    """Gives each host that is up or booting the address that it has on the slice's TPU."""
    addresses = view.cloud_slice.addresses if view.cloud_slice else ()
    if len(addresses) != len(view.host_names):
        return ()
    wanted = dict(zip(view.host_names, addresses, strict=True))
    wrong = tuple(
        host.name
        for host in view.hosts
        if host.address != wanted[host.name] and (host.registered or host.waking)
    )
    return (SetAddresses(wrong, tuple(wanted[name] for name in wrong)),) if wrong else ()


def set_zone(hosts: Iterable[Host], zone: str) -> Actions:
    """Tells Slurm the hosts' zone, except where the update would erase an admin's Reason."""
    safe = (host for host in hosts if host.drained or host.down or not host.marked_by_admin)
    names = tuple(host.name for host in safe if host.zone != zone)
    return (SetZone(names, zone),) if names else ()
