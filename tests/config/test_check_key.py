"""What `check` says of the key, and of the private files that hosts are handed."""

import os
from concurrent.futures import Future
from contextlib import closing
from types import SimpleNamespace

import pytest
from msgspec import structs

from slurm_tpu.checks.key import check_hosts, check_key
from slurm_tpu.core.model.site import Access, Hook, Trust
from slurm_tpu.hosts import link
from slurm_tpu.reports.partial_snapshot import PartialSnapshot
from slurm_tpu.slurm.credentials import CredentialError, Munge
from tests.support.world import SITE, World, make_config, nodeset

OWN_SITE = structs.replace(SITE, slurm_uid=os.geteuid())


@pytest.fixture(autouse=True)
def munged(mocker):
    return mocker.patch.object(Munge, "signs_with", side_effect=lambda key: key == b"key")


def levels(site=OWN_SITE, **config):
    return [finding.level.value for finding in check_key(make_config(**config), site)]


@pytest.mark.parametrize(
    ("copy", "hook", "expected"),
    [
        (b"key", "Prolog", ["ok"]),
        (b"key", "TaskProlog", ["warning", "ok"]),
        (b"rotated", "Prolog", ["error"]),
        (None, "Prolog", ["error"]),
    ],
)
def test_the_copy_and_a_hook_that_is_closed_to_jobs(copy, hook, expected):
    if copy:
        link.MUNGE_KEY_COPY.write_bytes(copy)
    hooks = (Hook(hook, "/hook", b"", Access(0o750, 0, 0)),)
    assert levels(structs.replace(OWN_SITE, hooks=hooks)) == expected


@pytest.mark.parametrize(("copy", "expected"), [(b"key", []), (b"rotated", ["warning"])])
def test_a_stale_copy_only_warns_where_hosts_fetch_their_key(copy, expected):
    link.MUNGE_KEY_COPY.write_bytes(copy)
    assert levels(auth={"munge_key_secret": "k"}) == expected


def test_a_munged_that_cannot_be_asked_is_neither_a_pass_nor_an_error(munged):
    link.MUNGE_KEY_COPY.write_bytes(b"key")
    munged.side_effect = CredentialError("cannot run munge")
    assert levels() == ["warning"]


def test_a_key_folder_that_slurm_user_cannot_write_is_a_warning(monkeypatch):
    link.MUNGE_KEY_COPY.write_bytes(b"key")
    monkeypatch.setattr(os, "geteuid", lambda: 0)
    assert levels(structs.replace(SITE, slurm_uid=12345)) == ["warning", "ok"]


@pytest.fixture
def world(tmp_path):
    with closing(World(tmp_path, make_config(nodeset()))) as world:
        world.start_job()
        yield world


def remarks(world, failure=""):
    """The findings about the hosts, of which one answers a call with `failure`."""

    def ask(periods, _site):
        calls = {address: Future() for address in periods}
        for place, call in enumerate(calls.values()):
            call.set_result(failure if place == 2 else "")
        return calls

    views = PartialSnapshot(world.dry_run().last.snapshot).views
    found = check_hosts(views, world.site, SimpleNamespace(ask=ask))
    return [(each.level.value, each.subject) for each in found]


def test_one_host_that_is_left_with_the_old_key_is_an_error_of_its_slice(world):
    assert remarks(world, "no answer") == []
    world.site = structs.replace(world.site, trust=Trust("another", "ticket"))
    assert remarks(world) == [("ok", "key")]
    assert remarks(world, "no answer") == [("error", "lab-pod-0")]


def test_a_host_that_is_up_and_silent_is_a_warning(world):
    world.slurm.nodes["lab-pod-1"].flags.add("not_responding")
    assert remarks(world) == [("warning", "hosts")]
