"""What is traced in place of the PyTorch functions whose own kernels cannot be captured.

A substitute takes its function's arguments. It returns NotImplemented where the function itself will do.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pipecompile.capture.strided_views import as_strided
from pipecompile.ops.operators import ctc_loss


def _masked_select(input: Tensor, mask: Tensor, out: Tensor | None = None) -> Any:
    """Index instead, since the derivative of `masked_select` would fix all sizes."""
    if out is not None:
        return NotImplemented
    values, mask = torch.broadcast_tensors(input, mask)
    return values[mask]


def _assign(tensor: Tensor, mask: Any, value: Any) -> Any:
    """`tensor[mask] = learned_vector` as a `where`, whose derivative need not know how many elements are selected."""
    if not (
        isinstance(mask, Tensor) and mask.dtype == torch.bool and isinstance(value, Tensor) and value.requires_grad
    ):
        return NotImplemented
    free = tensor.ndim - mask.ndim
    is_alike = (value.dtype, value.device, mask.device) == (tensor.dtype, tensor.device, tensor.device)
    if value.ndim > free or not is_alike or mask.shape != tensor.shape[: mask.ndim]:
        return NotImplemented
    tensor.copy_(torch.where(mask[(..., *[None] * free)], value, tensor))
    return None


def _tensor_of_size(data: Any, dtype: torch.dtype | None = None, device: Any = None, **others: Any) -> Any:
    """`torch.tensor(x.size(0))` would fix that size."""
    if not isinstance(data, torch.SymInt) or others:
        return NotImplemented
    return torch.full((), data, dtype=dtype or torch.int64, device=device)  # type: ignore[call-overload]


def _take_along_dim(input: Tensor, indices: Tensor, dim: int | None = None, out: Tensor | None = None) -> Any:
    """Broadcast and gather, since the function's own broadcast would fix all sizes."""
    if dim is None or out is not None or input.ndim != indices.ndim or not input.ndim:
        return NotImplemented
    sizes = [other if size == 1 else size for size, other in zip(input.shape, indices.shape, strict=True)]
    sizes[dim] = -1
    return input.expand(sizes).gather(dim, indices.expand(sizes) % input.shape[dim])


def _fill_diagonal(input: Tensor, fill_value: Any, wrap: bool = False) -> Any:
    """Fill a view, since the function's own strides would fix all sizes."""
    if wrap or input.ndim != 2 or isinstance(fill_value, Tensor):
        return NotImplemented
    input.diagonal().fill_(fill_value)
    return input


def _unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """Select by a mask, whose count can be read from the batch. BART checks its rows' end tokens with this."""
    if return_inverse or return_counts or dim is not None or input.requires_grad:
        return NotImplemented
    values = input.flatten()
    later = values[1:]
    return torch.cat([values[:1], later[later != values[:-1]]])


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    """Call our own operator, since PyTorch's saves a tensor whose shape depends on the lengths."""
    if log_probs.ndim != 3 or not isinstance(input_lengths, Tensor) or not isinstance(target_lengths, Tensor):
        return NotImplemented
    device = log_probs.device
    wide = _widened(log_probs) if torch.is_autocast_enabled(device.type) else log_probs
    losses, _ = ctc_loss(wide, targets.to(device), input_lengths, target_lengths, blank, zero_infinity)
    if reduction == "mean":
        return (losses / target_lengths.to(device).clamp(min=1)).mean()
    return {"sum": losses.sum(), "none": losses}[reduction]


def _affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Any:
    """Make one grid and transform it for each row, since the function's own derivative would fix the rows' number."""
    axes = len(size) - 2
    if not theta.is_floating_point() or theta.shape != (size[0], axes, axes + 1):  # then it raises
        return NotImplemented
    identity = torch.eye(axes, axes + 1, device=theta.device, dtype=theta.dtype)
    with torch.autocast(theta.device.type, enabled=False):
        grid = F.affine_grid(identity[None], [1, *size[1:]], align_corners)
    points = F.pad(grid.reshape(1, -1, axes), (0, 1), value=1.0)
    return (points.expand(theta.shape[0], -1, -1) @ theta.mT).view(theta.shape[0], *size[2:], axes)


def _embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Any:
    """Look up each row's bag and reduce it, since the kernel flattens the rows and finds them again by offsets."""
    is_plain = offsets is None and max_norm is None and not scale_grad_by_freq and not sparse
    is_weighted = per_sample_weights is not None
    if not is_plain or input.ndim != 2 or mode not in (("sum",) if is_weighted else ("sum", "mean", "max")):
        return NotImplemented
    vectors = F.embedding(input, weight, padding_idx=padding_idx)
    is_padding = (input == (-1 if padding_idx is None else padding_idx % weight.shape[0]))[..., None]
    if mode == "max":
        return vectors.masked_fill(is_padding, -torch.inf).max(1).values.masked_fill(is_padding.all(1), 0)
    if per_sample_weights is not None:
        vectors = vectors * per_sample_weights[..., None]
    total = _widened(vectors).masked_fill(is_padding, 0).sum(1)
    return (total / (~is_padding).sum(1).clamp(min=1) if mode == "mean" else total).to(weight.dtype)


def _without(library: Any, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call a function with one of `torch.backends` turned off, so that it takes PyTorch's own kernels."""
    was_enabled, library.enabled = library.enabled, False
    try:
        return function(*args, **kwargs)
    finally:
        library.enabled = was_enabled


def _lstm_cell(input: Tensor, hx: Sequence[Tensor], *weights: Any, **named_weights: Any) -> Any:
    """CUDA's fused cells have no complete rules for their shapes, so these two are written out."""
    if not input.is_cuda:
        return NotImplemented
    from_input, from_hidden, dtype = _gates(input, hx[0], *weights, **named_weights)
    admit, forget, candidate, emit = (from_input + from_hidden).chunk(4, 1)
    cell = forget.sigmoid() * hx[1].to(dtype) + admit.sigmoid() * candidate.tanh()
    return (emit.sigmoid() * cell.tanh()).to(dtype), cell.to(dtype)


def _gru_cell(input: Tensor, hx: Tensor, *weights: Any, **named_weights: Any) -> Any:
    if not input.is_cuda:
        return NotImplemented
    from_input, from_hidden, dtype = _gates(input, hx, *weights, **named_weights)
    input_reset, input_update, input_candidate = from_input.chunk(3, 1)
    hidden_reset, hidden_update, hidden_candidate = from_hidden.chunk(3, 1)
    reset, update = (input_reset + hidden_reset).sigmoid(), (input_update + hidden_update).sigmoid()
    candidate = (input_candidate + reset * hidden_candidate).tanh()
    return (candidate + update * (hx.to(dtype) - candidate)).to(dtype)


def _gates(
    input: Tensor, hidden: Tensor, w_ih: Tensor, w_hh: Tensor, b_ih: Tensor | None = None, b_hh: Tensor | None = None
) -> tuple[Tensor, Tensor, torch.dtype]:
    """A cell's two products, in the precision in which the fused kernel goes on, and the dtype of its results."""
    from_input, from_hidden = F.linear(input, w_ih, b_ih), F.linear(hidden, w_hh, b_hh)
    return _widened(from_input), _widened(from_hidden), from_input.dtype


def _widened(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.itemsize < 4 else tensor


SUBSTITUTES: dict[Callable[..., Any], Callable[..., Any]] = {
    torch.masked_select: _masked_select,
    Tensor.masked_select: _masked_select,
    Tensor.__setitem__: _assign,
    torch.take_along_dim: _take_along_dim,
    Tensor.take_along_dim: _take_along_dim,
    torch.tensor: _tensor_of_size,
    torch.as_tensor: _tensor_of_size,
    torch.as_strided: as_strided,
    Tensor.as_strided: as_strided,
    Tensor.fill_diagonal_: _fill_diagonal,
    torch.unique_consecutive: _unique_consecutive,
    Tensor.unique_consecutive: _unique_consecutive,
    F.ctc_loss: _ctc_loss,
    F.affine_grid: _affine_grid,
    F.embedding_bag: _embedding_bag,
    torch.lstm_cell: _lstm_cell,
    torch.gru_cell: _gru_cell,
    # oneDNN's kernel keeps what its backward needs only in grad mode, which ranks turn off.
    torch.lstm: partial(_without, torch.backends.mkldnn, torch.lstm),
    # cuDNN's sampler has no rule for its shapes.
    F.grid_sample: partial(_without, torch.backends.cudnn, F.grid_sample),
    torch.grid_sampler: partial(_without, torch.backends.cudnn, torch.grid_sampler),
}
