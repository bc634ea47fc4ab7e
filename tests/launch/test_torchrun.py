"""The launch from torchrun. The checks are in torchrun_script.py, so that they share one set of processes."""

from tests.support.launching import run, torchrun


def test_every_rank_sees_eagers_results_and_every_error():
    output = run(*torchrun(3), "tests/scripts/torchrun_script.py")
    assert sorted(output.splitlines()) == [f"rank {rank} of 3 is done" for rank in range(3)]
