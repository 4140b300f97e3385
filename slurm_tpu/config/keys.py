"""Declares every key of the config, for both the loader and the JSON Schema.

A key whose name is also a field of its model in model.py is copied there as it is. Only a key that
depends on other keys needs code in nodeset.py or load.py.
"""

from datetime import datetime

import msgspec

from slurm_tpu.config import accelerators, hours, model, resources, slurm_options
from slurm_tpu.config.document import Invalid, Node, quoted
from slurm_tpu.config.shapes import (
    FLAG,
    MOUNT_PATH,
    ONE_LINE,
    PATH,
    PRICE,
    TEXT,
    VERBATIM,
    Key,
    KeyedMapping,
    ListOf,
    MapOf,
    Position,
    Scalar,
    Schema,
    choice,
    commas,
    count,
    duration,
    matching,
    member_of,
    words,
)

MAX_NODES = 65_536
MAX_KEEP = 7 * 86400
MAX_SLURM_TIMEOUT = 65_533  # Slurm keeps these in 16 bits
_SLURM_TIMEOUT = duration(most=MAX_SLURM_TIMEOUT)
_SIGNALS = ("USR1", "USR2", "TERM", "INT", "HUP", "QUIT", "URG")
_ULIMITS = """core cpu data fsize locks memlock msgqueue nice nofile nproc rss rtprio rttime
    sigpending stack"""


class _PriceByRegion:
    """The shape of a price in the config: one for all regions, or one for each region."""

    _regions = MapOf(resources.REGION.parse, PRICE)

    def read(self, node: Node, place: Position) -> object:
        if isinstance(node.value, dict):
            return self._regions.read(node, place).values
        return PRICE.read(node, place)

    def schema(self) -> Schema:
        one = PRICE.schema()
        return one | self._regions.schema() | {"type": [*one["type"], "object"]}


def _mount_shorthand(text: str) -> dict[str, str]:
    source, *rest = text.split(":")
    mode = rest.pop() if rest and rest[-1] in ("ro", "rw") else "rw"
    if len(rest) > 1:
        raise Invalid(f"{quoted(text)} is not a mount", "write SOURCE[:TARGET][:ro]")
    return {"source": source, "target": "".join(rest), "read_only": str(mode == "ro")}


def _moment(text: str) -> int:
    try:
        return int(datetime.strptime(text, "%Y-%m-%dT%H:%M:%S%z").timestamp())
    except ValueError:
        raise Invalid(f"{quoted(text)} is not a time", "write 2027-03-31T16:00:00Z") from None


def _disk_mount(text: str) -> str:
    return "" if text.lower() in ("none", "false") else MOUNT_PATH.parse(text)


_KIND = member_of(model.Tier, also={"reserved": "reservation"})
_API = member_of(model.Api)
_ENV = MapOf(resources.env_key, ONE_LINE)
_COMMAND = ListOf(VERBATIM, split=words)
_SCOPES = ListOf(resources.SCOPE, split=commas)
_SLURM_VALUE = Scalar(slurm_options.value, VERBATIM.json)
_RESERVATION = Key(TEXT, "A reservation's name, path or self link", also=("reservation_name",))

_TIMEOUTS = KeyedMapping(
    {
        "suspend_time": Key(duration(), "How long a slice idles before it is released"),
        "resume_timeout": Key(_SLURM_TIMEOUT, "How long a slice has to queue, be created and boot"),
        "suspend_timeout": Key(_SLURM_TIMEOUT, "How long a release may take"),
        "cooldown": Key(duration(least=0), "How long a zone and tier are skipped after a stockout"),
        "orphan_grace": Key(duration(least=0), "How old an unwanted TPU must be to be deleted"),
        "repair_limit": Key(duration(), "How long Google may repair a TPU before it is replaced"),
    },
    model.Timeouts,
)

ENTRY = KeyedMapping(
    {
        "kind": Key(
            _KIND, "One of reservation, spot, preemptible, on_demand and flex_start", required=True
        ),
        "zones": Key(ListOf(resources.ZONE, commas), "Zones to try, in order", also=("zone",)),
        "max_slices": Key(count(), "The most slices held on this entry; 0 turns it off"),
        "reservation": _RESERVATION,
        "queued": Key(FLAG, "Wait in Google's queue instead of failing at once"),
        "max_wait": Key(duration(), "How long to wait in the queue"),
        "max_run_duration": Key(duration(60, 7 * 86400), "How long a flex_start slice lives"),
        "calendar": Key(FLAG, "The named reservation is a calendar-mode one"),
        "ends_at": Key(Scalar(_moment), "When Google takes the reservation's TPUs back"),
        "api": Key(_API, "The API to ask, if not the nodeset's"),
        "pool": Key(Scalar(resources.pool_name), "The pool that its chips count against"),
    },
    shorthand=lambda text: {"kind": text},
)

_POOL = KeyedMapping(
    {"chips": Key(count(1), "The most chips that its TPUs may have at once", required=True)},
    shorthand=lambda text: {"chips": text},
)

_KEEP_WARM = KeyedMapping(
    {
        "slices": Key(count(), "The number of slices to hold awake and idle", required=True),
        "during": Key(
            ListOf(Scalar(hours.parse), lambda text: text.split(";"), may_be_empty=False),
            "When, in the controller's time zone, such as Mon-Fri 08:00-19:00; always if unset",
        ),
    },
    shorthand=lambda text: {"slices": text},
)

_USERS = ListOf(TEXT, commas)
_SLURM_NAMES = ListOf(Scalar(lambda text: TEXT.parse(text).lower()), commas)
_IDLE_JOBS = KeyedMapping(
    {
        "cancel_after": Key(
            duration(least=10),
            "How long a job may use none of its chips. It is warned half-way",
            required=True,
        ),
        "exempt_users": Key(_USERS, "Users whose jobs are never cancelled"),
        "exempt_accounts": Key(_SLURM_NAMES, "Accounts whose jobs are never cancelled"),
        "exempt_qos": Key(_SLURM_NAMES, "QOSes whose jobs are never cancelled"),
    },
    shorthand=lambda text: {"cancel_after": text},
)

_MOUNT = KeyedMapping(
    {
        "source": Key(MOUNT_PATH, "A path on the host", required=True),
        "target": Key(MOUNT_PATH, "Its path in the container; the same by default"),
        "read_only": Key(FLAG, "Mount it read-only"),
    },
    model.Mount,
    _mount_shorthand,
)

_CONTAINER = KeyedMapping(
    {
        "privileged": Key(FLAG, "Run the job container privileged"),
        "shm_size": Key(
            matching(
                r"[1-9][0-9]{0,14}([kmgt](i?b)?|b)?", "a size", "write one such as 32g", lower=True
            ),
            "The size of /dev/shm",
        ),
        "ulimits": Key(
            MapOf(
                choice(*_ULIMITS.split()).parse,
                matching(r"(-1|unlimited|[0-9]+)(:(-1|unlimited|[0-9]+))?", "N or SOFT:HARD"),
            ),
            "Limits by name, as N or SOFT:HARD",
        ),
        "env": Key(_ENV, "Environment variables"),
        "mounts": Key(ListOf(_MOUNT), "Host paths to show in the container"),
    },
    model.Container,
)

_PROBE = KeyedMapping(
    {
        "http": Key(resources.URL, "A URL that answers 2xx when the service is ready"),
        "tcp": Key(count(1, 65_535), "A local port that accepts when it is ready"),
        "command": Key(_COMMAND, "A command that succeeds in its container when it is ready"),
        "timeout": Key(duration(), "How long to wait before failing the boot"),
    },
)

SERVICE = KeyedMapping(
    {
        "name": Key(resources.SERVICE, "The service's name", required=True),
        "image": Key(resources.IMAGE, "Its Docker image", required=True),
        "command": Key(_COMMAND, "Its command, as a list of words"),
        "env": Key(_ENV, "Environment variables"),
        "mounts": Key(ListOf(_MOUNT), "Host paths to show in the container"),
        "tpu": Key(FLAG, "Give it the TPU devices, which the job container then loses"),
        "workers": Key(choice("all", "first"), "Run on all hosts, or on the first only"),
        "readiness": Key(_PROBE, "What slurmd waits for"),
    },
    model.Service,
)

DATA_DISK = KeyedMapping(
    {
        "name": Key(TEXT, "The disk's name, path or self link", required=True, also=("source",)),
        "mount": Key(Scalar(_disk_mount, VERBATIM.json), "Where to mount it, or none"),
        "read_only": Key(FLAG, "Attach it read-only; always so when VMs share it"),
        "format": Key(FLAG, "Make a file system if the disk has none"),
        "fs_type": Key(choice("ext4", "xfs"), "The file system that format makes"),
    },
    model.DataDisk,
    shorthand=lambda text: {"name": text},
)

_NETWORK_STORAGE = ListOf(
    KeyedMapping(
        {
            "server_ip": Key(resources.SERVER, "The NFS server, or $controller"),
            "remote_mount": Key(TEXT, "The export's path or the bucket's name", required=True),
            "local_mount": Key(MOUNT_PATH, "Its path on hosts and in containers", required=True),
            "fs_type": Key(
                resources.FS_TYPE, "The type: nfs, gcsfuse, or another that the host has"
            ),
            "mount_options": Key(
                matching(r"[!-~]+", "a list of options", "separate them by commas, with no spaces"),
                "Options for mount -o",
            ),
        }
    )
)

GENERATION = Scalar(choice(*accelerators.GENERATIONS, also=accelerators.OTHER_NAMES).parse)
TOPOLOGY = matching(r"[1-9][0-9]{0,3}(x[1-9][0-9]{0,3}){1,2}", "AxB or AxBxC", lower=True)
_ACCELERATOR_CONFIG = KeyedMapping(
    {
        "version": Key(GENERATION, "The generation, such as V4 or V6E"),
        "topology": Key(TOPOLOGY, "The chips' layout, such as 2x2x4"),
    }
)

_SERVICE_ACCOUNT = KeyedMapping(
    {
        "email": Key(
            resources.EMAIL,
            "The account, or default for the project's; slurm-worker@PROJECT if unset",
        ),
        "scopes": Key(_SCOPES, "Its OAuth scopes; all Cloud APIs if unset"),
    },
    shorthand=lambda text: {"email": text},
)

NODESET = KeyedMapping(
    {
        "nodeset_name": Key(
            resources.NODESET,
            "The name of the nodeset and its partition",
            required=True,
            also=("name",),
        ),
        "project_id": Key(resources.PROJECT, "The project, if not the one at the top"),
        "zone": Key(resources.ZONE, "The zone, such as us-east5-b", required=True),
        "node_type": Key(
            matching(r"[a-z][\w-]{0,62}", "a TPU type", "write one such as v6e-16", lower=True),
            "The TPU type, such as v6e-16",
            also=("accelerator_type",),
        ),
        "accelerator_config": Key(_ACCELERATOR_CONFIG, "The TPU by generation and topology"),
        "hosts_per_slice": Key(
            count(1, 4096), "The hosts of a type that is not known yet, or 2 for a two-host 2x4"
        ),
        "api": Key(_API, "Which API to ask: tpu, where it serves the type, or compute"),
        "boot_image": Key(TEXT, "On Compute Engine, the hosts' image; by default, Google's"),
        "boot_disk_gb": Key(
            count(10, 65_536), "On Compute Engine, each boot disk's GB; 100 if unset"
        ),
        "boot_disk_key": Key(TEXT, "The Cloud KMS key that encrypts each boot disk, as a path"),
        "secure_boot": Key(FLAG, "Make each host a Shielded VM with Secure Boot"),
        "runtime_version": Key(resources.VERSION, "The TPU VM image; by default, the generation's"),
        "tf_version": Key(resources.VERSION, "Picks a TensorFlow runtime and SchedMD's image"),
        "docker_image": Key(resources.IMAGE, "The image that slurmd and jobs run in"),
        "job_images": Key(
            ListOf(resources.JOB_IMAGES, commas),
            "The images that --container may name, or REGISTRY/PATH/",
        ),
        "share_hosts": Key(FLAG, "Give a job with --gres=tpu:1 one chip of a single-host type"),
        "node_count_static": Key(count(0, MAX_NODES), "Hosts that are always up"),
        "node_count_dynamic_max": Key(count(0, MAX_NODES), "Hosts that wake for jobs"),
        "preserve_tpu": Key(FLAG, "Stop an idle TPU instead of deleting it, where Google allows"),
        "capacity": Key(
            ListOf(ENTRY, commas, may_be_empty=False), "Ways to get a TPU, tried in order"
        ),
        "spot": Key(FLAG, "Short for a capacity list with one spot entry"),
        "preemptible": Key(FLAG, "Short for a capacity list with one preemptible entry"),
        "reserved": Key(FLAG, "Short for a capacity list with any matching reservation"),
        "reservation": _RESERVATION,
        "network": Key(TEXT, "The network's name, path or self link", also=("network_self_link",)),
        "subnetwork": Key(
            TEXT, "The subnetwork's name, path or self link", also=("subnetwork_self_link",)
        ),
        "enable_public_ip": Key(FLAG, "Give each host a public IP", also=("enable_public_ips",)),
        "disable_public_ips": Key(FLAG, "The opposite of enable_public_ip"),
        "egress": Key(
            member_of(model.Egress),
            "The route out that the subnetwork gives hosts with no public IP",
        ),
        "service_account": Key(_SERVICE_ACCOUNT, "Who the hosts act as"),
        "service_account_email": Key(resources.EMAIL, "The same as service_account.email"),
        "service_account_scopes": Key(_SCOPES, "The same as service_account.scopes"),
        "labels": Key(MapOf(resources.label_key, resources.LABEL_VALUE), "Labels for each TPU"),
        "tags": Key(ListOf(resources.TAG, commas), "Network tags for each TPU"),
        "metadata": Key(MapOf(resources.metadata_key, VERBATIM), "Metadata for each TPU"),
        "node_conf": Key(MapOf(slurm_options.node_key, _SLURM_VALUE), "Slurm node settings"),
        "partition_conf": Key(
            MapOf(slurm_options.partition_key, _SLURM_VALUE), "Slurm partition settings"
        ),
        "data_disks": Key(ListOf(DATA_DISK, commas), "Existing disks to attach and mount"),
        "network_storage": Key(_NETWORK_STORAGE, "Shares to mount, besides those at the top"),
        "container": Key(_CONTAINER, "How the job container runs"),
        "services": Key(ListOf(SERVICE, named_by="name"), "Containers that run beside it"),
        "preemption_signal": Key(
            choice(*_SIGNALS, also={f"SIG{name}": name for name in _SIGNALS}),
            "The signal that a job gets on a preemption notice",
        ),
        "keep_failed": Key(
            duration(0, MAX_KEEP), "How long a slice that failed to boot is left up, and billed"
        ),
        "keep_warm": Key(_KEEP_WARM, "Slices that wait awake, and billed, for the next jobs"),
        "idle_jobs": Key(_IDLE_JOBS, "Warn, and then cancel, a job that uses none of its chips"),
        "timeouts": Key(_TIMEOUTS, "Overrides the timeouts at the top"),
    },
    model.Nodeset,
)

_SLURM = KeyedMapping(
    {
        "controller": Key(
            ListOf(resources.CONTROLLER, commas, may_be_empty=False),
            "The HOST[:PORT] at which workers reach slurmctld, if not as slurm.conf says",
        ),
        "bin_dir": Key(PATH, "Where sinfo and scontrol are"),
        "placeholder_address": Key(resources.ADDRESS, "An unanswered address for booting nodes"),
        "munge_key": Key(PATH, "munged's key on the controller, which render copies for hosts"),
        "billing": Key(FLAG, "Render chips and prices into Slurm's accounting"),
        "topology": Key(
            member_of(model.Topology),
            "How Slurm keeps slices whole. With block, -N can ask for several",
        ),
    },
    model.SlurmSettings,
)

_AUTH = KeyedMapping(
    {
        "munge_key_secret": Key(TEXT, "The Secret Manager secret that holds the munge key"),
        "munge_key_file": Key(PATH, "A root-only file on the worker that holds it"),
        "slurm_key_secret": Key(TEXT, "The secret that holds slurm.key, for AuthType=auth/slurm"),
        "slurm_key_file": Key(PATH, "A root-only file on the worker that holds slurm.key"),
    }
)

_ENDPOINTS = KeyedMapping(
    {
        "tpu_grpc": Key(resources.GRPC_TARGET, "The Cloud TPU API over gRPC"),
        "tpu_rest": Key(resources.URL, "The Cloud TPU API over REST"),
        "compute": Key(resources.URL, "The Compute Engine API"),
        "secret_manager": Key(resources.URL, "Secret Manager, as workers reach it"),
        "insecure": Key(FLAG, "Use plain text and no credentials, for an emulator"),
        "proxy": Key(resources.PROXY, "An HTTP proxy for the controller's calls to these APIs"),
    },
    model.Endpoints,
)

_LIMITS = KeyedMapping(
    {
        "boot_failures": Key(count(1), "Failed new TPUs in a row that open a nodeset's breaker"),
        "deletions_floor": Key(count(1), "Inferred deletions that one pass may always make"),
        "deletions_percent": Key(count(0, 100), "The share of TPUs it may delete, if that is more"),
    },
    model.Limits,
)

CONFIG = KeyedMapping(
    {
        "cluster_name": Key(resources.CLUSTER, "The prefix of every node's name", required=True),
        "project_id": Key(resources.PROJECT, "The project of every nodeset that names none"),
        "tpu": Key(FLAG, "The opt-in: nothing is created without it"),
        "state_dir": Key(PATH, "Where the cache and the event log are kept"),
        "log_dir": Key(PATH, "Where the logs are kept"),
        "metrics_file": Key(PATH, "The Prometheus textfile; slurm-tpu.prom in log_dir by default"),
        "report_port": Key(
            count(0, 65_535), "The TCP port on which the reconciler answers login nodes; 0 for none"
        ),
        "slurm": Key(_SLURM, "What slurm.conf does not say about Slurm"),
        "auth": Key(_AUTH, "Where workers fetch Slurm's key, if not from the controller"),
        "endpoints": Key(_ENDPOINTS, "Where the APIs are; Google's by default"),
        "timeouts": Key(_TIMEOUTS, "Timeouts for every nodeset"),
        "limits": Key(_LIMITS, "Brakes on automatic repair"),
        "prices": Key(
            MapOf(
                accelerators.generation_name,
                MapOf(lambda text: _KIND.parse(text).value, _PriceByRegion()),
            ),
            "US dollars a chip-hour, by generation, kind of capacity and optionally region",
        ),
        "pools": Key(
            MapOf(resources.pool_name, _POOL), "Chips that several nodesets share, by name"
        ),
        "network_storage": Key(_NETWORK_STORAGE, "Shares to mount on every nodeset"),
        "nodesets": Key(
            ListOf(NODESET, named_by="nodeset_name"), "The TPUs", also=("nodeset_tpu",)
        ),
    },
    model.Config,
    holds_anchors=True,
)


def schema_text() -> str:
    """Returns the JSON Schema, for editors. Only the loader checks rules that span several keys."""
    nodeset = NODESET.schema()
    root = CONFIG.schema()
    for spelling in ("nodesets", *CONFIG.keys["nodesets"].also):
        listed = root["properties"][spelling]
        listed["items"] = listed["additionalProperties"] = {"$ref": "#/definitions/nodeset"}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "slurm-tpu.yaml",
        **root,
        "definitions": {"nodeset": nodeset},
    }
    return msgspec.json.format(msgspec.json.encode(schema)).decode() + "\n"
