"""The examples load, and the reference, the schema and the loader agree."""

import json
import re
import textwrap

import jsonschema
import pytest
import yaml

from slurm_tpu.config import keys
from slurm_tpu.config.keys import schema_text
from slurm_tpu.config.load import parse_config
from tests.config.builders import POD, ROOT, TOP, text_of

SCHEMA = json.loads(schema_text())


def examples():
    """Whole configs as they stand, and fragments completed to a whole one."""
    for path in ROOT.glob("etc/**/*.yaml"):
        if re.search("^cluster_name:", path.read_text(), re.MULTILINE):
            yield pytest.param(path.read_text(), id=path.name)
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        for block in re.findall(r"```yaml\n(.*?)```", path.read_text(), re.DOTALL):
            text = completed(textwrap.dedent(block))
            if text:
                yield pytest.param(text, id=path.name)


def completed(text):
    written = yaml.safe_load(text)
    if not isinstance(written, dict) or "cluster_name" in written:
        return text if isinstance(written, dict) else None
    if written.keys() & keys.NODESET.keys.keys() and "nodesets" not in written:
        return text_of(**written)
    if "nodesets" in written:
        written["nodesets"] = [POD | nodeset for nodeset in written["nodesets"]]
    return text_of(written) if written.keys() & keys.CONFIG.keys.keys() else None


@pytest.mark.parametrize("text", list(examples()))
def test_an_example_loads_and_fits_the_schema(text):
    assert parse_config(text).nodesets
    jsonschema.Draft7Validator(SCHEMA).validate(yaml.safe_load(text))


def test_the_published_schema_is_current():
    jsonschema.Draft7Validator.check_schema(SCHEMA)
    published = (ROOT / "etc/slurm-tpu.schema.json").read_text()
    assert published == schema_text(), "run: slurm-tpu init --schema > etc/slurm-tpu.schema.json"


@pytest.mark.parametrize(
    "pod", [{"zome": "x"}, {"spot": "maybe"}, {"node_count_static": -1}, {"capacity": [{}]}]
)
def test_the_schema_catches_mistakes(pod):
    assert not jsonschema.Draft7Validator(SCHEMA).is_valid(TOP | {"nodesets": [POD | pod]})


def schema_keys(schema, parent=""):
    """Each key, under the name of the mapping that holds it, with its default."""
    inner = schema.get("items") or schema.get("additionalProperties") or schema
    for name, key in inner.get("properties", {}).items():
        if not key["description"].startswith("Another spelling"):
            yield (parent, name), key.get("default")
            yield from schema_keys(key, name)


def documented_keys():
    parent = ""
    for line in (ROOT / "docs/config.md").read_text().splitlines():
        if line.startswith("#"):
            parent = "".join(re.findall(r"`(\w+)`", line))
        elif row := re.match(r"\| `([a-z_.]+)` \| ([^|]*)\|", line):
            holder, _, name = row[1].rpartition(".")
            yield (holder or parent, name), row[2].strip(" `")


def test_the_reference_has_every_key_and_default_of_the_schema():
    documented = dict(documented_keys())
    actual = dict(schema_keys(SCHEMA))
    actual |= schema_keys(SCHEMA["definitions"]["nodeset"], "nodesets")
    assert documented.keys() == actual.keys()
    defaults = {key: str(value).lower() for key, value in actual.items() if value is not None}
    assert {key: documented[key] for key in defaults} == defaults


def other_spellings(schema):
    inner = schema.get("items") or schema
    for name, key in inner.get("properties", {}).items():
        if key["description"].startswith("Another spelling"):
            yield name, key["description"].split()[-1]
        else:
            yield from other_spellings(key)


def test_the_reference_has_every_other_spelling_of_a_key():
    rows = re.findall(r"\| `(\w+)` \| `(\w+)` \|$", (ROOT / "docs/config.md").read_text(), re.M)
    actual = {*other_spellings(SCHEMA), *other_spellings(SCHEMA["definitions"]["nodeset"])}
    assert actual | {("reserved", "reservation")} == set(rows)
