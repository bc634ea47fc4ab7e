"""Where a tensor lies in memory."""

from torch import Tensor


def extent(tensor: Tensor) -> tuple[int, int]:
    """The addresses of its first byte, and of the byte after its last."""
    elements = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return tensor.data_ptr(), tensor.data_ptr() + elements * tensor.itemsize
