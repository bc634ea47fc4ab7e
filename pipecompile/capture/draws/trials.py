"""Choose the answers with which the model's forward pass is tried, to see both sides of its branches."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations, count, zip_longest
from math import comb

from pipecompile.capture.draws.numbering import Branch, ForwardPass


class NotSkippableError(Exception):
    """No gate can stand for this branch. The message completes "Python code branches on a random number, and"."""

    def __init__(self, branch: Branch, reason: str) -> None:
        super().__init__(reason)
        self.branch = branch


@dataclass(frozen=True)
class Script:
    """The answers to the branches of one pass, in their order. Beyond those they alternate."""

    answers: Sequence[bool] = ()
    trials: Sequence[ForwardPass] = ()
    """Only the final pass has them. Its answers run every layer, and the first two trials skip every other one."""

    def answer(self, index: int) -> bool:
        return self.answers[index] if index < len(self.answers) else index % 2 == 0


def final_script(first: ForwardPass, run: Callable[[Script], ForwardPass]) -> Script:
    """Run the trials. `first` is the pass with the default script."""
    passes = {tuple(branch.answer for branch in first.branches): first}

    def pass_with(answers: tuple[bool, ...]) -> ForwardPass:
        if answers not in passes:
            passes[answers] = run(Script(answers))
            check_same_branches(first, passes[answers])
        return passes[answers]

    opposite = pass_with(tuple(not branch.answer for branch in first.branches))
    lengths, opposite_lengths = Counter(first.segments.values()), Counter(opposite.segments.values())
    running = [
        branch.answer == (lengths[index] >= opposite_lengths[index]) for index, branch in enumerate(first.branches)
    ]
    trials = []
    for skipped in skip_patterns(len(running)):
        trials.append(pass_with(tuple(answer != (index in skipped) for index, answer in enumerate(running))))
    return Script(running, trials)


def skip_patterns(branches: int) -> Iterator[set[int]]:
    """The even branches, the odd ones, all, and then so many that each is once skipped while any other one runs.

    With the pass that skips nothing, every two branches are seen in all four combinations. That takes 9 patterns for
    24 branches, and 11 for 140.
    """
    yield set(range(0, branches, 2))
    yield set(range(1, branches, 2))
    yield set(range(branches))

    # Each pair of neighbours runs in its own half of the patterns. No such half contains another.
    pairs = (branches + 1) // 2
    patterns = next(size for size in count() if comb(size, size // 2) >= pairs)
    halves = list(combinations(range(patterns), patterns // 2))
    for pattern in range(patterns):
        yield {index for index in range(branches) if pattern not in halves[index // 2]}


def check_same_branches(one: ForwardPass, other: ForwardPass) -> None:
    for mine, theirs in zip_longest(one.branches, other.branches):
        if mine is None or theirs is None or mine.origin != theirs.origin:
            inner = max(filter(None, (mine, theirs)), key=lambda branch: len(branch.origin.modules))
            raise NotSkippableError(inner, "whether it gets there depends on another such branch")
