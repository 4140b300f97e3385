"""Resetting a container's files, with two folders in place of it and of its image."""

import os
import shutil
from pathlib import Path

import pytest

from slurm_tpu.worker.cleanup import Entry, Users, reset_mount

LAST, NEXT = 4242, 4343
USERS = Users(leaving=frozenset([LAST]), staying=frozenset([NEXT]))


def put(root, path, text=None, uid=0, mode=None):
    """Makes a file, or with no text a folder."""
    made = root / path
    made.mkdir() if text is None else made.write_text(text)
    os.chown(made, uid, uid)
    made.chmod(mode or (0o755 if text is None else 0o644))


def link(root, path, target):
    (root / path).symlink_to(target)
    os.lchown(root / path, LAST, LAST)


def contents(root):
    def describe(path):
        status = path.lstat()
        inside = os.readlink(path) if path.is_symlink() else path.is_file() and path.read_text()
        return status.st_uid, oct(status.st_mode), inside

    return {str(path.relative_to(root)): describe(path) for path in root.rglob("*")}


@pytest.fixture
def image(tmp_path):
    root = tmp_path / "image"
    root.mkdir(mode=0o755)
    for folder, mode in {"tmp": 0o1777, "open": 0o777, "open/lib": 0o777, "etc": 0o755}.items():
        put(root, folder, mode=mode)
    for file in ("open/a.py", "open/b.py", "open/lib/c.py", "etc/passwd"):
        put(root, file, file)
    put(root, "etc/anyones", "first", mode=0o666)
    (root / "open/link").symlink_to("a.py")
    put(root, "own", uid=LAST)  # the image's own account has the same uid
    put(root, "own/.profile", "first", uid=LAST)
    return root


@pytest.fixture
def live(image, tmp_path):
    root = shutil.copytree(image, tmp_path / "live", symlinks=True)
    for path in ("own", "own/.profile"):
        os.chown(root / path, LAST, LAST)
    return root


def clean(live, image, mounts=(), changes=None):
    reset_mount(Entry(Path("/"), live, image, changes), USERS, [Path(path) for path in mounts])


def test_what_the_last_user_made_changed_or_removed_is_as_the_image_has_it(live, image):
    put(live, "tmp/.hidden\n-rf", "x", LAST)
    put(live, "tmp/tree", uid=LAST, mode=0o500)
    put(live, "tmp/tree/file", "x", LAST)
    put(live, "own/.profile", "changed", LAST)
    (live / "own").chmod(0o777)
    (live / "etc/anyones").write_text("changed")
    (live / "open/a.py").rename(live / "open/b.py")
    (live / "open/link").unlink()
    shutil.rmtree(live / "open/lib")
    put(live, "open/lib", uid=LAST)
    clean(live, image)
    assert contents(live) == contents(image)


def test_the_files_of_root_and_of_the_next_user_stay(live, image):
    put(live, "etc/passwd", "with more accounts")
    put(live, "tmp/from-a-hook", "x")
    put(live, "tmp/tpu_logs", mode=0o1777)
    put(live, "tmp/sent-ahead", "x", NEXT, 0o666)
    before = contents(live)
    put(live, "tmp/tpu_logs/log", "x", LAST)
    put(live, "tmp/a-hooks-but-open", "x", mode=0o666)
    clean(live, image)
    assert contents(live) == before


def test_no_link_and_no_moved_mount_leads_to_a_share(live, image, tmp_path):
    put(live, "tmp/moved", uid=LAST)
    shares = [tmp_path / "share", live / "tmp/moved/share"]
    for share in shares:
        put(share.parent, "share", uid=LAST)
        put(share, "c.py", "work", LAST)
    before = list(map(contents, shares))
    shutil.rmtree(live / "open/lib")
    (live / "open/a.py").unlink()
    for path in ("tmp/link", "open/lib"):
        link(live, path, shares[0])
    link(live, "open/a.py", shares[0] / "c.py")
    clean(live, image, mounts=["/tmp/moved/share"])
    assert list(map(contents, shares)) == before
    assert contents(live / "open") == contents(image / "open")


def test_a_tree_of_any_depth_goes(live, image):
    put(live, "tmp/deep", uid=LAST)
    folder = live / "tmp/deep"
    for _ in range(1500):
        folder /= "d"
        folder.mkdir()
    clean(live, image)
    assert os.listdir(live / "tmp") == []


def test_only_what_the_overlay_has_changed_is_looked_at(live, image, tmp_path):
    (tmp_path / "upper/tmp/left").mkdir(parents=True)
    put(live, "tmp/left", uid=LAST)
    put(live, "open/lib/not-in-the-upper-layer", "x", LAST)
    clean(live, image, changes=tmp_path / "upper")
    assert contents(live).keys() - contents(image).keys() == {"open/lib/not-in-the-upper-layer"}
