"""`python -m benchmarks.gpu` loses no result to a failure. .ci/run runs all its parts in miniature."""

import json
import subprocess
import sys

from benchmarks.gpu.results import Results
from tests.support.launching import ROOT


def records_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_a_result_is_in_the_file_at_once_and_an_exception_ends_only_its_own_attempt(tmp_path, capsys):
    results = Results("part", out := tmp_path / "out")
    with results.attempt("first"):
        results.figures("first", seconds=1.5)
        assert records_in(out) == [{"part": "part", "name": "first", "outcome": "measured", "seconds": 1.5}]
    assert not results.has_failed
    with results.attempt("second"):
        raise KeyError("the cause")
    assert results.has_failed and records_in(out)[1]["error"] == "KeyError: 'the cause'"
    assert "second\n           KeyError: 'the cause'" in capsys.readouterr().out


def test_a_part_that_reaches_its_limit_is_ended_and_the_next_one_runs(tmp_path):
    words = ["nccl", "pipelining", "--device=cpu", "--limit=1", f"--out={tmp_path / 'out'}"]
    done = subprocess.run([sys.executable, "-m", "benchmarks.gpu", *words], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1 and "Failed: nccl, pipelining" in done.stderr
    failures = [record for record in records_in(tmp_path / "out") if record["outcome"] == "FAILED"]
    assert [record["part"] for record in failures if "had not ended" in record["error"]] == ["nccl", "pipelining"]
