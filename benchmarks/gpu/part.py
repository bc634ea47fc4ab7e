"""The process of one part. Its arguments are the part's name, and then the command's own."""

import faulthandler
import importlib
import signal
import sys

from benchmarks.gpu.arguments import read_arguments
from benchmarks.gpu.results import Results
from tests.support.jobs import clean_up_at_sigterm

REPORTED_FAILURES, NO_GPU = 3, 4
"""Exit statuses. Any other but 0 is a crash."""


def main(name, words):
    import torch  # here, since the command itself imports this module and has no use for torch

    args = read_arguments(words)
    if args.device == "cuda" and not torch.cuda.is_available():
        return NO_GPU
    if args.device == "cpu":
        torch.set_num_threads(1)  # on a busy machine threads that wait for each other make small work far slower
    clean_up_at_sigterm()
    faulthandler.enable()
    faulthandler.register(signal.SIGTERM, chain=True)  # at the time limit, say where every thread is

    results = Results(name, args.out)
    if name == args.parts[0]:
        gpus = [torch.cuda.get_device_name(index) for index in range(torch.cuda.device_count())]
        results.figures("machine", device=args.device, gpus=gpus, torch=torch.__version__)
    with results.attempt("the part's own code"):
        importlib.import_module(f"benchmarks.gpu.{name}").run(args, results)
    return REPORTED_FAILURES if results.has_failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1], sys.argv[2:]))
