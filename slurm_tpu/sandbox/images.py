"""Runs a real Docker registry, and builds small images from the controller's own programs."""

import hashlib
import json
import re
import shutil
import tempfile
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path

from slurm_tpu.sandbox import libtpu, namespace, suites
from slurm_tpu.sandbox.cluster import Cluster, account_files
from slurm_tpu.sandbox.namespace import SYSTEM_PATH, await_daemon, write_file

_PORT = 5000
REGISTRY = f"{namespace.REGISTRY_NAME}:{_PORT}"
WORKER_IMAGE = f"{REGISTRY}/worker"
IMAGE_SLURM_UID = 981  # not the controller's, as in an image that was built elsewhere

_TOOLS = """sh bash basename cat chmod chown cmp cp cut date df dirname echo env false flock getent
    grep head hostname id ln ls mkdir mkfifo mktemp mount mv printenv readlink rm sed seq setpriv
    setsid sleep sort stat tail tee test timeout touch tr true uname unshare wc"""
_SLURM = "slurmd slurmstepd scontrol srun sbatch sbcast sacct squeue scancel su"
# Every host pulls and unpacks the image, so it lacks Slurm's large plugins that no host loads.
_NOT_FOR_WORKERS = re.compile("pmix|libslurm_pmi|mysql|openapi|rest_auth")
# The PAM rules that let root `su` in a Debian image.
_PAM = "auth sufficient pam_rootok.so\naccount required pam_unix.so\nsession required pam_unix.so\n"
_OCI = "application/vnd.oci.image"
_UNAME_TO_OCI = {"x86_64": "amd64", "aarch64": "arm64"}

Descriptor = dict[str, object]


class Registry:
    def __init__(self, cluster: Cluster, munge: bool = True) -> None:
        """Starts the registry. `munge` says whether an image with Slurm has munged too."""
        self._slurm = [*_SLURM.split(), *(["munged"] if munge else [])]
        self._cluster = cluster
        self._folder = cluster.folder / "registry"
        self._url = f"http://{namespace.CONTROLLER_ADDRESS}:{_PORT}/v2"
        settings = {
            "version": "0.1",
            "log": {"level": "warn", "accesslog": {"disabled": True}},
            "storage": {"filesystem": {"rootdirectory": str(self._folder / "storage")}},
            "http": {"addr": f"{namespace.CONTROLLER_ADDRESS}:{_PORT}"},
        }
        path = write_file(self._folder / "config.yml", json.dumps(settings))
        log = cluster.log / "registry.log"
        daemon = cluster.controller.spawn("docker-registry", "serve", path, log=log)
        await_daemon(daemon, lambda: cluster.listens(_PORT), log)

    def add_image(
        self,
        name: str,
        *,
        slurm: bool = True,
        programs: Sequence[str] = (),
        trees: Mapping[str, Path] = {},
        env: Mapping[str, str] = {},
    ) -> str:
        """Publishes an image with a shell and common tools, and returns its full name.

        `programs` names more of the controller's programs. `trees` maps a path in the image to the
        file or folder to put there. The libraries that either needs are copied too.
        """
        root = Path(tempfile.mkdtemp(dir=self._folder))
        _lay_out(root)
        for target, source in trees.items():
            copy = root / target.lstrip("/")
            copy.parent.mkdir(parents=True, exist_ok=True)
            (shutil.copytree if source.is_dir() else shutil.copy)(source, copy)
        self._install(root, [*_TOOLS.split(), *programs, *(self._slurm if slurm else ())], slurm)
        layer = root.with_suffix(".tar")
        self._cluster.run("tar", "--create", "--file", layer, "--directory", root, ".")
        self._publish(name, layer.read_bytes(), {"PATH": SYSTEM_PATH, **env})
        shutil.rmtree(root)
        layer.unlink()
        return f"{REGISTRY}/{name}"

    def _install(self, root: Path, programs: list[str], slurm: bool) -> None:
        run = self._cluster.run
        files = run("bash", "-c", 'type -P "$@"', "bash", *programs).stdout.split()
        files.append(f"/{suites.LIBRARIES}/libgcc_s.so.1")  # glibc loads it to cancel a thread
        linked = run("ldd", *files, *root.rglob("*.so"), check=False).stdout
        if slurm:
            (folder,) = set(re.findall(r"(/\S+)/libslurmfull", linked))
            found = run("find", folder, "-name", "*.so").stdout.split()
            plugins = [path for path in found if not _NOT_FOR_WORKERS.search(path)]
            plugins += [f"/{suites.LIBRARIES}/security/pam_{n}.so" for n in ("rootok", "unix")]
            files += plugins
            write_file(root / "etc/pam.d/other", _PAM)
            # As ldd would, but in one process for all the plugins.
            trace = ("LD_TRACE_LOADED_OBJECTS=1", f"LD_PRELOAD={' '.join(plugins)}")
            linked += run("env", *trace, "slurmd").stdout
        libraries = re.findall(r"\s((?:/usr)?/lib\S+) \(0x", linked)
        run("cp", "--parents", "--dereference", "--update", *{*files, *libraries}, root)

    def _publish(self, name: str, layer: bytes, env: dict[str, str]) -> None:
        """Pushes a one-layer image. It is not compressed, as that is quickest on one machine."""
        repository, _, tag = name.partition(":")
        packed = self._upload(repository, layer, "layer.v1.tar")
        machine = self._cluster.run("uname", "-m").stdout.strip()
        config = {
            "os": "linux",
            "architecture": _UNAME_TO_OCI.get(machine, machine),
            "config": {"Env": [f"{key}={value}" for key, value in env.items()]},
            "rootfs": {"type": "layers", "diff_ids": [packed["digest"]]},
        }
        manifest = {
            "schemaVersion": 2,
            "mediaType": f"{_OCI}.manifest.v1+json",
            "config": self._upload(repository, json.dumps(config).encode(), "config.v1+json"),
            "layers": [packed],
        }
        url = f"{self._url}/{repository}/manifests/{tag or 'latest'}"
        self._send("PUT", url, json.dumps(manifest).encode(), f"{_OCI}.manifest.v1+json")

    def _upload(self, repository: str, blob: bytes, kind: str) -> Descriptor:
        digest = f"sha256:{hashlib.sha256(blob).hexdigest()}"
        location = self._send("POST", f"{self._url}/{repository}/blobs/uploads/", b"")
        self._send("PUT", f"{location}&digest={digest}", blob)
        return {"mediaType": f"{_OCI}.{kind}", "digest": digest, "size": len(blob)}

    def _send(
        self, method: str, url: str, body: bytes, kind: str = "application/octet-stream"
    ) -> str:
        """Sends a request to the registry, and returns the reply's Location."""

        def send() -> str:
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            request = urllib.request.Request(url, body, {"Content-Type": kind}, method=method)
            with opener.open(request, timeout=300) as reply:
                return str(reply.headers["Location"])

        return namespace.call_inside(self._cluster.controller, send)


def make_root(root: Path, *folders: str) -> None:
    """Creates the folders and links of a root file system with a merged /usr."""
    for name in ("etc", "root", "run", "tmp", "var/tmp", "var/log", *folders):
        (root / name).mkdir(parents=True)
    for name in ("bin", "sbin", "lib", "lib64"):
        (root / "usr" / name).mkdir(parents=True)
        (root / name).symlink_to(f"usr/{name}")
    (root / "var/run").symlink_to("../run")
    for name, mode in {".": 0o755, "tmp": 0o1777, "var/tmp": 0o1777}.items():
        (root / name).chmod(mode)


def _lay_out(root: Path) -> None:
    make_root(root)
    write_file(root / "usr/bin/play-tpu", libtpu.PLAY_TPU, 0o755)
    for name, content in account_files({"slurm": IMAGE_SLURM_UID}).items():
        write_file(root / "etc" / name, content)
