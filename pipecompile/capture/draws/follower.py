"""Follow the random numbers that the model's Python code uses in one call, and gate the layers that they skip."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import sympy
import torch
from torch import Tensor
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from pipecompile.capture.draws.gates import Gates
from pipecompile.capture.draws.held_tensors import HeldTensors
from pipecompile.capture.draws.numbering import ForwardPass, numbers_changed
from pipecompile.capture.draws.prologue import Prologue
from pipecompile.capture.draws.python_draws import PythonDraws
from pipecompile.capture.draws.skips import find_skips
from pipecompile.capture.draws.stand_in import DrawnStandIn
from pipecompile.capture.draws.torch_draws import READS, TorchDraws
from pipecompile.capture.draws.trials import NotSkippableError, Script, final_script
from pipecompile.capture.draws.writer import PrologueWriter
from pipecompile.capture.fake_tensors import FakeTensors
from pipecompile.capture.masks import MaskCondition
from pipecompile.capture.origins import was_raised_under
from pipecompile.capture.python_state import Snapshot
from pipecompile.capture.recorder import Recorder
from pipecompile.capture.retry_state import DrawAnotherWay, RetryState, UntraceableError
from pipecompile.capture.values import FORCED_OPERATORS, Values
from pipecompile.compat import tracing
from pipecompile.ir.ctx import Op
from pipecompile.ir.eager import EagerCall
from pipecompile.ir.graph import (
    body,
    info,
)

_MAKE_TENSORS = (torch.tensor, torch.as_tensor, torch.asarray)


def follow_draws(record: Callable[[Script], tuple[list[Node], Draws]], first: Script) -> list[Node]:
    """Record the model's call afresh as often as its branches need. Returns the nodes of the last forward pass."""
    try:
        forward, draws = record(first)
        if draws.is_trial:
            forward, _ = record(final_script(draws.trial(), lambda script: record(script)[1].trial()))
        return forward
    except NotSkippableError as reason:
        traceback.clear_frames(reason.__traceback__)  # until then torch 2.11's checkpoint keeps its hooks on
        origin = reason.branch.origin
        cause = f"Python code branches on a value that depends on a random number, at {origin}, and {reason}"
        raise UntraceableError(cause, "Compute both sides and choose with torch.where", origin.modules) from None


class Draws(TorchFunctionMode):
    """The draws of one call of the model. As a function mode it sees Python read the random tensors."""

    def __init__(
        self, recorder: Recorder, values: Values, retry: RetryState, script: Script, device: torch.device
    ) -> None:
        super().__init__()
        self._recorder, self._values, self._retry, self.script, self._device = recorder, values, retry, script, device
        self.forward: ForwardPass | None = None
        """The forward pass once it has ended, if it had branches."""
        self._writer = PrologueWriter(recorder, values, retry, script, device)
        self._python_draws = PythonDraws(recorder, values, retry, self._writer)
        self._torch_draws = TorchDraws(recorder, retry, self._writer)
        self._held = HeldTensors(recorder)
        self._gates: Gates | None = None

    def again(self) -> Draws:
        """For a further call that takes the same branches, and whose nodes are thrown away."""
        return Draws(self._recorder, self._values, self._retry, Script(self.script.answers), self._device)

    @contextmanager
    def following(self, model: torch.nn.Module) -> Iterator[None]:
        """For both passes. The function mode is for the forward pass alone."""
        try:
            with self._python_draws.intercepted(model):
                yield
        except Exception as error:
            self._leave_assertion(error)
            raise
        finally:
            self._writer.is_closed = True
        if self._writer.has_given_up:  # the model has caught the signal
            raise DrawAnotherWay
        if self._gates is not None:
            self._gates.finish()
        self._torch_draws.check_moved()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in _MAKE_TENSORS and args and type(args[0]) is DrawnStandIn:
            return self._writer.as_tensor(args[0].draw, *args[1:], **kwargs)
        if func in READS and not kwargs and (answer := self._torch_draws.read(func, args)) is not NotImplemented:
            return answer
        return self._held.call(func, args, kwargs) if self._writer.branches else func(*args, **kwargs)

    def end_forward(self, outputs: Hashable, eager: Mapping[str, EagerCall], before: Snapshot) -> None:
        """In the final pass this compares the trials with it, and adds the gates."""
        if not self._writer.branches:
            return
        recorder, values = self._recorder, self._values
        recorder.update_types()
        assumptions = [graph for _, graph in values.masks]
        assumptions += [graph for call in values.host_calls for graph in call.graphs]
        for condition in values.conditions:
            assumptions.append(
                condition.check.mask.node.graph if isinstance(condition, MaskCondition) else condition.graph
            )
        forward = self.forward = ForwardPass(
            nodes=body(recorder.graph),
            branches=list(self._writer.branches.values()),
            arrays=list(self._writer.arrays),
            outputs=outputs,
            state=tracing.for_real(lambda: numbers_changed(before)),
            assumptions=assumptions,
            hooks=self._held.hooks,
            held=frozenset(self._held.edges),
            without_grad=frozenset(self._held.without_grad),
            constants=recorder.constants,
            eager=eager,
            sizes=values.batch.sizes,
            guards=recorder.shapes.guards(),
        )
        if self.script.trials:
            skips = tracing.for_real(lambda: find_skips(forward, self.script.trials))
            self._gates = Gates(recorder, skips, self._held.edges)

    @property
    def is_trial(self) -> bool:
        """Whether only the forward pass is wanted."""
        return self.forward is not None and not self.script.trials

    def trial(self) -> ForwardPass:
        assert self.forward is not None  # nothing before the first branch depends on the script
        return self.forward

    def before_backward(self, roots: Sequence[Tensor], fakes: FakeTensors) -> None:
        if self._gates is not None:
            weights = {id(source.tensor): source.name for source in fakes.of_kind(Op.WEIGHT)}
            self._gates.gate_gradients(roots, weights)

    def guards(self) -> list[sympy.Basic]:
        """What the other sides of the branches assume of the sizes."""
        return [guard for trial in self.script.trials for guard in trial.guards]

    def prologue(self) -> Prologue | None:
        """None if the graph has no drawn input."""
        return self._writer.finish(None if self._gates is None else self._gates.paths)

    def _leave_assertion(self, error: Exception) -> None:
        """If one side of the latest branch only raises, start again and let it become an assertion."""
        if self._writer.branches and self.forward is None and self._retry.forced_branch is None:
            latest = list(self._writer.branches.values())[-1]
            last = info(body(self._recorder.graph)[-1])
            is_near = last.position - info(latest.gate).position < FORCED_OPERATORS
            if is_near and last.origin.modules == latest.origin.modules and was_raised_under(error, latest.site):
                self._writer.draw_another_way(latest.site, None)
