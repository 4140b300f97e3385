from pathlib import Path

import pytest

from slurm_tpu.errors import UsageError
from slurm_tpu.slurm import site_conf
from slurm_tpu.slurm.site_conf import find_slurm_conf, read_site_conf


@pytest.fixture
def read(tmp_path):
    def read(content, **others):
        for name, data in {"slurm": content, **others}.items():
            path = tmp_path / f"{name}.conf"
            path.parent.mkdir(exist_ok=True)
            path.write_bytes(data if isinstance(data, bytes) else data.encode())
        return read_site_conf(tmp_path / "slurm.conf")

    return read


@pytest.mark.parametrize(
    "content",
    [
        "GresTypes=gpu,mps",
        "  grestypes = gpu,mps  # ours\n",
        'GRESTYPES="gpu,mps"\n',
        "GresTypes=old\nGresTypes=gpu,mps\n#GresTypes=newer\n",
        "GresTypes=gpu,\\\nmps\n",
        "GresTypes=gpu,\\  # more\r\nmps\r\n",
        "\ufeffGresTypes=gpu,mps\r\n",
        "ClusterName=lab GresTypes=gpu,mps\n",
        b"# caf\xe9\nGresTypes=gpu,mps\n",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(read, content):
    assert read(content).get("GresTypes") == "gpu,mps"


def test_a_partitions_keys_are_not_the_clusters(read):
    site = read("SuspendTime=60\nPartitionName=p SuspendTime=5\nPartitionName=q")
    assert site.get_all("SuspendTime") == ["60"]
    assert site.get_all("PartitionName") == ["p", "q"]
    assert site.get("ResumeProgram") is None


def test_includes_are_read_in_place_but_for_ours(read):
    site = read(
        "ClusterName=lab\nProlog=/a\ninclude sub/%c.conf\nInclude slurm-tpu.conf\nProlog=/d",
        **{"sub/lab": "Prolog=/b\nInclude top.conf", "top": "Prolog=/c", "slurm-tpu": "Prolog=/x"},
    )
    assert site.get_all("Prolog") == ["/a", "/b", "/c", "/d"]
    assert site.after_our_include.get_all("Prolog") == ["/d"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\nInclude gone.conf", r"slurm.conf:2: cannot find the included file .*gone.conf"),
        ("Include slurm.conf", "slurm.conf:1: .* includes itself"),
        ("Include .", "cannot read .*: Is a directory"),
        ("A=1\\\n2\nwhat is this", "slurm.conf:3: expected Key=Value, not 'what is this'"),
        ("Include empty.conf\n" * 600, "more than 500 files"),
        ("ClusterName=lab".encode("utf-16"), "save it as UTF-8"),
    ],
    ids=range(6),
)
def test_a_bad_file_is_named_with_its_line(read, content, message):
    with pytest.raises(UsageError, match=message):
        read(content, empty="")


@pytest.mark.parametrize("value", ["/opt/my tools/resume", "/a#b", "a\\b\\", "", "x=y"])
def test_what_we_write_reads_back(read, value):
    assert read(site_conf.format_line({"Key": value, "Next": "1"})).get("Key") == value


@pytest.mark.parametrize("value", ['a"b', "a\nSlurmUser=root"])
def test_what_slurm_could_not_read_back_is_refused(value):
    with pytest.raises(UsageError, match="no way to hold"):
        site_conf.quote(value)


def test_slurm_conf_is_where_slurm_looks(monkeypatch):
    monkeypatch.setenv("SLURM_CONF", "/opt/slurm.conf")
    assert find_slurm_conf() == Path("/opt/slurm.conf")
    monkeypatch.delenv("SLURM_CONF")
    assert find_slurm_conf() == Path("/etc/slurm/slurm.conf")


def test_an_include_may_lie_beside_the_file_that_names_it_as_on_22_05(tmp_path):
    (tmp_path / "more").mkdir()
    (tmp_path / "slurm.conf").write_text("Include more/queues.conf\n")
    (tmp_path / "more/queues.conf").write_text("Include nodes.conf\n")
    (tmp_path / "more/nodes.conf").write_text("NodeName=c1\n")
    assert read_site_conf(tmp_path / "slurm.conf").get_all("NodeName") == ["c1"]
