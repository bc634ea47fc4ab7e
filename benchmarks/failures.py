"""Bring about each failure under each launch, and check what every process is told, and how soon.

    python -m benchmarks.failures [--launches python torchrun nodes] [--only kill stop] [--jobs 4] [--verbose]
    python -m benchmarks.failures --device cuda --ranks 2 --launches nodes --jobs 8     # on a single GPU

"nodes" is two torchruns on loopback, the first with rank 0 and the second with the others. Linux only.
"""

import argparse
import os
import re
import signal
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from tests.support.jobs import LAUNCHES, Job, clean_up_at_sigterm, commands, until

SCRIPT = Path(__file__).with_name("faulty_script.py")
START_SECONDS = 240
STALL_TIMEOUT = 8
UNDER_TORCHRUN = ("torchrun", "nodes")


@dataclass(frozen=True)
class Case:
    name: str
    story: str
    fault: str
    culprit: int
    """Counted from the end if negative."""
    message: str | None
    """What each process must be told. None if the job must succeed."""
    seconds: float = 15
    timeout: float = 600
    launches: tuple[str, ...] = LAUNCHES
    devices: tuple[str, ...] = ("cpu", "cuda")
    error: str = "RankError"
    signal: int | None = None
    """Sent to the first node's launcher once the fault has struck."""


def stall(name, story, fault, culprit, message, **options):
    return Case(name, story, fault, culprit, f"has stalled.*{message}", STALL_TIMEOUT + 6, STALL_TIMEOUT, **options)


AT_THE_LINE = r"forward of stage \d, micro-batch 0, at \d \(faulty_script.py:\d+\)\n +return tripwire[^\n]*\n"
DEAD, WAITS = "was killed by signal 9|has died", r"has waited \d+ s for rank \d in rank\.(wait|post)_"
SLEEPS = r"is in rank.forward\(stage=\d, microbatch=(0\)|i\) with i=0), at \d \(faulty_script.py"
CASES = [
    Case("exception in a step", "recovering", "raise", 1, AT_THE_LINE + "ValueError: this layer gave up"),
    Case("out of memory", "recovering", "memory", 0, AT_THE_LINE + "[^\n]*(allocate|out of memory)"),
    Case("device fault", "in_step", "device", -1, "fault on its CUDA device.*have stopped", devices=("cuda",)),
    Case("kill in a step", "in_step", "kill", -1, DEAD),
    Case("kill between steps", "between_steps", "kill", 0, DEAD),
    Case("kill before the first call", "before_first_call", "kill", 1, DEAD, launches=UNDER_TORCHRUN),
    Case("kill with the store", "in_step", "kill_node", 0, DEAD, launches=("nodes",)),
    Case("kill in a collective", "in_collective", "kill", 1, DEAD),
    Case("exception in a collective", "in_collective", "raise", -1, "this layer gave up.*have stopped"),
    stall("stop in a collective", "in_collective", "stop", 1, "rank 1 gives no answer"),
    stall("sleep before a collective", "in_collective", "sleep", -1, r"is in rank\.backward"),
    stall("stop of the first rank", "in_step", "stop", 0, f"rank 0 gives no answer.*{WAITS}"),
    stall("stop between steps", "between_steps", "stop", 1, "rank 1 gives no answer"),
    stall("sleep in the first rank", "in_step", "sleep", 0, f"{SLEEPS}.*{WAITS}"),
    stall("sleep in the last rank", "in_step", "sleep", -1, f"{WAITS}.*{SLEEPS}"),
    stall("endless kernel", "in_step", "spin", -1, WAITS, devices=("cuda",)),
    stall("sleep in the script", "between_steps", "sleep", 1, "is in the script, at faulty", launches=UNDER_TORCHRUN),
    Case("exception in the script", "between_steps", "raise", 1, "closed.*layer gave up", launches=UNDER_TORCHRUN),
    Case("interpreter's lock held", "in_step", "gil", 1, None, 30),
    Case("slow planning", "slow_planning", "", 0, None, 60, 4, launches=UNDER_TORCHRUN, devices=("cpu",)),
    Case(
        "other options",
        *("other_options", "", 1, "ranks 0 and 1 differ in their option microbatches: 4 and 2"),
        launches=UNDER_TORCHRUN,
        devices=("cpu",),
        error="PipeCompileError",
    ),
    Case("Ctrl-C twice", "in_step", "sleep", 0, None, 10, signal=signal.SIGINT),
    Case("parent killed, worker stopped", "in_step", "stop", 1, None, 5, launches=("python",), signal=signal.SIGKILL),
    Case("parent killed, lock held", "in_step", "hold", 1, None, 5, launches=("python",), signal=signal.SIGKILL),
]


def check(job, case, launch, culprit, ranks):
    """Returns the seconds that the slowest process took, and a message."""
    struck = job.read("struck", START_SECONDS)
    assert struck is not None, "the fault never struck"
    if case.signal is not None:
        start = time.time()
        os.kill(job.nodes[0].pid, case.signal)
        if case.signal == signal.SIGINT:  # the first only asks the ranks to abandon the step, and this one is stuck
            time.sleep(0.5)
            start = time.time()
            os.kill(job.nodes[0].pid, case.signal)
        assert until(job.has_ended, case.seconds), "some process is still running"
        return time.time() - start, ""

    has_all = case.message is None or case.story in ("recovering", "other_options") or case.fault == "device"
    witnesses = [0] if launch == "python" else [rank for rank in range(ranks) if has_all or rank != culprit]
    slowest = 0
    for rank in witnesses:
        outcome = job.read(f"outcome_{rank}", case.seconds + 30)
        assert outcome is not None, f"rank {rank} was told nothing"
        text = f"{outcome['error']}: {outcome['text']}"
        if case.message is None:
            assert outcome["error"] is None, f"rank {rank} got {text}"
        else:
            assert outcome["error"] == case.error and outcome["rank"] in (culprit, None), f"rank {rank} got {text}"
            assert re.search(case.message, text, re.DOTALL), f"rank {rank} got {text}"
        slowest = max(slowest, outcome.get("at", outcome["time"]) - struck["time"])
    assert slowest <= case.seconds, f"it took {slowest:.1f} s"
    if case.fault in ("kill", "kill_node", "raise") or launch == "python":
        assert until(job.has_ended, 20), "some process is still running"
    return slowest, text if case.message else ""


def run(case, launch, args):
    culprit = case.culprit % args.ranks
    with tempfile.TemporaryDirectory() as folder:
        options = [f"--fault={case.fault}", f"--culprit={culprit}", f"--timeout={case.timeout}"]
        script = [SCRIPT, case.story, folder, *options, f"--ranks={args.ranks}", f"--device={args.device}"]
        with Job(commands(launch, args.ranks), script, folder) as job:
            try:
                seconds, text = check(job, case, launch, culprit, args.ranks)
            except AssertionError as error:
                print(f"{case.name:32}{launch:10}FAILED: {error}\n{job.log()[-3000:]}", flush=True)
                return False
    print(f"{case.name:32}{launch:10}{seconds:5.1f} s" + f"\n{text}\n" * args.verbose, flush=True)
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--launches", nargs="+", choices=LAUNCHES, default=LAUNCHES)
    parser.add_argument("--only", nargs="+", default=[""], help="parts of the names of the cases to run")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--ranks", type=int, default=3)
    parser.add_argument("--jobs", type=int, default=1, help="how many cases run at once")
    parser.add_argument("--verbose", action="store_true", help="print the errors")
    args = parser.parse_args()
    if args.ranks < 2 or args.jobs < 1:
        parser.error("--ranks must be at least 2, and --jobs at least 1")
    chosen = [case for case in CASES if args.device in case.devices and any(part in case.name for part in args.only)]
    runs = [(case, launch, args) for case in chosen for launch in args.launches if launch in case.launches]
    clean_up_at_sigterm()  # the cases that are running finish first
    with ThreadPoolExecutor(args.jobs) as pool:
        passed = list(pool.map(run, *zip(*runs, strict=True)))
    print(f"{sum(passed)} of {len(passed)} cases passed")
    raise SystemExit(not passed or not all(passed))


if __name__ == "__main__":
    main()
