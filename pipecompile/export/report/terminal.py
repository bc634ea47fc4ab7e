"""The report as text that fits one screen of a terminal."""

from __future__ import annotations

import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Self

from pipecompile.codegen.text import printable
from pipecompile.export.report.summary import Summary
from pipecompile.export.report.tables import Table, notable_ranks, notable_stages, rank_table, stage_table, tables
from pipecompile.export.report.wording import activations, findings, headline, overview

WIDTH, HEIGHT, LABEL_WIDTH = 100, 40, 15
LEAST_ROWS = 4
"""With room for fewer in each table, only the ranks' is shown."""
WHOLE_TABLES = "The whole tables are in export_report() and report_data(), or the command's --out and --json."
Lines = list[str]


class Report(str):
    """A string, which notebooks show as HTML."""

    _summary: Summary
    _html: Callable[[], str]

    def __new__(cls, summary: Summary, html: Callable[[], str]) -> Self:
        report = super().__new__(cls, _text(summary))
        report._summary, report._html = summary, html
        return report

    def reworded(self, reword: Callable[[str], str]) -> str:
        """With each sentence changed before it is wrapped, so that it still fits the screen."""
        return _text(self._summary, reword)

    def _repr_html_(self) -> str:
        return self._html()

    def __repr__(self) -> str:
        """So that a prompt shows lines, and not one long literal."""
        return str(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)


def _text(summary: Summary, reword: Callable[[str], str] = str) -> str:
    """With the longest tables that leave it one screen."""
    advice = [line for sentence in summary.advice for line in _wrapped(reword(sentence))]
    figures = _wrapped(headline(summary))
    for label, figure in overview(summary).items():
        figures += _wrapped(figure, f"  {label}".ljust(LABEL_WIDTH), " " * LABEL_WIDTH)
    sentences = [line for finding in findings(summary) for line in _wrapped(reword(finding))]
    for blocks, notes in _shorter_and_shorter(summary):
        ending = sentences + [line for note in notes for line in _wrapped(reword(note))]
        text = "\n\n".join("\n".join(block) for block in (advice, figures, *blocks, ending) if block)
        if text.count("\n") < HEIGHT:
            break
    return text


def _shorter_and_shorter(summary: Summary) -> Iterator[tuple[list[Lines], list[str]]]:
    """Ways to show the tables, each with the sentences that make up for what it leaves out."""
    stages, ranks = stage_table(summary), rank_table(summary)
    notes = [activations(summary), WHOLE_TABLES] if summary.training else [WHOLE_TABLES]
    if len(summary.stages) < HEIGHT:
        yield [_table(table) for table in tables(summary)], []
        yield [_table(stages), _table(ranks)], notes
    for count in range(HEIGHT, LEAST_ROWS - 1, -1):
        yield [_table(stages, notable_stages(summary, count)), _table(ranks, notable_ranks(summary, count))], notes
    for count in range(HEIGHT, 1, -1):
        yield [_table(ranks, notable_ranks(summary, count))], notes


def _table(table: Table, shown: Sequence[int] | None = None) -> Lines:
    """With only the rows that are `shown`, and then each on one line."""
    title, rows = table.title, table.rows if shown is None else [table.rows[index] for index in shown]
    if len(rows) < len(table.rows):
        title += f" ({len(rows)} of {len(table.rows):,} shown)"
    widths = [max(map(len, column)) for column in zip(table.header, *rows, strict=True)]
    lines = [title]
    for *numbers, words in (table.header, *rows):
        start = "".join(f"{cell.rjust(width)}  " for cell, width in zip(numbers, widths, strict=False))
        if shown is None:
            lines += _wrapped(words, start, " " * len(start))
        else:
            lines.append(start + _clipped(printable(words), WIDTH - len(start)))
    return lines + _wrapped(table.footnote)


def _clipped(text: str, width: int) -> str:
    end = max(width - 3, 2) // 2
    return text if len(text) <= width else f"{text[:end]}...{text[-end:]}"


def _wrapped(text: str, first: str = "", later: str = "  ") -> Lines:
    return textwrap.wrap(printable(text), WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False)
