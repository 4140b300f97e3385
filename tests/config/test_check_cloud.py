"""`check` and `offers` against the emulated cloud."""

import json

import pytest

from slurm_tpu.checks.cloud import check_cloud, check_compute
from slurm_tpu.cloud.backend import NoCredentials
from slurm_tpu.cloud.compute.api import ComputeApi
from slurm_tpu.config.load import parse_config
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import Fault, FaultKind
from slurm_tpu.core.model.site import Site
from slurm_tpu.sandbox.emulator.controls import Control
from slurm_tpu.sandbox.emulator.server import Emulator
from tests.config.builders import text_of
from tests.support.direct_backend import DirectBackend, FakeClock
from tests.support.direct_compute import DirectTransport

SITE = Site("lab", "ctl", "slurm", 64030, (24, 11))
ZONE = "us-east5-b"
SHARED = "projects/owner/reservations/big"
TWO_ZONES = [{"kind": "spot", "zones": [ZONE, "us-east5-a"]}]


@pytest.fixture(autouse=True)
def no_shell_proxy(monkeypatch):
    for name in ("grpc_proxy", "https_proxy", "HTTPS_PROXY", "http_proxy"):
        monkeypatch.delenv(name, raising=False)


@pytest.fixture
def cloud():
    return DirectBackend(FakeClock())


def remarks(cloud, **pod):
    findings = check_cloud(parse_config(text_of(**pod)), cloud, cloud.compute, SITE)
    return [f"{each.level.value}: {each.message}" for each in findings if each.level != "ok"]


def test_a_sound_config_passes_and_changes_nothing(cloud):
    cloud.control.add_reservation("owner", ZONE, "big", 32, consumers=["mine"])
    assert remarks(cloud, reservation=SHARED) == []
    assert all(call["method"].startswith(("List", "Get")) for call in cloud.control.calls())


def test_a_proxy_that_only_the_shell_names_is_a_warning(cloud, monkeypatch):
    monkeypatch.setenv("https_proxy", "http://ann:hunter2@127.0.0.1:3128")
    assert remarks(cloud) == [
        "warning: this shell sets https_proxy, which slurmctld does not pass to its programs"
    ]
    assert remarks(cloud, top={"endpoints": {"proxy": "http://127.0.0.1:3128"}}) == []


def test_each_zone_is_asked_for_the_type_and_the_runtime(cloud):
    cloud.control.set_offers("us-east5-a", ["v6e-8"])
    assert remarks(cloud, capacity=TWO_ZONES, runtime_version="old") == [
        "error: us-east5-b has no runtime old",
        "error: us-east5-a does not offer v6e-16",
        "error: us-east5-a has no runtime old",
    ]


def test_a_missing_permission_is_one_error_with_the_role_to_grant(cloud):
    cloud.control.inject("denied", times=None)
    (finding,) = check_cloud(parse_config(text_of()), cloud, cloud.compute, SITE)
    assert finding.level == "error"
    assert "roles/tpu.admin in mine" in finding.fix


def test_with_no_credentials_the_fix_is_an_account_and_not_a_role(cloud, mocker):
    failure = NoCredentials(Fault(FaultKind.PERMISSION, "none found"))
    mocker.patch.object(cloud, "list_tpus", side_effect=failure)
    (finding,) = check_cloud(parse_config(text_of()), cloud, cloud.compute, SITE)
    assert "attach a service account" in finding.fix


@pytest.mark.parametrize(
    ("reservation", "remark"),
    [
        ({"owner": "mine", "chips": 32}, "cannot look up reservation big in owner"),
        ({"owner": "owner", "chips": 32}, "does not list mine among its consumers"),
        (
            {"owner": "owner", "chips": 8, "consumers": ["mine"]},
            "has 8 chips, and a slice needs 16",
        ),
    ],
)
def test_trouble_with_a_reservation_only_warns(cloud, reservation, remark):
    cloud.control.add_reservation(zone=ZONE, name="big", **reservation)
    (found,) = remarks(cloud, reservation=SHARED)
    assert found.startswith("warning")
    assert remark in found


def test_another_owners_tpu_with_a_slices_name_is_an_error(cloud):
    ours = {labels.CLUSTER: "lab", labels.NODESET: "pod", labels.OWNER: SITE.owner}
    cloud.control.plant("mine", ZONE, "lab-pod-0", "v6e-16", ours)
    cloud.control.plant("mine", ZONE, "lab-pod-4", "v6e-16")
    cloud.control.plant("mine", ZONE, "unrelated-0", "v6e-16")
    (found,) = remarks(cloud)
    assert found.startswith("error")
    assert found.endswith("its slices: lab-pod-4")


def test_offers_lists_each_zone_that_answers_with_sizes_and_prices(cli, saved):
    with Emulator() as emulator:
        control = Control(emulator.rest)
        control.set_offers(ZONE, ["v6e-16", "v6e-8"])
        control.set_offers("europe-west4-b", ["v5p-8"])
        endpoints = {"tpu_grpc": emulator.grpc, "insecure": True}
        path = saved(text_of({"tpu": True, "endpoints": endpoints}, capacity=TWO_ZONES))
        elsewhere = cli("offers", "--config", path, "--zone", "europe-west4-b", "--json")
        control.inject("denied", "ListAcceleratorTypes")
        partial = cli("offers", "--config", path, "--zone", "us-east5-a", "--zone", ZONE)

    (offer,) = json.loads(elsewhere.out)
    assert (offer["accelerator_type"], offer["hosts"], offer["chips"]) == ("v5p-8", 1, 4)
    assert offer["usd_per_hour"]["on_demand"] is None  # the price in the US is not Europe's
    assert partial.status == 1
    assert "cannot list us-east5-a" in partial.err
    assert [line.split() for line in partial.out.splitlines()[1:]] == [
        [ZONE, "v6e-8", "1", "8", "21.60", "unknown", "10.80", "tpu"],
        [ZONE, "v6e-16", "4", "16", "43.20", "unknown", "21.60", "tpu"],
    ]


def test_offers_filters_by_type_with_the_newest_generation_first(cli, saved):
    with Emulator() as emulator:
        types = ["v4-8", "v5litepod-8", "v5p-8", "v6e-16", "v6e-8"]
        Control(emulator.rest).set_offers(ZONE, types)
        endpoints = {"tpu_grpc": emulator.grpc, "insecure": True}
        words = ("offers", "--config", saved(text_of({"tpu": True, "endpoints": endpoints})))

        def offered(*options):
            found = json.loads(cli(*words, "--json", *options).out)
            return " ".join(each["accelerator_type"] for each in found)

        assert offered() == "v6e-8 v6e-16 v5p-8 v5litepod-8 v4-8"
        assert offered("--type", "V5E-8,v3", "--type", "v6e") == "v6e-8 v6e-16 v5litepod-8"
        assert offered("--type", "v3") == ""
        mistyped = [cli(*words, "--type", text) for text in ("v6", "v6e-3", "")]
    assert {(each.status, each.out, "--type: " in each.err) for each in mistyped} == {(2, "", True)}


def compute_remarks(cloud, **pod):
    config = parse_config(text_of(node_type="tpu7x-32", **pod))
    api = ComputeApi(DirectTransport(cloud.api))
    findings = (*check_cloud(config, cloud, api, SITE), *check_compute(config, api, SITE))
    return [f"{each.message}; {each.fix}" for each in findings if each.level != "ok"]


def test_a_sound_config_on_compute_engine_passes_without_the_tpu_api(cloud):
    cloud.control.add_reservation("owner", ZONE, "big", 32, consumers=["mine"])
    cloud.control.inject("denied", "ListNodes", times=None)
    assert compute_remarks(cloud, reservation=f"{SHARED}/reservationBlocks/b") == []
    assert all(call["method"].startswith(("List", "Get")) for call in cloud.control.calls())


def test_compute_engine_is_asked_for_the_machine_type_the_image_and_the_names(cloud):
    cloud.control.set_machine_types("us-east5-a", ["ct6e-standard-4t"])
    cloud.control.plant_vm("mine", ZONE, "lab-pod-4", {labels.OWNER: "another"})
    taken, machine, image = compute_remarks(cloud, capacity=TWO_ZONES, boot_image="nope")
    assert "its slices: lab-pod-4" in taken
    assert "us-east5-a does not offer tpu7x-standard-4t" in machine
    assert "projects/mine/global/images/nope" in image


def test_a_missing_permission_on_compute_engine_names_its_role(cloud):
    cloud.control.inject("denied", times=None)
    (remark,) = compute_remarks(cloud)
    assert "roles/compute.instanceAdmin.v1 in mine" in remark


def test_offers_asks_compute_engine_only_where_it_is_used_or_named(cli, saved):
    with Emulator() as emulator:
        endpoints = {"tpu_grpc": emulator.grpc, "compute": emulator.rest, "insecure": True}

        def offered(*options, **pod):
            path = saved(text_of({"tpu": True, "endpoints": endpoints}, **pod))
            found = json.loads(cli("offers", "--config", path, "--json", *options).out)
            return {(each["api"], each["accelerator_type"]): each for each in found}

        assert {api for api, _ in offered()} == {"tpu"}
        assert ("compute", "v6e-16") in offered("--api", "compute")
        iron = offered(node_type="tpu7x-32")
    assert {api for api, _ in iron} == {"compute"}
    assert iron["compute", "tpu7x-32"]["usd_per_hour"]["on_demand"] == 192
