"""Edits to slurm-tpu.yaml. A good one stays, and a bad one is undone. None is rendered."""

from slurm_tpu.sandbox.images import WORKER_IMAGE
from tests.soak import config


def label_edit(strike):
    labels = {"team": f"team-{strike.rng.randrange(1000)}"}
    strike.cluster.config.edit(_nodeset_setting(strike, "labels", labels))


def image_edit(strike):
    image = f"{WORKER_IMAGE}:{strike.rng.randrange(1000)}"
    strike.cluster.config.edit(_nodeset_setting(strike, "docker_image", image))


def missing_image(strike):
    _edit_and_undo(strike, _nodeset_setting(strike, "docker_image", config.MISSING_IMAGE))


def syntax_error(strike):
    strike.note("the config is not valid YAML")
    _edit_and_undo(strike, config.syntax_error)


def tpu_false(strike):
    _edit_and_undo(strike, _setting(strike, "tpu", False))


def mistyped_cluster_name(strike):
    _edit_and_undo(strike, _setting(strike, "cluster_name", "lba"))


def unrendered_count(strike):
    """The config has one static slice more or fewer than Slurm."""
    count = len(config.slices(config.STATIC)) + strike.rng.choice([-1, 1])
    _edit_and_undo(strike, _setting(strike, "node_count_static", count, config.STATIC))


def _nodeset_setting(strike, key, value):
    return _setting(strike, key, value, strike.rng.choice(config.NODESETS))


def _setting(strike, key, value, nodeset=None):
    strike.note(f"{key} of {nodeset or 'the cluster'} is {value}")
    return config.setting(key, value, nodeset)


def _edit_and_undo(strike, change):
    with strike.cluster.config.edited(change):
        strike.last()
    strike.note("undone")
