"""Edit seeded random models between steps, on worker processes, and compare every result with eager's.

    python -m benchmarks.edits [--seeds N] [--first SEED] [--gpus N] [--rounds N] [--verbose]

tests/support/random_edits.py has the edits. The exit status is 1 if a result differs without a warning, or if anything
but a PipeCompileError is raised. The workers are started once.
"""

import argparse
import sys
from collections import Counter

from tests.support.random_edits import play_seed
from tests.support.reused_workers import reused_workers

parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
parser.add_argument("--seeds", type=int, default=100, help="how many models")
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--gpus", type=int, default=2, help="how many workers")
parser.add_argument("--rounds", type=int, default=3, help="how many steps follow edits")
parser.add_argument("--verbose", action="store_true", help="also print the refusals and the warnings")
args = parser.parse_args()

verdicts, steps, edits, has_faults = Counter(), 0, 0, False
with reused_workers(args.gpus):
    for seed in range(args.first, args.first + args.seeds):
        outcome = play_seed(seed, args.gpus, args.rounds)
        verdicts[outcome.verdict] += 1
        steps += outcome.history.count("step")
        edits += sum(action.startswith("edit") for action in outcome.history)
        has_faults |= outcome.is_fault
        if outcome.is_fault or (args.verbose and outcome.detail):
            print(f"seed {seed}, {outcome.verdict} after {'; '.join(outcome.history)}\n{outcome.detail}\n", flush=True)
counts = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.most_common())
print(f"{args.seeds} models, {steps} steps, {edits} edits: {counts}")
sys.exit(has_faults)
