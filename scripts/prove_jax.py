"""Runs the JAX examples in the sandbox. Start it with scripts/prove-jax."""

import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from slurm_tpu.sandbox import images, rehearsal, suites
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.sandbox import Sandbox
from slurm_tpu.slurm import version

EXAMPLES = Path(__file__).resolve().parents[1] / "etc/examples"
PYTHON = Path("/usr/bin/python3").resolve()
PACKAGES = "/home/packages"  # shared, so that eight hosts need not pull a copy each
OWN_IMAGE = f"{images.REGISTRY}/own"  # has no Slurm
NODESET = {
    "nodeset_name": "pod",
    "zone": "us-east5-b",
    "node_type": "v6e-16",
    "node_count_dynamic_max": 8,
    "docker_image": f"{images.REGISTRY}/python",
    "job_images": [OWN_IMAGE],
    "container": {"env": {"PYTHONPATH": PACKAGES, "JAX_PLATFORMS": "cpu"}},
}


def install_jax(folder: str) -> None:
    python = PYTHON.name.removeprefix("python")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    subprocess.run([*pip, f"--python-version={python}", f"--target={folder}", "jax"], check=True)


def add_python_images(sandbox: Sandbox) -> None:
    library = Path("/usr/lib") / PYTHON.name
    wanted = ["libstdc++.so.6", "libdl.so.2", "libpthread.so.0", "librt.so.1"]  # by JAX's wheels
    files = [library, *(Path("/", suites.LIBRARIES, name) for name in wanted)]
    trees = {str(path): path for path in files}
    sandbox.registry.add_image("python", programs=["python3"], trees=trees)
    sandbox.registry.add_image("own", slurm=False, programs=["python3"], trees=trees)


def proves(sandbox: Sandbox, example: str, hosts: int, *more: str) -> bool:
    print("sbatch", *more, example, flush=True)
    started = time.monotonic()
    output = sandbox.home / USER / f"{example}.out"
    options = ("--wait", f"--output={output.name}", "--time=10", *more)
    job = sandbox.run("sbatch", *options, example, user=USER, check=False, timeout=900)
    said = output.read_text() if output.exists() else job.stderr
    sums = sorted(re.findall(r"process \d+ of \d+: sum \d+", said))
    total = hosts * (hosts + 1) // 2
    right = sums == [f"process {rank} of {hosts}: sum {total}" for rank in range(hosts)]
    print("\n".join(sums) if right else said)
    print(f"{'passed' if right else 'FAILED'} in {time.monotonic() - started:.0f} s\n")
    return right


def main() -> int:
    suite = sys.argv[1] if len(sys.argv) > 1 else suites.SYSTEM
    timeouts = {"suspend_time": 3600, "resume_timeout": 600}
    config = rehearsal.DEFAULT | {"nodesets": [NODESET], "timeouts": timeouts}
    with Sandbox(config, suite) as sandbox:
        install_jax(str(sandbox.home / Path(PACKAGES).name))
        add_python_images(sandbox)
        for example in EXAMPLES.glob("*.*"):
            shutil.copy(example, sandbox.home / USER)
        results = [proves(sandbox, "pod.sbatch", 4), proves(sandbox, "multislice.sbatch", 8)]
        if sandbox.version >= version.JOB_IMAGES:
            results.append(proves(sandbox, "pod.sbatch", 4, f"--container={OWN_IMAGE}"))
        if sandbox.version >= version.SEGMENTS_FROM_LUA:
            results.append(proves(sandbox, "multislice-nodes.sbatch", 8))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
