import pytest
import torch

from tests.support.launching import run, torchrun
from tests.support.onnx_chain import run_chain


@pytest.mark.slow
def test_the_first_rank_writes_what_all_ranks_hold(tmp_path):
    (tmp_path / "plan.json").write_text("the user's")
    run(*torchrun(2), "tests/scripts/torchrun_exports.py", str(tmp_path))
    folder = tmp_path / "rank 0"
    assert not (tmp_path / "rank 1").exists()
    assert {"rank_1.py", "trace.json", "report.html"} <= {file.name for file in folder.iterdir()}
    output = run_chain(folder, {"input": torch.ones(4, 3)})["output"]
    torch.testing.assert_close(output, torch.load(tmp_path / "output 1"))
