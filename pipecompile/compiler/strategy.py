"""A strategy: where the model is cut and which rank runs each stage, with what that was decided for."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from pipecompile.compiler.cost_model import microbatch_sizes
from pipecompile.compiler.model_work import ModelWork
from pipecompile.compiler.options import Options
from pipecompile.costs.devices import this_machine
from pipecompile.costs.links import KnownLinks
from pipecompile.ir.costs import Hardware
from pipecompile.ir.graph import Joint
from pipecompile.ir.plan import Binding, Cut, Plan
from pipecompile.ir.shards import ShardBounds
from pipecompile.ir.sizes import ROWS, Sizes, lengths, selection_symbols, size_symbol
from pipecompile.ir.tokens import counts_tokens, translated
from pipecompile.passes import Observer, with_large_layers
from pipecompile.planner.planning import (
    even_count,
)
from pipecompile.utils.quantities import format_bytes

USUAL_MICROBATCHES_PER_RANK = 4


@dataclass(frozen=True)
class Strategy:
    """A plan with what it was made for. Every later trace is cut here too, and scheduled by these costs."""

    plan: Plan
    device: str
    sources: Mapping[str, float] = field(default_factory=dict)
    """Where the costs came from. Empty for a plan that was given."""
    uncosted: tuple[str, ...] = ()
    """The operators whose costs are a guess."""
    was_count_fixed: bool = False
    """Whether the number of micro-batches was dictated, and so not the planner's choice."""
    masks: int = 0
    """How many attention masks the graph that was planned keeps."""
    has_barrier: bool = False
    """Whether the plan was made with one, as for a coupled loss. A given plan never counts as that."""
    slices: bool | None = None
    """Whether long rows are sliced, if only that way fits in memory."""
    is_memory_counted: bool = False
    """Whether the limits hold for the generated programs' tensors, and not for sizes that the user gave."""
    advice: tuple[str, ...] = ()
    """Sentences on why the plan is much slower than it could be, and the way out."""
    work: ModelWork | None = None
    """What the plan's times are for. The compiler adds this and the next."""
    links: KnownLinks = field(default_factory=KnownLinks)
    """As they were known when it was made."""

    @property
    def binding(self) -> Binding:
        assert self.plan.binding is not None
        return self.plan.binding

    @property
    def sizes(self) -> Sizes:
        """Of the micro-batch that the plan was made for."""
        return {size_symbol(name): size for name, size in self.binding.sizes}

    def sizes_like(self, sizes: Sizes) -> Sizes:
        """The planned sizes for a graph that has these. It may count tokens where the plan counts rows, or more."""
        planned = translated(self.sizes, sizes)
        return {symbol: planned.get(symbol, size) for symbol, size in sizes.items()}

    @property
    def splits(self) -> ShardBounds:
        return dict(self.binding.splits)

    @property
    def cuts(self) -> list[Cut]:
        return [self.binding.cuts[stage.start - 1] for stage in self.plan.stages[1:]]

    def with_large_layers(self, joint: Joint, observe: Observer | None = None) -> Joint:
        """With the plan's shards, and with the head in chunks if it was planned so."""
        return with_large_layers(joint, self.splits, self.sizes_like(joint.sizes), observe)

    def memory_risks(self, sizes: Sizes, masks: int, held: int = 0) -> Iterator[str]:
        """Why micro-batches of these sizes, with this many attention masks, may need more memory than was planned.

        `held` is their number if a barrier holds them all.
        """
        planned = translated(self.sizes, sizes)
        selections = filter(selection_symbols, sizes)
        if _positions(sizes) > _positions(planned) or any(
            sizes[symbol] > planned.get(symbol, 1) for symbol in selections
        ):
            yield (
                "this batch has larger micro-batches than the plan was made for, so it may break memory_limit. "
                "Plan with your largest batch as example_inputs."
            )
        elif (held - 1) * _positions(sizes) >= self.plan.microbatches * _positions(planned):  # the last may be smaller
            yield (
                "this batch is larger than the plan was made for, and the step holds all of its activations, "
                "so it may break memory_limit. Plan with your largest batch as example_inputs."
            )
        if masks > self.masks:
            yield (
                "this batch needs an attention mask and the plan was made without it, so it may break memory_limit. "
                "Plan with a padded batch as example_inputs."
            )


def _positions(sizes: Sizes) -> int:
    return sizes[ROWS] * (1 if counts_tokens(sizes) else math.prod(lengths(sizes).values()))


def usual_microbatches(rows: int, ranks: int) -> int:
    return even_count(rows, USUAL_MICROBATCHES_PER_RANK * ranks if ranks > 1 else 1)


def machine_of(options: Options, device: torch.device) -> tuple[Hardware, ...]:
    """For each rank of a pipeline, before `memory_limit`."""
    return options.hardware or (this_machine(device, options.gpus),) * options.ranks


def over_limit(needs: Sequence[float], hardware: Sequence[Hardware]) -> str | None:
    """In words, the first rank that needs more memory than it has."""
    for rank, (need, device) in enumerate(zip(needs, hardware, strict=True)):
        if need > device.memory * (1 + 1e-12):
            return f"needs {format_bytes(need)} on rank {rank}, which has {format_bytes(device.memory)}"
    return None


def bound_to_model(
    plan: Plan, joint: Joint, cuts: tuple[Cut, ...], model: nn.Module, options: Options, splits: ShardBounds
) -> Plan:
    sizes = tuple((symbol.name, size) for symbol, size in microbatch_sizes(joint.sizes, plan.microbatches).items())
    binding = Binding(parameter_shapes(model), cuts, sizes, options.optimizer_bytes, tuple(splits.items()))
    return replace(plan, binding=binding)


def parameter_shapes(model: nn.Module) -> tuple[tuple[str, tuple[int, ...]], ...]:
    return tuple((name, tuple(parameter.shape)) for name, parameter in model.named_parameters())
