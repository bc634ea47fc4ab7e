"""One record for each parameter and buffer: where its present value is, and which ranks have a gradient for it.

The model and the pipeline each have a value. Two questions tell how those relate:

    is_dirty   is_edited   state
    no         no          They are equal.
    yes        no          The pipeline's is newer, so the model is stale, and using it warns.
    no         yes         The user has written to the model. The next call takes that value over.
    yes        yes         Both have changed. Unless they are equal again, the next step raises.
"""

from __future__ import annotations

from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from pipecompile.compat import tracing
from pipecompile.compat.subclasses import RemoteTensor
from pipecompile.ir.shards import WeightShard
from pipecompile.runtime.checkpoint_files import SavedTensor
from pipecompile.runtime.deferred import DeferredTensor
from pipecompile.utils.sampling import sampled_bytes


@dataclass(frozen=True, eq=False)
class Stamp:
    """A tensor of the model at one moment. It shows any later write that raises the tensor's version.

    One through `.data` or NumPy does not, and shows only if it changes the sampled bytes.
    """

    tensor: Tensor
    address: int
    version: int
    dtype: torch.dtype
    sample: bytes

    @classmethod
    def of(cls, tensor: Tensor) -> Stamp:
        return cls(tensor, *_traits(tensor))

    def matches(self, tensor: Tensor) -> bool:
        return tensor is self.tensor and _traits(tensor) == (self.address, self.version, self.dtype, self.sample)


def _traits(tensor: Tensor) -> tuple[int, int, torch.dtype, bytes]:
    if isinstance(tensor, RemoteTensor):  # a handle, which has no value of its own to differ in
        return 0, 0, tensor.dtype, b""
    return tensor.data_ptr(), tracing.version(tensor), tensor.dtype, sampled_bytes(tensor)


@dataclass(eq=False)
class ShardRecord:
    """A whole tensor, or one shard of a sharded weight, on the ranks."""

    shard: WeightShard
    ranks: list[int] = field(default_factory=list)
    """Those that have a copy. The first is the owner: gradients are reduced to it, and only it updates the value."""
    gradient_ranks: set[int] = field(default_factory=set)
    """Those that have a term of its gradient. Empty if it has no gradient."""
    gradient_dtype: torch.dtype | None = None
    """That in which the latest step added its terms, if it is not the weight's."""
    is_gradient_applied: bool = False
    """An optimizer has used the gradient, and nothing has cleared it since."""
    gradient_peak: float | None = None
    """The largest magnitude in the reduced gradient, if a check for overflow has needed it since the last step."""

    @property
    def key(self) -> str:
        return self.shard.key

    @property
    def owner(self) -> int:
        return self.ranks[0]

    def mark_zeroed(self, set_to_none: bool) -> None:
        self.is_gradient_applied, self.gradient_peak = False, None
        if set_to_none:
            self.gradient_ranks = set()


@dataclass(eq=False)
class TensorRecord:
    """A parameter or buffer. Its present value is on the ranks if it `is_placed`, else `pending`, else the model's.

    A record follows its tensor to a new name, and stays with the name when another tensor takes it.
    """

    name: str
    tensor: Tensor
    """The model's own, as of the last `Weights.follow_model`."""
    shards: list[ShardRecord]
    pending: Tensor | DeferredTensor | str | None = None
    """Until the ranks have it: a loaded value, a way to make the value, or the error that says why there is none."""
    pending_master: DeferredTensor | None = None
    """A checkpoint's master weight, until the ranks have the weight. It outlasts a copy back to the model."""
    checkpoint: SavedTensor | None = None
    """Where those two will read from. Its files stay open for as long."""
    initial: DeferredTensor | None = None
    """For a buffer of a meta model, how to make its first value again."""
    stamp: Stamp | None = None
    """The model's tensor when the pipeline last took a value, from it or in its place. None before that."""
    is_dirty: bool = False
    """The pipeline's value is newer than the model's."""
    is_trained: bool = False
    """A step or an optimizer has written it at some time."""
    writes: int = 0
    """How often the pipeline's value has changed."""

    @classmethod
    def of(cls, name: str, tensor: Tensor) -> TensorRecord:
        return cls(name, tensor, [ShardRecord(WeightShard(name))])

    @property
    def is_parameter(self) -> bool:
        return isinstance(self.tensor, nn.Parameter)

    @property
    def is_handle(self) -> bool:
        """Whether the model's tensor stands for the pipeline's, as in a model in place. Then it is never dirty."""
        return isinstance(self.tensor, RemoteTensor)

    @property
    def is_placed(self) -> bool:
        return bool(self.shards[0].ranks)

    @property
    def is_sharded(self) -> bool:
        return self.shards[0].shard.rows is not None

    @property
    def is_deferred(self) -> bool:
        return isinstance(self.pending, (DeferredTensor, str))

    @property
    def is_edited(self) -> bool:
        """The user has written to the model's tensor, or replaced it, since the stamp."""
        return self.stamp is not None and not self.stamp.matches(self.tensor)

    @property
    def has_value(self) -> bool:
        if self.pending is not None:
            return not isinstance(self.pending, str)
        return self.is_placed or not self.tensor.is_meta

    @property
    def has_gradient(self) -> bool:
        return any(shard.gradient_ranks for shard in self.shards)

    @property
    def keys(self) -> list[str]:
        return [shard.key for shard in self.shards]

    def is_stale(self, present: Tensor | None) -> bool:
        """Whether the model still has its old value. `present` is the tensor that it has under this name right now."""
        if not self.is_dirty or self.stamp is None:
            return False
        if self.stamp.tensor.is_meta:
            return present is None or present.is_meta
        return self.stamp.matches(self.stamp.tensor)

    def fits(self, value: Tensor) -> bool:
        """Whether the shards cover exactly this value's rows."""
        last_rows = self.shards[-1].shard.rows
        return last_rows is None or value.shape[:1] == (last_rows.stop,)

    def restamp(self) -> None:
        self.stamp = Stamp.of(self.tensor)

    def mark_trained(self) -> None:
        self.is_dirty, self.is_trained = not self.is_handle, True
        self.writes += 1

    def mark_clean(self) -> None:
        """The model has the present value."""
        self.pending, self.is_dirty = None, False
        self.restamp()

    def reset_shards(self) -> None:
        self.shards = [ShardRecord(WeightShard(self.name))]

    def rename(self, name: str) -> None:
        self.name = name
        for shard in self.shards:
            shard.shard = shard.shard._replace(name=name)
