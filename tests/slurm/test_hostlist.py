import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from slurm_tpu.slurm import hostlist
from slurm_tpu.slurm.hostlist import HostlistError, expand, fold

seeded = settings(
    derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)

prefixes = st.sampled_from(["n", "lab-pod-", "lab-v6e-16-", "a.b_", "rack2-"])
numbers = st.builds(lambda n, width: str(n).zfill(width), st.integers(0, 120), st.integers(1, 3))
ranges = st.builds(
    lambda low, more: f"{low}-{int(low) + more}" if more else low, numbers, st.integers(0, 12)
)
brackets = st.lists(ranges, min_size=1, max_size=3).map(lambda parts: f"[{','.join(parts)}]")
names = st.one_of(st.tuples(prefixes, numbers).map("".join), st.sampled_from(["login", "x"]))
items = st.one_of(
    names,
    st.tuples(prefixes, brackets).map("".join),
    st.tuples(prefixes, brackets, st.just("-"), brackets).map("".join),
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", ""),
        ("a", "a"),
        ("b,a b\n", "b a b"),
        ("n[3,0-1]", "n3 n0 n1"),
        ("n[9,08-10]", "n9 n08 n09 n10"),
        ("n[01-3]", "n01 n02 n03"),
        ("n[98-100]", "n98 n99 n100"),
        ("a[1-2][3-4]", "a13 a14 a23 a24"),
        ("t-[0-1]-x", "t-0-x t-1-x"),
    ],
)
def test_expand(text, expected):
    assert expand(text) == expected.split()


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("n[1-", "unexpected '\\[' at character 2"),
        ("n1]", "unexpected"),
        ("n[[1]]", "unexpected"),
        ("n[]", "not a number"),
        ("n[1,]", "not a number"),
        ("n[a-c]", "not a number"),
        ("n[\u0661]", "not a number"),
        ("n[1-9:2]", "not a number"),
        ("n[3-1]", "backwards"),
        ("n;reboot", "unexpected ';'"),
        ("../n", "unexpected '/'"),
        ("n[0-70000]", "more than 65,536"),
        (f"n[0-{'9' * 5000}]", "not a number"),
        ("n" + "[0-9999]" * 30, "more than 262,144"),
        ("n[0-65535]," * 5, "more than 262,144"),
        ("n" * 256, "longer than 255"),
        ("n" * 250 + "[1000000]", "longer than 255"),
        ("n," * hostlist.MAX_TEXT, "longer than 4,194,304"),
    ],
    ids=lambda value: ascii(value[:20]),
)
def test_a_bad_or_huge_list_is_refused_in_a_short_message(text, cause):
    with pytest.raises(HostlistError, match=cause) as refusal:
        expand(text)
    assert len(str(refusal.value)) < 200


def test_fold_keeps_order_and_padding():
    assert fold(["n2", "n3", "n1", "m09", "m10", "login", "n4"]) == "n[2-3,1],m[09-10],login,n4"


def test_a_run_past_slurms_limit_is_folded_into_several_ranges():
    many = [f"n{index}" for index in range(70_000)]
    assert fold(many) == "n[0-65535,65536-69999]"
    assert expand(fold(many)) == many


@settings(max_examples=400)
@given(st.text("an019-,[] \n\0\u0663;", max_size=14))
def test_any_text_is_expanded_or_refused(text):
    try:
        expanded = expand(text)
    except HostlistError:
        return
    assert all(name and not set(name) & set("[], \n") for name in expanded)
    assert expand(fold(expanded)) == expanded


@pytest.fixture(scope="module")
def scontrol_show(new_cluster):
    with new_cluster() as cluster:
        cluster.write("slurm.conf", "ClusterName=lab\nSlurmctldHost=ctl\n")

        def show(*words):
            command = [cluster.bin_dir / "scontrol", "show", *words]
            return subprocess.run(command, capture_output=True, text=True, check=True).stdout

        yield show


@settings(max_examples=40)
@given(st.lists(items, min_size=1, max_size=5).map(",".join))
def test_expand_agrees_with_scontrol(scontrol_show, text):
    assert expand(text) == scontrol_show("hostnames", text).split()


@settings(max_examples=25)
@given(st.lists(items, min_size=1, max_size=4).map(lambda parts: expand(",".join(parts))))
def test_each_reads_what_the_other_folds(scontrol_show, listed):
    assert scontrol_show("hostnames", fold(listed)).split() == listed
    assert expand(scontrol_show("hostlist", ",".join(listed))) == listed
