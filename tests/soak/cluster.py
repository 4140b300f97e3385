"""A real slurmctld with slurm-tpu installed and its reconciler running, and the emulator."""

import sys
import threading
import time
from datetime import datetime
from pathlib import Path

from slurm_tpu.sandbox import namespace, rehearsal
from slurm_tpu.sandbox.cluster import BASE_CONF, Cluster
from slurm_tpu.sandbox.machines import METADATA_PORT
from slurm_tpu.sandbox.namespace import SandboxError, await_daemon
from slurm_tpu.sandbox.sandbox import OutsideControl
from tests.soak import site
from tests.soak.config import ConfigFile

_HERE = Path(__file__).resolve().parent

# Every interval and timeout is Slurm's default, as a shorter one could hide a stall.
# RebootProgram fails, as it would in a worker's container.
_SLURM_CONF = f"""{BASE_CONF}
SelectType=select/cons_tres
SelectTypeParameters=CR_Core_Memory
SlurmdParameters=config_overrides
PropagateResourceLimits=NONE
SlurmctldLogFile=/var/log/slurm/slurmctld.log
RebootProgram=/bin/false
"""

_RECONCILER_PID = "reconciler/pid"
# Restart=always and RestartSec=15, as in the systemd unit.
_RECONCILER_UNIT = f"""
while :; do
    slurm-tpu reconcile --watch &
    echo $! >/var/spool/{_RECONCILER_PID}
    wait $!
    echo "the reconciler exited $? at $(date +%T)"
    : >/var/spool/{_RECONCILER_PID}
    sleep 15
done
"""


class SoakCluster(Cluster):
    """Call `start` inside its `with` block."""

    def __init__(self, suite):
        super().__init__(suite, expose=[_HERE])
        self.cloud = OutsideControl(self.controller)
        self.config = ConfigFile(self.etc / "slurm-tpu.yaml")
        self.outages = []  # when slurmctld stopped, and when it was back
        self._slurmctld_up = threading.Lock()

    def start(self):
        for folder in ("slurm-tpu", "reconciler"):
            self.make_folder(self.spool / folder, "slurm")
        for folder in ("slurm-tpu", "slurm"):
            self.make_folder(self.log / folder, "slurm")
        for log in ("moves.log", "faults.log"):
            (self.log / log).touch()
        self._start_emulator()
        self.write("slurm.conf", _SLURM_CONF + site.slurm_conf(self.version))
        self.render()
        self.start_slurmctld()
        self.start_slurmd(site.CPU_NODE, address=site.CPU_ADDRESS)
        log = self.log / "reconciler.log"
        self.controller.spawn("sh", "-c", _RECONCILER_UNIT, user="slurm", log=log)

    def note(self, move, log="moves.log"):
        """Add a line to a log, with the time as Slurm writes it."""
        with (self.log / log).open("a") as lines:
            lines.write(f"{datetime.now().isoformat(timespec='milliseconds')} {move}\n")

    def slurm(self, *command, user="root"):
        """Run a Slurm command, but not during a restart. A refusal is noted, and gives None."""
        with self._slurmctld_up:
            result = self.run(*command, user=user, check=False)
            if status := self._slurmctld.poll():
                raise SandboxError(f"slurmctld exited with status {status}")
        if result.returncode:
            self.note(f"refused: {' '.join(map(str, command))}: {result.stderr.strip()}")
            return None
        return result.stdout

    def restart_slurmctld(self, downtime):
        with self._slurmctld_up:
            stopped_at = time.time()
            self.stop_slurmctld()
            time.sleep(downtime)
            self.start_slurmctld()
            self.outages.append((stopped_at, time.time()))

    def reconciler_pids(self):
        """Its process id, or none while it waits to be restarted."""
        return (self.spool / _RECONCILER_PID).read_text().split()

    def _start_emulator(self):
        log = self.log / "emulator.log"
        emulator = self.controller.spawn(
            *(sys.executable, "-m", "slurm_tpu.sandbox.emulator"),
            f"--bind={namespace.CONTROLLER_ADDRESS}",
            f"--grpc-port={rehearsal.GRPC_PORT}",
            f"--rest-port={rehearsal.REST_PORT}",
            f"--metadata-port={METADATA_PORT}",
            "--addresses=10.128.0.0/16",
            "--hosts=tests.soak.hosts:Hosts",
            f"--hosts-arg={self.folder}",
            log=log,
            env={"PYTHONPATH": str(_HERE.parents[1])},
        )
        await_daemon(emulator, lambda: rehearsal.REST_URL in log.read_text(), log)
        self.cloud.set_latency(create=6, start=6, power_on=2, stop=3, delete=3)
