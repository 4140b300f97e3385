"""The emulator's hosts hook: a bare slurmd for each host. It runs inside the emulator."""

from pathlib import Path

from slurm_tpu.sandbox import namespace
from slurm_tpu.sandbox.cluster import CONTROLLER
from slurm_tpu.sandbox.machines import METADATA_PORT
from slurm_tpu.sandbox.namespace import CommandRunner, Namespace
from slurm_tpu.worker import settings
from tests.soak.config import MISSING_IMAGE

_BOOT_SCRIPT = Path(__file__).with_name("host.sh")
_METADATA_SERVER = f"{namespace.CONTROLLER_ADDRESS}:{METADATA_PORT}"


class Hosts:
    def __init__(self, cluster_folder):
        self._log_folder = Path(cluster_folder, "log")
        self._munge_key = Path(cluster_folder, "munge.key")
        self._names_file = Path(cluster_folder, "node-names")
        self._addresses = {}
        self._running = {}

    def boot(self, host):
        prefix, _, first = host.tpu.rpartition("-")
        node = f"{prefix}-{int(first) + host.worker}"
        image = settings.parse(host.metadata[settings.SETTINGS_KEY]).image
        pull_error = f"manifest for {image} not found" if image == MISSING_IMAGE else ""
        self._publish(node, host.address)
        machine = self._running[host.id] = Namespace(CommandRunner(), host.hostname)
        namespace.plug_in(CommandRunner(), machine, host.address)
        machine.spawn(
            *("bash", _BOOT_SCRIPT, node, host.worker, CONTROLLER, _METADATA_SERVER),
            *(self._munge_key, self._names_file, pull_error),
            log=self._log_folder / f"host-{node}.log",
        )

    def halt(self, host):
        if machine := self._running.pop(host.id, None):
            machine.close()

    def discard(self, host):
        """Nothing to do, as these hosts have no disk."""

    def _publish(self, node, address):
        """Lets a job look up its nodes by name, as it can on a worker."""
        self._addresses[node] = address
        lines = "".join(f"{address} {node}\n" for node, address in self._addresses.items())
        self._names_file.write_text(Path("/etc/hosts").read_text() + lines)
