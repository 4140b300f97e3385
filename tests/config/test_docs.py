"""The docs' examples load, their links lead somewhere, and their references match the product."""

import json
import re
import subprocess
import sys
import textwrap
from pathlib import Path

import jsonschema
import pytest
import yaml

from slurm_tpu.cli.main import COMMANDS, main
from slurm_tpu.config import keys
from slurm_tpu.config.keys import schema_text
from slurm_tpu.config.load import parse_config
from slurm_tpu.core.model.slices import Failure, SliceState, WaitingOn
from tests.config.builders import POD, ROOT, TOP, text_of

SCHEMA = json.loads(schema_text())
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
WITHOUT_JSON = ("init", "install", "uninstall", "print", "copy-key", "sandbox")
COMMAND_REFERENCE = (ROOT / "docs/commands.md").read_text()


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


def section(heading):
    """Returns the text under that heading of the command reference, or nothing if it has none."""
    return COMMAND_REFERENCE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]


def flags(text):
    return set(re.findall(r"(?<![\w-])--?[a-z][a-z-]*", text))


def flags_in_help(text):
    """Returns the flags that a help text defines, leaving out those that it only mentions."""
    return flags(" ".join(re.findall(r"^  (-\S+(?: \S+)*)", text, re.MULTILINE)))


@pytest.mark.parametrize("command", COMMANDS)
def test_the_command_reference_has_every_flag_of_a_command(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    actual = flags_in_help(capsys.readouterr().out)
    assert "--config" in actual
    assert section(command)
    assert actual - {"-h", "--help", "--config", "--json"} <= flags(section(command))
    assert ("--json" in actual) == (command not in WITHOUT_JSON)


def test_the_command_reference_has_every_flag_of_the_power_programs():
    resume = Path(sys.executable).with_name("slurm-tpu-resume")
    shown = subprocess.run([resume, "--help"], capture_output=True, text=True, check=True).stdout
    assert flags_in_help(shown) - {"-h", "--help"} == flags(section("The power programs"))


@pytest.mark.parametrize("field", [SliceState, WaitingOn, Failure])
def test_the_command_reference_has_every_value_that_status_prints(field):
    assert {each.value for each in field} <= set(re.findall(r"`(\w+)`", section("status")))


def test_the_command_reference_has_every_alert():
    alerts = re.findall(
        r"alert: (\w+)", (ROOT / "slurm_tpu/share/slurm-tpu-alerts.yaml").read_text()
    )
    assert set(alerts) == set(re.findall(r"`(SlurmTpu\w+)`", section("Metrics")))


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """Returns the anchors that GitHub gives to the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def leads_somewhere(link, source):
    path, _, anchor = link.partition("#")
    target = source.parent / path if path else source
    return target.exists() and (not anchor or anchor in anchors(target))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_of_a_page_leads_to_a_file_and_a_heading(page):
    links = re.findall(r"\]\((?!https?:)([^)]+)\)", prose(page))
    assert [link for link in links if not leads_somewhere(link, page)] == []


def test_every_page_that_the_code_names_exists():
    folders = ("slurm_tpu", "etc", "scripts", "bench", "tests")
    files = [path for folder in folders for path in (ROOT / folder).rglob("*") if path.is_file()]
    broken = [
        (path, link)
        for path in files
        if path.suffix != ".pyc"
        for link in re.findall(r"docs/\w+\.md(?:#[\w-]+)?", path.read_text(errors="replace"))
        if not leads_somewhere(link, ROOT / "README.md")
    ]
    assert broken == []


def test_the_readme_lists_every_page():
    listed = re.findall(r"^\|.*\]\((docs/\w+\.md)\)", prose(ROOT / "README.md"), re.MULTILINE)
    assert sorted(ROOT / name for name in listed) == sorted(ROOT.glob("docs/*.md"))
