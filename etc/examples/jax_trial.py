"""One trial of a sweep. It compiles a step, and profiles a few runs of it into profiles/JOB."""

import os
import sys

import jax
import jax.numpy as jnp

rate = 0.1 / 2 ** int(sys.argv[1])
step = jax.jit(lambda weights, rate: weights - rate * jax.grad(lambda w: (w**2).sum())(weights))

weights = step(jnp.ones(256), rate)  # compiles, or finds the program in the cache
with jax.profiler.trace(f"profiles/{os.environ['SLURM_JOB_ID']}"):
    for _ in range(10):
        weights = step(weights, rate)
    weights.block_until_ready()
chip = os.environ.get("TPU_VISIBLE_CHIPS", "all")
print(f"rate {rate} on chip {chip}: loss {(weights**2).sum():.3f}")
