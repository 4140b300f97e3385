"""Take over the TPUs that this cluster made before its controller, or the cluster, was renamed.

A TPU's owner label is a hash of ClusterName and the first SlurmctldHost. Make sure that the old
controller is really gone: once adopted, a TPU is released as soon as this Slurm has no use for it.

examples:
  slurm-tpu adopt --dry-run          list what another owner has under our cluster_name
  slurm-tpu adopt --from old-ctl     adopt those of the controller that was called old-ctl
"""

import argparse

from slurm_tpu.cli import output, wiring
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.core.model import labels
from slurm_tpu.core.model.cloud import UnusedResource
from slurm_tpu.driver import adoption, unused


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--from",
        dest="old",
        metavar="OWNER",
        help="the old SlurmctldHost, or the owner as listed; needed if there are several",
    )
    parser.add_argument("--dry-run", action="store_true", help="only list them")
    parser.add_argument("--yes", "-y", action="store_true", help="do not ask")
    output.add_json_option(parser)


def run(args: argparse.Namespace) -> int:
    config = load_config(find_config(args.config))
    ports = wiring.real_ports(config)
    site = ports.site(config)
    found = adoption.candidates(config, site, ports, args.old)
    spare = adoption.unused_candidates(config, site, ports, args.old)
    rows = [[h.ref.name, h.ref.zone, h.labels[labels.OWNER]] for h in found]
    if not args.json:
        _print_candidates(rows, spare)
    adopted, errors, cleanup = [], {}, unused.Cleanup()
    if (found or spare) and not args.dry_run:
        adoption.refuse_several_owners([*found, *spare])
        if not args.yes and not output.confirm(f"Adopt {len(found)} TPUs? Is their owner gone?"):
            return 1
        with output.progress("relabelling"), wiring.client(config, "adopt") as client:
            errors = adoption.adopt(found, site, client)
            cleanup = unused.delete(ports, spare)
        adopted = [each.ref.name for each in found if each.ref.name not in errors]
    if args.json:
        listed = [dict(zip(("name", "zone", "owner"), row, strict=True)) for row in rows]
        paths = [each.path for each in spare]
        output.print_json({"found": listed, "adopted": adopted, "errors": errors, "unused": paths})
    elif adopted:
        print(f"adopted {len(adopted)} of {len(found)}")
    for error in (*(f"{name}: {cause}" for name, cause in errors.items()), *cleanup.errors):
        output.warn(error)
    return int(bool(errors or cleanup.errors))


def _print_candidates(rows: list[list[str]], spare: list[UnusedResource]) -> None:
    if rows:
        output.print_table(["TPU", "ZONE", "OWNER"], rows)
    else:
        print("nothing to adopt")
    for each in spare:
        print(f"delete: {each.path} (unused, of owner {each.labels[labels.OWNER]})")
