"""The report as HTML with no scripts and no links. The templates escape all that they are given."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import cache
from typing import Any

import jinja2

from pipecompile.export.report import charts, wording
from pipecompile.export.report.analysis import memory_over_time, simulated
from pipecompile.export.report.modules import outline
from pipecompile.export.report.summary import Summary
from pipecompile.ir.plan import Plan
from pipecompile.ir.profile import Profile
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

_TRANSFER = re.compile(r"ctx\.(recv|send|checkpoint|offload|reload)\(")


def page(summary: Summary, plan: Plan, measured: Profile | None, sources: Mapping[str, str]) -> str:
    """A whole document. `sources` has generated code by file name."""
    return _render("page.html", summary, plan, measured, sources=sources, max_bars=charts.MAX_BARS)


def fragment(summary: Summary, plan: Plan, measured: Profile | None) -> str:
    """For a notebook's cell: without the code, and with styles that reach nothing outside it."""
    return _render("report.html", summary, plan, measured, sources={}, max_bars=MAX_BARS_IN_NOTEBOOK)


def _render(template: str, summary: Summary, plan: Plan, measured: Profile | None, **values: Any) -> str:
    timelines = {"Predicted (simulated)": plan.timeline}
    if measured:
        timelines["Measured"] = measured.timeline
    span = max(plan.step_time, measured.step_time if measured else 0.0) or 1.0
    simulation = simulated(plan)
    limits = [rank.memory_limit for rank in summary.ranks if rank.memory_limit is not None]
    peak = max(*plan.peak_memory, 1)
    top = 1.08 * max([peak, *(limit for limit in limits if limit <= 2 * peak)])  # a far limit would flatten the curves
    kinds = {event.kind for event in plan.timeline}
    gantts = {title: charts.gantt(events, plan.placement, span) for title, events in timelines.items()}
    zooms = charts.useful_zooms([series for gantt in gantts.values() for series in gantt])
    values |= {
        "summary": summary,
        "headline": wording.headline(summary),
        "findings": list(wording.findings(summary)),
        "tables": wording.tables(summary),
        "kinds": {kind: meaning for kind, meaning in KINDS.items() if kind in kinds},
        "phases": {kind: meaning for kind, meaning in KINDS.items() if kind in set("".join(kinds))},
        "has_copies": bool(plan.host_steps),
        "is_detailed": len(plan.timeline) <= values["max_bars"],
        "zooms": zooms,
        "ticks": charts.ticks(span, zooms[-1]),
        "gantts": gantts,
        "memory_top": top,
        "memory_areas": [charts.staircase(curve, span, top) for curve in memory_over_time(plan, simulation)],
        "memory_fixed": (simulation.fixed - (plan.correction or 0.0)).tolist(),
        "step_share": 100 * plan.step_time / span,
        "most_load": max(sum(summary.stages[at].time for at in rank.stages) for rank in summary.ranks) or 1.0,
    }
    return _templates().get_template(template).render(values)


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
