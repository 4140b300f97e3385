"""Would rendering this config, and restarting slurmctld, cost any job?"""

from slurm_tpu.cli.checks.findings import Finding, error, warning
from slurm_tpu.config.model import Config
from slurm_tpu.errors import Error
from slurm_tpu.slurm import version
from slurm_tpu.slurm.client import SlurmClient
from slurm_tpu.slurm.conf.checks import blocks, lost_jobs
from slurm_tpu.slurm.render import install
from slurm_tpu.slurm.render.target import Programs, Target
from slurm_tpu.slurm.site_conf import find_slurm_conf

_FIX = "do not restart slurmctld yet: undo the edit until those jobs end, or cancel them"


def check_jobs(config: Config) -> list[Finding]:
    """Report the jobs that a render and a restart would cost. Call it once slurmctld answers.

    The target's programs are placeholders, as no node depends on them.
    """
    slurm_conf, client = find_slurm_conf(), SlurmClient(config.slurm.bin_dir)
    try:
        files = install.read_site_files(slurm_conf)
        release = version.parse_version(client.run("scontrol", "--version"))
        target = Target(config, files, release, Programs("", "", ""), slurm_conf.parent)
        risks = lost_jobs.jobs_at_risk(blocks.choose_topology(target), client)
    except Error as failure:
        return [warning("jobs", f"cannot tell whether a restart would end any: {failure}")]
    return [error("jobs", risk, _FIX) for risk in risks]
