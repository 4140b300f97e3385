"""The Slurm power-save plugin for Google Cloud TPUs."""

import sys

from slurm_tpu.alias_finder import AliasFinder

sys.meta_path.insert(0, AliasFinder())
