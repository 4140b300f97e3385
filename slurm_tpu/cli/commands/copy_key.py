"""Give SlurmUser a copy of munged's key, which the controller hands to TPU hosts.

Run it as root. The unit slurm-tpu-key does so whenever munge starts, so that running hosts get a
rotated key before Slurm gives up on them.

examples:
  sudo slurm-tpu copy-key
"""

import argparse
from pathlib import Path

from slurm_tpu.cli.folders import slurm_user
from slurm_tpu.config.load import find_config, load_config
from slurm_tpu.errors import Error
from slurm_tpu.hosts import link


def configure(parser: argparse.ArgumentParser) -> None:
    """Adds no option, as the config says where the key is."""


def run(args: argparse.Namespace) -> int:
    source = Path(load_config(find_config(args.config)).slurm.munge_key)
    try:
        changed = link.copy_munge_key(source, slurm_user())
    except OSError as error:
        raise Error(
            f"cannot copy {source} to {link.MUNGE_KEY_COPY}: {error.strerror}; "
            "run this as root, and set slurm.munge_key if the key is elsewhere"
        ) from None
    print(f"{'wrote' if changed else 'unchanged'} {link.MUNGE_KEY_COPY}")
    return 0
