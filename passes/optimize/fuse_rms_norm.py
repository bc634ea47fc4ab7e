"""Use CUDA's kernel for an RMS norm that the model spells out, as most of today's decoders do."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Node

from pipecompile.ir.graph import Joint, Phase, ancestors, body, info, insert, operands, tensor_type
from pipecompile.ir.operators import arguments, cast_source, remove_dead_nodes

aten = torch.ops.aten


class _Norm(NamedTuple):
    """The nodes of `product = x * rstd`, where `rstd = rsqrt(mean(square) + eps)` and `square = x**2`."""

    x: Node
    square: Node
    rstd: Node
    product: Node
    eps: float


def fuse_rms_norm(joint: Joint) -> Joint:
    """One pass over the activations each way, in place of a dozen, and no float32 copy of them is saved.

    x32 = x.float(); y = (x32 * rsqrt(mean(x32**2) + eps)).to(x.dtype)
    becomes   y, rstd = _fused_rms_norm(x, eps)      and backward   dx = _fused_rms_norm_backward(dy, x, rstd)

    The kernel computes in float32 too, so only a norm that does so is replaced. Only a GPU gains by it.
    """
    for node in body(joint.graph):
        if (norm := _match(node, joint.imitates_gpu)) is None:
            continue
        terms = _gradient_terms(norm)
        if terms is not None or list(norm.rstd.users) == [norm.product]:
            rstd = _fuse_forward(norm)
            if terms is not None:
                _fuse_backward(norm, rstd, *terms)
    remove_dead_nodes(joint.graph)
    return joint


def _match(product: Node, imitates_gpu: bool) -> _Norm | None:
    if product.target is not aten.mul.Tensor or info(product).phase is not Phase.F or len(operands(product)) != 2:
        return None
    x, rstd = sorted(operands(product), key=lambda factor: factor.target is aten.rsqrt.default)
    chain = [rstd]
    for target in (aten.rsqrt.default, aten.add.Tensor, aten.mean.dim, aten.pow.Tensor_Scalar):
        if chain[-1].target is not target or len(operands(chain[-1])) != 1:
            return None
        chain += operands(chain[-1])
    _, shifted, mean, square, base = chain
    given, over, result = arguments(shifted), arguments(mean), tensor_type(product)
    last = len(result.shape) - 1
    is_norm = base is x and square.args[1] == 2 and over["keepdim"] and over["dim"] in ([-1], [last])
    is_plain = isinstance(given["other"], float) and given["alpha"] == 1 and over["dtype"] is None
    is_private = all(len(node.users) == 1 for node in (shifted, mean, square))
    is_for_gpu = imitates_gpu or result.device.type == "cuda"
    has_kernel = is_for_gpu and result.dtype is torch.float32 and result == result.dense()
    if is_norm and is_plain and is_private and has_kernel and result.shape[last].is_Integer:
        return _Norm(x, square, rstd, product, given["other"])
    return None


def _gradient_terms(norm: _Norm) -> tuple[Node, Node] | None:
    """The two terms of x's gradient: through the product, and through the square.

    None unless autograd alone has made both. A hook or a `detach` in between would give another derivative.
    """
    first, last = info(norm.square).position, info(norm.product).position
    direct = [user for user in norm.rstd.users if user.target is aten.mul.Tensor and user is not norm.product]
    powers = [user for user in norm.rstd.users if user.target is aten.pow.Tensor_Scalar]
    if len(direct) != 1 or len(powers) != 1 or len(norm.rstd.users) != 3 or len(operands(direct[0])) != 2:
        return None
    path = [powers[0]]
    while path[-1].target is not aten.add.Tensor:
        if len(path[-1].users) != 1:
            return None
        path += path[-1].users
    indirect, total = path[-2:]
    gradient = next(factor for factor in operands(direct[0]) if factor is not norm.rstd)
    inner = ancestors([indirect], skip=lambda node: node is gradient or not info(node).phase.is_backward)
    is_autograds = all(info(node).by_autograd for node in (*direct, *inner, total))
    is_complete = (info(direct[0]).position, info(indirect).position) == (last, first)
    return (direct[0], indirect) if is_autograds and is_complete and len(operands(total)) == 2 else None


def _fuse_forward(norm: _Norm) -> Node:
    """Returns the new rstd."""
    x, result = norm.x, norm.product
    if (narrow := _narrowed(result, x)) is not None:
        x, result = operands(x)[0], narrow
    types = tensor_type(result).dense(), tensor_type(norm.rstd).dense()
    fused = insert(norm.product, aten._fused_rms_norm.default, (x, _width(x), None, norm.eps), types)
    normalized, rstd = (insert(norm.product, operator.getitem, (fused, index), types[index]) for index in (0, 1))
    result.replace_all_uses_with(normalized)
    return rstd


def _fuse_backward(norm: _Norm, rstd: Node, direct: Node, indirect: Node) -> None:
    (total,) = indirect.users
    total.replace_all_uses_with(next(term for term in operands(total) if term is not indirect))
    total.graph.erase_node(total)

    x, result = norm.x, direct
    gradient = next(factor for factor in operands(direct) if factor is not norm.rstd)
    if (narrow := _narrowed(direct, x, gradient)) is not None:
        x, gradient, result = operands(x)[0], operands(gradient)[0], narrow
    given: Any = gradient, x, _width(x), rstd, None, [True, False]
    fused = insert(direct, aten._fused_rms_norm_backward.default, given, (tensor_type(result).dense(), None))
    result.replace_all_uses_with(insert(direct, operator.getitem, (fused, 0), tensor_type(result).dense()))


def _narrowed(result: Node, *inputs: Node) -> Node | None:
    """The result's cast back to the 16-bit dtype from which these inputs were widened, if that is its one use."""
    sources = [cast_source(node, widening=True) for node in inputs]
    if len(result.users) != 1 or None in sources or cast_source(cast := next(iter(result.users))) is None:
        return None
    dtypes = {tensor_type(node).dtype for node in (cast, *sources) if node is not None}
    return cast if dtypes in ({torch.bfloat16}, {torch.float16}) else None


def _width(x: Node) -> list[int]:
    return [int(tensor_type(x).shape[-1])]
