import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_tpu.cloud.backend import parse_reports
from slurm_tpu.core.model.cloud import BootReport


def report(**changes):
    return json.dumps({"worker": 0, "at": 5.5, "stage": "pull"} | changes)


@pytest.mark.parametrize(
    "value",
    [
        "",
        "{",
        "[]",
        "null",
        report(at=float("nan")),
        report(at=float("inf")),
        report(at=-1),
        report(at=1e300),
        report(at="5"),
        report(worker=False),
        report(worker="0"),
        report(worker=1),
        report(worker=10**30),
        report(stage=""),
        report(stage="pull\n"),
        report(stage=["pull"]),
        report(error=None),
        report(error="\ud800"),
        report(error="x" * 20_000),
        '{"extra": ' + "[" * 15_000,
    ],
    ids=lambda value: value[-40:],
)
def test_a_bad_report_is_dropped_and_its_neighbour_kept(value):
    assert parse_reports([value, report(worker=1)]) == (BootReport(1, 5.5, "pull"),)


def test_a_newer_agents_extra_fields_are_no_obstacle():
    assert parse_reports([report(extra={"a": 1})]) == (BootReport(0, 5.5, "pull"),)


def test_an_error_keeps_its_end_as_one_printable_line():
    (parsed,) = parse_reports([report(error="x" * 9000 + "\x1b[2J\nno such image")])
    assert parsed.error.endswith("no such image")
    assert parsed.error.isprintable()
    assert len(parsed.error) == 2000


@given(st.text(), st.floats(), st.text())
def test_whatever_is_accepted_is_safe_to_show(stage, at, error):
    for parsed in parse_reports([report(stage=stage or "pull", at=at, error=error)]):
        assert (parsed.stage + parsed.error).isprintable()
        assert 0 <= parsed.at <= 1e11
