import pytest
import torch

from pipecompile.compat.cublas import free_cublas_workspaces
from tests.support.gpu import needs_gpu


@pytest.mark.skipif(not torch.backends.cuda.is_built(), reason="needs a CUDA build of PyTorch")
def test_the_workspaces_can_be_freed_before_there_are_any():
    free_cublas_workspaces()


@needs_gpu
def test_a_product_leaves_no_memory_once_the_workspaces_are_freed():
    matrix = torch.ones(64, 64, device="cuda")
    free_cublas_workspaces()
    before = torch.cuda.memory_allocated()
    assert (matrix @ matrix).sum() == 64**3
    free_cublas_workspaces()
    assert torch.cuda.memory_allocated() == before
