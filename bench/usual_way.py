"""The baseline: a default thread pool that blocks on each operation, and one GET a node.

usage: usual_way.py ENDPOINT PARENT resume|reconcile HOSTLIST

It keeps no state and handles no failure, so it does less than slurm-tpu.
"""

# mypy: allow-untyped-calls

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import grpc
from google.cloud import tpu_v2
from google.cloud.tpu_v2.services.tpu.transports import TpuGrpcTransport

HOSTS = 4


def resume(client: tpu_v2.TpuClient, parent: str, hosts: list[str]) -> None:
    spec = tpu_v2.Node(accelerator_type="v6e-16", runtime_version="v2-alpha-tpuv6e")
    tpu = client.create_node(parent=parent, node_id=hosts[0], node=spec).result()
    addresses = ",".join(endpoint.ip_address for endpoint in tpu.network_endpoints)
    _scontrol("update", f"nodename={','.join(hosts)}", f"nodeaddr={addresses}")


def reconcile(client: tpu_v2.TpuClient, parent: str, hosts: list[str]) -> None:
    for _ in hosts:
        client.get_node(name=f"{parent}/nodes/{hosts[0]}")


def main(endpoint: str, parent: str, verb: str, hostlist: str) -> None:
    client = tpu_v2.TpuClient(transport=TpuGrpcTransport(channel=grpc.insecure_channel(endpoint)))
    hosts = _scontrol("show", "hostnames", hostlist).split()
    slices = [hosts[first : first + HOSTS] for first in range(0, len(hosts), HOSTS)]
    if verb == "reconcile":
        _scontrol("show", "node", hostlist)
    work = {"resume": resume, "reconcile": reconcile}[verb]
    with ThreadPoolExecutor() as pool:
        list(pool.map(partial(work, client, parent), slices))


def _scontrol(*arguments: str) -> str:
    return subprocess.check_output(("scontrol", *arguments), text=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
