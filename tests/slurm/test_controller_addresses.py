"""Each way in which slurm.conf can name its controllers gives hosts the right addresses."""

import pytest

from slurm_tpu.core.model import controllers
from slurm_tpu.sandbox.cluster import BASE_CONF
from slurm_tpu.slurm.client import SlurmClient

PRIMARY = "SlurmctldHost=ctl(10.0.0.1)"


@pytest.mark.long
@pytest.mark.parametrize(
    ("lines", "endpoints"),
    [
        (f"{PRIMARY}\nSlurmctldHost=spare(10.0.0.4)", "10.0.0.1:6817 10.0.0.4:6817"),
        ("SlurmctldHost=ctl\nSlurmctldPort=6816-6817", "ctl:6816"),
        ("SlurmctldHost=ctl\nSlurmctldAddr=10.0.0.1", "10.0.0.1:6817 ctl:6817"),
        (
            "ControlMachine=ctl\nBackupController=spare\nBackupAddr=10.0.0.4",
            "ctl:6817 10.0.0.4:6817",
        ),
    ],
)
def test_the_running_controller_names_them_all(cluster, lines, endpoints):
    cluster.write("controllers.conf", f"{lines}\n")
    conf = BASE_CONF.replace(PRIMARY, "Include /etc/slurm/controllers.conf")
    cluster.write("slurm.conf", f"{conf}NodeName=n NodeAddr=10.0.0.9\nPartitionName=p Nodes=n\n")
    cluster.start_slurmctld()
    site = SlurmClient(str(cluster.bin_dir)).site()
    assert " ".join(controllers.in_slurm_conf(site)) == endpoints
