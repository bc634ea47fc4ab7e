"""A summary as sentences and tables, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pipecompile.codegen.text import counted
from pipecompile.export.report.modules import PART, outline
from pipecompile.export.report.summary import StageSummary, Summary
from pipecompile.ir.tokens import Savings
from pipecompile.utils.quantities import format_bytes, format_seconds

MAX_LISTED = 5


class Table(NamedTuple):
    """A table whose last column holds words, and whose others hold numbers."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footnote: str = ""


def headline(summary: Summary) -> str:
    return (
        f"{summary.model} on {counted(len(summary.ranks), f'{summary.hardware} rank')}: schedule {summary.schedule}, "
        f"{counted(summary.microbatches, 'micro-batch', 'es')}, {seconds(summary.step_time)} per step (simulated)"
    )


def tables(summary: Summary) -> list[Table]:
    if summary.training:
        return [_stage_table(summary), _activation_table(summary), _rank_table(summary)]
    return [_stage_table(summary), _rank_table(summary)]


def findings(summary: Summary) -> Iterator[str]:
    if summary.measured_step_time is not None:
        yield f"Measured: {seconds(summary.measured_step_time)} per step, in the latest profile."
    if summary.replicas > 1:
        yield (
            f"This is one of {summary.replicas} replicas, with its share of the rows. Their exchange of gradients and "
            "weights, once per update, comes on top."
        )
    yield f"Bottleneck: {summary.bottleneck}"
    yield from _tokens(summary.tokens)
    yield _gain(summary)
    yield _costs(summary)
    if summary.device == "cpu" and summary.hardware != "CPU":
        yield "The operators are the CPU's. A GPU fuses more, such as attention with dropout, and then stores less."
    if summary.guessed_inputs:
        yield (
            f"The inputs are guessed, {summary.guessed_inputs}. The first real batch is planned anew; to plan for it "
            "now, pass example_inputs."
        )
    if not summary.training:
        yield "This is the forward pass alone, since these inputs gave no loss."
    if summary.uncosted:
        yield (
            f"No cost is known for {', '.join(summary.uncosted)}, so the plan guesses: it counts only the data moved. "
            "Give a cost in costs=."
        )
    if summary.eager_modules:
        yield f"What cannot be traced runs eagerly: {', '.join(summary.eager_modules)}."
    yield from _sharded_weights(summary)
    shared = list(summary.shared_weights.items())
    for name, ranks in shared[:MAX_LISTED]:
        yield f"{name} is shared by {_ranks(ranks)}."
    if len(shared) > MAX_LISTED:
        yield f"Ranks share {counted(len(shared) - MAX_LISTED, 'more weight')}."
    if summary.reduction_time and summary.training:
        yield f"Sharing weights adds {seconds(summary.reduction_time)} to each update (simulated)."
    if summary.unsplittable:
        yield f"The batch cannot be split: {summary.unsplittable}."
    if summary.coupled:
        yield f"{summary.coupled}. That part runs once, on the whole batch, after all forward tasks."
    if summary.local_terms:
        yield f"{summary.local_terms}. That term of the loss is computed within each micro-batch."
    if summary.interaction:
        yield f"Only one micro-batch gives the whole batch's gradients: {summary.interaction}."


def seconds(time: float) -> str:
    if time == 0:
        return "0"
    return f"{time * 1e6:.1f} us" if time < 1e-4 else format_seconds(time)


def _tokens(savings: Savings | None) -> Iterator[str]:
    if savings is None:
        return
    positions = f"{savings.positions:,} positions"
    because = f": {savings.obstacle}" if savings.obstacle else ""
    if savings.counted == savings.positions and not savings.is_sliced:
        yield f"Tokens: all {positions} are computed{because or ', since too few are padding or have ignored labels'}."
        return
    dead = 1 - savings.computed / savings.positions
    how = "sliced along the sequence" if savings.is_sliced else "with no attention across them"
    yield (
        f"Tokens: of {positions}, the layers run on {savings.computed:,}, which saves {dead:.0%}, and the head on "
        f"{savings.counted:,}. They form {counted(savings.documents, 'document')}, {how}."
    )
    if because:
        yield f"No more is saved{because}."


def _ranks(ranks: Sequence[int]) -> str:
    return f"{'rank' if len(ranks) == 1 else 'ranks'} {', '.join(map(str, ranks))}"


def _sharded_weights(summary: Summary) -> Iterator[str]:
    sharded = list(summary.split_weights.items())
    for name, shards in sharded[:MAX_LISTED]:
        text = f"{name} is split into {len(shards)} shards of about {shards[-1].stop // len(shards):,} rows"
        ranks = sorted({rank for shard in shards for rank in shard.ranks})
        text += f", on {_ranks(ranks)}." if ranks else "."
        shared = sum(len(shard.ranks) > 1 for shard in shards)
        if shared:
            text += f" Ranks share {shared} of them."
        yield text
    if len(sharded) > MAX_LISTED:
        yield f"Also sharded: {counted(len(sharded) - MAX_LISTED, 'more weight')}."


def _stage_table(summary: Summary) -> Table:
    phases = "FBW" if summary.training else "F"
    rows = [
        [
            *(str(stage.index), str(stage.rank), _number(stage.parameters)),
            *map(seconds, (stage.forward, stage.backward_input, stage.backward_weight)[: len(phases)]),
            format_bytes(stage.sent_bytes),
            ", ".join(outline(stage.modules)) or "-",
        ]
        for stage in summary.stages
    ]
    footnote = f"{PART} A part of that block." if any(PART in row[-1] for row in rows) else ""
    return Table(
        "Stages, per micro-batch", ["stage", "rank", "parameters", *phases, "sends", "modules"], rows, footnote
    )


def _activation_table(summary: Summary) -> Table:
    rows = [
        [
            str(stage.index),
            format_bytes(stage.activation_bytes),
            format_bytes(stage.stored_bytes),
            "-" if stage.k is None else f"{stage.k:.2f}",
            f"{stage.offloaded_microbatches} of {summary.microbatches}" if stage.offloaded_microbatches else "-",
            seconds(stage.recompute) if stage.recompute else "-",
            _recomputed(stage),
        ]
        for stage in summary.stages
    ]
    header = ["stage", "activations", "stored", "k", "offloaded", "R", "recomputed"]
    footnote = "k: the time to move what is stored to the host and back, over F + B + W. Up to 1, offload can hide."
    return Table("Activations, per micro-batch", header, rows, footnote)


def _recomputed(stage: StageSummary) -> str:
    if stage.recomputed_units == stage.units:
        return "all"
    whole, cheap, units = stage.recomputed_units, stage.cheaply_recomputed_units, counted(stage.units, "unit")
    if whole and cheap:
        return f"{whole} of {units}, cheap operators in {cheap}"
    if whole:
        return f"{whole} of {units}"
    return f"cheap operators in {cheap} of {units}" if cheap else "-"


def _rank_table(summary: Summary) -> Table:
    header = ["rank", "idle", "memory (estimated)", "limit"]
    if summary.measured_step_time is not None:
        header += ["idle (measured)", "memory (measured)"]
    rows = []
    for rank in summary.ranks:
        limit = "-" if rank.memory_limit is None else format_bytes(rank.memory_limit)
        row = [str(rank.rank), f"{rank.idle:.0%}", format_bytes(rank.peak_memory), limit]
        if rank.measured_peak_memory is not None:
            row += [f"{rank.measured_idle:.0%}", format_bytes(rank.measured_peak_memory)]
        rows.append([*row, ", ".join(map(str, rank.stages))])
    notes = []
    reserved = max(rank.reserved_memory for rank in summary.ranks)
    if reserved:
        notes.append(f"The estimates include up to {format_bytes(reserved)} for the CUDA context and NCCL's buffers.")
    if summary.measured_step_time is not None:
        notes.append("Measured memory is the tensors', with optimizer state only once an optimizer has stepped.")
    return Table("Ranks", [*header, "stages"], rows, " ".join(notes))


def _gain(summary: Summary) -> str:
    baseline = summary.baseline
    text = f"Gain: {summary.gain:.2f}x the speed of 1F1B with equal cuts, which takes {seconds(baseline.step_time)}"
    if baseline.recomputes:
        return f"{text} with everything recomputed, so that it fits (simulated)."
    if baseline.fits:
        return f"{text} (simulated)."
    return f"{text} but does not fit: it needs {format_bytes(baseline.peak_memory)} (simulated)."


def _costs(summary: Summary) -> str:
    sources = ", ".join(f"{share:.0%} {name}" for name, share in summary.cost_sources.items())
    lengths = "".join(f", length {length}" for length in summary.lengths)
    work = f"micro-batches of {counted(summary.rows, 'row')}{lengths}"
    if summary.planned_tokens:
        work = f"the first batch's tokens, with memory for {summary.planned_tokens:,} in each micro-batch"
    if summary.dtypes:
        work = f"{_number(summary.parameters)} parameters in {' and '.join(summary.dtypes)} and {work}"
    return f"Costs: {sources or 'those that the plan was made with'}, for {work}."


def _number(count: int) -> str:
    if count < 10**6:
        return f"{count:,}"
    return f"{count / 1e6:.1f} M" if count < 10**9 else f"{count / 1e9:.2f} B"
