"""The step of our Dockerfile that fetches Slurm's source, against a server on loopback."""

import io
import os
import re
import subprocess
import tarfile
from contextlib import closing
from types import SimpleNamespace

import pytest

from slurm_tpu.sandbox.emulator.runtime import Response, WebServer
from tests.config.builders import ROOT

RELEASE = "/releases/slurm-24.11.5.tar.bz2"
TAG = "/tags/slurm-24-11-5-1.tar.gz"


def fetch_step():
    text = (ROOT / "slurm_tpu/share/Dockerfile").read_text().replace("\\\n", "")
    (step,) = re.findall(r"^RUN (.*\bcurl -.*)$", text, re.MULTILINE)
    assert "://" not in step, "every address must come from an ARG, which this test sets"
    return step


def archive(mark):
    """A source tree whose `configure` holds the mark. tar tells compressions apart by content."""
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w:gz") as tar:
        entry = tarfile.TarInfo("any-folder/configure")
        entry.size = len(mark)
        tar.addfile(entry, io.BytesIO(mark.encode()))
    return packed.getvalue()


@pytest.fixture
def fetch(tmp_path):
    def run(files, version="24.11.5", source=""):
        def serve(request):
            return Response(200 if request.path in files else 404, files.get(request.path, b""))

        folder = tmp_path / "slurm"
        folder.mkdir()
        with closing(WebServer("127.0.0.1", 0, serve)) as server:
            url = f"http://127.0.0.1:{server.port}"
            args = {
                "SLURM_VERSION": version,
                "SLURM_SOURCE": source and url + source,
                "SLURM_RELEASES": f"{url}/releases",
                "SLURM_TAGS": f"{url}/tags",
            }
            done = subprocess.run(
                ["/bin/sh", "-c", fetch_step()],
                cwd=folder,
                env={"PATH": os.environ["PATH"], "CURL_HOME": str(tmp_path), **args},
                capture_output=True,
                text=True,
            )
        got = (folder / "configure").read_text() if done.returncode == 0 else None
        return SimpleNamespace(got=got, err=done.stderr)

    return run


def test_schedmds_release_comes_first(fetch):
    assert fetch({RELEASE: archive("release"), TAG: archive("tag")}).got == "release"


@pytest.mark.parametrize("withdrawn", [{}, {RELEASE: b"<html>This release is withdrawn</html>"}])
def test_the_tag_stands_in_for_a_withdrawn_release(fetch, withdrawn):
    assert fetch(withdrawn | {TAG: archive("tag")}).got == "tag"


@pytest.mark.parametrize(
    ("version", "tag"),
    [("22.05.11", "slurm-22-05-11-1"), ("25.11.0-0rc2", "slurm-25-11-0-0rc2")],
)
def test_a_version_gives_its_tags_name(fetch, version, tag):
    assert fetch({f"/tags/{tag}.tar.gz": archive("tag")}, version).got == "tag"


def test_a_source_of_ones_own_is_used(fetch):
    files = {"/mine.tgz": archive("mine"), RELEASE: archive("release")}
    assert fetch(files, source="/mine.tgz").got == "mine"


def test_nothing_stands_in_for_a_source_of_ones_own(fetch):
    result = fetch({RELEASE: archive("release"), TAG: archive("tag")}, source="/mine.tgz")
    assert result.got is None
    assert "/mine.tgz" in result.err


def test_a_version_that_is_nowhere_names_both_places_and_the_fix(fetch):
    result = fetch({})
    assert result.got is None
    assert all(part in result.err for part in (RELEASE, TAG, "SLURM_SOURCE"))
