import pytest
from msgspec import structs

from slurm_tpu.core.model import labels
from slurm_tpu.slurm.identity import unsent_includes, without_secrets
from tests.support.world import SITE, make_config

OLD, NEW = (22, 5), (24, 11)


@pytest.fixture
def unsent(tmp_path):
    """Writes the files, and gives the copies by path. @ stands for the files' folder."""

    def find(files, version=NEW):
        for name, text in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_text(text.replace("@", str(tmp_path)))
        found = unsent_includes(tmp_path / "slurm.conf", "Lab", version).found
        return {each.path.replace(str(tmp_path), "@"): each.content for each in found}

    return find


def test_only_what_slurm_does_not_send_is_copied(unsent):
    files = {
        "slurm.conf": "Include bare.conf\nINCLUDE @/queues.conf # why\n#Include @/bare.conf\n",
        "bare.conf": "include more/%c.conf\n",
        "queues.conf": "A=1\n",
        "more/lab.conf": "B=2",
        "gres.conf": "Include ./gpus.conf\nInclude more/*.conf\nInclude /no/such.conf\n",
        "gpus.conf": "C=3\n",
        "plugstack.conf": "include @/bare.conf\n",
    }
    assert unsent(files) == {
        "more/lab.conf": b"B=2\n",
        "@/queues.conf": b"A=1\n",
        "./gpus.conf": b"C=3\n",
    }


@pytest.mark.parametrize(("version", "nested"), [(OLD, ["more/b.conf", "cg.conf"]), (NEW, [])])
def test_older_slurm_looks_elsewhere_and_sends_less(unsent, version, nested):
    files = {"slurm.conf": "Include more/a.conf", "more/a.conf": "Include b.conf"}
    files |= {"b.conf": "", "more/b.conf": "", "cgroup.conf": "Include cg.conf", "cg.conf": ""}
    assert list(unsent(files, version)) == ["more/a.conf", *nested]


def test_a_file_that_includes_itself_is_copied_once(unsent):
    assert list(unsent({"slurm.conf": "Include @/a", "a": "Include @/a"})) == ["@/a"]


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("# the password is hunter2\nA=1 # hunter2\n", "A=1\n"),
        ('A=1 accountingstoragepass = "hunter2 too" B=2', "A=1  B=2\n"),
        ("JobCompPass=hun\\\nter2\nA=1", "A=1\n"),
        ("JobCompLoc=http://db/?key=hunter2\nEnergyIPMIPassword=hun\\#ter2", "\n"),
        ("ProfileInfluxDBPass=\nA=1", "A=1\n"),
        ("ProfileInfluxDBHost=https://me:hunter2@db:8086", "ProfileInfluxDBHost=https://db:8086\n"),
        ("NodeName=a \\ # why\n Features=pass,b\\#c", "NodeName=a  Features=pass,b\\#c\n"),
        ("A=b\\\\\nC=d", "A=b\\\\\nC=d\n"),
    ],
)
def test_secrets_go_and_the_rest_keeps_its_meaning(text, kept):
    assert without_secrets(text) == kept


def test_what_a_backup_does_not_send_is_copied_too_and_outdates_no_stopped_tpu(tmp_path):
    files = {"slurm.conf": "", "topology.conf": "Include ours.conf\n", "ours.conf": "A=1\n"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    alone, with_backup = (
        structs.replace(
            SITE, includes=unsent_includes(tmp_path / "slurm.conf", "lab", OLD, b).found
        )
        for b in (False, True)
    )
    assert [[each.path for each in site.includes] for site in (alone, with_backup)] == [
        [],
        ["ours.conf"],
    ]
    config = make_config()
    (nodeset,) = config.nodesets
    assert labels.fits_site(
        labels.for_tpu(config, nodeset, nodeset.capacity[0], alone), with_backup
    )
