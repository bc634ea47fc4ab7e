"""The private parts of `flex_attention` and of `vmap`, on which it is built."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from types import FrameType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._C import _functorch
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.nn.attention import flex_attention as flex

from pipecompile.compat.tracing import is_traced, is_wrapped
from pipecompile.utils.attributes import patched

Mod = Callable[..., Tensor]
"""A `mask_mod` or a `score_mod`: a function of one element's row, head, query and key."""
Attend = Callable[[Tensor, Tensor, Tensor, Mod, "BlockLists", float], tuple[Tensor, Tensor, Tensor]]
"""From query, key, value, score_mod, blocks and scale to the result, and its log-sum-exp and top score in base 2."""

_COMPILING_CALLER = "transformers.integrations.flex_attention"
"""It compiles its call, except while `torch.compiler.is_compiling()`, as in a trace."""
ASKS_IF_COMPILING = frozenset({"is_compiling", "is_dynamo_compiling", "is_torchdynamo_compiling"})
"""A function that reads one of these names and calls `flex_attention` is taken to do the same."""


class BlockLists(NamedTuple):
    """What attention reads of a `BlockMask`: for each block of queries, the blocks of keys that it sees."""

    counts: Tensor
    indices: Tensor
    full_counts: Tensor | None
    full_indices: Tensor | None
    """The blocks in which the compiled kernel does not apply `mask_mod`."""
    size: tuple[int, int]
    mask_mod: Mod

    @classmethod
    def of(cls, block_mask: Sequence[Any]) -> BlockLists:
        """From `BlockMask.as_tuple()`."""
        counts, indices, full_counts, full_indices = block_mask[2:6]
        return cls(counts, indices, full_counts, full_indices, (block_mask[-3], block_mask[-2]), block_mask[-1])

    @property
    def is_placeholder(self) -> bool:
        """Whether the model gave no `BlockMask`."""
        return self.size[0] == flex._LARGE_SPARSE_BLOCK_SIZE and self.mask_mod is flex.noop_mask


@contextmanager
def replacing(
    attend: Attend, evaluate: Callable[..., Tensor], as_table: Callable[..., Tensor], note: Callable[[BlockLists], None]
) -> Iterator[None]:
    """Let traced tensors take other ways through `flex_attention` and `create_block_mask`, which ask no mode.

    `evaluate(mod, *arguments)` takes the place of the four nested `vmap`s, and `as_table(counts, indices)` turns block
    lists into a table. `note` is shown what `create_block_mask` returns. The checks of the arguments stay PyTorch's,
    but for the one that refuses gradients on the CPU.
    """
    original = dict(vars(flex))

    def operator(query: Tensor, key: Tensor, value: Tensor, score_mod: Mod, blocks: Any, scale: float, *_: Any) -> Any:
        return attend(query, key, value, score_mod, BlockLists.of(blocks), scale)

    def vmapped(mod: Mod, *args: Any, **kwargs: Any) -> Callable[..., Tensor]:
        return _if_traced(lambda *given: evaluate(mod, *given), original["_vmap_for_bhqkv"](mod, *args, **kwargs))

    def from_tables(*args: Any, **kwargs: Any) -> Any:
        block_mask = original["_create_sparse_block_from_block_mask"](*args, **kwargs)
        if is_wrapped(block_mask.kv_num_blocks):
            note(BlockLists.of(block_mask.as_tuple()))
        return block_mask

    replacements = {
        "flex_attention_hop": _if_traced(operator, original["flex_attention_hop"]),
        "_validate_device": _if_traced(lambda *operands: None, original["_validate_device"]),
        "_ordered_to_dense": _if_traced(as_table, original["_ordered_to_dense"]),
        "_vmap_for_bhqkv": vmapped,
        "_create_sparse_block_from_block_mask": from_tables,
        "_FLEX_ATTENTION_DISABLE_COMPILE_DEBUG": True,  # or it would warn that it is slow, and compile its operator
    }
    with patched(flex, replacements):
        yield


def _if_traced(replacement: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """A module that runs eagerly is tried on real tensors in the middle of a trace."""

    def choose(*args: Any, **kwargs: Any) -> Any:
        return (replacement if any(map(is_traced, args)) else original)(*args, **kwargs)

    return choose


def would_be_compiled() -> bool:
    """Whether Inductor would compile the running code if it were not being traced. The outermost wrapper decides."""
    answer = False
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if module == _COMPILING_CALLER or _is_chosen_while_compiling(frame):
            answer = True
        elif module == "torch._dynamo.eval_frame" and function == "compile_wrapper":
            answer = _backend_of(frame.f_locals["callback"]) == "inductor"
        elif module == "torch._dynamo.eval_frame" and function == "_fn" and _is_disabled(frame.f_locals["fn"]):
            break
        frame = frame.f_back
    return answer and not torch._dynamo.config.disable


def _is_chosen_while_compiling(frame: FrameType) -> bool:
    if frame.f_code.co_name != "flex_attention" or frame.f_globals is not vars(flex) or frame.f_back is None:
        return False
    caller = frame.f_back
    is_wrapper = caller.f_globals.get("__name__", "").startswith("torch.")
    return not is_wrapper and not ASKS_IF_COMPILING.isdisjoint(caller.f_code.co_names)


def _is_disabled(function: Any) -> bool:
    """For a function under `torch.compiler.disable`. `checkpoint` is one, but the compiler looks inside it."""
    return getattr(function, "__module__", None) != "torch.utils.checkpoint"


def _backend_of(callback: Any) -> str | None:
    while hasattr(callback, "_torchdynamo_orig_backend"):
        callback = callback._torchdynamo_orig_backend
    return getattr(callback, "compiler_name", None)


def vmap_unexpanded(function: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    """As `torch.vmap`, except that the result's first axis has size 1 if it does not depend on the tensors."""
    size = tensors[0].shape[0]
    level = _functorch._vmap_increment_nesting(size, "error")
    try:
        result = function(*(_functorch._add_batch_dim(tensor, 0, level) for tensor in tensors))
        return _functorch._remove_batch_dim(
            result, level, size if _functorch.maybe_get_level(result) == level else 1, 0
        )
    finally:
        _functorch._vmap_decrement_nesting()


def outside_vmap() -> AbstractContextManager[Any]:
    return temporarily_clear_interpreter_stack()
