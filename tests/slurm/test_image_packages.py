from slurm_tpu.checks.worker_needs import image_packages
from slurm_tpu.slurm.site_conf import read_site_conf


def test_the_image_gets_the_packages_of_each_plugin_that_slurm_conf_names(tmp_path):
    path = tmp_path / "slurm.conf"
    path.write_text("MpiDefault=pmix_v4\nAcctGatherProfileType=acct_gather_profile/hdf5\n")
    assert image_packages(read_site_conf(path)) == ["libhdf5-dev", "hdf5-helpers", "libpmix-dev"]
    path.write_text("MpiDefault=pmi2\nSwitchType=switch/hpe_slingshot\n")
    assert image_packages(read_site_conf(path)) == []
