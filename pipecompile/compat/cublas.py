"""cuBLAS's workspaces, which PyTorch has no public way to free."""

import torch


def free_cublas_workspaces() -> None:
    """Return them to the caching allocator. The next matrix product makes a new one; a captured CUDA graph does not."""
    torch._C._cuda_clearCublasWorkspaces()
