"""The marks of a test that needs a GPU. `pytest -m gpu` chooses those."""

import pytest
import torch

GPU_MARKS = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]


def needs_gpu(test):
    for mark in GPU_MARKS:
        test = mark(test)
    return test
