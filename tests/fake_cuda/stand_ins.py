"""The operators that CUDA has and the CPU lacks, or whose results differ in dtype. They work on CPU tensors."""

from dataclasses import dataclass
from functools import partial

import torch

aten = torch.ops.aten


@dataclass
class OnHost:
    """A result that the CUDA kernel, too, leaves on the CPU."""

    tensor: torch.Tensor


def require(condition, message):
    if not condition:
        raise RuntimeError(message)


def widened(tensor):
    """CUDA computes with half precision in float32."""
    return tensor if tensor is None or tensor.itemsize >= 4 else tensor.float()


def narrowed(tensors, like):
    return tuple(None if tensor is None else tensor.to(like.dtype) for tensor in tensors)


def check_out_dtype(left, right, out_dtype):
    require(left.dtype == right.dtype, "input dtypes must be the same")
    is_widening = left.itemsize == 2 and out_dtype == torch.float32
    require(out_dtype == left.dtype or is_widening, "out_dtype must be the input's, or fp32 for fp16 and bf16 inputs")


def product(left, right, out_dtype, *, out=None):
    check_out_dtype(left, right, out_dtype)
    return torch.matmul(left.to(out_dtype), right.to(out_dtype), out=out)


def added_product(add, total, left, right, out_dtype, **options):
    check_out_dtype(left, right, out_dtype)
    require(total.dtype in (out_dtype, left.dtype), "self must have out_dtype or the dtype of the matrices")
    return add(total.to(out_dtype), left.to(out_dtype), right.to(out_dtype), **options)


def softmax(operator, x, dim, half_to_float):
    require(not half_to_float or x.dtype == torch.float16, "conversion is supported for Half type only")
    return operator(x.float() if half_to_float else x, dim, False)


def softmax_backward(operator, gradient, result, dim, input_dtype):
    return operator(gradient, result, dim, gradient.dtype).to(input_dtype)


def layer_norm(x, shape, weight, bias, eps):
    """Its statistics are float32."""
    require(all(each is None or each.dtype == x.dtype for each in (weight, bias)), f"expected scalar type {x.dtype}")
    result, mean, rstd = aten.native_layer_norm(widened(x), shape, widened(weight), widened(bias), eps)
    return result.to(x.dtype), mean, rstd


def layer_norm_backward(gradient, x, shape, mean, rstd, weight, bias, wanted):
    operands = (widened(gradient), widened(x), shape, mean, rstd, widened(weight), widened(bias))
    return narrowed(aten.native_layer_norm_backward(*operands, wanted), x)


def rms_norm(x, shape, weight, eps):
    wide = widened(x).contiguous()
    eps = torch.finfo(wide.dtype).eps if eps is None else eps
    rstd = (wide.square().mean(list(range(-len(shape), 0)), keepdim=True) + eps).rsqrt()
    return (wide * rstd * (1 if weight is None else weight)).to(x.dtype), rstd


def rms_norm_backward(gradient, x, shape, rstd, weight, wanted):
    require(rstd.is_contiguous(), "the kernel reads rstd as if it were contiguous")
    gradient, normed = widened(gradient).contiguous(), x.contiguous() * rstd
    scaled = gradient * (1 if weight is None else weight)
    along = (scaled * normed).mean(list(range(-len(shape), 0)), keepdim=True)
    of_x = (scaled - normed * along) * rstd if wanted[0] else None
    of_weight = (gradient * normed).reshape(-1, *shape).sum(0) if wanted[1] else None
    return narrowed((of_x, of_weight), x)


def batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps):
    results = aten.native_batch_norm(x, weight, bias, running_mean, running_var, training, momentum, eps)
    return *results, torch.empty(0, dtype=torch.uint8)


def batch_norm_backward(x, gradient, weight, running_mean, running_var, mean, rstd, eps, reserve):
    statistics = (running_mean, running_var, mean, rstd)
    return aten.native_batch_norm_backward(gradient, x, weight, *statistics, True, eps, [True] * 3)


def grid_sampler(x, grid):
    """cuDNN's is bilinear, pads with zeros and aligns the corners."""
    return aten.grid_sampler_2d(x, grid, 0, 0, True)


def grid_sampler_backward(x, grid, gradient):
    return aten.grid_sampler_2d_backward(gradient, x, grid, 0, 0, True, [True, True])


def in_float32(operator, *args):
    """For a CPU kernel that takes no half precision."""
    return operator(*(widened(each) if isinstance(each, torch.Tensor) else each for each in args)).to(args[0].dtype)


def histc(x, *args):
    """It takes integers too."""
    return aten.histc(x.double(), *args).to(x.dtype)


KERNELS = {
    aten.mm.dtype: product,
    aten.mm.dtype_out: product,
    aten.bmm.dtype: product,
    aten.bmm.dtype_out: product,
    aten.addmm.dtype: partial(added_product, torch.addmm),
    aten.addmm.dtype_out: partial(added_product, torch.addmm),
    aten.baddbmm.dtype: partial(added_product, torch.baddbmm),
    aten.baddbmm.dtype_out: partial(added_product, torch.baddbmm),
    aten._softmax.default: partial(softmax, aten._softmax),
    aten._log_softmax.default: partial(softmax, aten._log_softmax),
    aten._softmax_backward_data.default: partial(softmax_backward, aten._softmax_backward_data),
    aten._log_softmax_backward_data.default: partial(softmax_backward, aten._log_softmax_backward_data),
    aten.native_layer_norm.default: layer_norm,
    aten.native_layer_norm_backward.default: layer_norm_backward,
    aten._fused_rms_norm.default: rms_norm,
    aten._fused_rms_norm_backward.default: rms_norm_backward,
    aten.cudnn_batch_norm.default: batch_norm,
    aten.cudnn_batch_norm_backward.default: batch_norm_backward,
    aten.cudnn_grid_sampler.default: grid_sampler,
    aten.cudnn_grid_sampler_backward.default: grid_sampler_backward,
    aten.avg_pool3d.default: partial(in_float32, aten.avg_pool3d),
    aten.avg_pool3d_backward.default: partial(in_float32, aten.avg_pool3d_backward),
    aten.histc.default: histc,
}
