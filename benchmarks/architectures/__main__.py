"""Train every architecture of transformers, shrunk, on two ranks, and compare it with eager over two batches.

    python -m benchmarks.architectures                      # all that the results file lacks
    python -m benchmarks.architectures causal masked        # those tasks
    python -m benchmarks.architectures --again causal/llama # one architecture, whatever the file says
    python -m benchmarks.architectures --failures           # those that fell short last time

The exit status is 1 if an architecture is wrong or crashes.
"""

from __future__ import annotations

import argparse
import gc
import logging
import multiprocessing
import resource
import sys
import time
import warnings
from fnmatch import fnmatch
from multiprocessing.connection import wait
from pathlib import Path

import torch
import transformers

from benchmarks.architectures import results, tasks
from benchmarks.architectures.results import Outcome, Result
from benchmarks.architectures.trial import try_model
from pipecompile.driver import launch
from tests.support.strict import StrictCluster
from tests.support.zoo import ZOO

MOST_CPU_SECONDS = 150
MOST_BYTES = 16 << 30


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("patterns", nargs="*", metavar="TASK[/NAME]", help=f"of {', '.join(tasks.TASKS)}; * matches")
    parser.add_argument("--results", type=Path, default=Path("architectures.jsonl"), help="appended to, line by line")
    which = parser.add_mutually_exclusive_group()
    which.add_argument("--again", action="store_true", help="also run those that have a result")
    which.add_argument("--failures", action="store_true", help="run only those that fell short")
    which.add_argument("--table", action="store_true", help="run nothing")
    parser.add_argument("--jobs", type=int, default=1, help="how many architectures run at once")
    parser.add_argument("--workers", action="store_true", help="use worker processes, and time the operators")
    arguments = parser.parse_args()
    if arguments.jobs < 1:
        parser.error("--jobs must be at least 1")
    for pattern in arguments.patterns:
        if not matching([pattern]):
            parser.error(f"no architecture matches {pattern!r}")
    return arguments


def matching(patterns: list[str]) -> list[tuple[str, str]]:
    """Tasks and names, in the order of the patterns."""
    everything = [(task, name) for task in tasks.TASKS for name in tasks.names(task)]
    found = []
    for pattern in patterns or ["*"]:
        found += [key for key in everything if fnmatch("/".join(key), pattern if "/" in pattern else f"{pattern}/*")]
    return list(dict.fromkeys(found))


def run_one(task: str, name: str, path: Path, hardware: str | None) -> None:
    """In a process of its own, so that an architecture that takes all memory or time costs only its own result."""
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_CPU_SECONDS, MOST_CPU_SECONDS))
    resource.setrlimit(resource.RLIMIT_AS, (MOST_BYTES, MOST_BYTES))
    result = Result(task, name)
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            case = tasks.build(task, name)
    except tasks.UnbuildableError as error:
        result.outcome, result.detail = Outcome.UNBUILDABLE, str(error)
    else:
        result.is_adjusted = case.is_adjusted
        try_model(result, case.model, case.batches, hardware)
    result.cpu_seconds = round(time.process_time(), 1)
    record(path, result)


def record(path: Path, result: Result) -> None:
    results.append(path, result)
    print(result, flush=True)


def run_all(pending: list[tuple[str, str]], path: Path, jobs: int, workers: bool) -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    logging.getLogger("pipecompile").setLevel(logging.ERROR)
    hardware = None if workers else "a100"
    if not workers:
        launch.open_cluster = lambda options, kind: StrictCluster(options.gpus, kind)
        model, inputs = ZOO["llama"](num_hidden_layers=1)
        try_model(Result("", ""), model, [inputs], hardware)  # the children inherit what a first step imports
    gc.freeze()

    running = {}
    while pending or running:
        while pending and len(running) < jobs:
            key = pending.pop(0)
            process = multiprocessing.get_context("fork").Process(target=run_one, args=(*key, path, hardware))
            process.start()
            running[process.sentinel] = key, process
        for sentinel in wait(list(running)):
            key, process = running.pop(sentinel)
            process.join()
            if process.exitcode:
                record(path, Result(*key, Outcome.CRASHED, detail=f"its process ended with status {process.exitcode}"))


def main() -> int:
    arguments = parse_arguments()
    chosen, known = matching(arguments.patterns), results.load(arguments.results)
    if arguments.failures:
        pending = [key for key in chosen if key in known and known[key].falls_short]
    else:
        pending = [key for key in chosen if arguments.again or key not in known]
    if pending and not arguments.table:
        run_all(pending, arguments.results, arguments.jobs, arguments.workers)

    known = results.load(arguments.results)
    found = [known[key] for key in chosen if key in known]
    print(f"\n{results.table(found, tasks.TASKS)}\n")
    for result in found:
        if result.falls_short:
            print(result)
    return any(result.outcome in (Outcome.WRONG, Outcome.CRASHED) for result in found)


if __name__ == "__main__":
    sys.exit(main())
