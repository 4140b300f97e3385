"""Write a short, commented, valid config, with a nodeset for each TPU type.

What slurm.conf says is not asked for. Several types on one reservation get a pool, through which
they share its chips.

examples:
  slurm-tpu init --project my-project --zone us-east5-b --type v6e-16 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --share 10.0.0.2:/home \\
      --out /etc/slurm/slurm-tpu.yaml
  slurm-tpu init --project my-project --zone us-central1-c --type tpu7x-32 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --reservation big
  slurm-tpu init --project my-project --zone us-east5-b --type v6e-8,v6e-16 \\
      --image us-docker.pkg.dev/my-project/slurm/worker:1 --reservation big --chips 64
  slurm-tpu init --schema > slurm-tpu.schema.json     the JSON Schema, for an editor
"""

import argparse
import os
import shutil

import msgspec

from slurm_tpu.cli import output
from slurm_tpu.cli.new_config import add_output_options, write_config, write_text
from slurm_tpu.config import resources
from slurm_tpu.config.document import Invalid
from slurm_tpu.config.keys import schema_text
from slurm_tpu.config.model import Api, SlurmSettings
from slurm_tpu.config.starter import Flags, repeat_warning, starter_config
from slurm_tpu.errors import UsageError
from slurm_tpu.slurm.site_conf import find_slurm_conf, read_rendered, read_site_conf

_PLAIN_NAME = "tpu"
_LONGEST_NAME = 20  # of the 58 characters in a node's name, which also has the nodeset's


class _StoreLast(argparse.Action):
    """Stores a flag's value, and warns if that replaces an earlier one."""

    def __call__(
        self, _: argparse.ArgumentParser, args: argparse.Namespace, value: object, *__: object
    ) -> None:
        given = vars(args).setdefault("given", {})
        if given.get(self.dest, value) != value:
            output.warn(repeat_warning(self.option_strings[0], given[self.dest], value))
        given[self.dest] = vars(args)[self.dest] = value


def configure(parser: argparse.ArgumentParser) -> None:
    parser.register("action", None, _StoreLast)
    add = parser.add_argument
    add("--project", metavar="ID", help="the Google Cloud project (required)")
    add("--zone", help="such as us-east5-b (required)")
    add("--type", action="append", metavar="TYPE,...", help="such as v6e-16; may repeat (required)")
    add("--api", choices=[api.value for api in Api], help="default: tpu, where it serves the type")
    add("--image", help="the workers' Docker image (required)")
    add(
        "--slices",
        type=int,
        metavar="N",
        help="of each type, at most (default: 1, or what fills the pool)",
    )
    add("--capacity", metavar="KIND,...", help="default: on_demand, or else --reservation")
    add("--reservation", metavar="NAME", help="the one that --capacity reservation draws on")
    add("--chips", type=int, metavar="N", help="the size of the pool that the types share")
    add("--max-run-duration", metavar="TIME", help="how long a flex_start slice lives, such as 12h")
    add("--cluster-name", metavar="NAME", help="begins node names (default: ClusterName, or tpu)")
    add(
        "--nodeset",
        action="append",
        metavar="NAME",
        help="also the partition's name (default: the type); one for each type, or one prefix",
    )
    add("--controller", metavar="HOST[:PORT]", help="default: as slurm.conf says")
    add(
        "--share",
        action="append",
        metavar="SHARE",
        help="SERVER:/EXPORT[:/FOLDER] or gs://BUCKET:/FOLDER, to mount on every host; may repeat "
        "(default: the controller's /home)",
    )
    by_default = "With none of these, the controller hands the key to each booting host."
    key = parser.add_argument_group("Slurm's key", by_default).add_mutually_exclusive_group()
    key.add_argument("--munge-key-file", metavar="PATH", help="a root-only file on the workers")
    key.add_argument("--slurm-key-file", metavar="PATH", help="the same, for AuthType=auth/slurm")
    key.add_argument("--munge-key-secret", metavar="NAME", help="unsafe: every job can read it")
    key.add_argument("--slurm-key-secret", metavar="NAME", help="the same, for AuthType=auth/slurm")
    add("--enable", action="store_true", help="set tpu: true, which lets jobs create TPUs")
    add("--schema", action="store_true", help="print the config's JSON Schema instead")
    add_output_options(parser)


def run(args: argparse.Namespace) -> int:
    if args.schema:
        write_text(schema_text(), args)
        return 0
    missing = [f"--{name}" for name in ("project", "zone", "type", "image") if not vars(args)[name]]
    if missing:
        raise UsageError(f"init needs {', '.join(missing)}; see slurm-tpu init --help")
    name = _cluster_name() if args.cluster_name is None else args.cluster_name
    flags = vars(args) | {"cluster_name": name, "bin_dir": _bin_dir()}
    text, warnings = starter_config(msgspec.convert(flags, Flags))
    write_config(text, args)
    for warning in warnings:
        output.warn(warning)
    return 0


def _cluster_name() -> str:
    """Returns ClusterName if node names can begin with it, and would not be changed by it.

    The name is written into the config, since TPUs are known by it. It must outlast an edit of
    ClusterName, and be known when slurm.conf cannot be read.
    """
    slurm_conf = find_slurm_conf()
    try:
        written = read_site_conf(slurm_conf).get("ClusterName") or ""
        name: str = resources.CLUSTER.parse(written.lower().replace("_", "-"))
    except (UsageError, Invalid):
        return _PLAIN_NAME
    rendered = read_rendered(slurm_conf)
    renames = rendered and not all(node.startswith(f"{name}-") for node in rendered.nodes)
    return _PLAIN_NAME if renames or len(name) > _LONGEST_NAME else name


def _bin_dir() -> str | None:
    """Returns the folder of the scontrol on PATH, unless that is the default folder."""
    scontrol = shutil.which("scontrol")
    if scontrol is None:
        return None
    folder = os.path.dirname(os.path.abspath(scontrol))
    return None if os.path.realpath(folder) == os.path.realpath(SlurmSettings().bin_dir) else folder
