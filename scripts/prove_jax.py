"""Runs the JAX examples in the sandbox. Start it with scripts/prove-jax."""

import json
import re
import shutil
import subprocess
import sys
import time
from pathlib import Path

from slurm_tpu.sandbox import images, rehearsal, suites
from slurm_tpu.sandbox.cluster import USER
from slurm_tpu.sandbox.namespace import wait_for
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


SHARED = NODESET | {
    "nodeset_name": "sweep",
    "node_type": "v6e-8",
    "node_count_dynamic_max": 2,
    "share_hosts": True,
}
PROFILES = "http://127.0.0.1:6006/data/plugin/profile/runs"


def install_jax(folder: str) -> None:
    python = PYTHON.name.removeprefix("python")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--only-binary=:all:"]
    wanted = ("jax", "tensorboard", "xprof")
    subprocess.run([*pip, f"--python-version={python}", f"--target={folder}", *wanted], check=True)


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


def proves_sweep(sandbox: Sandbox, *more: str) -> bool:
    """Runs eight jobs on one host, and looks for their chips, their cache and their profiles."""
    print("sbatch", *more, "sweep.sbatch", flush=True)
    home = sandbox.home / USER
    shutil.rmtree(home / "profiles", ignore_errors=True)
    # JAX caches only what took a second to compile, unless it is told otherwise.
    exported = "--export=ALL,JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0"
    options = ("--wait", "--output=sweep-%a.out", "--time=10", exported, *more)
    sandbox.run("sbatch", *options, "sweep.sbatch", user=USER, check=False, timeout=900)
    said = "".join(path.read_text() for path in sorted(home.glob("sweep-*.out")))
    chips = sorted(re.findall(r"on chip (\d): loss", said))
    hosts = [tpu for tpu in sandbox.cloud.tpus() if "sweep" in tpu["name"]]
    cached, profiles = list(home.glob(".cache/slurm-tpu/jax/*")), profiles_in_tensorboard(sandbox)
    right = chips == list("01234567") and len(hosts) == 1 and bool(cached) and profiles == 8
    print(f"{said}{len(hosts)} host, {len(cached)} cached programs, {profiles} profiles")
    print("passed\n" if right else "FAILED\n")
    return right


def profiles_in_tensorboard(sandbox: Sandbox) -> int:
    """Starts TensorBoard as the docs say, and returns how many profiles it lists."""
    python = ("env", f"PYTHONPATH={PACKAGES}", str(PYTHON))
    server = (*python, "-m", "tensorboard.main", f"--logdir=/home/{USER}/profiles", "--port=6006")
    log = sandbox.log / "tensorboard.log"
    process = sandbox.controller.spawn(*server, user=USER, log=log)
    try:
        wait_for(lambda: sandbox.listens(6006), "TensorBoard to listen", 120)
        return len(json.loads(sandbox.run("curl", "-sS", "--compressed", PROFILES).stdout))
    finally:
        sandbox.run("pkill", "--uid", USER, "--full", "tensorboard.main", check=False)
        process.wait()


def main() -> int:
    suite = sys.argv[1] if len(sys.argv) > 1 else suites.SYSTEM
    timeouts = {"suspend_time": 3600, "resume_timeout": 600}
    config = rehearsal.DEFAULT | {"nodesets": [NODESET, SHARED], "timeouts": timeouts}
    with Sandbox(config, suite) as sandbox:
        install_jax(str(sandbox.home / Path(PACKAGES).name))
        add_python_images(sandbox)
        for example in EXAMPLES.glob("*.*"):
            shutil.copy(example, sandbox.home / USER)
        results = [proves(sandbox, "pod.sbatch", 4), proves(sandbox, "multislice.sbatch", 8)]
        results.append(proves_sweep(sandbox))
        if sandbox.version >= version.JOB_IMAGES:
            results.append(proves_sweep(sandbox, f"--container={OWN_IMAGE}"))
            results.append(proves(sandbox, "pod.sbatch", 4, f"--container={OWN_IMAGE}"))
        if sandbox.version >= version.SEGMENTS_FROM_LUA:
            results.append(proves(sandbox, "multislice-nodes.sbatch", 8))
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
