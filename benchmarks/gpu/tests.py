"""The models' tests on the device, and the tests that need a GPU."""

import contextlib
import os
import sys
from collections import Counter

import pytest

from tests.support.launching import ROOT

MARKERS = "models or cuda_trace or gpu"
ELSEWHERE = "tests/end_to_end/test_cuda.py::test_two_ranks_train_over_nccl"
"""The part `nccl` runs it."""
MINIATURE = "test_zoo and gpt2"
MAX_WORKERS = 14
"""Each has a CUDA context of its own."""


class Reporter:
    """A pytest plugin that records each test as it ends. Only failures are printed."""

    def __init__(self, results):
        self.results, self.counts = results, Counter()
        self.terminal = sys.stdout

    def pytest_collectreport(self, report):
        if report.failed:
            self._fail(report)

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._fail(report)
        elif report.skipped:
            self.counts["skipped"] += 1
            self.results.skipped(report.nodeid, report.longreprtext[-200:], quietly=True)
        elif report.when == "call":
            self.counts["passed"] += 1
            self.results.passed(report.nodeid, quietly=True, seconds=round(report.duration, 1))

    def _fail(self, report):
        self.counts["failed"] += 1
        crash = getattr(report.longrepr, "reprcrash", None)
        error = "\n".join(report.longreprtext.splitlines()[-3:]) if crash is None else crash.message
        with contextlib.redirect_stdout(self.terminal):
            self.results.failed(report.nodeid, error, report.longreprtext)


def run(args, results):
    workers = min(MAX_WORKERS, len(os.sched_getaffinity(0))) if args.device == "cuda" else 1
    keywords = args.keywords or ("" if args.device == "cuda" else MINIATURE)
    words = [str(ROOT / "tests"), "-m", MARKERS, "-k", keywords, f"--device={args.device}", f"-n{workers}"]
    words += [
        f"--deselect={ELSEWHERE}",
        "-q",
        "--tb=short",
        "--continue-on-collection-errors",
        "-p",
        "no:cacheprovider",
    ]
    reporter = Reporter(results)
    with contextlib.redirect_stdout(sys.stderr):  # which is kept if the part fails
        status = pytest.main(words, plugins=[reporter])
    error = f"pytest ended with {pytest.ExitCode(status).name}"
    results.check("all chosen tests", status == 0, error, **reporter.counts)
