"""Run an operator whose operands are on the ranks.

One route serves every operator: fetch the operands, compute in this process, and write back what has changed. The
operators of clipping, scaling and zeroing have faster routes, on which no weight and no gradient leaves its rank.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from pipecompile.compat import dispatcher
from pipecompile.compat.subclasses import FOREACH_MULTIPLY, FOREACH_NORM, UNSCALE, foreach_name, leaves_of
from pipecompile.driver.records import ShardRecord
from pipecompile.inplace.sources import Source, Sources, SourceView
from pipecompile.runtime import operations
from pipecompile.runtime.operations import Held, Operation

aten = torch.ops.aten
_OVERWRITING = (aten.copy_.default, aten.zero_.default, aten.fill_.Scalar, aten.fill_.Tensor)
Arguments = tuple[Any, ...]
Keywords = dict[str, Any]


def run(operator: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Where the result is an operand that was written to, this returns its `SourceView`."""
    if operator is UNSCALE:
        return _unscale(*args)
    if operator.namespace == "c10d":
        return _communicate(operator, args, kwargs)
    if operator is FOREACH_MULTIPLY and not isinstance(args[1], SourceView) and bool(args[1] == 1):
        return None
    if operator is FOREACH_NORM and (norms := _norms(*args, **kwargs)) is not None:
        return norms
    if (
        operator is aten.linalg_vector_norm.default
        and len(args) < 3
        and (norms := _norms([args[0]], *args[1:], **kwargs))
    ):
        return norms[0]
    is_foreach = foreach_name(operator) is not None
    if _is_pointwise_write(operator):
        columns = [argument if isinstance(argument, list) else [argument] for argument in args if _has_views(argument)]
        if _stay_on_ranks(columns, args, kwargs, is_foreach):
            _write_on_ranks(operator, args, kwargs, columns[0])
            return None if is_foreach else args[0]
        if is_foreach:  # one tensor at a time, as the lists may hold a whole model
            for index in range(len(args[0])):
                _run_here(operator, tuple(_entry(argument, index) for argument in args), kwargs)
            return None
    return _run_here(operator, args, kwargs)


def _run_here(operator: Any, args: Arguments, kwargs: Keywords) -> Any:
    written = [
        view for view in leaves_of(dispatcher.written_arguments(operator, args, kwargs)) if isinstance(view, SourceView)
    ]
    views = [leaf for leaf in leaves_of((args, kwargs)) if isinstance(leaf, SourceView)]
    values: dict[Source, Tensor] = {}
    for view in written:
        view.source.sources.before_write(view.source)
    if operator in _OVERWRITING and written and written[0].is_whole and len(views) == 1:
        source = written[0].source
        if source.released is None and source.lent is None:
            values[source] = torch.empty_like(source.layout, device=source.device)
    values |= {source: source.read() for source in dict.fromkeys(view.source for view in views) if source not in values}
    for source in (source for source in values if not source.is_gradient):
        source.sources.used_here.add(source.record)
    tensors = {id(view): view.of(values[view.source]) for view in views}

    plain_args, plain_kwargs = dispatcher.tree_map_only(SourceView, lambda view: tensors[id(view)], (args, kwargs))
    result = operator(*plain_args, **plain_kwargs)
    for view in written:
        if tensors[id(view)].shape != view.layout.shape:
            raise RuntimeError(f"{operator} would resize {view.source.record.name}; assign to its .data instead")
    for source in dict.fromkeys(view.source for view in written):
        source.write(values[source])
    by_tensor = {id(tensors[id(view)]): view for view in written}
    return dispatcher.tree_map_only(Tensor, lambda tensor: by_tensor.get(id(tensor), tensor), result)


def _communicate(operator: Any, args: Arguments, kwargs: Keywords) -> Any:
    """Those of `torch.distributed` do not declare that they write to their first argument, and do so later."""
    written = [
        leaf for leaf in leaves_of(args[0]) if isinstance(leaf, SourceView) and operator.__name__ != "send.default"
    ]
    for view in written:
        view.source.sources.before_write(view.source)
    views = [leaf for leaf in leaves_of(args) if isinstance(leaf, SourceView)]
    values = {view.source: view.source.read() for view in views}
    result = operator(*dispatcher.tree_map_only(SourceView, lambda view: view.of(values[view.source]), args), **kwargs)
    if written:
        leaves_of(result)[-1].wait()
    for source in dict.fromkeys(view.source for view in written):
        source.write(values[source])
    return result


def _entry(argument: Any, index: int) -> Any:
    """A foreach operator takes lists, numbers, and tensors of numbers."""
    is_list = isinstance(argument, list) or (isinstance(argument, Tensor) and argument.ndim == 1)
    return argument[index : index + 1] if is_list else argument


def _has_views(argument: Any) -> bool:
    return any(isinstance(item, SourceView) for item in (argument if isinstance(argument, list) else [argument]))


def _is_whole_on_ranks(item: Any) -> bool:
    if not isinstance(item, SourceView) or not item.is_whole or not item.source.is_on_ranks:
        return False
    return not item.source.is_gradient or item.source.sources.has_gradient(item.source.record)


# Writes


def _is_pointwise_write(operator: Any) -> bool:
    name = foreach_name(operator) or operator.overloadpacket.__name__
    is_pointwise = torch.Tag.pointwise in operator.tags or operator in _OVERWRITING or foreach_name(operator)
    return bool(is_pointwise) and name.endswith("_") and torch.Tag.nondeterministic_seeded not in operator.tags


def _stay_on_ranks(columns: Sequence[list[Any]], args: Arguments, kwargs: Keywords, is_foreach: bool) -> bool:
    """Whether each write reads only numbers, and one weight or its gradient."""
    if not _has_views(args[0]) or not all(_is_whole_on_ranks(item) for column in columns for item in column):
        return False
    others = leaves_of(([argument for argument in args if not _has_views(argument)], kwargs))
    if any(isinstance(other, SourceView) or (isinstance(other, Tensor) and other.ndim) for other in others):
        return False
    if is_foreach and not all(isinstance(argument, list) for argument in args if _has_views(argument)):
        return False
    is_one_model = len({view.source.sources for view in columns[0]}) == 1
    return is_one_model and all(len({view.source.record for view in row}) == 1 for row in zip(*columns, strict=True))


def _write_on_ranks(operator: Any, args: Arguments, kwargs: Keywords, targets: Sequence[SourceView]) -> None:
    sources, by_rank = targets[0].source.sources, _by_owner(targets)
    session, weights = sources.session, [view.source.record for view in targets if not view.source.is_gradient]

    def arguments(rank: int) -> tuple[list[Operation]]:
        found = []
        own = by_rank.get(rank, [])
        for shards in [own] if own and isinstance(args[0], list) else ([shard] for shard in own):
            written = [shard.key for index, shard in shards if not targets[index].source.is_gradient]
            found.append(
                Operation(str(operator), tuple(_on_rank(argument, shards) for argument in args), kwargs, written)
            )
        return (found,)

    with sources.writing(to_weights=bool(weights)):
        session.gradients.reduce()
        session.commands.call(operations.write, arguments, lambda: {"operator": str(operator), "tensors": len(targets)})
        for view in targets:
            for shard in view.source.record.shards:
                shard.gradient_peak = None
        for record in weights:
            record.mark_trained()
        session.spread([shard for record in weights for shard in record.shards])


def _on_rank(argument: Any, shards: Sequence[tuple[int, ShardRecord]]) -> Any:
    """An argument for these shards, each of which comes with its index in the lists."""
    if isinstance(argument, list):
        return [_on_rank(argument[index], [(index, shard)]) for index, shard in shards]
    return Held(shards[0][1].key, argument.source.is_gradient) if isinstance(argument, SourceView) else argument


def _by_owner(views: Sequence[SourceView]) -> dict[int, list[tuple[int, ShardRecord]]]:
    """Each shard, with the index of its view."""
    found = defaultdict(list)
    for index, view in enumerate(views):
        for shard in view.source.record.shards:
            found[shard.owner].append((index, shard))
    return found


# Norms


def _norms(views: Sequence[Any], order: float = 2, dtype: torch.dtype | None = None) -> list[Tensor] | None:
    """None unless the ranks can take them."""
    if not order > 0 or not all(_is_whole_on_ranks(view) and view.layout.is_floating_point() for view in views):
        return None
    sources: Sources = views[0].source.sources
    if any(view.source.sources is not sources or not view.layout.numel() for view in views):
        return None
    for view in views:
        sources.before_read(view.source)
    gradients = [view.source.record for view in views if view.source.is_gradient]
    session = sources.session
    if gradients and not session.gradients.are_reduced(gradients):
        if len(views) == 1:  # under torchrun this process may be the only one that asks
            return None
        with sources.writing(to_weights=False):
            session.gradients.reduce()
    if gradients:
        session.commands.flush()

    by_rank = _by_owner(views)
    held = {rank: [Held(shard.key, views[at].source.is_gradient) for at, shard in own] for rank, own in by_rank.items()}
    replies = session.commands.read(operations.norms, {rank: (own, order) for rank, own in held.items()})
    parts: list[list[Tensor]] = [[] for _ in views]
    for rank, norms in replies.items():
        for (index, _), norm in zip(by_rank[rank], norms.unbind(), strict=True):
            parts[index].append(norm)
    whole = [part[0] if len(part) == 1 else torch.linalg.vector_norm(torch.stack(part), order) for part in parts]
    return [norm.to(view.source.device, dtype or view.layout.dtype) for norm, view in zip(whole, views, strict=True)]


def _unscale(gradients: list[Any], found_infinite: Tensor, factor: Tensor) -> None:
    """As `GradScaler` needs it."""
    peaks = _norms(gradients, math.inf)
    if peaks is None:
        for gradient in gradients:
            _run_here(UNSCALE, ([gradient], found_infinite, factor), {})
        return
    if not torch.stack(peaks).isfinite().all():
        found_infinite.fill_(1)
    run(FOREACH_MULTIPLY, (gradients, factor.reshape(())), {})
