"""Two ranks train under both launches, and then two bare transports measure what a connection costs.

With one GPU the ranks share it. NCCL allows that if it takes them for two machines, and then uses sockets.
"""

from contextlib import ExitStack

from pipecompile.ir.costs import NCCL_PEER_BYTES
from tests.scripts.nccl_script import CASES
from tests.support.two_ranks import LAUNCHES, error_of, training, two_ranks


def run(args, results):
    with ExitStack() as stack:
        jobs = {launch: stack.enter_context(training(launch, args.device)) for launch in LAUNCHES}
        for case in CASES:
            for launch, job in jobs.items():
                if (error := error_of(job, case, args.limit)) is None:
                    results.passed(f"{launch}, {case}")
                else:
                    results.failed(f"{launch}, {case}", error, job.log())

    with two_ranks("torchrun", "benchmarks/connection_script.py", args.device) as job:
        if (found := job.read("connection", args.limit)) is None:
            results.failed("a connection", job.last_error(), job.log())
        else:
            results.figures("a connection", **found["figures"])
            ratio = (found["figures"]["opening_mib"] + found["figures"]["later_mib"]) * 2**20 / NCCL_PEER_BYTES
            results.check("a connection, memory against the plan", ratio <= 1, "it takes more", ratio=ratio)
