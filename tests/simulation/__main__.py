"""Play seeded histories of a cluster, and check every rule in each."""

import argparse
import gc
import sys
import time
from concurrent.futures import ProcessPoolExecutor

from tests.simulation import mutations, seeded
from tests.simulation.rules import Broken

BATCH = 500


def main():
    parser = argparse.ArgumentParser(prog="scripts/simulate", description=__doc__)
    parser.add_argument("--histories", type=int, default=100_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--jobs", type=int, help="processes (default: one a core)")
    parser.add_argument("--show", type=int, metavar="SEED", help="narrate one history")
    parser.add_argument("--mutations", action="store_true", help="remove each safety rule in turn")
    args = parser.parse_args()
    if args.show is not None:
        return show(args.show)
    return (
        mutate()
        if args.mutations
        else run(range(args.first, args.first + args.histories), args.jobs)
    )


def run(seeds, jobs):
    batches = [seeds[start : start + BATCH] for start in range(0, len(seeds), BATCH)]
    began, failed = time.monotonic(), 0
    with ProcessPoolExecutor(jobs, initializer=_collect_seldom) as pool:
        for batch, found in zip(batches, pool.map(seeded.failures, batches), strict=True):
            failed += len(found)
            for seed, rule in found.items():
                print(f"seed {seed} broke: {rule}", flush=True)
            print(f"{batch.stop - seeds.start} of {len(seeds)}", file=sys.stderr, flush=True)
    print(f"{len(seeds)} histories, {failed} failed, in {time.monotonic() - began:.0f} s")
    return int(failed > 0)


def _collect_seldom():
    gc.freeze()
    gc.set_threshold(100_000)


def show(seed):
    try:
        seeded.play(seed, narrate=print)
    except Broken as broken:
        print(f"broke: {broken}")
        return 1
    return 0


def mutate():
    print("| Rule removed | First seed that fails | What breaks |\n|---|---|---|")
    caught = []
    for name in mutations.MUTATIONS:
        seed, broken = mutations.first_failure(name)
        caught.append(seed is not None)
        print(f"| {name} | {seed} | {broken.partition(':')[0]} |", flush=True)
    return int(not all(caught))


if __name__ == "__main__":
    sys.exit(main())
