"""Finds and loads the config. Loading gives a Config, or an error that lists every problem."""

import os
from pathlib import Path

from msgspec.structs import replace

from slurm_tpu.config import keys, resources, storage
from slurm_tpu.config.document import ProblemList, did_you_mean, parse_document, read_file
from slurm_tpu.config.model import (
    THE_CONTROLLER,
    Api,
    Auth,
    Config,
    Endpoints,
    Limits,
    Nodeset,
    Pool,
    SlurmSettings,
    Timeouts,
)
from slurm_tpu.config.nodeset import Inherited, resolve_nodeset
from slurm_tpu.config.shapes import Position, Section

FILE_NAME = "slurm-tpu.yaml"
DEFAULT_PATH = Path("/etc/slurm") / FILE_NAME
_MAX_TPU_ID = 63
_MAX_GROUP_NAME = 58  # the names of an instance group's VMs are five characters longer


def find_config(explicit: str | None) -> Path:
    """Returns the config's path. A path that was asked for is returned even if it is missing."""
    named = explicit or os.environ.get("SLURM_TPU_CONFIG")
    if named:
        return Path(named).absolute()
    slurm_conf = os.environ.get("SLURM_CONF")
    if not slurm_conf:
        return DEFAULT_PATH
    beside = Path(slurm_conf).absolute().parent / FILE_NAME
    return DEFAULT_PATH if _is_missing(beside) and not _is_missing(DEFAULT_PATH) else beside


def load_config(path: Path) -> Config:
    data = read_file(path, if_missing="write one with slurm-tpu init, or pass --config")
    return parse_config(data, str(path))


def parse_config(text: str | bytes, source: str = "config") -> Config:
    top, config = _read(text, source)
    storage.refuse_key_on_bucket(top.section("auth"), config.nodesets)
    top.place.report.raise_if_any()
    return config


def load_for_releasing(path: Path) -> Config:
    """Loads a stored config even if new TPUs would be unsafe, so that its TPUs can be released."""
    top, config = _read(read_file(path), str(path))
    top.place.report.raise_if_any()
    return config


def _is_missing(path: Path) -> bool:
    """Returns whether the file is known not to exist. A closed folder may still hold it."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError | NotADirectoryError)
    return False


def _read(text: str | bytes, source: str) -> tuple[Section, Config]:
    report = ProblemList(source)
    root = parse_document(text, report)
    if not isinstance(root.value, dict):
        cause = "the file is empty" if root.unset else "expected 'key: value' lines"
        raise report.fatal(root.line, cause, "slurm-tpu init writes a first config")
    top = keys.CONFIG.read(root, Position(report, root.line, ""))
    return top, _config(top)


def _config(top: Section) -> Config:
    slurm = top.section("slurm").build(SlurmSettings)
    timeouts = top.section("timeouts").build(Timeouts)
    controller = slurm.controller[0].rpartition(":")[0] if slurm.controller else THE_CONTROLLER
    shares = storage.shares(top, controller)
    storage.refuse_collisions(shares, {})
    project = top.get("project_id", "") if top.written("project_id") else None
    prices = top.section("prices").values
    nodesets = _nodesets(top, Inherited(project, timeouts, controller, tuple(shares.values())))
    return top.build(
        Config,
        pools=_pools(top, dict(zip(top.get("nodesets", ()), nodesets, strict=True))),
        cluster_name=top.get("cluster_name", ""),
        slurm=slurm,
        auth=_auth(top),
        nodesets=nodesets,
        endpoints=_endpoints(top.section("endpoints"), nodesets),
        timeouts=timeouts,
        limits=top.section("limits").build(Limits),
        prices={generation: tiers.values for generation, tiers in prices.items()},
    )


def _auth(top: Section) -> Auth:
    section = top.section("auth")
    if len(section.places) > 1:
        fix = "keep one, or remove auth, and the controller hands the key to each host"
        top.refuse("auth", f"{' and '.join(section.places)} cannot be set together", fix)
    # A project_id that was refused is not also missing.
    project = top.get("project_id", "refused" if top.written("project_id") else "")
    secrets = {
        key: section.resolve(key, resources.secret, project) or ""
        for key in ("munge_key_secret", "slurm_key_secret")
    }
    return section.build(Auth, **secrets)


def _endpoints(section: Section, nodesets: tuple[Nodeset, ...]) -> Endpoints:
    computes = any(Api.COMPUTE in nodeset.apis for nodeset in nodesets)
    for key in ("tpu_grpc", "compute") if computes else ("tpu_grpc",):
        if section.get("insecure") and not section.written(key):
            section.refuse("insecure", "Google's API needs TLS and credentials", f"set {key} too")
    urls = {
        key: url.rstrip("/")
        for key, url in section.pick("tpu_rest", "compute", "secret_manager").items()
    }
    for key, url in urls.items():
        if url.startswith("http:") and not section.get("insecure"):
            fix = "use https, or set insecure: true for an emulator"
            section.refuse(key, "http would send credentials in plain text", fix)
    return section.build(Endpoints, **urls)


def _nodesets(top: Section, inherited: Inherited) -> tuple[Nodeset, ...]:
    sections: tuple[Section, ...] = top.get("nodesets", ())
    resolved = [resolve_nodeset(section, inherited) for section in sections]
    nodesets = [nodeset for nodeset, _ in resolved]
    _check_names(top.get("cluster_name", ""), dict(zip(sections, nodesets, strict=True)))
    total = sum(nodeset.node_count for nodeset in nodesets)
    if total > keys.MAX_NODES:
        top.refuse("nodesets", f"{total:,} nodes are over the limit of {keys.MAX_NODES:,}")
    vms = storage.attachments(nodesets)
    return tuple(
        replace(nodeset, data_disks=storage.share_disks(disks, nodeset.accelerator.hosts, vms))
        for nodeset, disks in resolved
    )


def _check_names(cluster_name: str, nodesets: dict[Section, Nodeset]) -> None:
    """Refuses a nodeset name that is repeated, or too long for a TPU's id.

    The index follows the last hyphen, so distinct nodesets never share a node's name.
    """
    first: dict[str, Section] = {}
    for section, nodeset in nodesets.items():
        if nodeset.name and first.setdefault(nodeset.name, section) is not section:
            line = first[nodeset.name].place.line
            cause = f"{nodeset.name} also names the nodeset on line {line}"
            section.refuse("nodeset_name", cause, "rename one")
        longest = len(f"{cluster_name}-{nodeset.name}-{max(nodeset.node_count - 1, 0)}")
        grouped = Api.COMPUTE in nodeset.apis and nodeset.accelerator.hosts > 1
        if longest > (limit := _MAX_GROUP_NAME if grouped else _MAX_TPU_ID):
            cause = f"node names would reach {longest} characters, and a TPU's id takes {limit}"
            section.refuse("nodeset_name", cause, "shorten it or cluster_name")


def _pools(top: Section, nodesets: dict[Section, Nodeset]) -> dict[str, Pool]:
    written = top.section("pools")
    sizes = {name: each.get("chips") for name, each in written.values.items()}
    pools = {name: Pool(chips=chips) for name, chips in sizes.items() if chips}
    for section, nodeset in nodesets.items():
        for entry in (entry for entry in section.get("capacity", ()) if entry.get("pool")):
            _check_pool_of_entry(entry, nodeset, written, pools)
        _check_entries_agree_on_pool(section, nodeset)
    for name, pool in pools.items():
        static = sum(each.static_chips for each in nodesets.values() if each.only_pool == name)
        if static > pool.chips:
            cause = f"has {pool.chips} chips, and the static slices in it need {static}"
            written.refuse(name, cause, "raise it, or lower node_count_static")
    return pools


def _check_pool_of_entry(
    entry: Section, nodeset: Nodeset, written: Section, pools: dict[str, Pool]
) -> None:
    name, accelerator = entry.get("pool"), nodeset.accelerator
    if not written.written(name):
        add = f"add pools: {{{name}: {{chips: N}}}} at the top"
        entry.refuse("pool", f"there is no pool {name}", did_you_mean(name, written.places) or add)
    elif name in pools and accelerator.chips > pools[name].chips and entry.get("max_slices") != 0:
        needs = f"a {accelerator.name} needs {accelerator.chips}"
        cause = f"{name} has {pools[name].chips} chips, and {needs}"
        entry.refuse("pool", cause, "raise the pool's chips, or remove this entry")


def _check_entries_agree_on_pool(section: Section, nodeset: Nodeset) -> None:
    """Refuses two entries that differ only in their pool, as their TPUs would look the same."""
    seen: dict[tuple[object, ...], str] = {}
    for entry in nodeset.capacity:
        for zone in entry.zones:
            source = (entry.kind, entry.reservation, entry.api, zone)
            if seen.setdefault(source, entry.pool) != entry.pool:
                cause = f"two {entry.kind.value} entries in {zone} differ in their pool"
                section.refuse("capacity", cause, "give both the same, or remove one")
