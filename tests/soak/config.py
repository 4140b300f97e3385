"""The soak's slurm-tpu.yaml, the edits that are made to it, and the slices that it declares."""

import threading
from contextlib import contextmanager

import yaml

from slurm_tpu.sandbox import rehearsal
from slurm_tpu.sandbox.images import WORKER_IMAGE
from tests.support import scenes

PROJECT = rehearsal.DEFAULT["project_id"]
ZONES = [scenes.ZONE, "us-east5-a"]
MISSING_IMAGE = f"{WORKER_IMAGE}:mistyped"

SPOT, PRESERVED, STATIC = "pod", "solo", "static"
SMALL, LARGE = "small", "large"
NODESETS = [SPOT, PRESERVED, STATIC, SMALL, LARGE]
# Slices, and hosts in each.
_SIZES = {SPOT: (3, 2), PRESERVED: (2, 1), STATIC: (3, 1), SMALL: (3, 1), LARGE: (2, 2)}
POOLED_CHIPS = {SMALL: 4, LARGE: 8}  # of one slice
POOL_CHIPS = 12
SPOT_CHIPS = 8  # of one slice

REGION = "us-east5"

_BOTH_APIS = [
    {"kind": "spot", "zones": ZONES, "api": "compute", "max_slices": 1},
    {"kind": "spot", "zones": ZONES},
]
_POOLED = [{"kind": "on_demand", "pool": "shared"}]
_TWO_TIERS = [{"kind": "spot", "max_slices": 1}, "on_demand"]
_GOOD = scenes.config(
    scenes.nodeset(SPOT, "v5p-16", 3, capacity=_BOTH_APIS),
    scenes.nodeset(PRESERVED, slices=2, preserve_tpu=True, capacity=_TWO_TIERS),
    scenes.nodeset(STATIC, slices=0, node_count_static=3, preserve_tpu=False, api="compute"),
    scenes.nodeset(SMALL, "v6e-4", 3, capacity=_POOLED, keep_warm=1, share_hosts=True),
    scenes.nodeset(LARGE, "v5p-16", 2, capacity=_POOLED),
    pools={"shared": POOL_CHIPS},
    timeouts={
        "suspend_time": 20,
        "resume_timeout": 90,
        "suspend_timeout": 30,
        "cooldown": 30,
        "orphan_grace": 20,
    },
)


def slices(nodeset):
    """Each slice's nodes, by the name of its TPU."""
    count, hosts = _SIZES[nodeset]
    nodes = [f"lab-{nodeset}-{index}" for index in range(count * hosts)]
    return {nodes[first]: nodes[first : first + hosts] for first in range(0, len(nodes), hosts)}


def all_slices():
    return {tpu: nodes for nodeset in NODESETS for tpu, nodes in slices(nodeset).items()}


class ConfigFile:
    """The config with its edits applied in order. An edit is a function from text to text."""

    def __init__(self, path):
        self._path = path
        self._edits = []
        self._lock = threading.Lock()
        self._write()

    def edit(self, change):
        with self._lock:
            self._edits.append(change)
            self._write()

    @contextmanager
    def edited(self, change):
        """Undoes the edit on leaving, and keeps any that were made meanwhile."""
        self.edit(change)
        yield
        with self._lock:
            self._edits.remove(change)
            self._write()

    def _write(self):
        text = yaml.safe_dump(rehearsal.adapt(_GOOD)[0])
        for change in sorted(self._edits, key=lambda change: change is syntax_error):
            text = change(text)
        draft = self._path.with_suffix(".new")
        draft.write_text(text)
        draft.replace(self._path)


def setting(key, value, nodeset=None):
    """An edit that sets a key of a nodeset, or else a key at the top."""

    def change(text):
        document = yaml.safe_load(text)
        entries = {entry["nodeset_name"]: entry for entry in document["nodesets"]}
        (entries[nodeset] if nodeset else document)[key] = value
        return yaml.safe_dump(document)

    return change


def syntax_error(text):
    """An edit that is applied last, as the others could not parse its result."""
    return f"{text}labels: [unclosed\n"
