"""Probe on a GPU without harming its context, and without its rounding."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat import dispatcher

_ASSERTING = frozenset(
    {"index", "index_put", "_index_put_impl", "index_select", "index_add", "index_copy", "index_fill", "index_reduce"}
    | {"gather", "scatter", "scatter_add", "scatter_reduce", "take", "put", "masked_scatter", "repeat_interleave"}
    | {"embedding", "_embedding_bag", "_embedding_bag_forward_only", "nll_loss_forward", "nll_loss2d_forward"}
    | {"max_unpool2d", "max_unpool3d", "multi_margin_loss", "multilabel_margin_loss_forward"}
    | {"binary_cross_entropy", "multinomial", "bernoulli", "_assert_async"}
)
"""Their CUDA kernels assert on their operands' values: mostly, that an index is in range."""
_READING_FLOATS = ("binary_cross_entropy", "multinomial", "bernoulli", "_assert_async")


@contextmanager
def safely_on(device: torch.device) -> Iterator[None]:
    """Make the device current, and turn a failed assertion in one of its kernels into an ordinary exception."""
    if device.type != "cuda":
        yield
        return
    with torch.cuda.device(device), _CheckedOnCpu():
        yield


class _CheckedOnCpu(dispatcher.TorchDispatchMode):
    """Runs each operator whose CUDA kernel asserts on the CPU first.

    Probes cut their operands short, and so may put an index out of range. On the CPU that is an exception, but a
    failed assertion in a kernel ends the CUDA context.
    """

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.removesuffix("_")
        if func.namespace == "aten" and name in _ASSERTING:
            copy = _copied if name in _READING_FLOATS else _with_integers_copied
            cpu_args, cpu_kwargs = dispatcher.tree_map_only(Tensor, copy, (args, kwargs))
            cpu_kwargs.pop("generator", None)
            with torch.random.fork_rng([]):
                func(*cpu_args, **cpu_kwargs)
        return func(*args, **kwargs)


def _copied(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def _with_integers_copied(tensor: Tensor) -> Tensor:
    """Of a weight or an activation only the shape matters."""
    return torch.empty(tensor.shape, device="cpu") if tensor.is_floating_point() else _copied(tensor)


@contextmanager
def without_tf32() -> Iterator[None]:
    """Compute in full float32. Meanwhile PyTorch may refuse code that reads the older switch, `allow_tf32`."""
    cudnn: Any = torch.backends.cudnn
    backends = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
    rounding = [backend for backend in backends if backend.fp32_precision == "tf32"]
    for backend in rounding:
        backend.fp32_precision = "ieee"
    try:
        yield
    finally:
        for backend in rounding:
            backend.fp32_precision = "tf32"
