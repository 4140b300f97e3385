"""Making another owner's TPUs ours, which only an admin may ask for."""

from functools import partial

from slurm_tpu.cloud.backend import CloudError
from slurm_tpu.config.model import Config
from slurm_tpu.core import labels
from slurm_tpu.core.cloud import EVERY_ZONE
from slurm_tpu.core.events import Event, Kind
from slurm_tpu.core.site import Site
from slurm_tpu.core.view import Holding, take_inventory
from slurm_tpu.engine import survey
from slurm_tpu.engine.ports import Ports
from slurm_tpu.errors import Error

_PATIENCE = 300


def candidates(config: Config, site: Site, ports: Ports) -> list[Holding]:
    """Those that slurm-tpu made under our cluster_name or for our owner, but not both."""
    projects = {*config.projects, *ports.cache.read(ports.runtime.now()).projects}
    everywhere = [(project, EVERY_ZONE) for project in sorted(projects)]
    cloud = survey.list_locations(ports.cloud, ports.runtime, everywhere)
    for (project, zone), fault in cloud.blind.items():
        raise Error(f"cannot list TPUs in {project} (zone {zone}): {fault.message}")
    return [
        found
        for group in take_inventory(cloud, config, site.owner).strangers.values()
        for found in group
        if _was_ours(found, config.cluster_name, site.owner)
    ]


def adopt(holdings: list[Holding], config: Config, site: Site, ports: Ports) -> dict[str, str]:
    """Returns why not, for each that could not be adopted."""
    ours = {labels.CLUSTER: config.cluster_name, labels.OWNER: site.owner}
    causes = ports.runtime.gather([partial(_adopt, found, ours, ports) for found in holdings])
    outcomes = list(zip(holdings, causes, strict=True))
    now = ports.runtime.now()
    ports.ledger.append(
        [
            Event(now, h.ref.name, Kind.ADOPTED, f"from {h.labels[labels.OWNER]}", zone=h.ref.zone)
            for h, cause in outcomes
            if not cause
        ]
    )
    return {found.ref.name: cause for found, cause in outcomes if cause}


def _was_ours(found: Holding, cluster_name: str, owner: str) -> bool:
    its_cluster, its_owner = found.labels.get(labels.CLUSTER), found.labels.get(labels.OWNER)
    if not its_cluster or not its_owner or (its_cluster != cluster_name and its_owner != owner):
        return False
    return labels.is_ours(found.ref.name, found.labels, its_cluster, its_owner)


def _adopt(found: Holding, ours: dict[str, str], ports: Ports) -> str:
    """What cannot be relabelled is of no use to anyone, and holds quota, so it is deleted."""
    cloud, runtime = ports.cloud, ports.runtime
    try:
        if found.tpu and not found.dead:
            name = cloud.relabel(found.ref, found.labels | ours)
        else:
            name = cloud.withdraw(found.ref) if found.queue else cloud.delete(found.ref)
        deadline = runtime.now() + _PATIENCE
        while not (operation := cloud.get_operation(name)).done:
            if runtime.now() > deadline:
                return f"Google has not finished after {_PATIENCE} s; run this again"
            runtime.sleep(1)
    except CloudError as error:
        return str(error)
    return operation.fault.message if operation.fault else ""
