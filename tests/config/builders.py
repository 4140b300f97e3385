"""Small configs, and what the loader says about them."""

import json
from pathlib import Path

import pytest
import yaml

from slurm_tpu.config.document import ConfigError
from slurm_tpu.config.load import parse_config

ROOT = Path(__file__).parents[2]
SAMPLES = Path(__file__).parent / "samples"
TOP = {
    "cluster_name": "lab",
    "project_id": "mine",
    "slurm": {"controller": "ctl"},
}
POD = {
    "nodeset_name": "pod",
    "zone": "us-east5-b",
    "node_type": "v6e-16",
    "node_count_dynamic_max": 8,
    "docker_image": "worker:1",
}
HOME = {"server_ip": "10.0.0.2", "remote_mount": "/home", "local_mount": "/home"}
ONE_VM = {"node_type": "v6e-4", "node_count_dynamic_max": 1}


def text_of(top=None, **pod):
    settings = TOP | {"nodesets": [POD | pod]} | (top or {})
    return yaml.safe_dump(json.loads(json.dumps(settings)), sort_keys=False)


def config_with(**top):
    return parse_config(text_of(top))


def nodeset_with(**pod):
    return parse_config(text_of(**pod)).nodesets[0]


def problems_in(text):
    with pytest.raises(ConfigError) as caught:
        parse_config(text, "tpu.yaml")
    return caught.value.problems


def refusal(top=None, **pod):
    """The one problem with this config. A second would be noise."""
    (problem,) = problems_in(text_of(top, **pod))
    assert problem.line > 0
    return str(problem)
