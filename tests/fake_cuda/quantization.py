"""Let the CPU's kernels serve for those of bitsandbytes, which would end the process when their launch fails."""

import warnings
from functools import cache

import bitsandbytes  # noqa: F401  (it registers the kernels that are overridden here)
import torch

from tests.fake_cuda.kernels import Kernel

OPERATORS = ("quantize_4bit", "dequantize_4bit", "quantize_blockwise", "dequantize_blockwise", "gemm_4bit")


@cache  # the library must stay alive
def register():
    library = torch.library.Library("bitsandbytes", "IMPL")
    with warnings.catch_warnings(action="ignore"):  # that kernels are overridden
        for name in OPERATORS:
            operator = getattr(torch.ops.bitsandbytes, name).default
            library.impl(operator, Kernel(operator), "CUDA", allow_override=True)
    return library
