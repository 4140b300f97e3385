"""The files that ship with the package for other programs: Docker, systemd and the monitoring."""

from pathlib import Path

_FOLDER = Path(__file__).parent
DOCKERFILE = _FOLDER / "Dockerfile"
UNIT = _FOLDER / "slurm-tpu-reconcile.service"
KEY_UNIT = _FOLDER / "slurm-tpu-key.service"
ALERTS = _FOLDER / "slurm-tpu-alerts.yaml"
DASHBOARD = _FOLDER / "slurm-tpu-dashboard.json"
