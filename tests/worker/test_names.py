import socket

import pytest

from slurm_tpu.core.model.site import Controller
from slurm_tpu.worker.containers import missing_controllers
from slurm_tpu.worker.storage import with_server_addresses

DNS = {"known": "10.0.0.7", "front": "10.0.0.8", "myself": "127.0.1.1"}


@pytest.fixture(autouse=True)
def resolver(monkeypatch):
    real = socket.getaddrinfo

    def look_up(name, port, **options):
        return real(DNS.get(name, name), port, flags=socket.AI_NUMERICHOST, **options)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)


@pytest.mark.parametrize(
    ("configured", "on_the_controller", "added"),
    [
        (["10.0.0.1"], {"known": "192.168.0.1", "10.0.0.2": "10.0.0.2"}, {}),
        (["10.0.0.1"], {"ctl": "192.168.0.1"}, {"ctl": "10.0.0.1"}),
        (["[fd00::1]:7"], {"myself": ""}, {"myself": "fd00::1"}),
        (["ctl"], {"ctl": "10.0.0.3"}, {"ctl": "10.0.0.3"}),
        (["ctl"], {"ctl": ""}, {}),
        (
            ["front", "10.0.0.2"],
            {"a": "", "b": "192.168.0.2", "c": "192.168.0.3", "d": ""},
            {"a": "10.0.0.8", "b": "10.0.0.2", "c": "192.168.0.3", "d": "10.0.0.8"},
        ),
    ],
)
def test_a_name_that_does_not_resolve_gets_the_best_address_known(
    make_settings, configured, on_the_controller, added
):
    site = {"controllers": tuple(Controller(*pair) for pair in on_the_controller.items())}
    settings = make_settings(top={"slurm": {"controller": configured}}, site=site)
    assert missing_controllers(settings.slurm) == added


@pytest.mark.parametrize(
    ("address", "server"), [("10.0.0.3", "10.0.0.3"), ("fd00::1", "[fd00::1]")]
)
def test_a_share_of_a_controller_whose_name_does_not_resolve(make_settings, address, server):
    shares = [
        {"server_ip": name, "remote_mount": "/export", "local_mount": f"/{number}"}
        for number, name in enumerate(("$controller", "filer"))
    ]
    settings = with_server_addresses(make_settings(network_storage=shares), {"ctl": address})
    assert [share.source for share in settings.shares] == [f"{server}:/export", "filer:/export"]
