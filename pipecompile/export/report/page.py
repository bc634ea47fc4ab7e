"""The report as HTML with no scripts and no links. The templates escape all that they are given."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache

import jinja2
import numpy as np

from pipecompile.export.report import charts, wording
from pipecompile.export.report.analysis import memory_over_time
from pipecompile.export.report.modules import outline
from pipecompile.export.report.summary import Summary
from pipecompile.export.report.tables import tables
from pipecompile.ir.plan import Plan
from pipecompile.ir.profile import Profile
from pipecompile.planner.replay import simulated
from pipecompile.runtime.loader import rank_file
from pipecompile.utils.quantities import format_bytes

KINDS = {
    "F": "forward",
    "R": "recompute",
    "B": "input gradients",
    "W": "weight gradients",
    "BW": "backward",
    "offload": "to the host",
    "reload": "from the host",
}
MAX_BARS_IN_NOTEBOOK = 2_000
MAX_CHARTED_RANKS, MAX_CHARTED_TASKS = 64, 100_000
"""A larger plan shows only some of its ranks, in the charts and in the code."""

_TRANSFER = re.compile(r"ctx\.(recv|send|checkpoint|offload|reload)\(")


def page(summary: Summary, plan: Plan, measured: Profile | None, sources: Mapping[str, str]) -> str:
    """A whole document. `sources` has generated code by file name."""
    return _render("page.html", summary, plan, measured, sources=sources, max_bars=charts.MAX_BARS)


def fragment(summary: Summary, plan: Plan, measured: Profile | None) -> str:
    """For a notebook's cell: without the code, and with styles that reach nothing outside it."""
    return _render("report.html", summary, plan, measured, sources={}, max_bars=MAX_BARS_IN_NOTEBOOK)


def _render(
    template: str, summary: Summary, plan: Plan, measured: Profile | None, sources: Mapping[str, str], max_bars: int
) -> str:
    rows = {rank: row for row, rank in enumerate(_charted_ranks(summary, plan))}
    predicted = [event for event in plan.timeline if event.rank in rows]
    timelines = {"Predicted (simulated)": predicted}
    if measured:
        timelines["Measured"] = [event for event in measured.timeline if event.rank in rows]
    hidden_files = {rank_file(rank) for rank in range(plan.ranks) if rank not in rows}
    is_detailed = len(predicted) <= max_bars
    span = max(plan.step_time, measured.step_time if measured else 0.0) or 1.0
    simulation = simulated(plan)
    curves = memory_over_time(plan, simulation, rows)
    limits = [rank.memory_limit for rank in summary.ranks if rank.memory_limit is not None]
    peak = max(*plan.peak_memory, 1)
    top = 1.08 * max([peak, *(limit for limit in limits if limit <= 2 * peak)])  # a far limit would flatten the curves
    kinds = {event.kind for event in plan.timeline}
    gantts = {title: charts.gantt(events, plan.placement, span, is_detailed) for title, events in timelines.items()}
    zooms = charts.useful_zooms([series for gantt in gantts.values() for series in gantt])
    values = {
        "summary": summary,
        "headline": wording.headline(summary),
        "overview": wording.overview(summary),
        "rows": rows,
        "ranks": [summary.ranks[rank] for rank in rows],
        "sources": {name: source for name, source in sources.items() if name not in hidden_files},
        "findings": list(wording.findings(summary)),
        "tables": tables(summary),
        "kinds": {kind: meaning for kind, meaning in KINDS.items() if kind in kinds},
        "phases": {kind: meaning for kind, meaning in KINDS.items() if kind in set("".join(kinds))},
        "has_copies": bool(plan.host_steps),
        "is_detailed": is_detailed,
        "zooms": zooms,
        "ticks": charts.ticks(span, zooms[-1]),
        "gantts": gantts,
        "memory_top": top,
        "memory_areas": {rank: charts.staircase(curve, span, top) for rank, curve in curves.items()},
        "memory_fixed": (simulation.fixed - (plan.correction or 0.0)).tolist(),
        "step_share": 100 * plan.step_time / span,
        "most_load": max(sum(summary.stages[at].time for at in rank.stages) for rank in summary.ranks) or 1.0,
    }
    return _templates().get_template(template).render(values)


def _charted_ranks(summary: Summary, plan: Plan) -> list[int]:
    """The fullest, the busiest, and others at even distances, which keep the schedule's shape."""
    count = min(MAX_CHARTED_RANKS, MAX_CHARTED_TASKS * plan.ranks // len(plan.timeline))
    if count >= plan.ranks:
        return list(range(plan.ranks))
    spread = np.linspace(0, plan.ranks - 1, max(count - 2, 0), dtype=int).tolist()
    return sorted({summary.figures.fullest_rank, summary.busiest_rank, *spread})


@cache
def _templates() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("pipecompile.export.report", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"seconds": wording.seconds, "bytes": format_bytes, "outline": outline}
    environment.tests["transfer"] = _TRANSFER.search
    return environment
