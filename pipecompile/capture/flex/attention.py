"""Trace a call of `flex_attention` as fused attention under a mask, or with its scores spelled out.

    flex_attention(q, k, v, block_mask=create_block_mask(mask_mod, ...))
    becomes   scaled_dot_product_attention(q, k, v, mask_mod(rows, heads, queries, keys))

    flex_attention(q, k, v, score_mod)
    becomes   softmax(score_mod(q @ kT * scale, rows, heads, queries, keys)) @ v

The scores are traced for every call, since the model may read their log-sum-exp. If it does not, they are dead code.
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Node
from torch.fx.node import map_arg
from torch.nn import functional as F

from pipecompile.capture import conditions
from pipecompile.capture.attention import AttentionRewriter
from pipecompile.capture.attention_patterns import HEADS
from pipecompile.capture.fake_tensors import FakeTensors
from pipecompile.capture.flex.blocks import BlockTables, as_table
from pipecompile.capture.flex.mods import apply_mod
from pipecompile.capture.flex.scores import recompute_scores
from pipecompile.capture.masks import Pattern
from pipecompile.capture.observer import Function
from pipecompile.capture.origins import model_origin, model_site
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.values import Values
from pipecompile.compat import flex
from pipecompile.compat.flex import BlockLists, Mod
from pipecompile.ir.graph import Origin, Phase, ancestors, body, ctx_op, is_eager, last_node, tensor_type
from pipecompile.ir.operators import is_random


class _Visible(NamedTuple):
    """The keys that each query sees."""

    mask: Tensor
    pattern: Pattern
    is_blind: Tensor
    """For the queries that see none. Their result is zero, which not every fused kernel gives."""
    kernel_mask: Tensor
    """The mask, with all keys shown to those."""


class FlexAttention:
    """Takes over `flex_attention` for one call of the model."""

    def __init__(self, recorder: Recorder, values: Values, fakes: FakeTensors, rewriter: AttentionRewriter) -> None:
        self._recorder, self._values, self._fakes, self._rewriter = recorder, values, fakes, rewriter
        self._numbering = _ValueNumbering()
        self._visible: dict[Hashable, _Visible] = {}
        """Layers that make the same mask share it."""
        self._latest_mask: int | None = None
        self._sources: dict[Hashable, int | None] = {}
        """For the blocks that the model has made itself, the number of the mask that they were made from."""
        self._compiled_sites: set[Hashable] = set()
        """A checkpoint's second run is outside the `torch.compile` that was around its first."""
        self._calls: list[list[Node]] = []
        """For each call in the forward pass, the nodes from its queries and keys to its probabilities."""
        self._ignores_lists_at: Origin | None = None

    @contextmanager
    def intercepted(self) -> Iterator[None]:
        """Goes around both passes."""
        with flex.replacing(self._attend, self._create_mask, as_table, self._note_blocks):
            yield
        if self._calls:
            recompute_scores(self._calls, body(self._recorder.graph))

    def warnings(self, functions: Iterable[Function]) -> list[str]:
        """A function that has returned by the time of a plain call may have chosen it only for the trace."""
        asking = (each for each in functions if each.is_users and flex.ASKS_IF_COMPILING & {*each.code.co_names})
        if self._ignores_lists_at is None or (function := next(asking, None)) is None:
            return []
        return [
            f"flex_attention at {self._ignores_lists_at} is not compiled, so it applies the mask_mod and ignores the "
            f"lists of blocks. But {function.code.co_name}() asks whether it is being compiled, which is true in a "
            "trace. If the model compiles that call otherwise, make it do so always."
        ]

    def _attend(
        self, query: Tensor, key: Tensor, value: Tensor, score_mod: Mod, blocks: BlockLists, scale: float
    ) -> tuple[Tensor, Tensor, Tensor]:
        device = query.device
        if torch.is_autocast_enabled(device.type) and query.dtype != torch.float64:
            query = query.to(torch.get_autocast_dtype(device.type))
        with torch.autocast(device.type, enabled=False):
            key, value = (_for_each_query_head(operand.to(query.dtype), query) for operand in (key, value))
            indices = _indices((*query.shape[:3], key.shape[2]), device)
            visible = self._visible_keys(blocks, indices, query, key)

            before = last_node(self._recorder.graph)
            scores, is_modified = self._scores(query, key, scale, score_mod, indices, visible)
            log_sum, top = _log_sum_exp(scores) / math.log(2), scores.detach().amax(-1) / math.log(2)
            if is_modified or not scale > 0:  # fused kernels scale after they mask
                result = torch.ops.aten._safe_softmax(scores, -1).to(query.dtype) @ value
                self._note_call(before)
            else:
                self._note_call(before)
                result = self._fused(query, key, value, scale, visible)
            return self._laid_out_like(query, result), log_sum, top

    def _scores(
        self, query: Tensor, key: Tensor, scale: float, score_mod: Mod, indices: Sequence[Tensor], visible: _Visible
    ) -> tuple[Tensor, bool]:
        """The modified and masked scores, and whether the `score_mod` did anything."""
        dtype = torch.promote_types(query.dtype, torch.float32)
        scores = query.to(dtype) @ key.to(dtype).mT * scale
        hides = visible.pattern is not Pattern.FULL
        # Where a key is hidden the mod's derivative may be no number, which must not reach the queries.
        given = torch.where(visible.mask, scores, scores.detach()) if hides and scores.requires_grad else scores
        modified = apply_mod(score_mod, indices, self._fakes, given)
        if modified is not given:
            scores = modified.to(dtype).expand(scores.shape)
        return torch.where(visible.mask, scores, -math.inf) if hides else scores, modified is not given

    def _fused(self, query: Tensor, key: Tensor, value: Tensor, scale: float, visible: _Visible) -> Tensor:
        query, key, value = map(self._rewriter.aligned, (query, key, value))
        if visible.pattern is not Pattern.OTHER:
            is_causal = visible.pattern is Pattern.CAUSAL
            return F.scaled_dot_product_attention(query, key, value, is_causal=is_causal, scale=scale)
        result = F.scaled_dot_product_attention(query, key, value, visible.kernel_mask, scale=scale)
        return torch.where(visible.is_blind, 0, result)

    def _visible_keys(self, blocks: BlockLists, indices: Sequence[Tensor], query: Tensor, key: Tensor) -> _Visible:
        mask = apply_mod(blocks.mask_mod, indices, self._fakes)
        number, listed = self._number_of(mask), self._key_of(blocks)
        lists_may_differ = not blocks.is_placeholder and self._sources.get(listed) != number
        obeys_blocks = self._is_compiled() and lists_may_differ
        if lists_may_differ and not obeys_blocks:
            self._ignores_lists_at = self._ignores_lists_at or model_origin()
        sizes = [self._recorder.shapes.expression(index.shape[0]) for index in indices]
        kind = number, listed if obeys_blocks else None, *sizes, self._recorder.phase
        if kind not in self._visible:
            mask = mask.bool()
            pattern = self._rewriter.pattern_of(mask, query, key)
            if obeys_blocks:
                tables = BlockTables.of(blocks, indices, self._is_same_size)
                if not self._leave_pattern(tables, pattern):
                    mask, pattern = tables.applied_to(mask, *indices[2:]), Pattern.OTHER
            is_blind = ~mask.any(-1, keepdim=True)
            self._visible[kind] = _Visible(mask, pattern, is_blind, (mask | is_blind).expand(-1, -1, -1, key.shape[2]))
        return self._visible[kind]

    def _leave_pattern(self, tables: BlockTables, pattern: Pattern) -> bool:
        """Whether the blocks change nothing about a mask with this pattern. It becomes a condition of the trace."""
        if pattern is Pattern.OTHER:
            return False
        answer = tables.allow_causal() if pattern is Pattern.CAUSAL else tables.allow_all()
        return conditions.depends_on(self._recorder.node_of(answer)) is None and bool(answer)

    def _is_compiled(self) -> bool:
        if flex.would_be_compiled():
            self._compiled_sites.add(model_site())
            return True
        return self._recorder.phase is Phase.B and model_site() in self._compiled_sites

    def _create_mask(self, mod: Mod, *arguments: Tensor) -> Tensor:
        """For `create_mask`. The arguments are the four indices, after the scores for a `score_mod`."""
        shape = [index.shape[0] for index in arguments[-4:]]
        indices = _indices(shape, arguments[-1].device)  # as `_attend` makes them, so that the masks are found equal
        result = apply_mod(mod, indices, self._fakes, *arguments[:-4])
        self._latest_mask = self._number_of(result)
        return result.expand(shape)

    def _note_blocks(self, blocks: BlockLists) -> None:
        self._sources[self._key_of(blocks)] = self._latest_mask

    def _key_of(self, blocks: BlockLists) -> Hashable:
        lists = (blocks.counts, blocks.indices, blocks.full_counts, blocks.full_indices)
        return blocks.size, *(self._number_of(self._fakes.swap(tensor)) for tensor in lists if tensor is not None)

    def _number_of(self, tensor: Tensor) -> int:
        return self._numbering.of(self._recorder.node_of(tensor))

    def _is_same_size(self, first: Any, second: Any) -> bool:
        return bool(self._recorder.shapes.expression(first) == self._recorder.shapes.expression(second))

    def _note_call(self, before: Node) -> None:
        if self._recorder.phase is Phase.F:
            made = takewhile(lambda node: node is not before, reversed(self._recorder.graph.nodes))
            self._calls.append([node for node in made if not ctx_op(node)])

    def _laid_out_like(self, query: Tensor, result: Tensor) -> Tensor:
        """The model may rely on that to `view` the result."""
        order = tensor_type(self._recorder.node_of(query)).order(self._values.batch.sizes)
        order = (*(axis for axis in order if axis != 3), 3)
        return result.permute(order).contiguous().permute([order.index(axis) for axis in range(4)])


def _indices(shape: Sequence[Any], device: torch.device) -> list[Tensor]:
    return [torch.arange(size, device=device) for size in shape]


def _for_each_query_head(operand: Tensor, query: Tensor) -> Tensor:
    """Repeat keys or values. `AttentionRewriter` passes them once again if the fused kernel can take that."""
    if operand.shape[0] != query.shape[0]:
        operand = operand.expand(query.shape[0], -1, -1, -1)
    groups = query.shape[HEADS] // operand.shape[HEADS]
    return operand if groups == 1 else operand.repeat_interleave(groups, HEADS)


def _log_sum_exp(scores: Tensor) -> Tensor:
    """Over the keys. Its gradient is zero for a query that sees none."""
    is_blind = (scores == -math.inf).all(-1)
    return scores.masked_fill(is_blind.unsqueeze(-1), 0).logsumexp(-1).masked_fill(is_blind, -math.inf)


class _ValueNumbering:
    """Gives equal numbers to the nodes that apply the same operators to the same sources."""

    def __init__(self) -> None:
        self._by_node: dict[Node, int] = {}
        self._by_call: dict[Hashable, int] = {}

    def of(self, value: Node) -> int:
        for node in ancestors([value], skip=self._by_node.__contains__):
            call: Hashable = node
            if not (ctx_op(node) or is_random(node) or is_eager(node)):
                arguments = map_arg((node.args, node.kwargs), lambda operand: [self._by_node[operand]])
                call = node.target, repr(arguments)
            self._by_node[node] = self._by_call.setdefault(call, len(self._by_call))
        return self._by_node[value]
