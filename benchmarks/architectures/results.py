"""What became of each architecture: the records, their file, and the table."""

from __future__ import annotations

import enum
import json
from collections import Counter
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

MOST_COMPILE_SECONDS = 60
ADJUSTED = "First four tasks, adjusted configs"


class Outcome(enum.StrEnum):
    PIPELINED = "pipelined"
    """Eager's results, on several micro-batches."""
    WHOLE_BATCH_LAYERS = "whole-batch layers"
    """Eager's results, but some of the model's layers run on the whole batch at once."""
    IMAGES_REPEATED = "images repeated"
    """Eager's results, but every micro-batch encodes all of the batch's images."""
    MOSTLY_EAGER = "mostly eager"
    """Eager's results, but one module that cannot be cut has most of the weights. A large model would be refused."""
    ONE_MICROBATCH = "one micro-batch"
    REFUSED = "refused"
    WRONG = "wrong"
    """Other results than eager's, and no warning."""
    CRASHED = "crashed"
    UNBUILDABLE = "unbuildable"
    """The shrunken model fails in eager mode, which says nothing about a compiler."""


@dataclass
class Result:
    task: str
    name: str
    outcome: Outcome = Outcome.CRASHED
    is_adjusted: bool = False
    """As in `Case`."""
    detail: str = ""
    """The error, or what keeps the model from being pipelined."""
    compared: list[str] = field(default_factory=list)
    """How the comparison departed from a plain eager step, if it did."""
    eager_modules: dict[str, str] = field(default_factory=dict)
    """Each with the cause."""
    traces: int = 0
    compile_seconds: float = 0.0
    compile_cpu_seconds: float = 0.0
    cpu_seconds: float = 0.0
    """Of building, compiling and comparing."""

    @property
    def falls_short(self) -> bool:
        is_slow = self.compile_cpu_seconds > MOST_COMPILE_SECONDS
        return is_slow or self.outcome not in (Outcome.PIPELINED, Outcome.UNBUILDABLE)

    def __str__(self) -> str:
        notes = [self.outcome, *self.compared]
        if self.traces:
            notes.append(f"compiled in {self.compile_cpu_seconds:.1f} s of CPU")
        if self.eager_modules:
            notes.append(f"{len(self.eager_modules)} modules run eagerly")
        summary = f"{self.task}/{self.name}: {', '.join(notes)}"
        return f"{summary}: {self.detail.splitlines()[0]}" if self.detail else summary


def append(path: Path, result: Result) -> None:
    with path.open("a") as file:
        file.write(json.dumps(asdict(result)) + "\n")


def load(path: Path) -> dict[tuple[str, str], Result]:
    """The latest result of each architecture, by task and name."""
    results = {}
    for line in path.read_text().splitlines() if path.exists() else []:
        result = Result(**json.loads(line))
        result.outcome = Outcome(result.outcome)
        results[result.task, result.name] = result
    return results


def table(results: Iterable[Result], tasks: Iterable[str]) -> str:
    """Markdown, with a row for each task. The architectures whose configs had to be adjusted have one of their own."""
    groups: dict[str, list[Result]] = {f"`{task}`": [] for task in tasks} | {ADJUSTED: []}
    for result in results:
        if result.outcome is not Outcome.UNBUILDABLE:
            groups[ADJUSTED if result.is_adjusted else f"`{result.task}`"].append(result)
    outcomes = [outcome for outcome in Outcome if outcome is not Outcome.UNBUILDABLE]
    header = ["Task", "Built", "Share", *(outcome.capitalize() for outcome in outcomes), "Longest compile"]
    rows = [header, ["---"] * len(header)]
    for title, group in groups.items():
        if group:
            counts = Counter(result.outcome for result in group)
            share = counts[Outcome.PIPELINED] / len(group)
            longest = max(result.compile_cpu_seconds for result in group)
            cells = [str(counts[outcome]) for outcome in outcomes]
            rows.append([title, str(len(group)), f"{share:.1%}", *cells, f"{longest:.0f} s"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)
