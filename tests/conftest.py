pytest_plugins = ["tests.support.real_slurm"]
