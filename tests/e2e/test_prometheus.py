"""The dashboard's queries and the alerts, on a real Prometheus that scrapes a real cluster."""

import json
import re
import sys
from http.client import HTTPConnection
from string import Template
from types import SimpleNamespace
from urllib.parse import urlencode

import pytest
import yaml

from slurm_tpu.sandbox.cluster import USER, require_programs
from slurm_tpu.sandbox.namespace import await_daemon, call_inside, write_file
from tests.support import scenes
from tests.support.real_slurm import CHECKOUT
from tests.support.scenes import nodeset, sbatch, until

pytestmark = [pytest.mark.long, pytest.mark.one_suite]

ALERTS = (CHECKOUT / "slurm_tpu/share/slurm-tpu-alerts.yaml").read_text()
DASHBOARD = json.loads((CHECKOUT / "slurm_tpu/share/slurm-tpu-dashboard.json").read_text())
VARIABLES = [each for each in DASHBOARD["templating"]["list"] if each["type"] == "query"]
ALL = {each["name"]: each["allValue"] for each in VARIABLES if each.get("includeAll")}
PORT, FILE_PORT = 9090, 9100
CONTROLLERS = ("active", "backup")  # both write the metrics, so the file is scraped as each
FULL_ZONE = "us-east5-a"
CHIP_PRICE = 2.7
HBM = 20 / 32  # what play-tpu takes


class Prometheus:
    """Runs in the sandbox, and so ends with it."""

    def __init__(self, sandbox):
        require_programs({"prometheus": "prometheus"})
        self._sandbox = sandbox
        self._folder = sandbox.folder / "prometheus"
        self._file = sandbox.log / "slurm-tpu/slurm-tpu.prom"
        self._configure()
        self._serve_file()
        self._start(
            PORT,
            "prometheus",
            f"--config.file={self._folder}/config.yaml",
            f"--storage.tsdb.path={self._folder}/data",
            f"--web.listen-address=127.0.0.1:{PORT}",
        )
        until(lambda: self.get("/-/ready")[0] == 200, "Prometheus")

    def get(self, path, **parameters):
        def fetch():
            connection = HTTPConnection("127.0.0.1", PORT, timeout=scenes.PATIENCE)
            connection.request("GET", f"{path}?{urlencode(parameters)}")
            with connection.getresponse() as response:
                return response.status, response.read()

        return call_inside(self._sandbox.controller, fetch)

    def ask(self, path, **parameters):
        status, body = self.get(f"/api/v1/{path}", **parameters)
        assert status == 200, (parameters, body)
        return json.loads(body)["data"]

    def query(self, text, **when):
        return self.ask("query", query=text, **when)["result"]

    def query_last_pass(self, text):
        """As of its scrape, since on a busy machine a later one may time out and leave a gap."""
        return self.query(text, time=self._scraped_at)

    def scrape_a_pass(self):
        self._sandbox.run("slurm-tpu", "reconcile", user="slurm")
        newest = re.search(r"^(slurm_tpu_heartbeat\S+) (\S+)", self._file.read_text(), re.M)
        both = f"count({newest[1]} == {newest[2]}) == {len(CONTROLLERS)}"
        (found,) = until(lambda: self.query(f"max(timestamp({newest[1]})) and {both}"), "scrapes")
        self._scraped_at = found["value"][1]

    def pass_until(self, condition):
        def holds_or_else_pass():
            if not (found := self.query_last_pass(condition)):
                self.scrape_a_pass()
            return found

        until(holds_or_else_pass, condition)

    def _configure(self):
        address = f"127.0.0.1:{FILE_PORT}"
        targets = [{"targets": [address], "labels": {"instance": name}} for name in CONTROLLERS]
        job = {"job_name": "node", "metrics_path": "/metrics.txt", "static_configs": targets}
        config = {
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [str(write_file(self._folder / "alerts.yaml", ALERTS))],
            "scrape_configs": [job],
        }
        write_file(self._folder / "config.yaml", json.dumps(config))

    def _serve_file(self):
        (self._folder / "metrics.txt").symlink_to(self._file)  # for its Content-Type
        options = ("--bind=127.0.0.1", f"--directory={self._folder}", str(FILE_PORT))
        self._start(FILE_PORT, sys.executable, "-m", "http.server", *options)

    def _start(self, port, *command):
        log = self._sandbox.log / f"port-{port}.log"
        daemon = self._sandbox.controller.spawn(*command, log=log)
        await_daemon(daemon, lambda: self._sandbox.listens(port), log)


def filled(text, chosen):
    return Template(text).substitute({"cluster": "lab", "__range": "1h"} | ALL | chosen)


def legend(target, labels):
    return re.sub(r"{{(\w+)}}", lambda name: labels[name[1]], target.get("legendFormat", ""))


def panels(prometheus, **chosen):
    """What each panel shows after the last pass, by its title and then by legend."""
    return {
        panel["title"]: {
            legend(target, series["metric"]): float(series["value"][1])
            for target in panel["targets"]
            for series in prometheus.query_last_pass(filled(target["expr"], chosen))
        }
        for panel in DASHBOARD["panels"]
    }


def choices(prometheus, variable):
    """label_values is Grafana's, and stands for this call."""
    series, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
    return prometheus.ask(f"label/{label}/values", **{"match[]": filled(series, {})})


def view(prometheus):
    variables = {each["name"]: choices(prometheus, each) for each in VARIABLES}
    return SimpleNamespace(panels=panels(prometheus), variables=variables)


def run_jobs(sandbox):
    """One is busy, one opens no chip, and one gets no TPU."""
    sandbox.cloud.set_capacity(FULL_ZONE, 0)
    jobs = sbatch(sandbox, "play-tpu busy", "-pbusy"), sbatch(sandbox, "sleep infinity", "-plazy")
    assert scenes.srun(sandbox, "-pscarce", "true", check=False).returncode
    for job in jobs:
        scenes.await_job(sandbox, job, "RUNNING")
    until(lambda: scenes.asleep(sandbox, "lab-scarce-0"), "the refused host to return")
    scenes.await_programs(sandbox)


def name_users_and_idle_jobs(sandbox):
    sandbox.run("sed", "-i", "/^PrivateData=/d", "/etc/slurm/slurm.conf")
    config = yaml.safe_load((sandbox.etc / "slurm-tpu.yaml").read_text())
    for each in config["nodesets"]:
        each["idle_jobs"] = {"cancel_after": 10}
    sandbox.write("slurm-tpu.yaml", yaml.safe_dump(config))


def watch(sandbox, prometheus):
    """No pass follows the one that names the idle job, so none cancels it."""
    prometheus.scrape_a_pass()
    asleep = panels(prometheus)
    run_jobs(sandbox)
    and_busy = 'and on() slurm_tpu_job_chips{state="busy"} == 8'
    prometheus.pass_until(
        f'slurm_tpu_job_chips{{nodeset="lazy", state="unopened"}} == 4 {and_busy}'
    )
    private = view(prometheus)
    name_users_and_idle_jobs(sandbox)
    prometheus.pass_until(f"slurm_tpu_idle_jobs > 0 {and_busy}")
    until(lambda: prometheus.query('ALERTS{alertname="SlurmTpuIdleJob"}'), "the alert")
    return SimpleNamespace(
        asleep=asleep,
        private=private,
        public=view(prometheus),
        of_one_nodeset=panels(prometheus, nodeset="busy"),
        of_another_user=panels(prometheus, user="bob"),
        rules=[rule for group in prometheus.ask("rules")["groups"] for rule in group["rules"]],
        fired=prometheus.query('last_over_time(ALERTS{alertstate="firing"}[1h])'),
    )


@pytest.fixture(scope="module")
def seen(new_sandbox):
    config = scenes.config(
        nodeset("busy"),
        nodeset("lazy", "v6e-4"),
        nodeset("scarce", zone=FULL_ZONE),
        # It sleeps, as a pool in use would keep resume making passes of its own.
        nodeset("spare", capacity=[{"kind": "reservation", "reservation": "big", "pool": "big"}]),
        pools={"big": {"chips": 8}},
        timeouts={"cooldown": 1, "suspend_timeout": 5},  # resume stays for these
    )
    with new_sandbox(config, slurm_conf="PrivateData=usage\n", reconciler=False) as sandbox:
        return watch(sandbox, Prometheus(sandbox))


def test_every_panel_has_data_with_and_without_private_data(seen):
    for shown in (seen.public.panels, seen.private.panels):
        assert len(shown) == len(DASHBOARD["panels"])
        assert [title for title, series in shown.items() if not series] == []


def test_the_variables_offer_the_cluster_its_nodesets_and_its_users(seen):
    places = {"cluster": ["lab"], "nodeset": ["busy", "lazy", "scarce", "spare"]}
    assert seen.public.variables == places | {"user": [USER]}
    assert seen.private.variables == places | {"user": []}


def test_a_sleeping_cluster_has_headlines_of_zero(seen):
    for title in ("Dollars an hour", "Dollars an hour on unused chips", "Idle jobs", "Leaked TPUs"):
        assert seen.asleep[title] == {"": 0}


def test_the_headlines_give_the_cost_and_the_idle_jobs_share_of_it(seen):
    shown = seen.public.panels
    assert shown["Dollars an hour"] == {"": pytest.approx(12 * CHIP_PRICE)}
    assert shown["Dollars an hour on unused chips"] == {"": pytest.approx(4 * CHIP_PRICE)}
    assert (shown["Idle jobs"], shown["Leaked TPUs"]) == ({"": 1}, {"": 0})
    assert 0 <= shown["Age of the last pass"][""] < 300


def test_each_nodesets_chips_show_what_its_job_does(seen):
    shown = seen.public.panels
    assert shown["Chips by state"] == {"busy": 8, "idle": 0, "unopened": 4, "unknown": 0}
    assert shown["Duty cycle by nodeset"] == {"busy": pytest.approx(0.85), "lazy": 0}
    assert shown["HBM by nodeset"] == {"busy": HBM}


def test_a_users_figures_weigh_each_chip_alike_and_private_data_hides_only_the_name(seen):
    for name, shown in ((USER, seen.public.panels), ("(private)", seen.private.panels)):
        assert shown["Duty cycle by user"] == {name: pytest.approx(0.85 * 8 / 12)}
        assert shown["HBM by user"] == {name: HBM}
        assert shown["Unused dollars an hour by user"] == {name: pytest.approx(4 * CHIP_PRICE)}


def test_slices_pools_wakes_and_troubles_are_counted(seen):
    shown = seen.public.panels
    assert shown["Slices by state"]["running"] == 2
    assert shown["Pool chips"] == {"big busy": 0, "big idle": 0, "big free": 8}
    assert set(shown["Time to ready"]) == {"busy", "lazy"}
    assert shown["Failures"] == {"scarce capacity": 1}
    assert shown["Refusals"] == {"scarce stockout": 1}
    assert shown["Chip errors"] == {"busy": 0, "lazy": 0, "scarce": 0, "spare": 0}


def test_the_variables_narrow_the_panels(seen):
    assert seen.of_one_nodeset["Dollars an hour"] == {"": pytest.approx(8 * CHIP_PRICE)}
    assert seen.of_one_nodeset["Duty cycle by user"] == {USER: pytest.approx(0.85)}
    assert [title for title, series in seen.of_another_user.items() if USER in series] == []


def test_every_rule_is_loaded_and_healthy(seen):
    health = {rule["name"]: rule["health"] for rule in seen.rules}
    assert health == dict.fromkeys(re.findall(r"alert: (\w+)", ALERTS), "ok")


def test_only_the_idle_job_ever_fires_an_alert(seen):
    alerts = [series["metric"] for series in seen.fired]
    assert {each["alertname"] for each in alerts} == {"SlurmTpuIdleJob"}
    assert {(each["nodeset"], each["user"]) for each in alerts} == {("lazy", USER)}
