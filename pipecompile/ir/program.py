"""What one rank runs. This is all that the runtime knows of the compiler's work."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from pipecompile.compat.tracing import python_source
from pipecompile.ir.fusion import BlockSpec
from pipecompile.ir.graph import TensorType
from pipecompile.ir.sizes import Sizes

BLOCKS_MODULE = "blocks"
"""The generated module from which the stages' code imports its blocks."""


@dataclass(frozen=True)
class Payload:
    """One tensor of a message."""

    name: str
    shape: str
    """A Python expression in the size symbols."""
    order: tuple[int, ...]
    """The axes from outermost to innermost in memory, which the receiver's kernels rely on."""
    dtype: torch.dtype
    on_cpu: bool

    @classmethod
    def of(cls, name: str, value: TensorType, sizes: Sizes) -> Payload:
        shape = f"[{', '.join(map(python_source, value.shape))}]"
        return cls(name, shape, value.order(sizes), value.dtype, value.device.type == "cpu")


class Endpoint(NamedTuple):
    kind: str
    """ "F" or "B"."""
    stage: int

    def __str__(self) -> str:
        return f"{self.kind}{self.stage}"


@dataclass(frozen=True)
class Channel:
    """The tensors that one task hands to one task of another stage, as one message per micro-batch."""

    source: Endpoint
    target: Endpoint
    payloads: tuple[Payload, ...]

    @property
    def name(self) -> str:
        return f"{self.source}>{self.target}"


class Compute(NamedTuple):
    """Call one of a stage's generated functions."""

    function: str
    stage: int
    microbatch: int | None
    """None for `prepare` and `coupled`, which see the whole batch."""


class Pause(NamedTuple):
    """Return to the driver, which then does the `action`.

    That is "gather" or "scatter" for the coupled part on `stage`, or "differentiate" for a loss outside the model.
    """

    action: str
    stage: int
    microbatch: None = None


class Transfer(NamedTuple):
    """`action` is "post_send", "post_recv", "wait_send" or "wait_recv"; or "hand_over", within a rank."""

    action: str
    channel: str
    microbatch: int


class HostTransfer(NamedTuple):
    """`action` is one of HOST_TRANSFERS."""

    action: str
    stage: int
    microbatch: int


HOST_TRANSFERS = ("post_offload", "wait_offload", "post_reload")
"""They carry out a plan's HOST_ACTIONS. The stage's own code waits for the reload."""
Instruction = Compute | Transfer | HostTransfer | Pause


@dataclass(frozen=True)
class Program:
    rank: int
    code: str
    """The source of `step(rank)`."""
    stage_code: Mapping[int, str]
    block_code: str
    """The source of the module BLOCKS_MODULE."""
    blocks: Mapping[tuple[int, str], BlockSpec]
    """The functions that Inductor compiles, by stage and name. The eager backend has none."""
    channels: Mapping[str, Channel]
    exchanged: Mapping[str, Payload]
    """The values that the driver gathers for the coupled part, and scatters from it."""
    placement: tuple[int, ...]
    """Within a replica, as `rank` is."""
    microbatches: int
    split_inputs: Mapping[str, int]
    cpu_constants: frozenset[str]
    """The constants that stay on the CPU when the rank has a GPU."""
    draws: frozenset[str]
    """The fields of `Seeds` whose generators any stage uses."""
    gradient_dtypes: Mapping[str, torch.dtype]
    """By label, for the parameters whose gradients add up in another dtype than their own."""
    final_gradients: Mapping[Compute, tuple[str, ...]]
    """The tasks after the last pause that give gradients their last terms, with those weights' keys. Both in order."""
    is_frugal: bool
    """Whether memory is short, so that giving it back to the system is worth the page faults."""
    folder: str | None = None
    """Where its sources have been exported, so that debuggers find them."""
