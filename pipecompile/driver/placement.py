"""Parameter placement: choose the ranks that hold each tensor or shard, and its owner. `Weights` moves the data."""

from __future__ import annotations

from collections.abc import Container, Sequence

from pipecompile.compiler.executable import Executable
from pipecompile.compiler.ownership import owning_replicas
from pipecompile.driver.records import ShardRecord, TensorRecord
from pipecompile.errors import PipeCompileError
from pipecompile.ir.ctx import HOLDING
from pipecompile.ir.shards import ShardBounds, WeightShard, shards_of


def missing_copies(
    executable: Executable, records: Sequence[TensorRecord], all_records: Sequence[TensorRecord]
) -> dict[ShardRecord, list[int]]:
    """The ranks that need a shard of `records` and lack it, with the owner first if it has none yet.

    A tensor that no stage uses goes with the one before it.
    """
    used, splits = executable.ranks_using(*HOLDING), executable.staged.strategy.splits
    for record in records:
        _choose_shards(record, splits, used)

    replicas, owners = executable.replicas, {}
    if not all(record.is_placed for record in records):
        parameters = [(record.name, record.tensor) for record in all_records if record.is_parameter]
        owners = owning_replicas(parameters, splits, used, replicas.count)
    missing = {}
    previous_position = 0
    for record in records:
        for shard in record.shards:
            if shard.key in used:
                positions = used[shard.key]
            elif shard.ranks:
                positions = [shard.owner % replicas.depth]
            else:
                positions = [previous_position]
            ranks = [rank for rank in replicas.ranks(positions) if rank not in shard.ranks]
            if not shard.ranks:
                ranks.insert(0, ranks.pop(owners.get(shard.key, 0)))
            if ranks:
                missing[shard] = ranks
            previous_position = (shard.ranks or ranks)[0] % replicas.depth
    return missing


def _choose_shards(record: TensorRecord, splits: ShardBounds, used: Container[str]) -> None:
    """A tensor takes the plan's shards until it is placed, and keeps them from then on."""
    name = record.name
    wanted = shards_of(name, {} if name in used else splits)
    is_used = any(shard.key in used for shard in wanted)
    last_rows = wanted[-1].rows
    if last_rows is not None and record.tensor.shape[:1] != (last_rows.stop,):
        if is_used:
            raise _changed_since_planning(name, "resized")
        wanted = [WeightShard(name)]
    if not record.is_placed:
        record.shards = [ShardRecord(shard) for shard in wanted]
    elif is_used and wanted != [shard.shard for shard in record.shards]:
        raise _changed_since_planning(name, "renamed or replaced")


def _changed_since_planning(name: str, change: str) -> PipeCompileError:
    return PipeCompileError(
        f"{name} belongs to a layer that is split over ranks, and has been {change} since. Call "
        "pipe.copy_to_model() and compile again, or compile with split_layers=False."
    )
