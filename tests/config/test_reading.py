"""The file as people write and save it."""

import json
import subprocess
import sys

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from slurm_tpu.config import keys, load
from slurm_tpu.config.document import ConfigError
from slurm_tpu.config.load import load_config, parse_config
from tests.config.builders import config_with, nodeset_with, problems_in, refusal, text_of

CLEAN = """\
cluster_name: lab
project_id: mine
tpu: true
slurm:
  controller: ctl:6817
auth:
  munge_key_file: /keys/munge.key
nodesets:
  - nodeset_name: pod
    zone: us-east5-b
    node_type: v5litepod-16
    node_count_dynamic_max: 8
    docker_image: worker:1
"""
MERGED = CLEAN.replace("    zone: us-east5-b\n", "    <<: *usual\n")
USUAL = "{zone: us-east5-b, node_count_dynamic_max: 4}"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.replace("\n", "  \n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        b"\xfe\xff" + CLEAN.encode("utf-16-be"),
        f"---\n# caf\u00e9\n{CLEAN}---\n",
        json.dumps(yaml.safe_load(CLEAN), indent="\t"),
        CLEAN.replace("v5litepod-16", "V5E-16").replace("us-east5-b", "US-EAST5-B"),
        CLEAN.replace("true", '"True"').replace(": 8", ": '8'"),
        CLEAN.replace("true", "yes").replace("ctl:6817", "[ctl]"),
        CLEAN + "    tf_version: ''\n    network: null\n    labels:\n    reserved: 'false'\n",
        CLEAN + "    accelerator_config: {version: '', topology: ''}\n",
        CLEAN + "    accelerator_config: {version: V5LITE_POD, topology: 4x4}\n",
        CLEAN + "    disable_public_ips: true\n    service_account: {email: null, scopes: []}\n",
        CLEAN.replace("  - nodeset_name: pod", "  pod:"),
        CLEAN.replace("nodeset_name", "name"),
        f"x-usual: &usual {USUAL}\n{MERGED}",
        f"defaults: &usual {USUAL}\n{MERGED}",
        f"x-a: &a {{zone: us-west1-a}}\nx-b: &b {USUAL}\n" + MERGED.replace("*usual", "[*b, *a]"),
    ],
    ids=lambda _: "",
)
def test_reads_like_the_clean_file(data, saved):
    assert load_config(saved(data)) == parse_config(CLEAN)


def test_a_version_keeps_its_trailing_zero():
    (nodeset,) = parse_config(CLEAN + "    tf_version: 2.10\n").nodesets
    assert nodeset.runtime_version == "tpu-vm-tf-2.10"


def test_a_users_text_is_not_reinterpreted():
    text = CLEAN + "    container: {env: {A: 010, B: no, C: '', D: 1:30, E: ' $(id) '}}\n"
    (nodeset,) = parse_config(text).nodesets
    assert nodeset.container.env == {"A": "010", "B": "no", "C": "", "D": "1:30", "E": " $(id) "}


@pytest.mark.parametrize(
    ("written", "seconds"), [(90, 90), ("90s", 90), ("10m", 600), ("1h30m", 5400), ("1.5h", 5400)]
)
def test_durations(written, seconds):
    assert config_with(timeouts={"cooldown": written}).timeouts.cooldown == seconds


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "tpu: false\n", "tpu.yaml:14: tpu: duplicate key, first set on line 3"),
        (
            CLEAN.replace("zone", "zome"),
            "tpu.yaml:10: nodesets[0].zome: unknown key; did you mean zone?",
        ),
        (CLEAN + "colour: red\n", "tpu.yaml:14: colour: unknown key; the keys here are"),
        (CLEAN + "defaults: &unused {a: 1}\n", "tpu.yaml:14: defaults: unknown key"),
        (
            CLEAN.replace("  controller", "\tcontroller"),
            "tpu.yaml:5: controller: YAML does not allow a tab here; indent with spaces",
        ),
        (CLEAN + "\t# a note\n", "tpu.yaml:14: YAML does not allow a tab here"),
        (CLEAN.replace(": 8", ": 010"), "12: nodesets[0].node_count_dynamic_max: '010' is not a"),
        (CLEAN + "timeouts: {cooldown: 10:00}\n", "timeouts.cooldown: '10:00' is not a duration"),
        (CLEAN.replace("true", "maybe"), "tpu.yaml:3: tpu: 'maybe' is not true or false"),
        (CLEAN.replace("true", "[true]"), "tpu.yaml:3: tpu: expected one value, found a list"),
        (CLEAN.replace("  - nodeset_name", "    nodeset_name"), "begin each item with '- '"),
        (CLEAN + "    name: other\n", "contradicts nodesets[0].nodeset_name on line 9"),
        (CLEAN.replace("lab", "!env lab"), "tpu.yaml:1: cluster_name: unknown YAML tag '!env'"),
        (CLEAN.replace("lab", "*lab"), "tpu.yaml:1: the alias '*lab' has no complete anchor"),
        (CLEAN + "x-loop: &a [*a]\n", "tpu.yaml:14: the alias '*a' has no complete anchor"),
        (CLEAN.replace("mine", "'mine"), "not valid YAML"),
        (f"{CLEAN}---\n{CLEAN}", "tpu.yaml:15: a second YAML document"),
        (f"{CLEAN}# caf\u00e9 noir\n".encode("latin-1"), "tpu.yaml:14: not text"),
        (CLEAN.replace(" lab", "\xa0lab"), "tpu.yaml:1: a no-break space"),
        (f"```yaml\n{CLEAN}```\n", "tpu.yaml:1: a Markdown fence"),
        ("# nothing yet\n", "tpu.yaml: the file is empty"),
        ("- a\n", "tpu.yaml:1: expected 'key: value' lines"),
    ],
    ids=lambda _: "",
)
def test_a_fault_is_named_once_with_its_place(text, message):
    (problem,) = problems_in(text)
    assert message in str(problem)


def test_every_problem_is_reported_at_once_in_line_order():
    text = CLEAN.replace("lab", "My Lab").replace(": 8", ": 6") + "    spot: 2\n    lables: {}\n"
    assert [(problem.line, problem.key) for problem in problems_in(text)] == [
        (1, "cluster_name"),
        (12, "nodesets[0].node_count_dynamic_max"),
        (14, "nodesets[0].spot"),
        (15, "nodesets[0].lables"),
    ]


def laughs(levels):
    lines = [f"x-{n + 1}: &l{n + 1} [{', '.join([f'*l{n}'] * 10)}]" for n in range(levels)]
    return "\n".join(["x-0: &l0 ha", *lines])


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        (CLEAN + "#" * 2**20, "limit of 1 MiB"),
        (laughs(12), "limit of 100,000 values"),
        (f"x-0: &a {'a' * 500_000}\nx-1: [{'*a, ' * 100}]", "limit of 100,000 values"),
        ("a: " + "[" * 40 + "]" * 40, "deeper than the limit of 32"),
        ("a: " + "[" * 100_000, "nest"),
        ("".join(f"key{n}: 1\n" for n in range(5000)), "stopped after 100 problems"),
        (text_of(node_count_dynamic_max=10**9), "the limits are 0 and 65,536"),
        (text_of(node_count_static=40_000, node_count_dynamic_max=40_000), "limit of 65,536"),
    ],
    ids=lambda _: "",
)
def test_input_past_a_limit_is_refused(text, limit):
    assert limit in str(problems_in(text)[0])


def test_a_key_pasted_in_place_of_its_secret_is_not_echoed():
    message = refusal({"auth": {"munge_key_secret": "c2VjcmV0+a2V5=="}})
    assert "does not name a secret" in message
    assert "c2VjcmV0" not in message


def test_a_nodesets_timeouts_lie_over_those_at_the_top():
    text = text_of({"timeouts": {"cooldown": 5, "suspend_time": 6}}, timeouts={"cooldown": 7})
    timeouts = parse_config(text).nodesets[0].timeouts
    assert (timeouts.cooldown, timeouts.suspend_time, timeouts.resume_timeout) == (7, 6, 1200)
    assert nodeset_with().timeouts.cooldown == 600


WORDS = st.sampled_from(
    [*keys.ENTRY.keys, *keys.SERVICE.keys, *keys.DATA_DISK.keys, "version", "topology", "spot"]
)
ATOMS = st.none() | st.booleans() | st.integers(-2, 70_000) | WORDS | st.text(max_size=6)
VALUES = st.recursive(
    ATOMS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner), max_leaves=6
)


@settings(max_examples=150)
@given(
    st.dictionaries(st.sampled_from(list(keys.CONFIG.keys)), VALUES, max_size=1),
    st.dictionaries(st.sampled_from(list(keys.NODESET.keys)), VALUES, max_size=3),
)
def test_any_values_give_whole_slices_or_a_config_error(top, pod):
    try:
        nodesets = parse_config(text_of(top, **pod)).nodesets
    except ConfigError:
        return
    for nodeset in nodesets:
        assert nodeset.node_count % nodeset.accelerator.hosts == 0
        assert nodeset.accelerator.name
        assert nodeset.zones


def test_an_unreadable_file_is_named(tmp_path):
    with pytest.raises(ConfigError, match=r"gone\.yaml: cannot read it: No such file"):
        load_config(tmp_path / "gone.yaml")


def test_the_search_order(tmp_path, monkeypatch, saved):
    fallback = saved(CLEAN, "etc/slurm-tpu.yaml")
    monkeypatch.setattr(load, "DEFAULT_PATH", fallback)
    monkeypatch.setenv("SLURM_CONF", str(tmp_path / "slurm.conf"))
    monkeypatch.setenv("SLURM_TPU_CONFIG", str(tmp_path / "missing.yaml"))
    assert load.find_config(str(tmp_path / "flag.yaml")) == tmp_path / "flag.yaml"
    assert load.find_config(None) == tmp_path / "missing.yaml"
    monkeypatch.delenv("SLURM_TPU_CONFIG")
    assert load.find_config(None) == fallback
    beside = saved(CLEAN)
    assert load.find_config(None) == beside


def test_loading_imports_nothing_heavy():
    script = "import sys, slurm_tpu.config.load; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"rich", "grpc", "hcl2", "difflib", "slurm_tpu.core"} & set(loaded)
