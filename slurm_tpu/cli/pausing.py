"""What `pause` and `unpause` both do once they have recorded the admin's wish."""

from slurm_tpu.cli import output, wiring
from slurm_tpu.cli.folders import shared_folder
from slurm_tpu.config.model import Config, Nodeset
from slurm_tpu.driver.ports import Ports
from slurm_tpu.driver.reconcile import run_pass
from slurm_tpu.slurm.answers import SlurmError
from slurm_tpu.state.logs import start_logging


def carry_out(
    done: str, nodesets: list[Nodeset], config: Config, ports: Ports, as_json: bool
) -> int:
    """Makes a pass, which closes or opens the nodes and tells the pending jobs, and reports."""
    start_logging(shared_folder(config.log_dir), "pause")
    try:
        errors = run_pass(wiring.real_engine(config, ports)).errors
    except SlurmError as error:
        errors = (f"{error}; the next reconcile pass will tell Slurm",)
    names = [nodeset.name for nodeset in nodesets]
    if as_json:
        output.print_json({done: names, "errors": errors})
    else:
        print(done, ", ".join(names))
    for text in errors:
        output.warn(text)
    return int(bool(errors))
