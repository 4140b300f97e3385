"""Who the running controller is, and what its workers need from it."""

import hashlib

from msgspec import Struct

from slurm_tpu.config.model import Auth, Nodeset
from slurm_tpu.core.model.scheduling import Partition, Preemption
from slurm_tpu.worker.protocol import RUN_BY_ROOT


class Access(Struct, frozen=True):
    """Who may use a file that not every user can read."""

    mode: int
    uid: int
    gid: int


class Hook(Struct, frozen=True):
    """A script that Slurm runs on compute nodes."""

    key: str  # as slurm.conf spells it: Prolog, TaskEpilog and so on
    path: str  # as slurm.conf names it, with any glob expanded
    content: bytes | None  # None: not on the controller, so the image must bring it
    private: Access | None = None

    @property
    def run_by_root(self) -> bool:
        return self.key in RUN_BY_ROOT


class Include(Struct, frozen=True):
    """A file of Slurm's configuration that slurmctld does not send to workers."""

    path: str  # absolute, or relative to slurm.conf's folder
    content: bytes  # without its comments and secrets
    private: Access | None = None
    spare: bool = False  # the primary controller sends it, but a backup does not


class Controller(Struct, frozen=True):
    """A host at which slurm.conf tells slurmd to find slurmctld."""

    name: str  # which may be an address
    address: str  # as the controller resolves it; empty: to nothing that a worker could use


class Trust(Struct, frozen=True):
    """The public values, derived from the key, by which hosts and controller know each other."""

    certificate: str
    ticket: str


class Site(Struct, frozen=True):
    """The running Slurm's identity and settings, and the files that hosts need from it."""

    cluster_name: str  # Slurm's ClusterName
    primary: str  # the first SlurmctldHost, without its address
    slurm_user: str
    slurm_uid: int
    version: tuple[int, int]  # (22, 5)
    hooks: tuple[Hook, ...] = ()
    spool_dir: str = "/var/spool/slurmd"  # SlurmdSpoolDir as written, %n and all
    munge_socket: str = ""  # from AuthInfo; empty: munge's default
    reboot_program: str = ""
    # What the running Slurm was rendered for, which an edit of the config does not change.
    never_suspended: frozenset[str] | None = None  # SuspendExcNodes; None: not known
    partitions: dict[str, Partition] = {}
    includes: tuple[Include, ...] = ()
    controllers: tuple[Controller, ...] = ()  # the primary, then its backups
    port: int = 6817  # the first of SlurmctldPort
    preemption: Preemption = Preemption.NONE
    exempt_time: float = 0  # PreemptExemptTime, in seconds
    conf_dir: str = "/etc/slurm"
    auth: str = "munge"  # or slurm, as in AuthType
    trust: Trust | None = None  # None: the key was not read
    key_error: str = ""  # why the key could not be read
    hook_settings: tuple[tuple[str, str], ...] = ()  # each key, with its path or pattern
    unread: tuple[str, ...] = ()  # the hooks, included files and names whose read failed
    plugin_dirs: tuple[str, ...] = ()  # PluginDir, if slurm.conf sets it
    scratch_dirs: tuple[str, ...] = ()  # TmpFS and sbcast's DestDir, as written

    @property
    def files(self) -> tuple[Hook | Include, ...]:
        """The hooks and included files that we bring to hosts. Slurm sends a hook with no path."""
        return (*(hook for hook in self.hooks if hook.path.startswith("/")), *self.includes)

    def needs_link(self, auth: Auth) -> bool:
        """Returns whether a booting host has to wait for the controller to dial it."""
        return auth.handed_over or any(file.private for file in self.files)

    def link_error(self, auth: Auth) -> str:
        """Returns why booting hosts that need the link could not be served, if they could not."""
        return self.key_error if self.needs_link(auth) else ""

    @property
    def owner(self) -> str:
        return owner_hash(self.cluster_name, self.primary)

    def fits(self, nodeset: Nodeset) -> bool:
        """Returns whether Slurm has the config's slice size for the nodeset, as far as is known."""
        return self.slice_size(nodeset.name) in (None, 1, nodeset.accelerator.hosts)

    def slice_size(self, partition: str) -> int | None:
        """Returns the fewest of the partition's nodes that a job gets, or None if not known."""
        return self.partitions[partition].min_nodes if partition in self.partitions else None


def owner_hash(cluster_name: str, primary: str) -> str:
    """Returns the owner label, which tells our TPUs from those of a cluster of the same name."""
    return hashlib.sha256(f"{cluster_name}\0{primary}".lower().encode()).hexdigest()[:16]
