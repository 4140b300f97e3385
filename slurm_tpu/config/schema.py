"""The config as a JSON Schema, for editors.

It describes each key's form. What depends on several keys is for the loader alone to judge.
"""

import json
from collections.abc import Iterator
from typing import Any

from slurm_tpu.config import keys
from slurm_tpu.config.shapes import Schema


def schema_text() -> str:
    root = keys.CONFIG.schema()
    shared = {"nodeset": keys.NODESET.schema()}
    schema = {
        "$schema": "http://json-schema.org/draft-07/schema#",
        "title": "slurm-tpu.yaml",
        **dict(_with_references(root, shared)),
        "definitions": shared,
    }
    return json.dumps(schema, indent=2) + "\n"


def _with_references(schema: Schema, shared: dict[str, Schema]) -> Iterator[tuple[str, Any]]:
    for key, value in schema.items():
        name = next((name for name, definition in shared.items() if definition == value), None)
        if name:
            yield key, {"$ref": f"#/definitions/{name}"}
        elif isinstance(value, dict):
            yield key, dict(_with_references(value, shared))
        else:
            yield key, value
