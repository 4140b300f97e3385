"""A real controller whose config has top-level keys, and can be edited while it runs."""

from dataclasses import replace

from slurm_tpu.checks.audit import audit, read_installation
from slurm_tpu.checks.render import plan_render
from slurm_tpu.config.load import parse_config
from slurm_tpu.slurm.client import read_live
from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.install import render
from tests.slurm.sites import LiveSite, config_text, nodeset


def pooled(name, node_type, hosts, pool="big", **more):
    return nodeset(name, node_type, hosts, capacity=[{"kind": "on_demand", "pool": pool}], **more)


def render_or_refuse(target):
    """Returns the files of `render --force`, or raises its refusal."""
    plan = plan_render(target, target.folder / "slurm-tpu.yaml", target.folder, None, force=True)
    if plan.refusal:
        raise plan.refusal
    return plan.files


class ConfiguredSite(LiveSite):
    def __init__(self, cluster, site, *nodesets, lua="", bin_dir="/usr/bin", **more):
        super().__init__(cluster, site, lua=lua)
        self._bin_dir = str(bin_dir)
        self.edit(*nodesets, **more)
        self.render()

    def edit(self, *nodesets, billing=False, **more):
        slurm = {"controller": "ctl:6817", "bin_dir": self._bin_dir, "billing": billing}
        text = config_text(*nodesets, slurm=slurm, state_dir=str(self.state_dir), **more)
        self.cluster.write("slurm-tpu.yaml", text)
        self.config = parse_config(text)
        self.target = replace(self.target, config=self.config)

    def render(self):
        install.write_files(self.cluster.etc, render(self.target))

    def restart(self):
        self.cluster.stop_slurmctld()
        self.start()

    def errors(self):
        """What `check` fails on."""
        conf = self.cluster.etc / "slurm.conf"
        live = read_live(str(self.cluster.bin_dir), conf)
        found = audit(self.config, read_installation(conf), live)
        return [each.message for each in found if each.level == "error"]
