"""Edits are safe for root in another user's folder, and can be undone by a later run."""

import os
import shutil
from pathlib import Path

import pytest

from slurm_tpu.errors import Error
from slurm_tpu.install import edits, journal
from slurm_tpu.install.journal import Journal

OTHER = 4242


@pytest.fixture
def file(tmp_path):
    (tmp_path / "etc").mkdir()
    (tmp_path / "etc/file").write_text("old")
    return tmp_path / "etc/file"


@pytest.mark.parametrize("target", ["etc/file", "etc/missing", "etc"])
def test_another_users_link_to_what_is_roots_is_not_followed(tmp_path, file, target):
    link = tmp_path / "link"
    link.symlink_to(target)
    os.lchown(link, OTHER, OTHER)

    with pytest.raises(Error, match="chown -h root"):
        edits.to_text(link / "file" if target == "etc" else link, "new")
    with pytest.raises(Error, match="chown -h root"):
        edits.make_folder(link / "state", (OTHER, OTHER))


def test_another_users_link_to_their_own_file_is_followed(tmp_path, file):
    link = tmp_path / "link"
    link.symlink_to("etc/../etc/file")
    for path in (link, file):
        os.lchown(path, OTHER, OTHER)

    edits.to_text(link, "new")[0].make()

    assert file.read_text() == "new"


def test_a_link_that_appears_after_the_plan_is_not_followed(tmp_path, file):
    (edit,) = edits.to_text(file, "new")
    file.parent.rename(tmp_path / "elsewhere")
    file.parent.symlink_to("elsewhere")

    with pytest.raises(Error):
        edit.make()

    assert file.read_text() == "old"


@pytest.mark.parametrize("target", ["/dev/null", "link"])
def test_only_a_regular_file_is_edited(tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(Error, match=target):
        edits.to_text(tmp_path / "link", "new")


def test_a_folder_is_open_to_all_whatever_the_umask_and_only_the_last_is_given_away(tmp_path):
    before = os.umask(0o077)
    try:
        edits.make_folder(tmp_path / "a/b", (OTHER, OTHER))
    finally:
        os.umask(before)
    found = [(tmp_path / name).stat() for name in ("a", "a/b")]
    assert [(each.st_mode & 0o777, each.st_uid) for each in found] == [(0o755, 0), (0o755, OTHER)]


def test_a_later_run_undoes_what_was_made_but_not_over_someone_elses_edit(tmp_path, file):
    made, theirs = file.with_name("made"), file.with_name("theirs")
    planned = [edit for path in (file, made, theirs) for edit in edits.to_text(path, "new")]
    theirs.write_text("their own")
    with pytest.raises(Error, match="someone else"):
        Journal(tmp_path / "journal").make(planned)
    assert file.read_text() == "new"

    Journal(tmp_path / "journal").undo()

    found = {path.name: path.read_text() for path in file.parent.iterdir()}
    assert found == {"file": "old", "theirs": "their own"}


def test_the_stored_format_is_read(tmp_path, file):
    sample = Path(__file__).with_name("unfinished.json").read_text()
    (tmp_path / "unfinished.json").write_text(sample.replace("/etc/slurm", str(file.parent)))
    shutil.copy(file, file.with_name("made"))

    Journal(tmp_path).undo()

    assert [(p.name, p.read_text()) for p in file.parent.iterdir()] == [("file", "older")]


def test_only_one_run_has_the_journal(tmp_path, monkeypatch):
    monkeypatch.setattr(journal, "FOLDER", tmp_path / "journal")
    with journal.locked(), pytest.raises(Error, match="another"), journal.locked():
        pass
    with journal.locked() as free:
        assert not free.is_unfinished
