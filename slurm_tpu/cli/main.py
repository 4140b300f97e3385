"""The `slurm-tpu` command."""

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from slurm_tpu.errors import Error

# Each command is a module in commands/, imported only when it runs.
COMMANDS = {
    "init": "write a first config",
    "import": "convert a Cluster Toolkit or slurm-gcp config",
    "install": "set this controller up, or bring it up to date",
    "check": "find every problem before money is spent",
    "render": "write the Slurm side of the configuration",
    "copy-key": "give SlurmUser a copy of munged's key, for the hosts",
    "print": "print the cloud script, the Dockerfile, a unit, the alerts or the dashboard",
    "nodesets": "show the resolved nodesets",
    "offers": "list the TPU types on offer, with prices",
    "status": "show each slice as Slurm, the cache and the cloud see it",
    "explain": "tell what happened to a node or a job",
    "usage": "report chip-hours and list-price cost",
    "reconcile": "repair whatever has drifted",
    "pause": "make new jobs wait, and release slices as they fall idle",
    "unpause": "end a pause",
    "keep": "leave a slice up, and closed to jobs, to look at it",
    "replace": "give a slice a new TPU, as soon as its job ends",
    "reset": "close a nodeset's breaker and forget its cool-downs",
    "adopt": "take over the TPUs of a renamed controller",
    "destroy": "remove this cluster's TPUs",
    "uninstall": "take slurm-tpu off this controller, once no TPU is left",
    "sandbox": "run a whole cluster on this machine, against an emulated cloud",
}
EXAMPLES = """examples:
  slurm-tpu sandbox                   rehearse without spending anything
  sudo slurm-tpu install              set this controller up, after `slurm-tpu init`
  slurm-tpu check                     before the first job, and after each change
  slurm-tpu explain 4711              why is this job waiting?
  slurm-tpu COMMAND --help            options and examples for one command

exit status: 0 fine, 1 something failed, 2 bad usage or config"""


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    try:
        args = _parser(_chosen(words)).parse_args(words)
        try:
            status: int = args.run(args)
        finally:
            sys.stdout.flush()  # before any error, and while a broken pipe can still be caught
    except Error as error:
        print(f"slurm-tpu: {error}", file=sys.stderr)
        return error.exit_status
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The reader has left. Python would complain again as it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 0
    except Exception as error:  # noqa: BLE001 - the top-level boundary
        print(f"slurm-tpu: unexpected {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    return status


def _chosen(words: list[str]) -> str | None:
    """Returns the command that the arguments name, so that only its module is imported."""
    early = argparse.ArgumentParser(prog="slurm-tpu", add_help=False)
    early.add_argument("--config")
    _, rest = early.parse_known_args(words)
    return next((word for word in rest if word in COMMANDS), None)


def _parser(chosen: str | None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="slurm-tpu",
        description="Run Google Cloud TPUs under Slurm.",
        epilog=EXAMPLES,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    _add_config_option(parser, default=None)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)
    for name, summary in COMMANDS.items():
        command = commands.add_parser(
            name, help=summary, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        if name == chosen:
            _attach(name, command)
    return parser


def _attach(name: str, command: argparse.ArgumentParser) -> None:
    """Imports a command and adds its options. Its module's docstring is its help text."""
    file = "import_" if name == "import" else name.replace("-", "_")
    module = importlib.import_module(f"slurm_tpu.cli.commands.{file}")
    description, marker, examples = (module.__doc__ or "").partition("examples:")
    command.description, command.epilog = description, marker + examples
    _add_config_option(command, default=argparse.SUPPRESS)
    module.configure(command)
    command.set_defaults(run=module.run)


def _add_config_option(parser: argparse.ArgumentParser, default: str | None) -> None:
    parser.add_argument(
        "--config",
        metavar="FILE",
        default=default,
        help="default: $SLURM_TPU_CONFIG, slurm-tpu.yaml beside $SLURM_CONF, or in /etc/slurm",
    )


class _Version(argparse.Action):
    """Looks the version up only when asked, as that costs every other command 30 ms."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("slurm-tpu", version("slurm-tpu"))
        parser.exit()
