"""The sandbox with true virtual machines as its hosts, a real NFS server and a package mirror."""

import socket
import sys

from slurm_tpu.sandbox import namespace, rehearsal
from slurm_tpu.sandbox.cluster import require_programs
from slurm_tpu.sandbox.images import WORKER_IMAGE
from slurm_tpu.sandbox.namespace import SandboxError, await_daemon, write_file
from tests.support.real_slurm import SandboxWithLogs
from tests.virtual_machines import images, machines

_PROGRAMS = {
    "qemu-system-x86_64": "qemu-system-x86",
    "qemu-img": "qemu-utils",
    "mmdebstrap": "mmdebstrap",
    "skopeo": "skopeo",
    "ganesha.nfsd": "nfs-ganesha-vfs",
}
_SUITES = {(22, 5): "bookworm", (24, 11): "trixie", (26, 5): "sid"}
_SHELL_PORT, _MIRROR_PORT = 23, 8080  # as in guest/
# Ganesha 4 answers NFS 4.2's READ_PLUS with zeros, so it speaks what Filestore does: 3 and 4.1.
_NFS_SETTINGS = """\
NFS_CORE_PARAM { Enable_RQUOTA = false; }
NFSV4 { Minor_Versions = 1; Graceless = true; Only_Numeric_Owners = true; }
EXPORT {
    Export_Id = 1; Path = /home; Pseudo = /home; Protocols = 3, 4; SecType = sys;
    Access_Type = RW; Squash = root_squash; PrivilegedPort = true; Attr_Expiration_Time = 0;
    FSAL { Name = VFS; }
}
"""


class VirtualMachineSandbox(SandboxWithLogs):
    """It runs a config with its default, privileged container, and with its data disks."""

    hosts = f"{machines.__name__}:VirtualMachines"
    adapt = staticmethod(rehearsal.relocate)

    def __init__(self, config, suite, **options):
        require_programs(_PROGRAMS)
        for has_docker in (False, True):
            images.boot_image(has_docker)
        super().__init__(config, suite, expose=[images.HERE], **options)

    def prepare_hosts(self):
        self.push(f"docker-archive:{images.worker_image(_SUITES[self.version])}", WORKER_IMAGE)
        self._serve_homes()

    def serve_packages(self):
        mirror = f"--directory={images.boot_image(has_docker=False) / 'mirror'}"
        self._start("mirror", _MIRROR_PORT, sys.executable, "-mhttp.server", mirror, _MIRROR_PORT)

    def push(self, source, image):
        """Copies an image into the registry, with its layers compressed as `docker push` does."""
        self.run(
            "skopeo", "copy", "--quiet", "--dest-tls-verify=false", source, f"docker://{image}"
        )

    def shell(self, node, script):
        """Runs a script as root on a node's host, outside its containers. Returns its output."""
        address = self.run("sinfo", "-ahN", f"-n{node}", "-ONodeAddr:").stdout.split()[0]

        def call():
            with socket.create_connection((address, _SHELL_PORT), timeout=600) as shell:
                shell.sendall(f"(set -e; {script}\n) </dev/null; printf ' %s' $?; exit\n".encode())
                return shell.makefile(errors="replace").read()

        output, _, status = namespace.call_inside(self.controller, call).rpartition(" ")
        if status != "0":
            raise SandboxError(f"{script} failed on {node}: {output} {status}")
        return output

    def boot_disk(self, node):
        """The file with all that a node's host has written to its boot disk."""
        return machines.home(self.folder, node) / "disk"

    def press(self, button, node):
        """The buttons are `system_powerdown`, which is Google's notice too, and `system_reset`."""
        with socket.socket(socket.AF_UNIX) as monitor:
            monitor.connect(str(machines.home(self.folder, node) / "monitor"))
            monitor.sendall(f"{button}\n".encode())
            heard = b""
            while heard.count(b"(qemu)") < 2:
                heard += monitor.recv(4096)

    def _serve_homes(self):
        """This machine's kernel need have no NFS server, as Ganesha runs in user space."""
        self.run("mount", "-t", "tmpfs", "tmpfs", "/var/lib/nfs")
        self.run("mkdir", "-p", "/var/lib/nfs/sm", "/var/lib/nfs/sm.bak", "/run/rpcbind")
        self.run("sh", "-c", "echo _rpc:x:990:65534::/:/bin/false >>/etc/passwd")
        self._start("rpcbind", 111, "rpcbind", "-f")
        self._start("statd", 662, "rpc.statd", "--foreground", "--no-notify", "--port=662")
        settings = write_file(self.folder / "ganesha.conf", _NFS_SETTINGS)
        options = ("-F", "-L", "STDOUT", "-p", "/run/ganesha.pid", "-f", settings)
        self._start("nfs", 2049, "ganesha.nfsd", *options)

    def _start(self, name, port, *command):
        log = self.log / f"{name}.log"
        await_daemon(self.controller.spawn(*command, log=log), lambda: self.listens(port), log)
