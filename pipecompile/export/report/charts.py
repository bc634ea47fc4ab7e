"""The geometry of the page's charts. Horizontal positions are in percent, so that zooming only changes a width."""

from __future__ import annotations

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

from pipecompile.export.report.analysis import COPIES
from pipecompile.export.report.wording import seconds
from pipecompile.ir.plan import Event

ZOOMS = (1, 2, 4, 8, 16, 32, 64)
LABEL_PERCENT = 0.75
"""What one digit takes of an unzoomed chart."""
SHADES = 4
"""A rank's stages take turns among this many shades of each color."""
MAX_BARS = 40_000
"""Beyond it a browser becomes slow, so the bars of a row and a color are drawn as one shape, without labels."""


class Bar(NamedTuple):
    start: float
    width: float
    label: str = ""
    zoom: int | None = None
    """The least zoom at which its label fits."""
    tip: str = ""


class Series(NamedTuple):
    """Bars of one color in one row."""

    rank: int
    kind: str
    shade: int
    bars: list[Bar]

    @property
    def is_copy(self) -> bool:
        return self.kind in COPIES

    @property
    def zoom(self) -> int:
        """The least zoom at which lines are drawn between the bars. At a lower one they would look like idle time."""
        return next((zoom for zoom in ZOOMS if self.bars[0].width * zoom >= LABEL_PERCENT / 2), ZOOMS[-1])

    @property
    def path(self) -> str:
        return "".join(f"M{bar.start} 0h{bar.width}v1h-{bar.width}z" for bar in self.bars)


class Tick(NamedTuple):
    place: float
    label: str
    zoom: int


def gantt(timeline: Sequence[Event], placement: Sequence[int], span: float, has_labels: bool) -> list[Series]:
    shades = [placement[:stage].count(rank) % SHADES for stage, rank in enumerate(placement)]
    series: dict[tuple[int, str, int], list[Bar]] = {}
    for rank, kind, stage, microbatch, start, end in timeline:
        bar = Bar(_percent(start, span), _percent(end - start, span))
        if has_labels:
            label = str(microbatch)
            zoom = next((zoom for zoom in ZOOMS if bar.width * zoom >= LABEL_PERCENT * (len(label) + 0.3)), None)
            tip = f"{kind} of stage {stage}, micro-batch {microbatch}: {seconds(end - start)} from {seconds(start)}"
            bar = Bar(bar.start, bar.width, label, zoom, tip)
        series.setdefault((rank, kind, shades[stage]), []).append(bar)
    return [Series(*key, bars) for key, bars in series.items()]


def useful_zooms(series: Sequence[Series]) -> list[int]:
    """The zooms up to one at which most bars have ample room for their labels."""
    usual = statistics.median_high(row.zoom for row in series if not row.is_copy)
    return [zoom for zoom in ZOOMS if zoom <= 8 * usual]


def ticks(span: float, finest: int) -> list[Tick]:
    """The marks of the time axis, at round times. Each zoom shows twice as many as the one before."""
    power = 10 ** math.floor(math.log10(span / 5))
    step = max(digit * power for digit in (1, 2, 4, 8) if digit * power <= span / 5)
    unit, name = (1.0, "s") if span >= 1 else (1e-3, "ms")
    marks = []
    for count in range(int(span / step * finest)):
        time = count * step / finest
        zoom = finest // math.gcd(count, finest)
        if time < span * (1 - 0.05 / zoom):  # or else its label would stick out
            marks.append(Tick(_percent(time, span), f"{time / unit:.5g} {name}", zoom))
    return marks


def staircase(curve: Sequence[tuple[float, float]], span: float, top: float) -> str:
    """An SVG path, in a box of 100 by 100, around the area below levels that each last until a time."""
    steps = "".join(f"V{100 - _percent(level, top):.1f}H{_percent(end, span)}" for end, level in curve)
    return f"M0 100{steps}V100z"


def _percent(part: float, whole: float) -> float:
    return round(100 * part / whole, 4)
