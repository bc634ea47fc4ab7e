"""Find what each random branch skips and what it hands on instead, and check that against all the trials."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from torch.fx import Node

from pipecompile.capture.draws.numbering import Branch, ForwardPass, Numbering, reads
from pipecompile.capture.draws.trials import NotSkippableError, check_same_branches
from pipecompile.ir.ctx import SOURCES, Op
from pipecompile.ir.graph import ancestors, body, ctx_key, ctx_op, info
from pipecompile.ir.operators import has_effect, op_name

DOES_MORE = "its other side does more than skip some operators and hand on a tensor of the same shape and dtype"


@dataclass(frozen=True)
class Skip:
    """How the pass that runs every layer changes if one branch goes the other way."""

    branch: Branch
    handed_on: dict[Node, Node] = field(default_factory=dict)
    """For each result of the skipped operators, the earlier value that takes its place."""
    assertions: set[Node] = field(default_factory=set)
    """Those that are skipped too."""


def find_skips(full: ForwardPass, trials: Sequence[ForwardPass]) -> list[Skip]:
    """Raises NotSkippableError unless the skips turn `full` into each of the trials, operator for operator."""
    comparison = _Comparison(full)
    for trial in trials:
        check_same_branches(full, trial)
        skipped = full.branches[min(comparison.skipped_in(trial), default=0)]
        if trial.outputs != full.outputs:
            raise NotSkippableError(skipped, "which outputs the model returns depends on it")
        if differing := trial.state.items() ^ full.state.items():
            raise NotSkippableError(skipped, f"the value of {min(differing)[0]} depends on it")
    for trial in trials[:2]:  # no two neighbours are skipped there
        comparison.learn(trial)
    for skip in comparison.skips:
        if not skip.handed_on or not all(comparison.can_replace(*pair) for pair in skip.handed_on.items()):
            raise NotSkippableError(skip.branch, DOES_MORE)
    for trial in trials:
        comparison.check(trial)
    return comparison.skips


class _Comparison:
    def __init__(self, full: ForwardPass) -> None:
        self._full, self._numbering = full, Numbering()
        self.skips = [Skip(branch) for branch in full.branches]
        self._numbers = self._numbering.of(full, full.nodes, {})
        self._by_number = {number: node for node, number in reversed(self._numbers.items())}
        self._by_address = {address: node for node, address in full.addresses.items()}
        self._order = {node: index for index, node in enumerate(full.nodes)}
        self._effects = list(filter(has_effect, full.nodes))
        self._live = set(ancestors(self._effects))
        self._buffers = {ctx_key(node): node for node in full.nodes if ctx_op(node) is Op.BUFFER}

    def learn(self, trial: ForwardPass) -> None:
        """Pair the trial's nodes with the full pass's. Where a pair reads different values, one was handed on."""
        skipped = self.skipped_in(trial)
        twins: dict[Node, Node] = {}
        for node in trial.nodes:
            if all(operand in twins for operand in reads(node)):
                twin = self._twin(trial, node, [twins[operand] for operand in reads(node)], skipped)
                if twin is not None:
                    twins[node] = twin

        segments, present = self._full.segments, set(twins.values())
        for effect in self._effects:
            if effect in present:
                continue
            if op_name(effect) == "_assert_async" and segments[effect] in skipped:
                self.skips[segments[effect]].assertions.add(effect)
            elif ctx_op(effect) is Op.UPDATE and segments[value := reads(effect)[0]] in skipped:
                self.skips[segments[value]].handed_on.setdefault(value, self._buffers[ctx_key(effect)])

    def _twin(self, trial: ForwardPass, node: Node, operands: list[Node], skipped: Collection[int]) -> Node | None:
        """The node at the same address; or else one that computes the same, as when another layer fills a cache."""
        full, numbers = self._full, self._numbers
        same = self._by_number.get(self._numbering.number(trial.signature(node), map(numbers.__getitem__, operands)))
        twin = self._by_address.get(trial.addresses.get(node))
        if twin is None:
            return same
        pairs = zip(reads(twin), operands, strict=True)
        replaced = {result: earlier for result, earlier in pairs if numbers[result] != numbers[earlier]}
        if not all(full.segments[result] in skipped and ctx_op(result) not in SOURCES for result in replaced):
            return same
        if same is not None and not full.held.issuperset(replaced):  # the model hands on only what it holds
            return same
        if twin in self._live:
            for result, earlier in replaced.items():
                self.skips[full.segments[result]].handed_on.setdefault(result, self._as_held(earlier))
        return twin

    def _as_held(self, value: Node) -> Node:
        """A view of a tensor that was written to is made several times over, and the model holds one of those."""
        if value in self._full.held:
            return value
        alike = (node for node in self._full.nodes if self._numbers[node] == self._numbers[value])
        return next((node for node in alike if node in self._full.held), value)

    def can_replace(self, result: Node, earlier: Node) -> bool:
        new, old = info(result).type, info(earlier).type
        if isinstance(new, tuple) or isinstance(old, tuple) or new is None or old is None:
            return False
        return self._order[earlier] < self._order[result] and new.dense() == old.dense()

    def check(self, trial: ForwardPass) -> None:
        """The trial must have the effects that the skips predict, and its Python must have read nothing new."""
        full, numbering, skipped = self._full, self._numbering, self.skipped_in(trial)
        skips = [self.skips[index] for index in skipped]
        replaced = {result: earlier for skip in skips for result, earlier in skip.handed_on.items()}
        predicted, found = numbering.of(full, full.nodes, replaced), numbering.of(trial, trial.nodes, {})
        effects = list(filter(has_effect, trial.nodes))

        is_alike = (
            set(self._effects_after(skips, predicted)) == {found[effect] for effect in effects}
            and [(hook, predicted[node]) for hook, node in full.hooks] == [(h, found[node]) for h, node in trial.hooks]
            and self._draws(full) == self._draws(trial)
            and numbering.of_results(trial, trial.assumptions) <= numbering.of_results(full, full.assumptions)
        )
        if not is_alike:
            known = set(predicted.values())
            unknown = (trial.segments[node] for node in ancestors(effects) if found[node] not in known)
            first = min(unknown, default=-1)
            culprit = max((index for index in skipped if index <= first), default=skipped[0] if skipped else 0)
            raise NotSkippableError(self.skips[culprit].branch, DOES_MORE)

    def _effects_after(self, skips: Sequence[Skip], numbers: Mapping[Node, int]) -> Iterator[int]:
        for effect in self._effects:
            if ctx_op(effect) is Op.UPDATE and numbers[reads(effect)[0]] == numbers[self._buffers[ctx_key(effect)]]:
                continue
            if not any(effect in skip.assertions for skip in skips):
                yield numbers[effect]

    def _draws(self, forward: ForwardPass) -> list[int]:
        """The numbers of what the prologue gives. They differ if a probability depends on an earlier branch."""
        numbers = self._numbering.of(forward, body(forward.branches[0].question.graph), {})
        return [numbers[node] for node in (*(branch.question for branch in forward.branches), *forward.arrays)]

    def skipped_in(self, trial: ForwardPass) -> list[int]:
        answers = zip(self._full.branches, trial.branches, strict=True)
        return [index for index, (running, tried) in enumerate(answers) if running.answer != tried.answer]
