"""Run each chosen part in a process of its own, so that one that crashes or hangs does not stop the others."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time

from benchmarks.gpu.arguments import read_arguments
from benchmarks.gpu.part import NO_GPU, REPORTED_FAILURES
from benchmarks.gpu.results import Results
from tests.support.jobs import clean_up_at_sigterm, search_path

GRACE_SECONDS = 10
"""For a part to end the processes that it has started."""


def run_part(name, args):
    """Returns whether it passed."""
    results, began = Results(name, args.out), time.monotonic()
    command = [sys.executable, "-m", "benchmarks.gpu.part", name, *sys.argv[1:]]
    environment = os.environ | {"PYTHONPATH": search_path(), "HF_HUB_OFFLINE": "1"}
    with tempfile.TemporaryFile("w+", errors="replace") as errors:
        process = subprocess.Popen(command, env=environment, stderr=errors, start_new_session=True)
        try:
            status = process.wait(args.limit)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            end(process)
        errors.seek(0)
        log = errors.read()[-20_000:]

    if status == NO_GPU:
        raise SystemExit("PyTorch finds no GPU here. --device cpu runs every part in miniature.")
    if status == 0:
        error = None
    elif status == REPORTED_FAILURES:
        error = "see the failures above"
    elif status is None:
        error = f"it had not ended after {args.limit} seconds; {args.out} has the place at which it was"
    else:
        error = "\n".join([f"it ended with status {status}", *log.splitlines()[-5:]])
    seconds = round(time.monotonic() - began)
    if error is None:
        results.passed("the whole part", seconds=seconds)
    else:
        results.failed("the whole part", error, log, seconds=seconds)
    return error is None


def end(process):
    """And whatever it has left in its process group."""
    process.terminate()
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(GRACE_SECONDS)
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)


def main():
    args = read_arguments(sys.argv[1:])
    try:
        args.out.touch()
    except OSError as error:
        raise SystemExit(f"--out cannot be written: {error}") from None
    clean_up_at_sigterm()
    failed = [name for name in args.parts if not run_part(name, args)]
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}. {args.out} has the errors in full.")
    print(f"All passed. {args.out} has the results.")


if __name__ == "__main__":
    main()
