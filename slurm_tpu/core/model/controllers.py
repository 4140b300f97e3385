"""Where hosts look for slurmctld, which slurm.conf says unless `slurm.controller` does."""

from msgspec.structs import replace

from slurm_tpu.config.model import THE_CONTROLLER, Config, Nodeset
from slurm_tpu.core.model.site import Site


def in_slurm_conf(site: Site) -> tuple[str, ...]:
    """Returns each of the site's controllers as HOST:PORT, in the order that Slurm tries them."""
    return tuple(_endpoint(each.name, site.port) for each in site.controllers)


def for_hosts(config: Config, site: Site) -> tuple[str, ...]:
    """Returns `slurm.controller`, and then each of the site's controllers that it leaves out.

    An entry that slurm.conf does not know is another name for the controller at its position.
    """
    names = [each.name.lower() for each in site.controllers]
    positions = {each.address: n for n, each in enumerate(site.controllers)}
    positions |= {name: n for n, name in enumerate(names)}
    written = config.slurm.controller
    covered = {positions.get(_host(each).strip("[]").lower(), n) for n, each in enumerate(written)}
    return (*written, *(each for n, each in enumerate(in_slurm_conf(site)) if n not in covered))


def as_if_written(
    config: Config, nodeset: Nodeset, endpoints: tuple[str, ...]
) -> tuple[Config, Nodeset]:
    """Returns the config and nodeset that these endpoints give, if `slurm.controller` is unset."""
    if config.slurm.controller or not endpoints:
        return config, nodeset
    shares = tuple(
        replace(share, server_ip=_host(endpoints[0]))
        if share.server_ip == THE_CONTROLLER
        else share
        for share in nodeset.network_storage
    )
    slurm = replace(config.slurm, controller=endpoints)
    return replace(config, slurm=slurm), replace(nodeset, network_storage=shares)


def spellings(site: Site) -> list[tuple[str, ...]]:
    """Returns the values of `slurm.controller` that only repeat slurm.conf.

    The primary of `SlurmctldHost=NAME(ADDRESS)` may be written in either way.
    """
    endpoints = in_slurm_conf(site)
    return [endpoints, (_endpoint(site.primary, site.port), *endpoints[1:])]


def _endpoint(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _host(endpoint: str) -> str:
    return endpoint.rpartition(":")[0]
