"""The keys, types and ranges of a plan file. `storage.py` checks how its parts must agree with each other.

One schema serves every version, because each has only added optional keys.
"""

from typing import Annotated, Any

from msgspec import UNSET, Meta, UnsetType, field

from pipecompile.ir.costs import MAX_NUMBER, Hardware, LayerCost
from pipecompile.ir.plan import MAX_LAYERS, MAX_MICROBATCHES, MAX_RANKS
from pipecompile.ir.shards import MAX_SHARDS
from pipecompile.utils.schemas import Schema, schema_of

HardwareEntry = schema_of(Hardware)
LayerEntry = schema_of(LayerCost)

Version = Annotated[int, Meta(ge=1, le=10**9)]
Layer = Annotated[int, Meta(ge=0, le=MAX_LAYERS)]
Count = Annotated[int, Meta(ge=0, le=2**62)]
SymbolSize = Annotated[int, Meta(ge=1, le=2**62)]
SplitRows = Annotated[tuple[Count, ...], Meta(min_length=3, max_length=MAX_SHARDS + 1)]


class StageEntry(Schema):
    start: Layer
    stop: Layer
    rank: int


class TieEntry(Schema):
    layers: Annotated[tuple[Layer, ...], Meta(min_length=2, max_length=MAX_LAYERS)]
    size: Count


class RecomputedEntry(Schema):
    all: list[Layer] = field(default_factory=list)
    cheap: list[Layer] = field(default_factory=list)


class CutEntry(Schema):
    module: str
    operator: str
    occurrence: Annotated[int, Meta(ge=0, le=10**9)]
    after: str | None
    before: str | None


class ModelEntry(Schema):
    sizes: dict[str, Any]
    """Each is a `SymbolSize`. msgspec's errors omit a dictionary's keys, so its values are validated one by one."""
    optimizer_bytes: Annotated[float, Meta(ge=0, le=1024)]
    parameters: tuple[tuple[str, tuple[Count, ...]], ...]
    cuts: list[CutEntry]
    splits: dict[str, Any] = field(default_factory=dict)
    """Each is a `SplitRows`."""


class PlanFile(Schema):
    format: str
    version: Version
    schedule: str
    microbatches: Annotated[int, Meta(ge=1, le=MAX_MICROBATCHES)]
    stages: Annotated[list[StageEntry], Meta(min_length=1, max_length=MAX_LAYERS)]
    orders: list[str]
    hardware: Annotated[list[HardwareEntry], Meta(min_length=1, max_length=MAX_RANKS)]  # type: ignore[valid-type]
    layers: Annotated[list[LayerEntry], Meta(min_length=1, max_length=MAX_LAYERS)]  # type: ignore[valid-type]
    ties: Annotated[list[TieEntry], Meta(max_length=MAX_LAYERS)]
    model: ModelEntry | None
    replicas: Annotated[int, Meta(ge=1, le=MAX_RANKS)] = 1
    recomputed: RecomputedEntry = field(default_factory=RecomputedEntry)
    correction: tuple[Annotated[float, Meta(ge=-MAX_NUMBER, le=MAX_NUMBER)], ...] | UnsetType = UNSET
