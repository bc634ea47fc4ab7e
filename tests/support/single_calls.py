"""A graph of one operator, for asking what it costs. Its operands are meta tensors, so any device's kernels will do."""

import sympy
import torch
from torch.utils._pytree import tree_map_only

from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import Info, Origin, Phase, TensorType, call_ctx, new_graph


def meta(*shape, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, device="meta")


def node_of(operator, *args, result=None, **kwargs):
    """`result` serves an operator that has no meta kernel."""
    graph = new_graph()

    def source(tensor):
        return _typed(call_ctx(graph, Op.INPUT, "x"), _type_of(tensor))

    if result is None:
        result = operator(*args, **kwargs)
    node = graph.call_function(operator, *tree_map_only(torch.Tensor, source, (args, kwargs)))
    return _typed(node, tuple(map(_type_of, result)) if isinstance(result, (tuple, list)) else _type_of(result))


def _type_of(tensor):
    if not isinstance(tensor, torch.Tensor):
        return None
    shape, strides = (tuple(map(sympy.Integer, sizes)) for sizes in (tensor.shape, tensor.stride()))
    return TensorType(shape, strides, tensor.dtype, torch.device("cpu"))


def _typed(node, value_type):
    node.meta["info"] = Info(value_type, Origin(), Phase.F, 0)
    return node
