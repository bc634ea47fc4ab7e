"""What capture refuses, because no graph would be sure to compute what eager does."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from itertools import combinations, groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.fx import Node
from torch.fx.node import map_aggregate

from pipecompile.capture.batch import Batch
from pipecompile.capture.bytecode import line_changing
from pipecompile.capture.equivalents.bitsandbytes import check_weight
from pipecompile.capture.leftovers import Leftover, Leftovers, have_equal_tables
from pipecompile.capture.places import Place
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.retry_state import UntraceableError
from pipecompile.capture.tracer import Tracer
from pipecompile.compat import tracing
from pipecompile.compat.bitsandbytes import is_4bit
from pipecompile.compat.subclasses import RemoteTensor, local_tensor
from pipecompile.errors import CaptureError
from pipecompile.ir.ctx import Op
from pipecompile.ir.graph import ancestors, ctx_key, ctx_op, is_eager, operands, tensor_type
from pipecompile.ir.operators import is_random
from pipecompile.ir.sizes import Sizes, concrete
from pipecompile.utils import addresses


def check_repeatable(
    tracer: Tracer,
    first: list[Node],
    path: str,
    snapshot_now: Callable[[], Snapshot],
    leftovers_now: Callable[[], dict[Place, Leftover]],
) -> Leftovers:
    """Check a call that changed the Python state at `path`: a second call must do the same, and change no more.

    So a model may fill a cache of constants or keep its last activations, but not count calls or carry values over.
    `first` is the first call's forward pass. The second call's nodes are erased again. Returns the first's leftovers.
    """
    graph, sizes = tracer.recorder.graph, tracer.values.batch.sizes
    leftovers, after_first = leftovers_now(), snapshot_now()
    kept = set(graph.nodes)
    second = tracer.repeat()

    earlier = set(first)
    reused = [operand for node in second for operand in operands(node) if operand in earlier]
    computed = [node for node in reused if ctx_op(node) is not Op.WEIGHT]
    updated = updated_buffers(kept)
    carries_values = any(_varies_between_calls(node, updated) for node in ancestors(computed))
    steps, repeated = _steps(first, sizes), _steps(second, sizes)
    is_alike = _is_subsequence(repeated, steps) if reused else repeated == steps  # a cache saves some steps
    changed_again = after_first.change(loosely=True)
    if reused and not changed_again:  # a counter in a tensor, as in `self.calls = self.calls + 1`
        again, read = leftovers_now(), tracer.recorder.read
        replaced = [place for place in after_first.changed_places() if place in leftovers and place in again]
        moved = (place.path for place in replaced if not have_equal_tables(leftovers[place], again[place], read, sizes))
        changed_again = next(moved, None)
    is_alike_but_for_tables = _steps(_varying(first), sizes) == _steps(_varying(second), sizes)
    if changed_again or carries_values or not (is_alike or is_alike_but_for_tables):
        path = changed_again or path
        line = line_changing(path, tracer.codes)
        change = f"changes {path}, at {line}" if line else f"changes {path}"
        if changed_again:
            cause = f"each call of the model {change}, and a compiled graph would freeze that Python state"
        elif carries_values:
            cause = f"the model {change}, and the next call reads the tensor that it leaves there"
        else:
            cause = f"the model's first call {change}, and the second then computes something else"
        raise UntraceableError(
            cause,
            "Keep state in a buffer, draw random numbers with torch, and log outside the forward pass",
            tracer.modules_changing(changed_again, snapshot_now()) if changed_again else (),
        )
    for node in reversed(list(graph.nodes)):
        if node not in kept:
            graph.erase_node(node)
    return Leftovers(leftovers, is_alike)


def updated_buffers(nodes: Iterable[Node]) -> frozenset[str]:
    return frozenset(ctx_key(node) for node in nodes if ctx_op(node) is Op.UPDATE)


def _varies_between_calls(node: Node, updated: frozenset[str]) -> bool:
    if ctx_op(node) is Op.BUFFER:
        return ctx_key(node) in updated
    return ctx_op(node) in (Op.INPUT, Op.WEIGHT) or is_random(node) or is_eager(node)


def _varying(nodes: list[Node]) -> list[Node]:
    """Those that depend on an input, a parameter or a random number."""
    found: set[Node] = set()
    for node in nodes:
        if _varies_between_calls(node, frozenset()) or not found.isdisjoint(operands(node)):
            found.add(node)
    return [node for node in nodes if node in found]


def _is_subsequence(some: list[str], steps: list[str]) -> bool:
    remaining = iter(steps)
    return all(step in remaining for step in some)


def _steps(nodes: list[Node], sizes: Sizes) -> list[str]:
    """Each operator as text, with its arguments other than tensors."""

    def plain(argument: Any) -> Any:
        return None if isinstance(argument, Node) else concrete(argument, sizes)

    steps = []
    for node in nodes:
        if not ctx_op(node) and not _is_whole_slice(node, sizes):
            args = node.args[2:] if is_eager(node) else node.args  # each eager call has a name of its own
            steps.append(f"{node.target}{map_aggregate((args, node.kwargs), plain)}")
    return steps


def _is_whole_slice(node: Node, sizes: Sizes) -> bool:
    """`x[:]`, and `x[:4]` of four or fewer, call an operator only while the size is symbolic."""
    if node.target is not torch.ops.aten.slice.Tensor:
        return False
    return bool(concrete(tensor_type(node).numel - tensor_type(operands(node)[0]).numel, sizes) == 0)


def check_tensors(model: nn.Module, batch: Batch, training: bool) -> None:
    """Refuse the kinds of modules and tensors that cannot be traced at all."""
    for name, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule):
            raise CaptureError(f"{name} is a TorchScript module. Use the plain module that it was made from.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if nn.parameter.is_lazy(tensor):
            raise CaptureError(f"{name} has no shape yet. Run the model once, so that its lazy modules initialize.")
        check_weight(model, name, tensor)
        is_known = type(tensor) in (Tensor, nn.Parameter, nn.Buffer) or isinstance(tensor, RemoteTensor)
        if not (is_known or is_4bit(tensor)) or tensor.layout != torch.strided:
            raise CaptureError(f"{name} is a {type(tensor).__name__}, {tensor.layout}. Use plain dense tensors.")
        if training and tracing.has_accumulation_hooks(tensor):
            raise CaptureError(f"{name} has a post-accumulate-grad hook, which the ranks would not run. Remove it.")
    for name, tensor in batch.tensors.items():
        if training and tensor.requires_grad and batch.request is None:
            raise CaptureError(
                f"input {name!r} requires a gradient, but a step gives gradients only to the model's parameters. "
                "Detach it, move what computes it into the model, or compile with inplace=True and call the model."
            )


def check_shared_memory(model: nn.Module, constants: Mapping[str, Tensor], nodes: list[Node]) -> None:
    """Refuse tensors that overlap, if one of them changes. On the ranks each has memory of its own."""
    read = {ctx_key(node) for node in nodes if ctx_op(node) is Op.CONSTANT}
    changing = updated_buffers(nodes)
    changing |= {name for name, parameter in model.named_parameters() if parameter.requires_grad}
    named: list[tuple[str, Tensor]] = [*model.named_parameters(), *model.named_buffers()]
    named += [(name, constants[name]) for name in sorted(read)]
    if any(isinstance(constants[name], RemoteTensor) for name in read):
        raise CaptureError(
            "the model reads a tensor that is a view of a parameter or an output of an earlier call, and is not "
            "registered with it. Take views inside forward, and pass outputs as arguments, or clone them."
        )
    local = {name: local_tensor(tensor) for name, tensor in named}
    extents = sorted(_extent(tensor, name) for name, tensor in local.items() if tensor is not None and tensor.numel())
    for _, sharing in groupby(extents, key=lambda extent: extent.storage):
        for first, second in combinations(sharing, 2):
            names = (first.name, second.name)
            if second.start < first.end and not changing.isdisjoint(names):
                both = " and ".join("a plain tensor" if name in read else name for name in names)
                raise CaptureError(
                    f"{both} share memory, and one of them changes. Tie weights by using one Parameter in both places "
                    "(b.weight = a.weight), and take views inside forward."
                )


class _Extent(NamedTuple):
    """The addresses of a tensor's storage, of its first byte, and of the byte after its last."""

    storage: int
    start: int
    end: int
    name: str


def _extent(tensor: Tensor, name: str) -> _Extent:
    return _Extent(tensor.untyped_storage().data_ptr(), *addresses.extent(tensor), name)
