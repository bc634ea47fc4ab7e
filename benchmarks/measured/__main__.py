"""Plan published training runs, and set each plan's `iteration_time` beside the measured one. It needs no GPU.

    python -m benchmarks.measured RUNS_JSON [--fit TABLES] [--cache FOLDER]

docs/costs.md describes the files. A run takes about ten seconds to plan. The exit status is 1 if a target is missed.
"""

import argparse
import json
import statistics
from collections import Counter, defaultdict
from pathlib import Path

import transformers

from benchmarks.measured.fit import DOUBTS, RunFit
from benchmarks.measured.planned import cached_plan, plan_run
from benchmarks.measured.runs import OWN_RUN, why_left_out
from benchmarks.measured.tables import table_constants
from pipecompile import Hardware

MEAN_ERROR, RANKING_LOSS, LEAST_GROUP = 0.08, 0.05, 3


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("runs", type=Path, metavar="RUNS_JSON")
    parser.add_argument(
        "--fit", type=Path, metavar="TABLES", help="the folder of the kernels' times; by default that of RUNS_JSON"
    )
    parser.add_argument(
        "--cache", type=Path, metavar="FOLDER", help="keep the plans there, and simulate those again at today's rates"
    )
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()

    runs = expressible(json.loads(args.runs.read_text()))
    if not runs:
        raise SystemExit(f"{args.runs} has no run that can be expressed")
    tables = args.fit or args.runs.parent
    fits = args.fit is not None or (tables / "matmul_bf16.csv").exists()

    planned, seconds = [], {}
    print(f"\n{'run':26} {'GPU':5} {'schedule':17} {'measured':>9} {'planned':>9} {'error':>7}")
    for run in [*runs, OWN_RUN] if fits else runs:
        if args.cache:
            result = cached_plan(run, args.cache)
            time = result.iteration_time(Hardware.preset(result.gpu))
        else:
            result = plan_run(run)
            time = result.plan.iteration_time
        planned.append(result)
        seconds[run["id"]] = time
        times = f"{run['step_seconds']:8.3f}s {time:8.3f}s {error(run, seconds):+7.1%}"
        print(f"{run['id']:26} {result.gpu:5} {run['schedule']:17} {times}", flush=True)

    unseen = left_out_of_fit(planned, tables) if fits else None
    targets = {"the mean error": by_source(runs, seconds, unseen), "the ranking": ranking(runs, seconds)}
    missed = [name for name, is_met in targets.items() if not is_met]
    raise SystemExit(f"Missed: {', '.join(missed)}" if missed else 0)


def expressible(runs):
    left_out = defaultdict(list)
    for run in runs:
        left_out[why_left_out(run)].append(run)
    kept = left_out.pop(None, [])
    print(f"{len(kept)} of {len(runs)} runs can be expressed. Left out:")
    for reason, others in left_out.items():
        sources = Counter(run["dataset"] for run in others)
        print(f"{len(others):4}  {reason}: {', '.join(f'{count} of {name}' for name, count in sources.items())}")
    return kept


def error(run, seconds):
    return seconds[run["id"]] / run["step_seconds"] - 1


def left_out_of_fit(planned, tables):
    """Print the constants that all runs give. Returns each run's time by those that the other sources give."""
    print("\nFrom the tables")
    from_tables, unseen = table_constants(tables), {}
    print("\nCorrected by the runs (and the preset's figure)")
    for gpu in dict.fromkeys(result.gpu for result in planned):
        own = [result for result in planned if result.gpu == gpu]
        fit, preset = RunFit(own, from_tables[gpu]), Hardware.preset(gpu)
        best = fit.hardware()
        print(
            f"{gpu}:", ", ".join(f"{name} {getattr(best, name):.3g} ({getattr(preset, name):.3g})" for name in DOUBTS)
        )
        for result in own:
            unseen[result.run["id"]] = result.iteration_time(fit.hardware(without=result.run["dataset"]))
    return unseen


def by_source(runs, seconds, unseen):
    def mean_error(own, times):
        return statistics.mean(abs(error(run, times)) for run in own)

    print(f"\n{'source':22} {'runs':>4} {'mean':>6} {'bias':>7} {'worst':>7}  mean, if left out of the fit")
    for source in (*dict.fromkeys(run["dataset"] for run in runs), "all"):
        own = [run for run in runs if source in (run["dataset"], "all")]
        errors = [error(run, seconds) for run in own]
        figures = f"{mean_error(own, seconds):6.1%} {statistics.mean(errors):+7.1%} {max(errors, key=abs):+7.1%}"
        print(f"{source:22} {len(own):4} {figures} ", f"{mean_error(own, unseen):5.1%}" if unseen else "needs --fit")
    print(f"(target: a mean of at most {MEAN_ERROR:.0%})")
    return mean_error(runs, seconds) <= MEAN_ERROR


def ranking(runs, seconds):
    """In each group, how much slower than the best the layout measured that we rank first."""

    def planned_rate(run):
        return run["global_batch"] * run["seq_len"] / run["gpus"] / seconds[run["id"]]

    groups, losses = defaultdict(list), []
    for run in runs:
        groups[run["group"]].append(run)
    print(f"\n{'group':48} {'runs':>4}  {'ranked first':26} behind the best")
    for name, group in groups.items():
        if len(group) >= LEAST_GROUP:
            first, best = max(group, key=planned_rate), max(run["tokens_per_second_per_gpu"] for run in group)
            losses.append(1 - first["tokens_per_second_per_gpu"] / best)
            print(f"{name:48} {len(group):4}  {first['id']:26} {losses[-1]:.1%}")
    print(f"(target: at most {RANKING_LOSS:.0%} in each)")
    return all(loss <= RANKING_LOSS for loss in losses)


if __name__ == "__main__":
    main()
