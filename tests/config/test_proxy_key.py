"""Reading `endpoints.proxy`, and where its password may not go."""

import pytest

from slurm_tpu.core.model.site import Site, Trust
from slurm_tpu.core.model.slices import all_slices
from slurm_tpu.hosts.metadata import worker_metadata
from slurm_tpu.sandbox.emulator.server import Emulator
from tests.config.builders import config_with, refusal, text_of
from tests.support.proxy import running_proxy


@pytest.mark.parametrize(
    ("written", "read"),
    [
        ("http://proxy.internal:3128/", "http://proxy.internal:3128"),
        ("http://proxy.internal", "http://proxy.internal:80"),
        ("HTTP://[::1]:3128", "http://[::1]:3128"),
        ("http://ann:a%2Fb@c!@proxy:3128", "http://ann:a%2Fb@c!@proxy:3128"),
    ],
)
def test_a_proxy_is_read_with_its_port(written, read):
    assert config_with(endpoints={"proxy": written}).endpoints.proxy == read


@pytest.mark.parametrize(
    ("written", "cause"),
    [
        ("https://ann:hunter2@proxy:3128", "must begin with http://"),
        ("socks5://ann:hunter2@proxy:1080", "must begin with http://"),
        ("ann:hunter2@proxy:3128", "must begin with http://"),
        ("http://ann:hunter2/x@proxy:3128", "percent-encode"),
        ("http://ann:hunter2 x@proxy:3128", "percent-encode"),
        ("http://ann:[hunter2]@proxy:3128", "percent-encode"),
        ("http://ann:hunter2@proxy:70000", "HOST[:PORT]"),
        ("http://ann:hunter2@proxy/proxy.pac", "HOST[:PORT]"),
        ("http://ann:hunter2@[1.2]:3128", "HOST[:PORT]"),
        ("http://ann:hunter2@a..b:3128", "HOST[:PORT]"),
        ("http://ann:hunter2", "HOST[:PORT]"),
    ],
)
def test_a_bad_proxy_is_refused_without_being_quoted(written, cause):
    problem = refusal({"endpoints": {"proxy": written}})
    assert "endpoints.proxy: " in problem
    assert cause in problem
    assert "hunter2" not in problem


def test_the_proxy_changes_nothing_that_a_tpu_is_given():
    def metadata(config):
        slice_ = all_slices(config)["lab-pod-0"]
        site = Site("lab", "ctl", "slurm", 64030, (24, 11), trust=Trust("certificate", "ticket"))
        return worker_metadata(
            config, slice_, slice_.nodeset.zone, slice_.nodeset.capacity[0], site
        )

    proxied = config_with(endpoints={"proxy": "http://ann:hunter2@proxy:3128"})
    assert metadata(proxied) == metadata(config_with())


def test_commands_use_the_proxy_and_never_show_its_password(cli, saved, monkeypatch):
    monkeypatch.setenv("no_grpc_proxy", "")  # so that the value that `connect` sets is undone
    with Emulator() as emulator, running_proxy() as proxy:
        proxy.login = "Basic YW5uOmh1bnRlcjI="
        url = f"http://ann:hunter2@{proxy.address}"
        endpoints = {"tpu_grpc": emulator.grpc, "insecure": True, "proxy": url}
        path = saved(text_of({"tpu": True, "endpoints": endpoints}))
        commands = (["offers"], ["nodesets", "--json"], ["check", "--offline"])
        results = [cli(*words, "--config", path) for words in commands]
    assert proxy.passed == {emulator.grpc}
    assert [result.status for result in results] == [0, 0, 0]
    assert "let only SlurmUser and admins read" in results[-1].out
    assert not any("hunter2" in result.out + result.err for result in results)
