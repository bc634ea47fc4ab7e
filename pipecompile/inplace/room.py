"""The memory that the plan leaves on the ranks for what outlasts a call: outputs, and paused steps' activations."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

from pipecompile.compiler.executable import Executable
from pipecompile.compiler.options import Options
from pipecompile.compiler.strategy import machine_of
from pipecompile.driver.session import Session
from pipecompile.inplace.call import Call
from pipecompile.runtime.rank import Retained

OUTPUTS_SHARE = 0.1
"""The most of a rank's memory that goes to outputs which the script holds and may never read."""


class Room:
    def __init__(self, session: Session, options: Options) -> None:
        self._session = session
        hardware = machine_of(options, session.cluster.device)
        self._limit = min(session.commands.gather(min(each.memory for each in options.limited(hardware))))
        self._planned = 0
        """The bytes of outputs that the plan has counted."""
        self._holds_outputs = False

    def make(self, calls: Sequence[Call], executable: Executable | None, new_bytes: int) -> None:
        """Say what the ranks keep of these calls while they run this executable, which leaves that much of outputs."""
        session = self._session
        paused = {call: call.paused for call in calls if call.paused and not call.outdated_by(session.weights)}
        if not self.fits_beside(executable, [step.executable for step in paused.values()]):
            paused = {}
        for call in calls:
            call.paused = paused.get(call)

        waiting = [(call, index) for call in calls for index in call.unread if index in call.kept]
        while waiting and new_bytes + sum(call.bytes_of([index]) for call, index in waiting) > self.for_outputs:
            call, index = waiting.pop(0)
            call.promises[index].value()
        outputs = frozenset(call.kept[index].number for call, index in waiting)
        if self._holds_outputs:  # under torchrun another process may have yet to read what this one is done with
            outputs = outputs.union(*session.commands.gather(outputs))
        self._holds_outputs = bool(outputs or new_bytes)
        session.runner.retained = Retained(frozenset(step.number for step in paused.values()), outputs)

    def note_planned(self, outputs: int) -> None:
        """Before each call is compiled. The first one is planned."""
        if self._session.latest is None:
            self._planned = outputs

    @property
    def for_outputs(self) -> float:
        """In bytes."""
        if (latest := self._session.latest) is None:
            return OUTPUTS_SHARE * self._limit
        spare = min(
            each.memory - peak for each, peak in zip(latest.plan.hardware, latest.plan.peak_memory, strict=True)
        )
        return min(OUTPUTS_SHARE * self._limit, spare + self._planned)

    def fits_beside(self, executable: Executable | None, paused: Sequence[Executable]) -> bool:
        """Whether paused steps can keep their activations while another runs. None is one that is not known yet.

        A forward pass alone needs less than the backward pass that a paused step has room for.
        """
        if not paused:
            return True
        if executable is None or any(each.plan.host_steps for each in paused):
            return False
        plans = [each.plan for each in (*paused, executable) if each.staged.training]
        weights: Counter[int] = Counter()
        for record in self._session.weights.records():
            for shard in record.shards:
                weights.update(dict.fromkeys(shard.ranks, record.tensor.nbytes // len(record.shards)))
        return len(plans) == 1 or all(
            weights[rank] + sum(plan.peak_memory[rank] - weights[rank] for plan in plans) <= hardware.memory
            for rank, hardware in enumerate(executable.plan.hardware)
        )
