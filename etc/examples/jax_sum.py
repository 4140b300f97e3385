"""Adds up one number from each host of the job: the smallest program that needs them all."""

import jax
from jax.experimental import multihost_utils

jax.distributed.initialize()
total = multihost_utils.process_allgather(jax.process_index() + 1).sum()
print(f"process {jax.process_index()} of {jax.process_count()}: sum {total}")
