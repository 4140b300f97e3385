"""Holds calls and replies to Google's discovery document for Compute Engine."""

import json
import re
from functools import cache
from importlib import resources

import jsonschema

from slurm_tpu.cloud.compute.api import API_VERSION
from slurm_tpu.sandbox.emulator.compute.service import parse_fields


@cache
def _document():
    folder = resources.files("googleapiclient") / "discovery_cache/documents"
    return json.loads((folder / "compute.v1.json").read_text())


@cache
def _methods():
    found = (m for each in _document()["resources"].values() for m in each["methods"].values())
    return [(re.compile(re.sub(r"{\w+}", "[^/]+", m["flatPath"])), m) for m in found]


def _as_json_schema(node):
    if "$ref" in node:
        return {"$ref": f"#/$defs/{node['$ref']}"}
    schema = {key: node[key] for key in ("type", "enum") if node.get(key, "any") != "any"}
    if "properties" in node:
        fields = {name: _as_json_schema(each) for name, each in node["properties"].items()}
        schema |= {"properties": fields, "additionalProperties": False}
    for key in ("items", "additionalProperties"):
        schema |= {key: _as_json_schema(node[key])} if key in node else {}
    return schema


@cache
def _definitions():
    return {name: _as_json_schema(each) for name, each in _document()["schemas"].items()}


def _validate(value, node):
    jsonschema.Draft202012Validator(_as_json_schema(node) | {"$defs": _definitions()}).validate(
        value
    )


def _check_mask(mask, node):
    while "$ref" in node or "items" in node:
        node = _document()["schemas"][node["$ref"]] if "$ref" in node else node["items"]
    for name, branch in mask.items():
        _check_mask(
            branch, node["additionalProperties"] if name == "*" else node["properties"][name]
        )


def check(call, status, reply):
    """Returns the method's id. Raises for a path, parameter, field or value that Google lacks."""
    (method,) = (
        each
        for path, each in _methods()
        if each["httpMethod"] == call.method and path.fullmatch(call.path)
    )
    assert method["apiVersion"] == API_VERSION
    assert call.query.keys() <= method["parameters"].keys() | _document()["parameters"].keys()
    _check_mask(parse_fields(call.query.get("fields", "")), method["response"])
    if call.body is not None:
        _validate(call.body, method["request"])
    if status == 200:
        _validate(reply, method["response"])
    return method["id"]
