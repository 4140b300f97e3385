"""Writes the new config of `init` or `import` to standard output or to --out."""

import argparse
from pathlib import Path

from slurm_tpu.cli import output
from slurm_tpu.errors import Error, UsageError


def add_output_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--out", "-o", type=Path, metavar="FILE", help="default: standard output")
    parser.add_argument("--force", action="store_true", help="overwrite FILE if it exists")


def write_config(text: str, args: argparse.Namespace) -> None:
    write_text(text, args)
    if args.out:
        output.warn(f"wrote {args.out}; read it, and then run `sudo slurm-tpu install`")
    elif args.config:
        output.warn(f"{args.config} was not written: it is --out that names the new file")


def write_text(text: str, args: argparse.Namespace) -> None:
    if args.out is None:
        print(text, end="")
        return
    try:
        with args.out.open("w" if args.force else "x", encoding="utf-8") as file:
            file.write(text)
    except FileExistsError:
        raise UsageError(f"{args.out} exists; pass --force to overwrite it") from None
    except OSError as error:
        raise Error(f"cannot write {args.out}: {error.strerror}") from None
