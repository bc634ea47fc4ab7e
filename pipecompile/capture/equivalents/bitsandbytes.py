"""The 4-bit linear layer of bitsandbytes, as a dequantization and a product.

The packed weight is a parameter like any other, and its scales are constants of the graph. The library's own forward
would hide the product from the analysis of the batch, and in eval mode it rewrites the weight.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pipecompile.compat import bitsandbytes
from pipecompile.errors import CaptureError
from pipecompile.ops.quantized import NESTED_BLOCK, dequantize_4bit


class _PackedWeight:
    def __init__(self, weight: Tensor) -> None:
        self._packed, self._state = weight, bitsandbytes.quantization_of(weight)
        scales = [self._state.absmax]
        if self._state.nested:
            scales += [self._state.state2.absmax, self._state.state2.code, self._state.offset]
        # They enter the graph here. Inside `_Linear` they would draw its backward to a position before the layer.
        self._scales = [scale.detach() for scale in scales]

    def unpacked(self, dtype: torch.dtype | None = None) -> Tensor:
        """By default in the dtype that it had before it was quantized."""
        state = self._state
        layout = list(state.shape), state.blocksize, state.quant_type
        return dequantize_4bit(self._packed, self._scales, *layout, dtype or state.dtype)


def linear_4bit(self: Any, x: Tensor) -> Tensor:
    """In place of `Linear4bit.forward`."""
    if not self.compute_type_is_set:
        self.set_compute_type(x)
        self.compute_type_is_set = True
    dtype = self.compute_dtype or x.dtype
    bias = None if self.bias is None else self.bias.to(dtype)
    return _Linear.apply(x.to(dtype), _PackedWeight(self.weight), bias).to(x.dtype)


def weight_of(module: Any) -> Tensor:
    """In place of PEFT's `dequantize_module_weight`, which DoRA calls. It would know a 4-bit weight by its class."""
    if bitsandbytes.quantization_of(getattr(module, "weight", None)) is None:
        return sys.modules["peft.utils.integrations"].dequantize_module_weight(module)
    return _PackedWeight(module.weight).unpacked()


class _Linear(torch.autograd.Function):
    """Unpacks the weight in each pass, so that no unpacked copy is saved."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: _PackedWeight, bias: Tensor | None) -> Tensor:
        ctx.weight = weight
        return F.linear(x, weight.unpacked(x.dtype), bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, Tensor | None]:
        of_input = of_bias = None
        if ctx.needs_input_grad[0]:
            of_input = gradient @ ctx.weight.unpacked().to(gradient.dtype)
        if ctx.needs_input_grad[2]:
            of_bias = gradient.reshape(-1, gradient.shape[-1]).sum(0)
        return of_input, None, of_bias


def check_weight(model: nn.Module, name: str, weight: Tensor) -> None:
    """Refuse the weights of bitsandbytes that cannot be pipelined."""
    if bitsandbytes.is_8bit(weight):
        raise CaptureError(
            f"{name} is quantized to 8 bits by bitsandbytes, whose kernels choose outlier features from the whole "
            "batch. Load the model in 4 bits, with BitsAndBytesConfig(load_in_4bit=True), or without quantization."
        )
    if not bitsandbytes.is_4bit(weight):
        return
    if not bitsandbytes.is_4bit_linear(model.get_submodule(name.rpartition(".")[0])):
        raise CaptureError(f"{name} is a 4-bit weight outside a Linear4bit. Leave that layer unquantized.")
    state = bitsandbytes.quantization_of(weight)
    if state is None or weight.is_meta:
        raise CaptureError(
            f'{name} is a 4-bit weight that has not been quantized yet. Give it values and call model.to("cpu") '
            "before compiling."
        )
    if bitsandbytes.is_repacked(weight):
        raise CaptureError(
            f"bitsandbytes has repacked {name} for inference on the CPU and rounded its scales, since the model was "
            "called in eval mode. Load the model again, and evaluate it through the pipeline."
        )
    if weight.requires_grad:
        raise CaptureError(f"{name} is quantized, so it cannot be trained. Freeze it, and train an adapter.")
    if state.nested and state.state2.blocksize != NESTED_BLOCK:
        raise CaptureError(f"the scales of {name} are not quantized in blocks of {NESTED_BLOCK}. Quantize it again.")


def agrees(original: Callable[[Any, Tensor], Tensor]) -> bool:
    """Whether the library's layer gives the result and the gradients of `linear_4bit`."""
    layer = sys.modules[bitsandbytes.LAYERS].Linear4bit(64, 32, quant_type="nf4").to("cpu")
    x = torch.randn(2, 3, 64, requires_grad=True)

    def flattened(forward: Callable[[Any, Tensor], Tensor]) -> Tensor:
        result = forward(layer, x)
        gradients = torch.autograd.grad(result.square().sum(), (x, layer.bias))
        return torch.cat([part.flatten() for part in (result, *gradients)])

    return torch.allclose(flattened(original), flattened(linear_4bit), atol=1e-4)
