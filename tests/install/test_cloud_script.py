"""What the cloud script asks of gcloud and docker, and whether the real gcloud would take it."""

import json
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

import pytest

from slurm_tpu.install.cloud_script import SlurmFacts, cloud_script
from slurm_tpu.sandbox import suites
from slurm_tpu.slurm.site_conf import SiteConf, parse_lines
from tests.config.builders import POD, config_with

HERE = Path(__file__).parent
IMAGE = "us-docker.pkg.dev/mine/slurm/worker:1"
CONTROLLER, WORKER = (f"{name}@mine.iam.gserviceaccount.com" for name in ("ctl", "slurm-worker"))
KEY = "projects/keys/locations/us/keyRings/ring/cryptoKeys/disks"
SIMPLE = {"nodesets": [POD | {"docker_image": IMAGE}]}
EVERYTHING = {
    "auth": {"munge_key_secret": "projects/mine/secrets/munge"},
    "network_storage": [
        {"server_ip": "$controller", "remote_mount": "/home", "local_mount": "/home"},
        {"remote_mount": "gs://data", "local_mount": "/data", "mount_options": "ro"},
        {"remote_mount": "gs://runs", "local_mount": "/runs"},
    ],
    "nodesets": [
        POD
        | {
            "docker_image": IMAGE,
            "tags": ["tpu"],
            "job_images": ["eu.gcr.io/mine/", "us-docker.pkg.dev/public/images/"],
            "capacity": [{"kind": "spot", "zones": ["us-east5-b", "europe-west4-a"]}],
        },
        POD
        | {
            "nodeset_name": "shared",
            "docker_image": IMAGE,
            "tags": ["big"],
            "project_id": "second",
            "subnetwork": "projects/host/regions/us-east5/subnetworks/tpus",
            "service_account": {"email": "default"},
            "boot_disk_key": KEY,
            "capacity": [{"kind": "spot"}, {"kind": "spot", "api": "compute"}],
        },
    ],
}


def script_for(top, slurm_conf="", addresses=("10.9.0.1",)):
    path = Path("slurm.conf")
    conf = SiteConf(path, tuple(parse_lines(f"SlurmctldHost=ctl\n{slurm_conf}", path)))
    return cloud_script(config_with(**top), SlurmFacts(conf, "24.11.5", addresses, "32768-60999"))


@dataclass
class Run:
    status: int
    calls: list

    def having(self, *words):
        return [call for call in self.calls if set(words) <= set(call)]

    def grants(self):
        """Returns each grant's account, role and resource."""
        return {
            (
                flag(call, "member").removeprefix("serviceAccount:"),
                flag(call, "role").removeprefix("roles/"),
                call[call.index("add-iam-policy-binding") + 1],
            )
            for call in self.having("add-iam-policy-binding")
        }

    def rules(self):
        """Returns each new rule's sources, targets and ports."""
        return {
            (
                flag(call, "source-ranges") + flag(call, "source-tags"),
                " and ".join(
                    filter(None, [flag(call, "destination-ranges"), flag(call, "target-tags")])
                ),
                flag(call, "allow"),
            )
            for call in self.having("firewall-rules", "create")
        }


def flag(call, name):
    return "".join(word.partition("=")[2] for word in call if word.startswith(f"--{name}="))


@pytest.fixture
def run(tmp_path):
    def run(script, **variables):
        (tmp_path / "calls").write_text("")
        environment = {"PATH": os.defpath, "BASH_ENV": str(HERE / "fake_cloud.sh"), **variables}
        (tmp_path / "cloud.sh").write_text(script)
        status = subprocess.run(["bash", "cloud.sh"], cwd=tmp_path, env=environment).returncode
        lines = (tmp_path / "calls").read_text().splitlines()
        return Run(status, [line.split("\0")[:-1] for line in lines])

    return run


def test_a_simple_config_gets_no_more_than_it_needs(run):
    ports = "SlurmctldPort=7000-7003\nSlurmdPort=7010\nSrunPortRange=60001-63000"

    done = run(script_for(SIMPLE, ports), LOGIN_NODES="10.9.1.0/29")

    assert done.status == 0
    assert done.grants() == {
        (CONTROLLER, "tpu.admin", "mine"),
        (CONTROLLER, "compute.viewer", "mine"),
        (CONTROLLER, "iam.serviceAccountUser", WORKER),
        (CONTROLLER, "artifactregistry.reader", "slurm"),
        (WORKER, "artifactregistry.reader", "slurm"),
    }
    hosts = flag(done.having("--allow=tcp:1-65535")[0], "destination-ranges")
    assert hosts.endswith("/20")
    assert done.rules() == {
        (hosts, hosts, "tcp:1-65535"),
        (hosts, "10.9.0.1", "tcp:7000-7003,tcp:60001-63000"),
        ("10.9.0.1", hosts, "tcp:7010,tcp:818"),
        (hosts, "10.9.1.0/29", "tcp:60001-63000"),
        ("10.9.1.0/29", hosts, "tcp:7010"),
        ("10.9.1.0/29", "10.9.0.1", "tcp:6827"),
    }
    assert done.having("default", "--region=us-east5", "--enable-private-ip-google-access")
    assert not done.having("nats")
    assert done.having("build", f"--tag={IMAGE}", "--build-arg=SLURM_VERSION=24.11.5")
    assert done.having("push", IMAGE)


def test_every_feature_gets_its_roles_and_routes_and_a_second_run_makes_nothing(run):
    first, second = run(script_for(EVERYTHING)), run(script_for(EVERYTHING))

    assert (first.status, second.status) == (0, 0)
    assert first.grants() >= {
        (CONTROLLER, "tpu.admin", "second"),
        (CONTROLLER, "compute.instanceAdmin.v1", "second"),
        (CONTROLLER, "iam.serviceAccountUser", "1234-compute@developer.gserviceaccount.com"),
        (CONTROLLER, "compute.networkUser", "tpus"),
        (WORKER, "storage.objectViewer", "gs://data"),
        (WORKER, "storage.objectUser", "gs://runs"),
        (WORKER, "secretmanager.secretAccessor", "projects/mine/secrets/munge"),
        (WORKER, "artifactregistry.reader", "eu.gcr.io"),
        ("1234@cloudservices.gserviceaccount.com", "compute.networkUser", "tpus"),
        ("service-1234@gcp-sa-tpu.iam.gserviceaccount.com", "tpu.xpnAgent", "host"),
        (
            "service-1234@compute-system.iam.gserviceaccount.com",
            "cloudkms.cryptoKeyEncrypterDecrypter",
            KEY,
        ),
    }
    assert not first.having("--project=public")
    assert ("tpu,big", "10.9.0.1", "tcp:6817,tcp:32768-60999,tcp:2049") in first.rules()
    assert {flag(call, "project") for call in first.having("firewall-rules")} == {"mine", "host"}
    assert first.having("--region=europe-west4", "--enable-private-ip-google-access")
    assert first.having("--project=host", "--nat-custom-subnet-ip-ranges=tpus")
    assert second.having("create") + second.having("build") + second.having("push") == []


@pytest.mark.parametrize(("addresses", "account"), [((), CONTROLLER), (("10.9.0.1",), "")])
def test_nothing_is_granted_or_opened_while_the_controller_is_unknown(run, addresses, account):
    done = run(script_for(SIMPLE, addresses=addresses), VM_ACCOUNT=account)
    assert (done.status, done.grants(), done.rules()) == (1, set(), set())


def test_the_image_gets_the_packages_that_slurm_conf_needs(run):
    done = run(script_for(SIMPLE, "MpiDefault=pmix\nAcctGatherProfileType=hdf5"))
    (build,) = done.having("build")
    packages = flag(build, "build-arg").partition("PACKAGES=")[2].split()
    assert set(packages) == {"libpmix-dev", "libhdf5-dev", "hdf5-helpers"}


def test_a_failed_step_fails_the_script_but_not_the_other_steps(run):
    done = run(script_for(SIMPLE), FAIL="add-iam-policy-binding")
    assert done.status == 1
    assert done.having("push")


def test_an_image_is_not_replaced_because_the_registry_is_down(run):
    done = run(script_for(SIMPLE), REGISTRY_SAYS="503 Service Unavailable")
    assert (done.status, done.having("push")) == (1, [])


def test_values_stay_text(run, tmp_path):
    text = "$(touch${IFS}ran);'`"
    done = run(script_for(SIMPLE, f"SlurmctldHost=b\nSlurmdPort={text}", addresses=(text,)))
    assert done.having(f"--source-ranges={text}", f"--allow=tcp:{text},tcp:818")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("top", [EVERYTHING, {"nodesets": []}], ids=["everything", "nothing"])
@pytest.mark.long
def test_shellcheck_finds_nothing(top):
    subprocess.run(["shellcheck", "-"], input=script_for(top), text=True, check=True)


@pytest.fixture
def gcloud():
    """Returns the folder of conda-forge's gcloud, which it installs with micromamba if need be."""
    folder = suites.CACHE / "gcloud"
    if not (folder / "bin/gcloud").exists():
        create = ["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge"]
        subprocess.run([*create, "google-cloud-sdk"], check=True)
    return folder


@pytest.mark.long
def test_the_real_gcloud_parses_every_command(run, gcloud, tmp_path):
    scripts = [script_for(top) for top in (SIMPLE, EVERYTHING) for _ in ("first", "again")]
    runs = [run(script, LOGIN_NODES="10.9.1.0/29") for script in scripts]
    calls = [call[1:] for each in runs for call in each.having("gcloud")]
    wrong = [[*calls[0], "--no-such-flag"], ["compute", "routers", "nats", "create", "lacking"]]
    library = (gcloud / "bin/gcloud").resolve().parents[1] / "lib"
    # With no network, gcloud can reach neither Google nor a metadata server.
    parse = ["unshare", "--net", gcloud / "bin/python", HERE / "parse_with_gcloud.py"]
    environment = {
        "PATH": os.defpath,
        "PYTHONPATH": f"{library}:{library}/third_party",
        "CLOUDSDK_CORE_CHECK_GCE_METADATA": "false",
        "CLOUDSDK_CONFIG": str(tmp_path / "gcloud"),
    }

    done = subprocess.run(
        parse, input=json.dumps([*calls, *wrong]), env=environment, capture_output=True, text=True
    )

    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == wrong, done.stderr
