"""Give attention the best kernel that the batch allows, while the model is traced.

    attention(q, repeat(k), repeat(v), mask=tril(ones))      softmax(masked_fill(q @ k.mT, future, -inf)) @ v
    becomes   attention(q, k, v, is_causal=True, enable_gqa=True)

The graph so far says how the operands were made, and the batch says what the mask holds. Attention is then called
anew, so PyTorch chooses the kernel and autograd writes the backward pass. What the model had built becomes dead code.
"""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import BackwardCFunction
from torch.fx import Node
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from pipecompile.capture import conditions
from pipecompile.capture.attention_patterns import HEADS, attention_softmax, repeated_heads, same_elements
from pipecompile.capture.gpu_kernels import EFFICIENT_KERNEL, efficient_attention, has_efficient_kernel
from pipecompile.capture.masks import Mask, MaskCheck, MaskCondition, Pattern, hiding_limit, standalone
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.values import Values
from pipecompile.compat import dispatcher, tracing
from pipecompile.compat.settings import operator_settings
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, body, ctx_op, info, last_node, tensor_type
from pipecompile.ir.operators import has_effect, reads_sizes

_PRODUCTS = (torch.matmul, Tensor.matmul, Tensor.__matmul__, torch.bmm, Tensor.bmm)
_SUMS_OF_PRODUCTS = (torch.baddbmm, Tensor.baddbmm)
_REPEATS = (
    *(Tensor.expand, Tensor.expand_as, Tensor.broadcast_to, torch.broadcast_to),
    *(Tensor.repeat, Tensor.repeat_interleave, torch.repeat_interleave),
)
_READ_GRADIENTS = (Tensor.register_hook, Tensor.retain_grad, vars(Tensor.__base__)["grad_fn"].__get__)
ALIGNMENT = 16
"""CUDA's fused kernels need each token's features to begin at a multiple of this many bytes."""


class Scope(enum.IntEnum):
    """What may be rewritten."""

    NOTHING = 0
    CALLS = 1
    """Calls of `scaled_dot_product_attention`."""
    ALL = 2
    """Also attention that is spelled out."""


@dataclass(frozen=True, eq=False)
class _AttentionCall:
    """The arguments of `scaled_dot_product_attention`."""

    query: Tensor
    key: Tensor
    value: Tensor
    attn_mask: Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    def run(self) -> Tensor:
        return F.scaled_dot_product_attention(**vars(self))


class _Unrepeated(NamedTuple):
    """Keys or values with each head once, and the autograd nodes of the repetition."""

    tensor: Tensor
    bypassed: set[Any]


class AttentionRewriter(TorchFunctionMode):
    """Sees each PyTorch function that the model calls, and steps in where one completes an attention."""

    def __init__(self, recorder: Recorder, values: Values, scope: Scope, imitates_gpu: bool) -> None:
        super().__init__()
        self._recorder, self._values, self._scope = recorder, values, scope
        self._imitates_gpu = imitates_gpu
        self.used = Scope.NOTHING
        """The least scope that allows the rewrites so far."""
        self._tensors: dict[Node, Tensor] = {}
        """Those that a rewritten call may need as operands."""
        self._patterns: dict[Hashable, Pattern] = {}
        self._kernels: dict[Hashable, str | None] = {}
        self._fused_products: set[Node] = set()
        """The products of queries and keys that a fused kernel has replaced, and that should end up as dead code."""
        self._unseen_by_autograd: set[Node] = set()
        """Nodes that autograd did not record, such as a write under `no_grad` to a tensor that has a gradient."""
        self._has_own_derivative = False
        """Whether an attention was left alone because its gradient is not PyTorch's own."""
        self._drops_without_gradients = False
        """Whether an attention with dropout was fused under `no_grad`, as in a checkpoint's first run."""
        self._bypassed: set[Any] = set()
        """The autograd nodes that no gradient reaches any more."""
        self._watched: set[Any] = set()
        """The autograd nodes whose gradient the model asks for."""

    def has_gone_too_far(self) -> bool:
        """Whether the model went on to use something that a rewrite had taken out, such as the probabilities."""
        if self._bypassed & self._watched:
            return True
        if self._has_own_derivative and self._drops_without_gradients:
            return True  # a checkpoint's two runs may then use different kernels, and so drop different elements
        if not self._fused_products:
            return False
        live = ancestors(node for node in body(self._recorder.graph) if has_effect(node))
        return not self._fused_products.isdisjoint(live)

    def pattern_of(self, mask: Tensor, query: Tensor, key: Tensor) -> Pattern:
        """That of a boolean mask in this batch, if the graph may rely on it."""
        if self._scope is Scope.NOTHING:
            return Pattern.OTHER
        self._recorder.update_types()
        return self._pattern(Mask(self._recorder.node_of(mask), "shows"), _AttentionCall(query, key, key))

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self._scope is Scope.NOTHING:
            return func(*args, **kwargs)
        if func is F.multi_head_attention_forward:
            with self:
                return tracing.multi_head_attention_body(*args, **kwargs)
        if func is F.scaled_dot_product_attention:
            return self._attend(_AttentionCall(*args, **kwargs))
        if func is torch.einsum and self._scope is Scope.ALL and not kwargs and (factors := _as_matmul(*args)):
            func, args = torch.matmul, factors
        if func in _PRODUCTS or func in _SUMS_OF_PRODUCTS or func in _REPEATS:
            self._tensors |= {
                self._recorder.node_of(operand): operand for operand in args if tracing.is_traced(operand)
            }
        elif func in _READ_GRADIENTS or func is torch.autograd.grad:
            dispatcher.tree_map_only(Tensor, lambda tensor: self._watched.add(tensor.grad_fn), args)
        result = self._call(func, args, kwargs)
        if func in _PRODUCTS and self._scope is Scope.ALL and not kwargs and all(map(tracing.is_traced, args)):
            fused = self._fuse(args[0], args[1], result)
            return result if fused is None else fused
        return result

    def _call(self, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Call a function, and note its nodes if autograd does not record it."""
        nodes = self._recorder.graph.nodes
        last = last_node(self._recorder.graph)
        result = func(*args, **kwargs)
        if not (torch.is_grad_enabled() and isinstance(result, Tensor) and result.requires_grad):
            self._unseen_by_autograd.update(takewhile(lambda node: node is not last, reversed(nodes)))
        return result

    def _attend(self, call: _AttentionCall) -> Tensor:
        if not all(tracing.is_traced(operand) and operand.ndim == 4 for operand in (call.query, call.key, call.value)):
            return call.run()
        better = self._with_grouped_heads(self._without_mask(call))
        if better is not call:
            self.used = max(self.used, Scope.CALLS)
        return self._run(better)

    def _run(self, call: _AttentionCall) -> Tensor:
        if not self._imitates_gpu:
            return call.run()
        self._recorder.update_types()
        if self._kernel(call) != EFFICIENT_KERNEL:
            return call.run()
        self.used = max(self.used, Scope.CALLS)
        return efficient_attention(**vars(call))

    def _without_mask(self, call: _AttentionCall) -> _AttentionCall:
        """attention(q, k, v, tril(ones))   becomes   attention(q, k, v, is_causal=True)"""
        mask = call.attn_mask
        if mask is None or call.is_causal or not _is_valid_mask(mask, call):
            return call
        node = self._recorder.node_of(mask)
        found = Mask(node, "shows") if mask.dtype == torch.bool else Mask(node, "adds", hiding_limit(mask.dtype))
        return self._with_patterns(replace(call, attn_mask=None), [found]) or call

    def _with_patterns(self, call: _AttentionCall, masks: Sequence[Mask]) -> _AttentionCall | None:
        """A call without a mask that applies these masks, if their patterns allow that and it gets a fused kernel."""
        if self._kernel(call) is None:
            return None
        patterns = [self._pattern(mask, call) for mask in masks]
        if Pattern.OTHER in patterns:
            return None
        call = replace(call, is_causal=Pattern.CAUSAL in patterns)
        return call if self._kernel(call) else None

    def _pattern(self, mask: Mask, call: _AttentionCall) -> Pattern:
        """A mask's pattern in this batch. It becomes a condition of the trace, once for all layers with that mask."""
        recorder = self._recorder
        queries, keys = (recorder.shapes.expression(operand.shape[-2]) for operand in (call.query, call.key))
        if (mask, queries, keys) not in self._patterns:
            if (node := standalone(mask.node)) is None:
                return Pattern.OTHER
            check = MaskCheck(mask._replace(node=node), queries, keys)
            if check.signature not in self._patterns:
                pattern = tracing.for_real(lambda: check.pattern(recorder.read, self._values.batch.sizes))
                self._values.conditions.append(MaskCondition(check, pattern, str(info(mask.node).origin)))
                self._patterns[check.signature] = pattern
            self._patterns[mask, queries, keys] = self._patterns[check.signature]
        return self._patterns[mask, queries, keys]

    def _with_grouped_heads(self, call: _AttentionCall) -> _AttentionCall:
        """attention(q, repeat(k), repeat(v))   becomes   attention(q, k, v, enable_gqa=True)"""
        self._recorder.update_types()
        key, value = self._unrepeated(call.key), self._unrepeated(call.value)
        if key is None or value is None or key.tensor.shape[HEADS] != value.tensor.shape[HEADS]:
            return call
        if call.query.shape[HEADS] != call.key.shape[HEADS] or call.query.shape[HEADS] != call.value.shape[HEADS]:
            return call
        grouped = replace(call, key=key.tensor, value=value.tensor, enable_gqa=True)
        kernel = self._kernel(grouped)
        if kernel is None or (kernel == EFFICIENT_KERNEL and self._kernel(call) != kernel):  # the slowest
            return call
        self._bypassed |= key.bypassed | value.bypassed
        return grouped

    def _unrepeated(self, tensor: Tensor) -> _Unrepeated | None:
        repetition = repeated_heads(self._recorder.node_of(tensor))
        if repetition is None or (source := self._tensor_of(repetition.source)) is None:
            return None
        if source.dtype != tensor_type(repetition.source).dtype:
            return None
        if (bypassed := _autograd_nodes_between([source], tensor)) is None:
            return None
        once = source.reshape([self._recorder.shapes.size(size) for size in repetition.shape]).permute(repetition.axes)
        for dtype in repetition.dtypes:
            once = once.to(dtype)
        return _Unrepeated(self.aligned(once), bypassed)

    def aligned(self, operand: Tensor) -> Tensor:
        """The operand, copied if a fused kernel could fail on its layout. PyTorch does not always check that."""
        fake, expression = tracing.unwrap(operand), self._recorder.shapes.expression
        *outer, inner = map(expression, fake.stride())
        strides = [stride for stride, size in zip(outer, fake.shape, strict=False) if expression(size) != 1]
        offsets = (expression(fake.storage_offset()), *strides)
        is_aligned = all((offset * fake.itemsize / ALIGNMENT).is_integer for offset in offsets)
        if inner == 1 and 0 not in strides and is_aligned:
            return operand
        return operand.clone(memory_format=torch.contiguous_format)

    def _fuse(self, probabilities: Tensor, value: Tensor, result: Tensor) -> Tensor | None:
        """softmax(q @ kT * scale + causal) @ v   becomes   attention(q, k, v, is_causal=True, scale=scale)"""
        if probabilities.ndim not in (3, 4) or value.ndim != probabilities.ndim:
            return None
        self._recorder.update_types()
        softmax = attention_softmax(self._recorder.node_of(probabilities), self._number)
        if softmax is None or tensor_type(softmax.product).dtype != result.dtype:
            return None
        if softmax.dropout and softmax.product in self._fused_products:
            return None  # a second kernel would drop other elements than the first
        query, key = map(self._tensor_of, softmax.factors)
        if query is None or key is None or not self._are_operands(query, key, value, probabilities):
            return None
        bypassed = _autograd_nodes_between([query, key], probabilities)
        if bypassed is None or (bypassed and not self._unseen_by_autograd.isdisjoint(softmax.scalings)):
            self._has_own_derivative = True
            return None
        query, key, value = (
            self.aligned(_as_heads(operand, probabilities).to(result.dtype)) for operand in (query, key.mT, value)
        )
        plain = _AttentionCall(query, key, value, dropout_p=softmax.dropout, scale=softmax.scale)
        if (call := self._with_patterns(plain, softmax.masks)) is None:
            return None
        self.used = Scope.ALL
        self._drops_without_gradients |= softmax.dropout > 0 and not torch.is_grad_enabled()
        self._bypassed |= bypassed
        self._fused_products.add(softmax.product)
        return self._run(self._with_grouped_heads(call)).reshape(result.shape).contiguous()

    def _are_operands(self, query: Tensor, key: Tensor, value: Tensor, probabilities: Tensor) -> bool:
        """Whether each has one matrix for each matrix of probabilities. `key` is transposed."""
        node_of = self._recorder.node_of
        q, k, v, p = (tensor_type(node_of(tensor)) for tensor in (query, key, value, probabilities))
        if min(len(q.shape), len(k.shape)) < 3 or v.shape[:-2] != p.shape[:-2]:
            return False
        (queries, keys), features = p.shape[-2:], q.shape[-1]
        fits = (q.shape[-2], *k.shape[-2:]) == (queries, features, keys)
        return fits and q.numel * keys == k.numel * queries == p.numel * features

    def _tensor_of(self, node: Node) -> Tensor | None:
        """One of the model's tensors that has this node's elements, and has not been written to since."""
        for earlier in same_elements(node):
            if (tensor := self._tensors.get(earlier)) is not None:
                return tensor if self._recorder.node_of(tensor) is earlier else None
        return None

    def _number(self, argument: Any) -> float | None:
        """The value of an argument, if it is one number that is the same for every batch."""
        if not isinstance(argument, Node):
            return float(argument) if isinstance(argument, (int, float)) else None
        if tensor_type(argument).numel != 1 or (node := standalone(argument)) is None:
            return None
        if any(ctx_op(step) in (Op.INPUT, Op.BUFFER) or reads_sizes(step) for step in body(node.graph)):
            return None
        return tracing.for_real(lambda: float(conditions.evaluate(node.graph, self._recorder.read, {})))

    def _kernel(self, call: _AttentionCall) -> str | None:
        """The fused kernel that PyTorch would choose. Its answer must not change when a checkpoint is recomputed."""
        recorder, options = self._recorder, dict(vars(call))
        layouts = {
            name: tensor_type(recorder.node_of(value)) for name, value in options.items() if isinstance(value, Tensor)
        }
        learns_mask = call.attn_mask is not None and call.attn_mask.requires_grad
        device = call.query.device.type
        autocast = torch.is_autocast_enabled(device) and torch.get_autocast_dtype(device)
        key = repr(options | layouts), learns_mask, autocast, operator_settings()
        if key not in self._kernels:
            for name in layouts:
                like = options[name]
                options[name] = recorder.shapes.empty(like.shape, like.stride(), like.dtype, like.device)
                options[name].requires_grad_(name != "attn_mask" or learns_mask)
            self._kernels[key] = tracing.fused_attention_kernel(recorder.shapes, options)
        if self._kernels[key] is None and self._imitates_gpu and has_efficient_kernel(**vars(call)):
            return EFFICIENT_KERNEL
        return self._kernels[key]


def _is_valid_mask(mask: Tensor, call: _AttentionCall) -> bool:
    """Whether PyTorch would take this mask. One that it would refuse is left in place, for it to refuse."""
    query = call.query
    if not tracing.is_traced(mask) or mask.device != query.device or not 2 <= mask.ndim <= 4:
        return False
    is_cast = mask.is_floating_point() and torch.is_autocast_enabled(query.device.type)
    if mask.dtype not in (torch.bool, torch.float32, query.dtype) and not is_cast:
        return False
    scores = (*query.shape[:-1], call.key.shape[-2])[-mask.ndim :]
    return all(size == 1 or size == full for size, full in zip(mask.shape, scores, strict=True))


def _as_matmul(equation: Any, *operands: Any) -> tuple[Tensor, Tensor] | None:
    """einsum("bhid,bhjd->bhij", q, k)   becomes   q @ k.mT; and likewise "bhij,bhjd->bhid"."""
    if not isinstance(equation, str) or len(operands) != 2 or not all(map(tracing.is_traced, operands)):
        return None
    match = re.fullmatch(r"(\w\w?)(\w)(\w),\1(\w\w)->\1\2(\w)", equation.replace(" ", ""))
    if match is None:
        return None
    batch, row, inner, second, column = match.groups()
    left, right = operands
    if len({*batch, row, inner, column}) != left.ndim + 1 or len(batch) + 2 != left.ndim or right.ndim != left.ndim:
        return None
    if second == column + inner:
        right = right.mT
    elif second != inner + column:
        return None
    if left.shape[:-2] != right.shape[:-2] or left.shape[-1] != right.shape[-2] or left.shape[-1] == 1:
        return None  # where einsum broadcasts, its result has another layout, and autocast may not apply
    return left, right


def _as_heads(operand: Tensor, probabilities: Tensor) -> Tensor:
    """As [rows, heads, tokens, features]."""
    if operand.ndim != probabilities.ndim or operand.shape[0] != probabilities.shape[0]:
        operand = operand.reshape(*probabilities.shape[:-2], *operand.shape[-2:])
    return operand.unsqueeze(HEADS) if operand.ndim == 3 else operand


def _autograd_nodes_between(sources: Sequence[Tensor], result: Tensor) -> set[Any] | None:
    """The autograd nodes on the way, if PyTorch's own formulas lead the gradient to the sources and nowhere else.

    The graph does not show that: a custom function or a `no_grad` region records the same operators.
    """
    if not torch.is_grad_enabled():
        return set()
    wanted = {(source.grad_fn, source.output_nr) for source in sources if source.requires_grad}
    pending: list[Any] = [(result.grad_fn, result.output_nr)] if result.grad_fn else []
    between, reached = set(), set()
    while pending:
        function, _ = edge = pending.pop()
        if edge in wanted:
            reached.add(edge)
        elif isinstance(function, BackwardCFunction) or not function.next_functions:
            return None
        elif function not in between:
            between.add(function)
            pending.extend(earlier for earlier in function.next_functions if earlier[0] is not None)
    return between if reached == wanted else None
