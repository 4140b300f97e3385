import re
import tracemalloc
from contextlib import suppress
from functools import partial

import pytest
from hypothesis import given
from hypothesis import strategies as st

from slurm_tpu.core.model.actions import ChangeJob, JobChange
from slurm_tpu.core.model.hosts import split_reason
from slurm_tpu.slurm import answers
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.identity import site_from
from slurm_tpu.slurm.invocation import jobs_by_host

MARK = "|5eed|"

NEWEST = (26, 5)
parse_queue = partial(answers.parse_queue, slurm=NEWEST)


def line(*cells):
    return "".join(cell + MARK for cell in cells) + "\n"


@given(st.text())
def test_no_reason_can_forge_or_hide_a_node(reason):
    forged = f"{reason}\nn-9|idle|n-9|none"
    text = line("n-0", "idle+cloud+drain", "10.0.0.1", forged, "")
    text += line("n-1", "down*", "n-1", "none", "(null)")
    hosts = answers.parse_hosts(text, MARK)
    assert list(hosts) == ["n-0", "n-1"]
    assert (hosts["n-0"].reason, hosts["n-0"].drained) == (forged, True)
    assert (hosts["n-1"].reason, hosts["n-1"].down) == ("", True)


@given(st.lists(st.just(MARK) | st.text(max_size=6) | st.sampled_from(["1", "n[", "0-3"])))
def test_any_answer_is_read_or_refused(pieces):
    for parse in (answers.parse_hosts, answers.parse_jobs, parse_queue):
        with suppress(SlurmError):
            assert len(parse("".join(pieces), MARK)) <= max(len(pieces), 2)


def test_an_answer_cut_short_anywhere_in_a_line_is_refused():
    whole = line("n-0", "idle", "n-0", "none", "").rstrip()
    for length in range(1, len(whole)):
        with pytest.raises(SlurmError, match="cut short"):
            answers.parse_hosts(whole[:length], MARK)


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("none", ("", "")),
        ("Not responding", ("", "Not responding")),
        ("none : ResumeTimeout reached", ("", "ResumeTimeout reached")),
        ("bad HBM : ticket 7 : Not responding", ("bad HBM : ticket 7", "Not responding")),
        ("Not responding, so I drained it", ("Not responding, so I drained it", "")),
        ("Low CPUs, Low RealMemory", ("", "Low CPUs, Low RealMemory")),
    ],
)
def test_slurms_words_are_told_from_an_admins(text, parts):
    assert split_reason(text) == parts


@pytest.mark.parametrize(
    ("content", "jobs"),
    [
        (b'{"jobs":[{"job_id":1,"nodes":"n[0-1]"}],"all_nodes":"n[0-1]"}', {"n0": 1, "n1": 1}),
        (b'{"jobs":[{"job_id":2,"nodes_alloc":"n[0-1]","nodes_resume":"n1"}]}\0', {"n1": 2}),
        (b'{"jobs":[]}', {}),
        (b"", {}),
        (b'{"jobs":[{"job_id":1,"nod', {}),
    ],
)
def test_the_resume_file_of_every_version_gives_its_jobs(content, jobs):
    assert jobs_by_host(content) == jobs


def test_an_empty_answer_from_sinfo_is_an_error_not_an_empty_cluster(tmp_path):
    for program in ("sinfo", "scontrol"):
        (tmp_path / program).symlink_to("/bin/true")
    with pytest.raises(SlurmError, match="no nodes at all"):
        SlurmClient(str(tmp_path)).hosts(["n-0"])


def test_the_sites_scripts_are_read_for_the_workers_and_its_programs_are_not(tmp_path, mocker):
    mocker.patch("slurm_tpu.slurm.identity.resolve", {"10.0.0.1": "10.0.0.1", "spare": ""}.get)
    for name in ("10-a", "20-b", "after"):
        (tmp_path / name).write_text(f"#!/bin/sh\n# {name}\n")
    shown = f"""ClusterName             = lab
SlurmctldHost[0]        = ctl(10.0.0.1)
SlurmctldHost[1]        = spare
SlurmUser               = slurm(981)
SLURM_CONF              = {tmp_path}/slurm.conf
SLURM_VERSION           = 24.11.5
SlurmdSpoolDir          = /var/spool/slurmd
Prolog[0]               = {tmp_path}/*0-*
Epilog                  = /bin/true
TaskProlog              = (null)
TaskEpilog              = {tmp_path}/after
"""
    site = site_from(answers.parse_settings(shown))
    assert (site.primary, site.slurm_uid, site.version) == ("ctl", 981, (24, 11))
    assert [controller.name for controller in site.controllers] == ["10.0.0.1", "spare"]
    assert [(hook.key, hook.content) for hook in site.hooks] == [
        ("Prolog", b"#!/bin/sh\n# 10-a\n"),
        ("Prolog", b"#!/bin/sh\n# 20-b\n"),
        ("Epilog", None),
        ("TaskEpilog", b"#!/bin/sh\n# after\n"),
    ]


@pytest.mark.parametrize(
    ("asked", "found"),
    [
        ("9_[3-7]", ["9_3", "9_[5-9%2]"]),
        ("9_[4-10:2]", ["9_[5-9%2]"]),
        ("9_[4,10-20]", []),
        ("9_[1000-2000]", ["9_1500"]),
        ("9_[1000-200", ["9_1500"]),
        ("9_[3,1...", ["9_3", "9_[5-9%2]", "9_1500"]),
    ],
)
def test_a_range_of_tasks_finds_those_that_it_has_become(mocker, asked, found):
    names = ("9_2", "9_3", "9_[5-9%2]", "9_1500")
    rows = [[str(n), name, "", "", "", ""] for n, name in enumerate(names)]
    mocker.patch.object(SlurmClient, "job_rows", return_value=rows)
    assert [job.name for job in SlurmClient("").find_job(asked)] == found


@pytest.mark.parametrize(
    ("name", "stdout", "path"),
    [
        ("12", "(null)", "/work/slurm-12.out"),
        ("9_3", "(null)", "/work/slurm-9_3.out"),
        ("9_3", "/work/slurm-12.out", "/work/slurm-9_3.out"),
        ("12", "/work/slurm-%j.out", "/work/slurm-12.out"),
        ("9_3", "/logs/%u/%A/%3a-%j", "/logs/ada/9/003-12"),
        ("12", "%A-%a-%x-100%%j", "/work/12-%a-%x-100%j"),
        ("12", "a\\b%j", "/work/ab%j"),
    ],
)
def test_a_file_that_could_not_be_opened_is_named_as_on_the_host(name, stdout, path):
    job = f"12={name}", "FAILED", "0", "1", "1", "", "pod", "", "", "N/A"
    job += "n-0", "ada", "", "1", "2", "N/A", "0:53", "n-0"
    (failed,) = answers.parse_jobs(line(*job, "/work", stdout, "(null)", "/dev/null"), MARK)
    assert failed.unopened == (path,)


def pending_line(number, excluded):
    cells = dict.fromkeys(answers.queue_fields(NEWEST), "")
    cells[answers.JOB_FIELDS[0]] = f"{number}={number}"
    return line(*(cells | {"State": "PENDING", "PriorityLong": "1", "ExcNodes": excluded}).values())


def test_the_nodes_that_pending_jobs_exclude_take_no_memory_until_they_are_needed():
    text = "".join(pending_line(n, f"cpu{n},lab-pod-[0-4095]") for n in range(1, 201))
    tracemalloc.start()
    _, pending = parse_queue(text, MARK)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 1_000_000
    assert {"cpu200", "lab-pod-4095"} < set(pending[-1].excluded)


def test_one_jobs_unreadable_hostlist_hides_no_job():
    _, pending = parse_queue(pending_line(1, "n[1-") + pending_line(2, "n1"), MARK)
    assert [list(job.excluded) for job in pending] == [[], ["n1"]]


def comment_on(folder, jobs, scontrol):
    (folder / "scontrol").write_text(f"#!/bin/sh\n{scontrol}\n")
    (folder / "scontrol").chmod(0o755)
    return SlurmClient(str(folder)).apply(ChangeJob(JobChange.COMMENT, n, "paused") for n in jobs)


def test_every_job_of_a_long_queue_gets_its_comment(tmp_path):
    jobs = range(1_000_000, 1_020_000)
    assert comment_on(tmp_path, jobs, f'echo "$2" >>{tmp_path}/told') == []
    assert list(map(int, re.findall("[0-9]+", (tmp_path / "told").read_text()))) == list(jobs)


@pytest.mark.parametrize(
    ("said", "errors"),
    [
        ("Job has already finished for job 1", 0),
        ("Access/permission denied for job 2", 1),
        ("Job has already finished for job 1\nAccess/permission denied for job 2", 1),
    ],
)
def test_comments_that_fail_are_one_error_unless_their_jobs_have_only_ended(tmp_path, said, errors):
    assert len(comment_on(tmp_path, range(1, 5000), f"echo '{said}' >&2; exit 1")) == errors
