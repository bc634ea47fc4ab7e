"""The report's tables, which the terminal and the page share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pipecompile.codegen.text import counted
from pipecompile.export.report.modules import PART, outline
from pipecompile.export.report.summary import StageSummary, Summary
from pipecompile.export.report.wording import number, runs, seconds
from pipecompile.utils.quantities import format_bytes


class Table(NamedTuple):
    """A table whose last column holds words, and whose others hold numbers. It has a row for each stage or rank."""

    title: str
    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    footnote: str = ""


def tables(summary: Summary) -> list[Table]:
    if summary.training:
        return [stage_table(summary), _activation_table(summary), rank_table(summary)]
    return [stage_table(summary), rank_table(summary)]


def notable_ranks(summary: Summary, count: int) -> list[int]:
    """So many of them: the fullest and the busiest, and then those at either end."""
    return _notable([summary.figures.fullest_rank, summary.busiest_rank], len(summary.ranks), count)


def notable_stages(summary: Summary, count: int) -> list[int]:
    """So many of them: the slowest, and then those at either end."""
    slowest = max(summary.stages, key=lambda stage: stage.time)
    return _notable([slowest.index], len(summary.stages), count)


def _notable(first: Sequence[int], total: int, count: int) -> list[int]:
    ends_first = sorted(range(total), key=lambda index: min(index, total - 1 - index))
    return sorted(list(dict.fromkeys([*first, *ends_first]))[:count])


def stage_table(summary: Summary) -> Table:
    phases = "FBW" if summary.training else "F"
    rows = [
        [
            *(str(stage.index), str(stage.rank), number(stage.parameters)),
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


def rank_table(summary: Summary) -> Table:
    is_measured = summary.measured_step_time is not None
    header = ["rank", "idle", "memory (estimated)", "limit"]
    if summary.figures.host_memory:
        header.append("on the host")
    if is_measured:
        header += ["idle (measured)", "memory (measured)"]
    rows = []
    for rank in summary.ranks:
        limit = "-" if rank.memory_limit is None else format_bytes(rank.memory_limit)
        row = [str(rank.rank), f"{rank.idle:.0%}", format_bytes(rank.peak_memory), limit]
        if summary.figures.host_memory:
            row.append(format_bytes(rank.host_memory))
        if rank.measured_peak_memory is not None:
            row += [f"{rank.measured_idle:.0%}", format_bytes(rank.measured_peak_memory)]
        rows.append([*row, runs(rank.stages)])
    notes = []
    reserved = max(rank.reserved_memory for rank in summary.ranks)
    if reserved:
        notes.append(f"The estimates include up to {format_bytes(reserved)} for the CUDA context and NCCL's buffers.")
    if is_measured:
        notes.append("Measured memory is the tensors', with optimizer state only once an optimizer has stepped.")
    title = "Ranks" if summary.replicas == 1 else f"Ranks, in one of {summary.replicas} replicas"
    return Table(title, [*header, "stages"], rows, " ".join(notes))
