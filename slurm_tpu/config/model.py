"""The loaded config, which is valid, with every default filled in and every name a full path."""

from enum import Enum

from msgspec import Struct


class Value(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The base of config values. Encoding omits defaults, so a new field changes no spec hash."""


class Accelerator(Value, frozen=True, kw_only=True):
    name: str  # as the API spells it: v6e-16, v5litepod-4
    generation: str  # v2, v3, v4, v5litepod, v5p, v6e, tpu7x, or the prefix of an unknown type
    topology: str  # empty when unknown
    hosts: int
    chips_per_host: int
    cpus: int  # what a host declares to Slurm
    memory_mb: int
    by_topology: bool = False  # ask the API by accelerator_config, not by name

    @property
    def chips(self) -> int:
        return self.hosts * self.chips_per_host


class Api(str, Enum):
    """The Google API through which a TPU is created. Each has its own quotas."""

    TPU = "tpu"
    COMPUTE = "compute"


class Tier(str, Enum):
    RESERVATION = "reservation"
    SPOT = "spot"
    PREEMPTIBLE = "preemptible"
    ON_DEMAND = "on_demand"
    FLEX_START = "flex_start"


def can_be_stopped(tier: str, hosts: int, queued: bool) -> bool:
    """Returns whether the Cloud TPU API can stop such a TPU. Compute Engine can stop none."""
    return hosts == 1 and not queued and tier in (Tier.ON_DEMAND, Tier.RESERVATION)


class Egress(str, Enum):
    """How hosts with no public address reach out of their VPC."""

    PRIVATE_GOOGLE_ACCESS = "private_google_access"
    NAT = "nat"


class Reservation(Value, frozen=True, kw_only=True):
    project: str  # the owner's
    name: str
    block: str = ""  # reservationBlocks/B[/reservationSubBlocks/S]; Compute Engine only


class CapacityEntry(Value, frozen=True, kw_only=True):
    """One way to get capacity. A nodeset tries its entries in order, and each entry's zones."""

    kind: Tier
    zones: tuple[str, ...]
    max_slices: int | None = None
    reservation: Reservation | None = None  # None on a reservation entry: any that matches
    queued: bool = False  # waits for capacity, by choice or because the API needs it
    max_wait: int = 0  # seconds in the queue; positive whenever queued
    max_run_duration: int = 0  # seconds; flex_start only
    calendar: bool = False  # the named reservation is a calendar-mode one
    ends_at: int = 0  # when Google takes the reservation's TPUs back; 0 if that is not known
    api: Api = Api.TPU
    pool: str = ""  # the name of the pool that its chips count against


class Pool(Value, frozen=True, kw_only=True):
    """Chips that several nodesets share: a reservation, a quota or just a limit."""

    chips: int


class KeepWarm(Value, frozen=True, kw_only=True):
    slices: int = 0
    during: tuple[tuple[int, int], ...] = ()  # from and to, in seconds since Monday; empty: always


class IdleJobs(Value, frozen=True, kw_only=True):
    cancel_after: int = 0  # seconds; 0: never
    exempt_users: tuple[str, ...] = ()
    exempt_accounts: tuple[str, ...] = ()  # in lower case, as Slurm keeps these and the next
    exempt_qos: tuple[str, ...] = ()


class Timeouts(Value, frozen=True, kw_only=True):
    """A nodeset's timeouts, in seconds."""

    suspend_time: int = 300
    resume_timeout: int = 1200
    suspend_timeout: int = 300
    cooldown: int = 600
    orphan_grace: int = 300
    repair_limit: int = 1800


class ServiceAccount(Value, frozen=True, kw_only=True):
    email: str = ""  # empty: the project's default account, which `email: default` asks for
    scopes: tuple[str, ...] = ()


class DataDisk(Value, frozen=True, kw_only=True):
    source: str  # projects/P/zones/Z/disks/D
    read_only: bool
    mount: str  # on the host and in the containers; empty: attach only
    fs_type: str = "ext4"
    format: bool = False  # make a file system if the disk has none
    may_be_blank: bool = (
        False  # `mount` was not set, so a disk with no file system is only attached
    )


THE_CONTROLLER = "$controller"


class NetworkStorage(Value, frozen=True, kw_only=True):
    server_ip: str = ""  # may be THE_CONTROLLER, if only slurm.conf names the controller
    remote_mount: str
    local_mount: str
    fs_type: str
    mount_options: str = ""

    @property
    def is_bucket(self) -> bool:
        return self.fs_type in ("gcsfuse", "fuse.gcsfuse")


class Mount(Value, frozen=True, kw_only=True):
    source: str
    target: str
    read_only: bool = False


class Container(Value, frozen=True, kw_only=True):
    privileged: bool = True
    shm_size: str = "32g"
    ulimits: dict[str, str] = {}  # over the worker's defaults; "N" or "SOFT:HARD"
    env: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()


class Probe(Value, frozen=True, kw_only=True):
    """A service's readiness check. Exactly one of http, tcp and command is set."""

    http: str = ""  # a URL that answers 2xx when ready
    tcp: int = 0  # a local port that accepts when ready
    command: tuple[str, ...] = ()  # run inside the service's container
    timeout: int = 600


class Service(Value, frozen=True, kw_only=True):
    name: str
    image: str
    command: tuple[str, ...] = ()
    env: dict[str, str] = {}
    mounts: tuple[Mount, ...] = ()
    tpu: bool = False
    workers: str = "all"  # or "first"
    readiness: Probe | None = None


class Nodeset(Value, frozen=True, kw_only=True):
    name: str
    project_id: str
    zone: str
    accelerator: Accelerator
    runtime_version: str
    docker_image: str
    capacity: tuple[CapacityEntry, ...]
    tf_version: str = ""
    node_count_static: int = 0
    node_count_dynamic_max: int = 0
    preserve_tpu: bool = True
    preserve_tpu_set: bool = False  # in the config, rather than by default
    data_disks: tuple[DataDisk, ...] = ()
    network: str = ""  # projects/P/global/networks/N; empty: the API's default
    subnetwork: str = ""  # projects/P/regions/R/subnetworks/S; empty: the API's default
    enable_public_ip: bool = False
    egress: Egress | None = None  # as the admin declares it, which only `check` reads
    service_account: ServiceAccount = ServiceAccount()
    labels: dict[str, str] = {}
    tags: tuple[str, ...] = ()
    metadata: dict[str, str] = {}
    node_conf: dict[str, str] = {}
    partition_conf: dict[str, str] = {}
    container: Container = Container()
    services: tuple[Service, ...] = ()
    network_storage: tuple[NetworkStorage, ...] = ()
    preemption_signal: str = ""  # without SIG: USR1, TERM
    timeouts: Timeouts = Timeouts()
    keep_failed: int = 0  # seconds for which a TPU that failed to boot is left up
    boot_image: str = ""  # projects/P/global/images/[family/]NAME; empty: Google's
    boot_disk_gb: int = 0  # 0: the default size
    keep_warm: KeepWarm = KeepWarm()
    job_images: tuple[str, ...] = ()  # what --container may name: images, or folders of them
    idle_jobs: IdleJobs = IdleJobs()
    share_hosts: bool = False  # one user's jobs may have a chip each of one host
    secure_boot: bool = False
    boot_disk_key: str = ""  # projects/P/locations/L/keyRings/R/cryptoKeys/K; empty: Google's own

    @property
    def node_count(self) -> int:
        return self.node_count_static + self.node_count_dynamic_max

    @property
    def zones(self) -> tuple[str, ...]:
        """Every zone on the capacity list, in the order first tried."""
        return tuple(dict.fromkeys(zone for entry in self.capacity for zone in entry.zones))

    @property
    def active_capacity(self) -> tuple[CapacityEntry, ...]:
        """The capacity entries that `max_slices: 0` has not turned off."""
        return tuple(entry for entry in self.capacity if entry.max_slices != 0)

    @property
    def apis(self) -> frozenset[Api]:
        return frozenset(entry.api for entry in self.capacity)

    @property
    def static_chips(self) -> int:
        return self.node_count_static * self.accelerator.chips_per_host

    @property
    def pool_order(self) -> tuple[str, ...]:
        """The pools of the active entries, in the order tried. "" stands for no pool."""
        return tuple(dict.fromkeys(entry.pool for entry in self.active_capacity))

    @property
    def only_pool(self) -> str:
        """The pool that all of its active entries draw on, or "" if there is no such pool."""
        return self.pool_order[0] if len(self.pool_order) == 1 else ""

    def zones_on(self, api: Api) -> tuple[str, ...]:
        """Returns the zones in which the capacity list uses that API."""
        entries = (entry for entry in self.capacity if entry.api is api)
        return tuple(dict.fromkeys(zone for entry in entries for zone in entry.zones))

    @property
    def tpu_service(self) -> Service | None:
        """The service that gets the TPU devices in place of the job container, if any."""
        return next((service for service in self.services if service.tpu), None)

    @property
    def mounted_folders(self) -> list[str]:
        """The folders in which jobs see network storage, a data disk or one of the host's paths."""
        return [
            *(storage.local_mount for storage in self.network_storage),
            *(disk.mount for disk in self.data_disks if disk.mount),
            *(mount.target for mount in self.container.mounts),
        ]


class Topology(str, Enum):
    AUTO = "auto"
    TREE = "tree"
    BLOCK = "block"


class SlurmSettings(Value, frozen=True, kw_only=True):
    controller: tuple[str, ...] = ()  # HOST:PORT, the primary first; empty: as in slurm.conf
    bin_dir: str = "/usr/bin"
    placeholder_address: str = "192.0.2.1"
    billing: bool = False  # render chips and prices into Slurm's accounting
    topology: Topology = Topology.AUTO
    munge_key: str = "/etc/munge/munge.key"  # on the controller


class Auth(Value, frozen=True, kw_only=True):
    """Where workers fetch Slurm's key. With no field set, the controller hands it to them."""

    munge_key_secret: str = ""  # projects/P/secrets/S/versions/V
    munge_key_file: str = ""
    slurm_key_secret: str = ""  # these two are for AuthType=auth/slurm
    slurm_key_file: str = ""

    @property
    def handed_over(self) -> bool:
        return not (self.key_secret or self.key_file)

    @property
    def uses_munge(self) -> bool:
        return not (self.slurm_key_secret or self.slurm_key_file)

    @property
    def key_secret(self) -> str:
        return self.munge_key_secret or self.slurm_key_secret

    @property
    def key_file(self) -> str:
        return self.munge_key_file or self.slurm_key_file


class Endpoints(Value, frozen=True, kw_only=True):
    tpu_grpc: str = "tpu.googleapis.com:443"
    tpu_rest: str = "https://tpu.googleapis.com"
    compute: str = "https://compute.googleapis.com"
    secret_manager: str = "https://secretmanager.googleapis.com"  # as workers reach it
    insecure: bool = False
    proxy: str = ""  # http://[LOGIN@]HOST:PORT, for the controller's calls; never to be shown


class Limits(Value, frozen=True, kw_only=True):
    boot_failures: int = 3  # in a row, before a nodeset's breaker opens
    deletions_floor: int = 3  # inferred deletions a pass may always make
    deletions_percent: int = 20  # of our TPUs, where that is more than the floor


DEFAULT_STATE_DIR = "/var/spool/slurm-tpu"
DEFAULT_LOG_DIR = "/var/log/slurm-tpu"
DEFAULT_REPORT_PORT = 6827
# In state_dir, before a paused nodeset's name. The file is one line, which the submit guard shows.
POOL_CHIPS_FILE = "pool-chips"  # in state_dir, where the submit guard reads it
PAUSE_PREFIX = "paused."


class Config(Value, frozen=True, kw_only=True):
    cluster_name: str
    slurm: SlurmSettings
    auth: Auth
    nodesets: tuple[Nodeset, ...]
    project_id: str = ""
    tpu: bool = False
    state_dir: str = DEFAULT_STATE_DIR
    log_dir: str = DEFAULT_LOG_DIR
    metrics_file: str = ""  # empty: slurm-tpu.prom in log_dir
    report_port: int = DEFAULT_REPORT_PORT  # 0: the reconciler answers no login node
    endpoints: Endpoints = Endpoints()
    timeouts: Timeouts = Timeouts()
    limits: Limits = Limits()
    # generation -> tier -> USD a chip-hour, in every region or in each
    prices: dict[str, dict[str, float | dict[str, float]]] = {}
    pools: dict[str, Pool] = {}

    @property
    def projects(self) -> tuple[str, ...]:
        named = (self.project_id, *(nodeset.project_id for nodeset in self.nodesets))
        return tuple(dict.fromkeys(filter(None, named)))

    def static_chips(self, pool: str) -> int:
        """Returns the chips that static slices need of the pool, where it is their only source."""
        return sum(each.static_chips for each in self.nodesets if each.only_pool == pool)

    def projects_on(self, api: Api) -> tuple[str, ...]:
        """Returns the projects that use that API. One with no nodeset counts for the TPU API."""
        users = {each.project_id for each in self.nodesets if api in each.apis}
        if api is Api.TPU:
            users |= {self.project_id} - {each.project_id for each in self.nodesets}
        return tuple(project for project in self.projects if project in users)
