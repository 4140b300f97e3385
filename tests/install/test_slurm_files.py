"""Our lines go into the site's files as people really save them, and come out without a trace."""

import os

import pytest
import yaml

from slurm_tpu.checks.topology import choose_topology
from slurm_tpu.errors import Error
from slurm_tpu.install import removal, slurm_files
from slurm_tpu.install.plan import verify_lines
from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.target import Programs, Target
from tests.config.builders import config_with

SLURM_CONF = "ClusterName=lab\nSlurmctldHost=ctl\nNodeName=cpu0\nPartitionName=cpu Nodes=cpu0\n"
HOOKS = "function slurm_job_submit()\n  return 0\nend\nfunction slurm_job_modify() return 0 end\n"
TREE = """\
- topology: racks
  cluster_default: true
  tree:
    switches:
    - {switch: a, nodes: cpu0}
"""
INDENTED = "---\n  -\n    topology: a\n    cluster_default: true\n    flat: true\n# bye\n...\n"
OLD, NEW = (24, 11), (26, 5)
SITES = {
    "bare": (OLD, {}),
    "blocks": (NEW, {"topology.conf": "SwitchName=a Nodes=cpu0\n"}),
    "own files": (
        OLD,
        {
            "topology.conf": "SwitchName=a Nodes=cpu0\n",
            "gres.conf": "AutoDetect=nvml # caf\udce9\n",
            "job_submit.lua": f"{HOOKS}-- the end\n",
        },
    ),
    "empty files": (OLD, {"topology.conf": "", "job_submit.lua": ""}),
    "last return": (OLD, {"job_submit.lua": f"{HOOKS}\nreturn slurm.SUCCESS\n--[[\nbye\n]]\n"}),
    "topology.yaml": (NEW, {"topology.yaml": TREE}),
    "indented topology.yaml": (NEW, {"topology.yaml": INDENTED}),
}
SAVED_AS = {
    "plain": lambda text: text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "no last newline": lambda text: text.rstrip("\n"),
    "BOM": lambda text: f"\ufeff{text}",
    "all three": lambda text: "\ufeff" + text.rstrip("\n").replace("\n", "\r\n"),
}


class Site:
    def __init__(self, folder, version=OLD, files=(), saved_as=str):
        self.folder, self.version = folder, version
        for name, text in {"slurm.conf": SLURM_CONF, **dict(files)}.items():
            (folder / name).write_bytes(saved_as(text).encode(errors="surrogateescape"))

    def target(self, **top):
        files, programs = install.read_site_files(self.folder / "slurm.conf"), Programs(*"rsf")
        return choose_topology(
            Target(config_with(**top), files, self.version, programs, self.folder)
        )

    def install(self, **top):
        target = self.target(**top)
        edits = slurm_files.to_install(target, install.render(target))
        for edit in edits:
            edit.make()
        verify_lines(target)
        return edits

    def uninstall(self):
        lines = slurm_files.to_remove_lines(self.target().files)
        for edit in [*lines, *slurm_files.to_remove_files(self.folder)]:
            edit.make()
        removal.verify_no_lines(self.target())

    def contents(self):
        return {path.name: path.read_bytes() for path in self.folder.iterdir()}

    def append(self, name, text):
        with (self.folder / name).open("a") as file:
            file.write(text)


@pytest.mark.parametrize("saved_as", SAVED_AS)
@pytest.mark.parametrize("kind", SITES)
def test_a_second_install_changes_nothing_and_uninstall_leaves_no_trace(tmp_path, kind, saved_as):
    site = Site(tmp_path, *SITES[kind], SAVED_AS[saved_as])
    before = site.contents()

    assert site.install()
    assert site.contents()["slurm.conf"].endswith((b"tpu.conf\n", b"tpu.conf\r\n"))
    assert site.install() == []
    site.uninstall()

    assert site.contents() == before


@pytest.mark.parametrize("kind", ["bare", "blocks", "own files", "topology.yaml"])
def test_a_set_up_by_hand_needs_no_edit_and_is_undone(tmp_path, kind):
    site = Site(tmp_path, *SITES[kind])
    before, target = site.contents(), site.target()
    install.write_files(tmp_path, install.render(target))
    for step in install.manual_steps(target):
        is_copy = step.file.endswith(".yaml")
        site.append(step.file, (tmp_path / step.line).read_text() if is_copy else f"{step.line}\n")

    assert site.install() == []
    site.uninstall()

    assert site.contents() == before


def test_the_admins_later_edits_are_kept(tmp_path):
    site = Site(tmp_path, saved_as=SAVED_AS["no last newline"])
    site.install()
    later = {"slurm.conf": "ResumeRate=5\n", "topology.conf": "# mine\n", "job_submit.lua": HOOKS}
    for name, text in later.items():
        site.append(name, text)

    assert len(site.install()) == 2  # two of our lines no longer come last
    site.uninstall()

    later["slurm.conf"] = SLURM_CONF + later["slurm.conf"]
    assert site.contents() == {name: text.encode() for name, text in later.items()}


def test_an_include_by_path_in_an_included_file_is_moved(tmp_path):
    more = {
        "slurm.conf": f"{SLURM_CONF}Include more.conf\n",
        "more.conf": f" include {tmp_path}/slurm-tpu.conf # TPUs\n",
    }
    site = Site(tmp_path, files=more)

    site.install()
    site.uninstall()

    assert site.contents() == {"slurm.conf": more["slurm.conf"].encode(), "more.conf": b""}


def test_our_entries_in_topology_yaml_follow_the_config(tmp_path):
    site, last = Site(tmp_path, *SITES["topology.yaml"]), "- {topology: last, flat: true}\n"
    site.install()
    site.append("topology.yaml", last)

    site.install(slurm={"topology": "block"})

    entries = yaml.safe_load(site.contents()["topology.yaml"])
    assert [each["topology"] for each in entries] == ["racks", "last", "slurm-tpu-4"]
    site.uninstall()
    assert site.contents()["topology.yaml"] == (TREE + last).encode()


@pytest.mark.parametrize(
    "files",
    [
        {"topology.yaml": '[{"topology": "a", "flat": true, "cluster_default": true}]'},
        {"slurm-tpu.conf": "# the site's own\n"},
    ],
)
def test_a_file_that_cannot_be_edited_is_refused_by_name(tmp_path, files):
    site = Site(tmp_path, NEW, files)
    before = site.contents()
    with pytest.raises(Error, match=next(iter(files))):
        site.install()
    assert site.contents() == before


def test_a_guard_that_is_loaded_in_an_unknown_way_is_noticed(tmp_path):
    site = Site(
        tmp_path, files={"job_submit.lua": 'assert(loadfile("/x/slurm-tpu-submit.lua"))()\n'}
    )
    with pytest.raises(Error, match=r"job_submit\.lua"):
        site.uninstall()


def test_links_owners_and_modes_stay(tmp_path):
    site = Site(tmp_path, files={"real.conf": SLURM_CONF})
    real, link = tmp_path / "real.conf", tmp_path / "slurm.conf"
    link.unlink()
    link.symlink_to("real.conf")
    real.chmod(0o440)
    os.chown(real, 4242, 4243)

    site.install()

    assert link.is_symlink()
    assert "Include" in real.read_text()
    assert (real.stat().st_mode & 0o777, real.stat().st_uid, real.stat().st_gid) == (
        0o440,
        4242,
        4243,
    )
