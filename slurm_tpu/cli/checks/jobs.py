"""Would rendering this config, and restarting slurmctld, cost any job?"""

from slurm_tpu.cli.checks.findings import Finding, error, warning
from slurm_tpu.config.model import Config
from slurm_tpu.errors import Error
from slurm_tpu.slurm import version
from slurm_tpu.slurm.conf.checks import lost_jobs
from slurm_tpu.slurm.conf.render import install
from slurm_tpu.slurm.conf.site_conf import find_slurm_conf
from slurm_tpu.slurm.conf.target import Programs, Target
from slurm_tpu.slurm.controller.client import SlurmClient

_FIX = "do not restart slurmctld yet: undo the edit until those jobs end, or cancel them"


def check_jobs(config: Config) -> list[Finding]:
    """Report the jobs that a render and a restart would cost. Call it once slurmctld answers.

    The target's version and programs are placeholders, as no node depends on them.
    """
    slurm_conf = find_slurm_conf()
    try:
        files = install.read_site_files(slurm_conf)
        target = Target(config, files, version.OLDEST, Programs("", "", ""), slurm_conf.parent)
        risks = lost_jobs.jobs_at_risk(target, SlurmClient(config.slurm.bin_dir))
    except Error as failure:
        return [warning("jobs", f"cannot tell whether a restart would end any: {failure}")]
    return [error("jobs", risk, _FIX) for risk in risks]
