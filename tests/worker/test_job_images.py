"""Keeping jobs' images on a small disk, mount points in them, and reading a task's command."""

import io
import os
import shutil
import subprocess
import tarfile
from collections import namedtuple

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from slurm_tpu.worker import containers, job_images
from slurm_tpu.worker.job_images import ImageStore
from slurm_tpu.worker.system import BootError

# An image's id is its name, and Docker keeps a file for it. Its files take 20 units of the disk,
# and its Size is the compressed 7, as in the containerd store.
DOCKER = """
from pathlib import Path
held, name = Path({held!r}), args[-1].removeprefix("sha256:")
if args[0] == "pull":
    if name == "huge" and len(list(held.iterdir())) > 1:
        sys.exit("write /var/lib/docker/tmp/blob: no space left on device")
    (held / name).touch()
elif args[:2] == ["image", "ls"]:
    print(*(f"sha256:{{each.name}}" for each in held.iterdir()))
elif args[:2] == ["image", "inspect"]:
    said = args[2][9:].replace("{{{{.Id}}}}", f"sha256:{{name}}").replace("{{{{.Size}}}}", "7")
    print(said) if (held / name).exists() else sys.exit("No such image")
elif args[:3] == ["container", "inspect", "--size"]:
    print(20)
elif args[:2] == ["image", "rm"]:
    (held / name).unlink()
elif args[0] == "create":
    print("container")
elif args[0] == "export":
    sys.stdout.buffer.write((held.parent / "export.tar").read_bytes())
"""
Usage = namedtuple("Usage", "total free")


@pytest.fixture
def held(tmp_path, program, monkeypatch):
    """The images that Docker has, of which `googles` was there first."""
    folder = tmp_path / "docker"
    folder.mkdir()
    (folder / "googles").touch()
    with tarfile.open(tmp_path / "export.tar", "w") as export:
        for name, kind, mode in (
            ("su", tarfile.REGTYPE, 0o6700),
            ("pipe", tarfile.FIFOTYPE, 0o666),
        ):
            member = tarfile.TarInfo(name)
            member.type, member.mode = kind, mode
            export.addfile(member, io.BytesIO())
    program("docker", DOCKER.format(held=str(folder)))
    monkeypatch.setattr(job_images, "RUN_DIR", tmp_path)
    return lambda: {each.name for each in folder.iterdir()}


@pytest.fixture
def store(tmp_path, held, monkeypatch):
    """With room for three images."""
    folder = tmp_path / "images"
    folder.mkdir()

    def usage(_):
        return Usage(100, 75 - 20 * len(list(folder.glob("*/root"))))

    monkeypatch.setattr(shutil, "disk_usage", usage)
    return ImageStore(folder, lambda: [folder / "busy/root"])


def fetch(store, *images):
    for image in images:
        store.root_of(image)
    return {root.parent.name for root in store.folder.glob("*/root")}


def test_an_image_is_kept_and_has_nothing_that_gives_privilege(store):
    root = store.root_of("a")
    assert {path.name: path.stat().st_mode & 0o7777 for path in root.iterdir()} == {"su": 0o755}
    (root / "mark").touch()
    assert (store.root_of("a") / "mark").exists()


def test_the_one_used_longest_ago_makes_room_unless_a_job_has_it(store, held):
    assert fetch(store, "busy", "a", "b", "a", "c") == {"busy", "a", "c"}
    assert held() == {"googles", "busy", "a", "c"}


def test_dockers_copy_stays_if_it_was_there_before_us(store, held):
    assert fetch(store, "googles", "a", "b", "c") == {"a", "b", "c"}
    assert "googles" in held()


def test_one_that_would_fill_the_disk_is_not_unpacked(store, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: Usage(100, 21))
    with pytest.raises(BootError, match="free"):
        store.root_of("a")
    assert fetch(store) == set()


def test_a_pull_that_fills_the_disk_drops_the_others_and_then_gives_up(store):
    assert fetch(store, "a", "b", "huge") == {"huge"}
    shutil.rmtree(store.folder / "huge")
    fetch(store, "busy")
    (store.folder.parent / "docker/huge").unlink()
    with pytest.raises(BootError, match="no space left"):
        store.root_of("huge")


@pytest.mark.parametrize("link", ["{outside}", "../outside", "../../..{outside}"])
@pytest.mark.parametrize("path", ["/etc", "/etc/hosts", "/etc/a/b"])
def test_an_images_links_lead_no_mount_point_out_of_it(tmp_path, link, path):
    root, outside = tmp_path / "root", tmp_path / "outside"
    root.mkdir()
    outside.mkdir()
    (root / "etc").symlink_to(link.format(outside=outside))
    point = job_images.make_mount_point(root, path, is_folder=path == "/etc")
    assert point.resolve(strict=True).is_relative_to(root)
    assert list(outside.iterdir()) == []


def test_a_loop_of_links_is_refused(tmp_path):
    (tmp_path / "etc").symlink_to("/etc")
    with pytest.raises(BootError, match="loop"):
        job_images.make_mount_point(tmp_path, "/etc/hosts", is_folder=False)


@settings(max_examples=40)
@given(st.lists(st.text("'\" \n#$\\a", max_size=6), max_size=4))
@example(["'", "\"'\"''", "' '"])
def test_any_words_come_back_from_slurms_misquoting(words):
    script = containers.script("run_in_image.sh")
    command = ["/usr/bin/printf", r"%s\0", "first", *words]
    quoted = " ".join("'" + word.replace("'", "'\"'\"''") + "'" for word in command)
    said = subprocess.check_output(
        ["bash", "-c", script, "bash", os.devnull, f"sh #@job #{quoted}"], text=True
    )
    assert said.split("\0")[1:-1] == words
